"""Epilogues that users write, on a GPU: the documented recipes, each way through the kernels, and calls from C."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

torch = pytest.importorskip("torch", reason="needs PyTorch, an optional extra")

from c_api import build as compile_c  # noqa: E402
from c_api import run  # noqa: E402
from recipes import RECIPES, arguments_for, check  # noqa: E402

import gemmsmith  # noqa: E402
import gemmsmith.torch  # noqa: E402
from gemmsmith.intrins.arch import ARCHS  # noqa: E402
from gemmsmith.tuner.bundle.files import bundle_files  # noqa: E402
from gemmsmith.tuner.bundle.write import write_folder  # noqa: E402
from gemmsmith.tuner.codegen.build import build  # noqa: E402
from gemmsmith.tuner.codegen.compiler import compile_source  # noqa: E402
from gemmsmith.tuner.codegen.target import Target  # noqa: E402
from gemmsmith.tuner.manifest.kernel import Entry  # noqa: E402
from gemmsmith.tuner.measure.sandbox import Sandbox  # noqa: E402
from gemmsmith.tuner.runtime.driver import gpu  # noqa: E402
from gemmsmith.tuner.search.tuning import real_runner  # noqa: E402
from gemmsmith.tuner.space.draft import draft  # noqa: E402
from gemmsmith.tuner.space.legal import build_space  # noqa: E402
from gemmsmith.tuner.workload.fields import Workload  # noqa: E402

pytestmark = pytest.mark.gpu

WAYS = {
    "swapped": (16, lambda s: s.swap and s.split_k * s.slices_k == 1 and "wgmma" in s.intrinsic),
    "split": (16, lambda s: s.swap and s.split_k > 1),
    "split rows": (200, lambda s: not s.swap and s.split_k == 3),
    "slices": (16, lambda s: s.slices_k > 1),
    "wide": (9000, lambda s: not s.swap and s.block_n == 256 and s.blocks),
    "ping-pong": (9000, lambda s: not s.swap and s.pingpong),
    "swapped ping-pong": (9000, lambda s: s.swap and s.pingpong and not s.elastic),
    "elastic": (9000, lambda s: s.elastic),
    "portable": (200, lambda s: s.intrinsic.startswith("mma")),
}


def arch():
    return ARCHS[gpu(0).arch]


def function_of(w):
    return gemmsmith.Function("f", [Entry(draft(w, arch()), w.max_m)])


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_gives_what_pytorch_does(name):
    recipe = RECIPES[name]
    function = function_of(recipe.workload(300))
    for m in (1, 300, 1001):
        given, product = arguments_for(recipe.workload(m), "cuda")
        check(recipe, function(**given), given, product)


def test_a_residual_is_updated_in_place_and_under_compilation():
    recipe = RECIPES["rms_norm"]
    function = function_of(w := recipe.workload(77))
    given, product = arguments_for(w, "cuda")
    h, operator = given["residual"].clone(), gemmsmith.torch.Operator(function)
    check(recipe, function(**given | {"residual": h}, out=h), given, product)
    check(recipe, torch.compile(lambda given: operator(**given), fullgraph=True)(given), given, product)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["rms_norm", "normed_rope"])
def test_each_way_through_the_kernels_is_right(name, way, certified):
    m, wanted = WAYS[way]
    w = RECIPES[name].workload(m).replace(k=4096 if m < 1000 else 192)
    if not (schedule := next(filter(wanted, build_space(w, Target.typical(arch()))), None)):
        assert arch().number != 90
        pytest.skip("this GPU has no such kernel")
    assert certified(build(w, arch(), schedule)).fault is None, schedule


@pytest.mark.parametrize(
    ("right", "wrong", "named"),
    [
        ("index < Row::SEGMENTS ? part", "index + 1 < Row::SEGMENTS ? part", "factor"),
        ("return rsqrt(x);", "return rsqrt(x) * 1.001f;", "factor"),
        ("EVENLY_SPACED ? at.row :", "EVENLY_SPACED ? at.row + (at.row == 4) :", "factor"),
        ("Columns::index(at.column))", "Columns::index(at.column) / 16 * 16)", "scaled"),
    ],
)
def test_certification_catches_a_fault_in_a_further_output(right, wrong, named, certified):
    kernel = draft(RECIPES["rms_norm"].workload(40), arch())
    assert right in kernel.source
    broken = compile_source(kernel.source.replace(right, wrong), arch()).cubin
    assert named in certified(replace(kernel, cubin=broken)).fault


def test_an_epilogue_that_is_never_finite_is_not_called_verified(certified):
    w = Workload.parse({"m": 8, "n": 64, "k": 64, "epilogue": "d[m, n] = log(-1 - abs(acc))"})
    assert "cannot be verified" in certified(draft(w, arch())).fault


@pytest.mark.parametrize("name", ["rms_norm", "soft_cap", "fp8", "normed_rope"])
def test_the_baseline_is_a_gemm_and_one_further_kernel(name):
    kernel, sandbox = draft(RECIPES[name].workload(100), arch()), Sandbox(partial(real_runner, 0))
    sandbox.start()
    try:
        sandbox.prepare(kernel.manifest.workload)
        race = sandbox.call("race", [kernel], 3, baseline=True, limit_s=60)
    finally:
        sandbox.close()
    assert race.baseline.endswith("and an epilogue kernel")


def test_a_c_program_calls_a_function_with_two_outputs(tmp_path):
    text = "d[m, n] = acc + gain * residual[m, n]; squares[m] = row_sum(d * d)"
    w = Workload.parse({"m": 37, "n": 320, "k": 96, "dtype": "tf32", "epilogue": text})
    write_folder(bundle_files({"residual": [Entry(draft(w, arch()), w.max_m)]}), tmp_path / "bundle")
    sources = Path(__file__).with_name("two_outputs.c"), tmp_path / "bundle" / "gemmsmith.c"
    compile_c("cc", *sources, "-I", tmp_path / "bundle", "-ldl", "-lpthread", "-o", tmp_path / "program")
    assert run(tmp_path / "program").stdout == "0 wrong\n"
