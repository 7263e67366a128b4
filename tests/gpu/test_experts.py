"""Gates, groups and layers of experts as users call them, checked against PyTorch in float64."""

import subprocess
from pathlib import Path

import pytest
from cases import parse

from gemmsmith import Function
from gemmsmith.intrins.arch import ARCHS
from gemmsmith.tuner.bundle.files import bundle_files
from gemmsmith.tuner.bundle.write import write_folder
from gemmsmith.tuner.manifest.kernel import Entry
from gemmsmith.tuner.runtime.driver import gpu
from gemmsmith.tuner.space.draft import draft

pytestmark = pytest.mark.gpu
torch = pytest.importorskip("torch")

QWEN3 = "16x768x2048 dtype=bf16 groups=128 top_k=8 gate=halves activation=silu"
BF16_ERROR = 4e-3  # three roundings to 8 bits


def entries(case):
    workload, pins = parse(case)
    return [Entry(draft(workload, ARCHS[gpu(0).arch], pins), workload.max_m)]


def function(case):
    return Function("f", entries(case))


def random(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda") / (shape[-1] ** 0.5 if len(shape) > 2 else 1)


def distance(got, wanted):
    return float((got - wanted).norm() / wanted.norm())


def swiglu(product):
    gate, up = product.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


def layer(x, up, down, ids, weights):
    total = torch.zeros(x.shape, dtype=torch.float64, device="cuda")
    for expert in range(len(up)):
        token, slot = torch.where(ids == expert)
        hidden = swiglu(x[token].double() @ up[expert].double().T)
        total.index_add_(0, token, hidden @ down[expert].double().T * weights[token, slot, None])
    return total


def test_a_gate_reads_a_fused_weight_as_it_lies():
    x, weight = random(70, 256), random(2 * 200, 256) / 16
    h = function("70x200x256 dtype=bf16 gate=halves activation=silu")(x, weight.T)
    assert distance(h, swiglu(x.double() @ weight.double().T)) < BF16_ERROR


def test_a_gate_packs_quantised_halves():
    f, x = function("8x192x256 a_dtype=bf16 b_dtype=s4 group_size=128 gate=halves activation=silu"), random(8, 256)
    values = torch.randint(-8, 8, (256, 384), dtype=torch.int8, device="cuda")
    scales = 2.0 ** torch.randint(-7, -4, (2, 384), device="cuda").bfloat16()
    wanted = swiglu(x.double() @ (values.double() * scales.double().repeat_interleave(128, 0)))
    assert distance(f(x, f.pack(values, scales=scales)), wanted) < BF16_ERROR


@pytest.mark.parametrize("pin", ["mma", "*"])
def test_rows_past_the_last_offset_are_not_written(pin):
    a, w, out = random(100, 64), random(4, 72, 64), torch.full((100, 72), 7.0, dtype=torch.bfloat16, device="cuda")
    ends = torch.tensor([30, 30, 31, 90], dtype=torch.int32, device="cuda")
    function(f"100x72x64 dtype=bf16 groups=4 pin={pin}")(a, w.mT, offsets=ends, out=out)
    groups = torch.tensor([0] * 30 + [2] + [3] * 59, device="cuda")
    assert distance(out[:90], torch.einsum("mk,mnk->mn", a[:90].double(), w[groups].double())) < BF16_ERROR
    assert (out[90:] == 7).all()


@pytest.mark.parametrize("m", [1, 300])
def test_one_graph_of_the_qwen3_layer_serves_any_routing(m):
    experts, x, up, down = function(QWEN3), random(m, 2048), random(128, 1536, 2048), random(128, 2048, 768)
    ids = torch.zeros((m, 8), dtype=torch.int64, device="cuda")
    weights = torch.rand((m, 8), device="cuda").bfloat16()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = experts(x, up.mT, down=down.mT, ids=ids, weights=weights)

    spread = torch.rand((m, 128), device="cuda").topk(8).indices
    elsewhere = torch.tensor([-1, 128, 5, 5, 127, 1 << 32, 0, -(1 << 40)], device="cuda").expand(m, 8)
    for routing in (spread, torch.full_like(ids, 127), elsewhere):
        ids.copy_(routing)
        graph.replay()
        assert distance(y, layer(x, up, down, ids, weights)) < BF16_ERROR
    ids.fill_(-1)
    graph.replay()
    assert (y == 0).all()


def test_a_layer_compiles_into_one_graph():
    from gemmsmith.torch import Operator

    experts = Operator(function("16x64x128 dtype=bf16 groups=8 top_k=2 gate=halves activation=silu"))
    x, up, down = random(16, 128), random(8, 128, 128), random(8, 128, 64)
    weights, ids = torch.rand((16, 8), device="cuda").topk(2)
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    y = compiled(x, up.mT, down=down.mT, ids=ids, weights=weights)
    assert distance(y, layer(x, up, down, ids, weights)) < BF16_ERROR


def test_a_c_program_runs_the_qwen3_layer(tmp_path):
    write_folder(bundle_files({"experts": entries(QWEN3)}), tmp_path)
    sources = [Path(__file__).with_name("experts.c"), tmp_path / "gemmsmith.c"]
    subprocess.check_call(["cc", "-O2", f"-I{tmp_path}", *sources, "-o", tmp_path / "run", "-lm", "-ldl", "-lpthread"])
    assert float(subprocess.check_output(tmp_path / "run", timeout=60)) < BF16_ERROR


@pytest.mark.parametrize("pin", ["mma", "*"])
def test_the_last_of_more_than_2_to_the_32_weights_are_reached(pin):
    if torch.cuda.mem_get_info()[0] < 16 << 30:
        pytest.skip("needs 16 GiB")
    a, w = random(20, 7168), torch.empty((256, 4096, 7168), dtype=torch.bfloat16, device="cuda")
    w[-1] = random(4096, 7168)
    ends = torch.tensor([0] * 255 + [20], dtype=torch.int32, device="cuda")
    d = function(f"20x4096x7168 dtype=bf16 groups=256 pin={pin}")(a, w.mT, offsets=ends)
    assert distance(d, a.double() @ w[-1].double().T) < BF16_ERROR
