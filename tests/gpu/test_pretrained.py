"""`from_pretrained` on real kernels: tiny checkpoints of every format, against their dequantised models."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest

from gemmsmith import Function, load
from gemmsmith.intrins.arch import ARCHS
from gemmsmith.tuner.manifest.kernel import Entry
from gemmsmith.tuner.runtime import driver
from gemmsmith.tuner.space.draft import draft

torch = pytest.importorskip("torch", reason="needs PyTorch, an optional extra")
pytest.importorskip("transformers", reason="needs transformers, an optional extra")

from quantised_checkpoints import CASES, check_logits, check_weights, write  # noqa: E402
from tiny_models import distance, gradients, logits, with_lora  # noqa: E402

from gemmsmith.torch import from_pretrained  # noqa: E402

pytestmark = pytest.mark.gpu

TUNED = ("gptq", "fp8_block")
_drafts = {}


@pytest.fixture
def drafted(monkeypatch, tmp_path):
    """Loads a case with the cost model's kernels, in place of a search."""

    def function(spec):
        if spec.name not in _drafts:
            kernel = draft(spec.workloads[0], ARCHS[driver.gpu(0).arch])
            _drafts[spec.name] = Function(spec.name, [Entry(kernel, kernel.manifest.max_m)])
        return spec.name, _drafts[spec.name]

    def obtain(specs, *_, **__):
        with ThreadPoolExecutor() as pool:
            return dict(pool.map(function, specs)), {}

    def loaded(name):
        stock = write(CASES[name], tmp_path)
        return from_pretrained(tmp_path, m=16), stock

    monkeypatch.setattr("gemmsmith.torch.tuning_client.obtain", obtain)
    return loaded


@pytest.mark.parametrize("name", [TUNED[0], *(name for name in CASES if name not in TUNED), TUNED[1]])
def test_a_checkpoint_gives_the_logits_of_its_dequantised_model(name, tmp_path, monkeypatch, request):
    """The two that are searched lie apart, so that parallel workers share them out."""
    if name in TUNED:
        monkeypatch.setenv("GEMMSMITH_DATA_DIR", str(tmp_path / "store"))
        stock = write(CASES[name], tmp_path)
        model = from_pretrained(tmp_path, m=8, trials=2, out=tmp_path / "kernels")
        again = from_pretrained(tmp_path, bundle=load(tmp_path / "kernels"))
        assert torch.equal(logits(again, 1, 8), logits(model, 1, 8)), "the bundle gives other logits than its tuning"
    else:
        model, stock = request.getfixturevalue("drafted")(name)
    check_weights(model, stock)
    check_logits(model, stock, CASES[name], ((1, 4), (2, 5), (9, 31)))


@pytest.mark.parametrize("name", ["gptq_act_order", "fp8_block", "nvfp4"])
def test_lora_gives_the_logits_and_gradients_of_the_dequantised_model(drafted, caplog, name):
    """Gate and up run on a second function, which reads the weights that were packed for the first."""
    pytest.importorskip("peft", reason="needs PEFT")
    model, stock = map(with_lora, drafted(name))
    with torch.no_grad():
        check_logits(model, stock, CASES[name], ((1, 4), (9, 31)))
    assert "dequantised" not in caplog.text
    assert distance(gradients(model).cpu(), gradients(stock)) < CASES[name].rounding


@pytest.mark.usefixtures("drafted")
def test_a_checkpoint_is_quantised_as_it_is_loaded(tmp_path):
    case = CASES["experts_fp8_block"]
    stock = write(case, tmp_path)
    model = from_pretrained(tmp_path / "dequantised", m=16, quantization_config={"quant_method": "fp8"})
    assert model.model.layers[0].mlp.experts.fields["b_dtype"] == "e4m3"
    check_logits(model, stock, case)


def test_a_graph_replays_a_block_on_new_inputs(drafted):
    block = drafted("experts_fp8_block")[0].model.layers[0]
    x = torch.randn(2, 5, 256, dtype=torch.bfloat16, device="cuda")

    def run():
        return block.mlp(block.self_attn.o_proj(x))

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = run()
    x.normal_()
    graph.replay()
    assert torch.equal(y, run()), "the replay differs from an eager call"


def test_a_compiled_model_is_one_graph(drafted):
    model, _ = drafted("w4a16")
    mlp, x = model.model.layers[0].mlp, torch.randn(3, 7, 256, dtype=torch.bfloat16, device="cuda")
    compiled = torch.compile(mlp, fullgraph=True, dynamic=True)
    for rows in (x, x[1:, :4]):
        assert torch.equal(compiled(rows), mlp(rows)), "Inductor's code gives another result"
    expected = logits(model)
    model.compile(fullgraph=True, backend="eager")
    assert distance(logits(model), expected) < 1e-3, "the traced model gives other logits"


@pytest.mark.parametrize("name", ["experts_gpt_oss", "experts_gptq"])
def test_a_copy_runs_on_the_cpu_and_comes_back(drafted, name):
    model, stock = drafted(name)
    twin = copy.deepcopy(model).cpu()
    check_logits(twin, stock, CASES[name])
    assert torch.equal(logits(twin.cuda()), logits(model)), "the copy that came back gives other logits"
