"""Each release's bundle still multiplies, and weights that it packed serve new kernels."""

import numpy as np
import pytest
from release_operands import call_and_result, saved_operands
from releases import RELEASES

import gemmsmith
from gemmsmith.intrins.arch import ARCHS
from gemmsmith.tuner.manifest.kernel import Entry
from gemmsmith.tuner.runtime.driver import gpu
from gemmsmith.tuner.space.draft import draft
from gemmsmith.tuner.workload.fields import Workload

pytestmark = pytest.mark.gpu
cupy = pytest.importorskip("cupy")

PACKED = [(release, path.name.split(".")[0]) for release in RELEASES for path in release.folder.glob("packed/*.b.npz")]


def needs_sm_90():
    if gpu(0).arch != "sm_90":
        pytest.skip("wgmma and the releases' bundles are for sm_90")


@pytest.mark.parametrize("release", RELEASES, ids=str)
def test_the_python_caller_multiplies(release):
    needs_sm_90()
    release.caller.multiply(release.bundle, cupy)


def check_packing_and_product(function, saved, m):
    arrays, expected, tolerance = call_and_result(
        Workload.parse(function.dispatch[0]["manifest"]["workload"]), saved, m
    )
    given = {name: cupy.asarray(array) for name, array in arrays.items()}
    for name, operand in saved.items():
        packed = function.pack(**{key: cupy.asarray(array) for key, array in operand.arrays.items()}, operand=name)
        assert (packed.pack_format, packed.data.get().tobytes()) == (operand.pack_format, operand.data.tobytes())
        given[name] = gemmsmith.Packed(cupy.asarray(operand.data), operand.pack_format, operand.arrays["values"].shape)
    assert np.abs(function(**given).get() - expected).max() <= tolerance


@pytest.mark.parametrize(("release", "name"), sorted(PACKED, key=str), ids=str)
def test_the_bundle_packs_the_saved_bytes_and_multiplies_by_them(release, name):
    needs_sm_90()
    check_packing_and_product(gemmsmith.load(release.bundle)[name], saved_operands(release, name), 9)


@pytest.mark.parametrize(("release", "name"), sorted(PACKED, key=str), ids=str)
@pytest.mark.parametrize(("m", "pin"), [(9, "mma*"), (9, "wgmma*"), (520, "wgmma*")])
def test_packed_weights_keep_their_bytes_and_their_meaning(release, name, m, pin):
    if pin == "wgmma*":
        needs_sm_90()
    workload = Workload.parse(gemmsmith.load(release.bundle)[name].dispatch[0]["manifest"]["workload"] | {"m": m})
    function = gemmsmith.Function(name, [Entry(draft(workload, ARCHS[gpu(0).arch], [pin]), m)])
    check_packing_and_product(function, saved_operands(release, name), m)
