"""The release's bundle still multiplies, and weights that it packed serve today's kernels."""

import numpy as np
import pytest
from release import caller
from release.recorded import BUNDLE, HERE

import gemmsmith
from gemmsmith.intrins.arch import ARCHS
from gemmsmith.tuner.manifest.kernel import Entry
from gemmsmith.tuner.runtime.driver import gpu
from gemmsmith.tuner.space.draft import draft
from gemmsmith.tuner.workload.fields import Workload

pytestmark = pytest.mark.gpu
cupy = pytest.importorskip("cupy")


def test_the_python_caller_multiplies():
    if gpu(0).arch != "sm_90":
        pytest.skip("the release's bundle is for sm_90")
    caller.multiply(BUNDLE, cupy)


@pytest.mark.parametrize("name", ["sparse", "quantised"])
@pytest.mark.parametrize(("m", "pin"), [(9, "mma*"), (9, "wgmma*"), (520, "wgmma*")])
def test_packed_weights_keep_their_bytes_and_their_meaning(name, m, pin):
    if pin == "wgmma*" and gpu(0).arch != "sm_90":
        pytest.skip("wgmma needs sm_90")
    saved = dict(np.load(HERE / f"{name}.npz"))
    data, pack_format = saved.pop("data"), str(saved.pop("pack_format"))
    workload = Workload.parse(gemmsmith.load(BUNDLE)[name].dispatch[0]["manifest"]["workload"] | {"m": m})
    function = gemmsmith.Function(name, [Entry(draft(workload, ARCHS[gpu(0).arch], [pin]), m)])

    packed = function.pack(**{key: cupy.asarray(array) for key, array in saved.items()})
    assert (packed.pack_format, packed.data.get().tobytes()) == (pack_format, data.tobytes())

    b = saved["values"].astype(float)
    if name == "quantised":
        b = (b - saved["zeros"].repeat(workload.group_size, 0)) * saved["scales"].repeat(workload.group_size, 0)
    a = np.random.default_rng(m).integers(-1, 2, (m, workload.k)).astype(np.float16)
    d = function(cupy.asarray(a), gemmsmith.Packed(cupy.asarray(data), pack_format, b.shape))
    assert (d.get() == (a @ b).astype(np.float16)).all()
