"""A speedup means nothing unless the baseline does the same work."""

import pytest
from cases import LAYOUTS, W4A8, parse

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.tuner.space.draft import draft

pytestmark = pytest.mark.gpu

FUSED = [*(f"72x136x200 {layout}" for layout in LAYOUTS), "67x35x67", "64x128x256 dtype=s8", "64x64x64 dtype=f64"]
FUSED += ["64x128x256 bias=true add_c=true activation=relu batch=3", "64x128x256 dtype=e4m3 scale=row"]
TWO_PASS = ["64x128x256 dtype=s8 scale=row bias=true", "64x128x256 activation=silu"]
TWO_PASS += ["64x128x256 gate=halves activation=gelu bias=true", "64x67x256 gate=interleaved activation=swiglu_oai"]
_ROWS = "y[m,n]=x[m,n]*{};d[m,n]=y*z[n];s[m]=row_sum(y)"
TWO_PASS += [f"{size} epilogue={_ROWS.format('acc')}" for size in ("70x4104x64", "70x67x64 batch=3")]
TWO_PASS += [f"70x136x64 gate={gate} epilogue={_ROWS.format('(gate-up)')}" for gate in ("halves", "interleaved")]


@pytest.fixture(scope="module")
def harness():
    import cupy

    from gemmsmith.tuner.measure.harness import Harness

    yield Harness(0)
    cupy.cuda.Stream.null.use()


@pytest.mark.parametrize("case", FUSED + TWO_PASS)
def test_the_baseline_computes_the_workload(case, harness):
    from gemmsmith.tuner.measure.baseline import cublaslt_calls, own_two_pass_call, two_pass_calls
    from gemmsmith.tuner.measure.case import Case, settings_for
    from gemmsmith.tuner.measure.timing import Rotation

    workload = parse(case)[0]
    sample = Rotation(harness, workload, 1).sets[0]
    if case in FUSED:
        calls = cublaslt_calls(harness, workload, sample)[:1]
    else:
        kernel = draft(workload, ARCHS[harness.gpu.arch])
        calls = [own_two_pass_call(harness, workload, kernel), two_pass_calls(harness, workload, sample, kernel)[0]]
    judged = Case(harness, workload, settings_for(workload)[0], skewed=False)
    assert calls
    for run in calls:
        run((call := judged.call()).arguments)
        assert judged.judge(call) is None


@pytest.mark.parametrize("further", ["", "gate=halves activation=silu", "groups=4 top_k=2"])
def test_w4a8_is_raced_against_bf16(further, harness):
    from gemmsmith.tuner.measure.baseline import tune_baseline
    from gemmsmith.tuner.measure.timing import Rotation
    from gemmsmith.tuner.runtime.launcher import Launcher

    workload = parse(f"64x128x256 {W4A8} b_dtype=s4 group_size=128 {further}")[0]
    kernel = draft(workload, ARCHS[harness.gpu.arch])
    rotation = Rotation(harness, workload, 2, Launcher(kernel.manifest, kernel.cubin, harness.gpu.index))
    unfused = ["our plain kernel"] * workload.applies_a_function
    assert tune_baseline(harness, workload, rotation, kernel).name.startswith(("bf16 ", *unfused))
