"""The backend of torch.compile, with real kernels, Inductor's Triton code and CUDA graphs."""

import copy
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import pytest

from gemmsmith import Function
from gemmsmith.intrins.arch import ARCHS
from gemmsmith.tuner.manifest.kernel import Entry
from gemmsmith.tuner.runtime import driver
from gemmsmith.tuner.space.draft import draft

torch = pytest.importorskip("torch", reason="needs PyTorch, an optional extra")
transformers = pytest.importorskip("transformers", reason="needs transformers, an optional extra")

from quantised_checkpoints import CASES, check_logits, write  # noqa: E402
from tiny_models import distance, logits, tiny, with_random_norms  # noqa: E402
from torch.nn import functional  # noqa: E402

from gemmsmith.torch import from_pretrained, tuning_client  # noqa: E402
from gemmsmith.torch.backend import race  # noqa: E402
from gemmsmith.torch.backend.compiler import compile_graph  # noqa: E402

pytestmark = pytest.mark.gpu

SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128, "num_hidden_layers": 1}


@cache
def drafted(spec):
    """With a kernel for the least M, and one for the greatest."""
    ends = dict.fromkeys((spec.workloads[0], spec.workloads[-1]))
    *first, last = (draft(w, ARCHS[driver.gpu(0).arch]) for w in ends)
    return Function(spec.name, [*(Entry(kernel, 64) for kernel in first), Entry(last, last.manifest.max_m)])


def drafts(specs, *_, **__):
    with ThreadPoolExecutor() as threads:
        return {function.name: function for function in threads.map(drafted, specs)}, {}


@pytest.fixture(autouse=True)
def fresh(monkeypatch, tmp_path):
    monkeypatch.setenv("GEMMSMITH_DATA_DIR", str(tmp_path))
    torch.compiler.reset()
    with torch.no_grad():
        yield


@pytest.fixture
def all_fused(monkeypatch, capsys):
    """Every fusion is a draft, and is kept if it agrees. Calling this checks that each did."""

    def check():
        report = capsys.readouterr().out
        assert "covers 100%" in report and "Not fused" not in report, report

    monkeypatch.setattr(tuning_client, "obtain", drafts)
    monkeypatch.setattr(race, "speedup", lambda *_: 2)
    return check


def qwen3():
    return with_random_norms(tiny("qwen3", torch.bfloat16, "cuda", **SIZES))


def test_one_graph_gives_a_models_logits_at_any_shape(all_fused):
    model = qwen3()
    compiled, wide = torch.compile(model, backend=compile_graph, dynamic=True), copy.deepcopy(model).float()
    for shape in ((3, 7), (5, 131)):
        expected = logits(wide, *shape)
        assert distance(logits(compiled, *shape), expected) < 1.5 * distance(logits(model, *shape), expected)
    all_fused()


def test_generate_replays_cuda_graphs_over_a_static_cache(all_fused):
    model, ids = qwen3(), torch.tensor([[5, 9, 4], [7, 3, 8]], device="cuda")
    generate = partial(model.generate, ids, max_new_tokens=6, output_logits=True, return_dict_in_generate=True)
    found = generate(cache_implementation="static", compile_config=transformers.CompileConfig(backend=compile_graph))
    expected = model.float()(found.sequences, attention_mask=torch.ones_like(found.sequences)).logits[:, 2:-1]
    assert distance(torch.stack(found.logits, 1), expected) < 0.05
    all_fused()


def test_a_block_fp8_model_quantises_in_its_gemms(all_fused, tmp_path, capsys):
    stock, model = write(CASES["fp8_block"], tmp_path), from_pretrained(tmp_path, m=16)
    capsys.readouterr()
    check_logits(torch.compile(model, backend=compile_graph), stock, CASES["fp8_block"])
    all_fused()


def block(x, residual, gate, weight, bias):
    return functional.layer_norm(residual + gate * functional.linear(x, weight, bias), bias.shape)


def operands(m):
    shapes = (2, m, 256), (2, m, 512), (2, 1, 512), (512, 256), (512,)
    return [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes]


def test_a_race_runs_in_the_middle_of_a_compilation_and_is_recorded(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(tuning_client, "obtain", drafts)
    inputs = operands(100)
    assert distance(torch.compile(block, backend=compile_graph)(*inputs), block(*inputs)) < 0.01
    assert "× at M = 200" in capsys.readouterr().out
    assert list(tmp_path.glob("compile-races/*.json"))


def test_it_tunes_what_the_store_lacks_and_keeps_a_bundle(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(race, "speedup", lambda *_: 2)
    inputs, folder = operands(4), tmp_path / "kernels"
    for options in ({"trials": 2, "out": folder}, {"bundle": folder}):
        assert distance(torch.compile(block, backend=compile_graph, options=options)(*inputs), block(*inputs)) < 0.01
        assert "covers 100%" in capsys.readouterr().out
