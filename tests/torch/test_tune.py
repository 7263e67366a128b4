"""`tune`, from a model to its report: through a real store and real workers, with a stand-in for the GPU."""

import copy
import re
import subprocess
import sys
from functools import partial
from types import ModuleType

import pytest
from dashboard_store import text
from in_process import serving
from stand_in import stand_in_gpu, stand_in_tuner

import gemmsmith
from gemmsmith import GemmsmithError, InvalidInput
from gemmsmith.service.store.settings import Settings

torch = pytest.importorskip("torch", reason="needs PyTorch, an optional extra")

from computing_gpu import function_for  # noqa: E402
from torch import nn  # noqa: E402

from gemmsmith.torch import swap, tune, tuning_client  # noqa: E402


def mlp():
    return nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU()).bfloat16()


def test_a_script_with_no_main_guard_tunes_once_and_keeps_a_bundle(tmp_path, monkeypatch, capsys):
    script = ModuleType("__main__")
    script.__file__ = str(tmp_path / "script.py")
    (tmp_path / "script.py").write_text("raise SystemExit('the script was run again')")
    monkeypatch.setitem(sys.modules, "__main__", script)
    monkeypatch.setenv("GEMMSMITH_DATA_DIR", str(tmp_path / "store"))
    monkeypatch.setattr(tuning_client, "usable_gpus", lambda: [stand_in_gpu()])
    monkeypatch.setattr(
        tuning_client, "subprocess_workers", partial(tuning_client.subprocess_workers, make_tuner=stand_in_tuner)
    )
    model = mlp()
    report = tune(model, m=1, trials=1, out=tmp_path / "kernels")
    assert report.covered == 1
    printed = capsys.readouterr()
    assert printed.out == f"{report}\n"
    with serving(Settings.of(tmp_path / "store")) as api:
        page = text(api.http.get(re.search(r"/models/\w+", printed.err)[0]))
        assert re.search(r"Sequential 2 layers in 1 job .* ▲ 1.10× .* 0 \+ gelu 1 × 64 × 64 .* 2 \+ gelu", page)
        assert "0 + gelu M × 64 × 64" in text(api.http.get("/functions"))
    assert swap(deployed := mlp(), gemmsmith.load(tmp_path / "kernels")) == report.outcomes
    assert type(deployed) is type(model) is not nn.Sequential

    monkeypatch.setattr(tuning_client, "subprocess_workers", lambda *_: pytest.fail("the store has everything"))
    assert tune(model, m=1) == report


def test_the_report_accounts_for_every_matrix(monkeypatch):
    def obtain(specs, *_, **__):
        fused, lost, failed = (spec.workloads[0] for spec in specs)
        functions = function_for(fused, [(1, 16, 1.3), (17, 32, 1.1), (33, 64, 1.2), (65, 200, 0.5)])
        return {"a": functions, "b": function_for(lost, [(1, 200, 0.9)])}, {failed.default_name: "tuning failed"}

    monkeypatch.setattr(tuning_client, "obtain", obtain)
    others = nn.Linear(64, 32), nn.Linear(32, 32), nn.Conv1d(32, 32, 5), nn.Embedding(9, 9), nn.LayerNorm(8)
    assert str(tune(mlp().extend(nn.Sequential(*others)), m="1..200")).splitlines() == [
        "gemmsmith covers 50.0% of the 16,384 weights that the model multiplies by.",
        "  layers                  N × K    format  weights  M = 1..16  M = 17..128  M = 129..200",
        "  2 × 0 + gelu, 2 + gelu  64 × 64  bf16    50.0%    1.30×      1.10–1.20×*  PyTorch",
        "Speedups are over tuned cuBLASLt doing the same fused work. * PyTorch keeps some M there.",
        "2 × 0 + gelu, 2 + gelu: not raced against the stock module, because the model is not on a GPU",
        "Left alone, 12.5%: 1 × 4: cuBLASLt was faster in every span",
        "Left alone, 6.2%: 1 × 5: tuning failed",
        "Left alone, 31.2%: 1 × 6: gemmsmith has no kernels for a Conv1d",
    ]


class Lora(nn.Module):
    """With the names by which PEFT's layers are known."""

    adapter_layer_names = ("lora_A", "lora_B", "lora_embedding_A")

    def __init__(self):
        super().__init__()
        self.base_layer = nn.Linear(64, 32)
        self.lora_A, self.lora_B = (nn.ModuleDict({"default": nn.Linear(*sizes)}) for sizes in ((64, 8), (8, 32)))


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_an_adapters_gemms_are_tuned_only_for_batch_invariance(monkeypatch, batch_invariant):
    def obtain(specs, *_, **__):
        tuned.extend((spec.workloads[0].n, spec.workloads[0].k) for spec in specs)
        return {spec.name: function_for(spec.workloads[0], [(1, 16, 1.3)]) for spec in specs}, {}

    monkeypatch.setattr(tuning_client, "obtain", obtain)
    tuned = []
    report = tune(Lora().bfloat16(), m=1, batch_invariant=batch_invariant)
    assert tuned == [(32, 64), *[(8, 64), (32, 8)] * batch_invariant]
    assert [outcome.swapped for outcome in report.outcomes] == [True, batch_invariant, batch_invariant]
    assert ("small GEMMs are left to PyTorch" in str(report)) != batch_invariant


def test_the_page_counts_a_layer_of_every_block_and_names_what_is_left_out(monkeypatch):
    asked = {}

    def obtain(specs, *_, model, **__):
        asked.update(functions={spec.name for spec in specs}, model=model)
        return {}, {}

    monkeypatch.setattr(tuning_client, "obtain", obtain)
    blocks = nn.ModuleList(nn.ModuleDict({"up": nn.Linear(64, width)}) for width in (32, 32, 16))
    tune(nn.ModuleDict({"blocks": blocks, "odd": type("Odd", (nn.Linear,), {})(8, 8)}).half(), batch_invariant=True)
    assert [(layer.name, layer.calls) for layer in asked["model"].layers] == [("up", 2), ("up (2)", 1)]
    assert {layer.function for layer in asked["model"].layers} == asked["functions"]
    assert [reason.split()[:2] for reason in asked["model"].left_out] == [["odd:", "Odd"]]


def test_what_cannot_be_tuned_is_refused_before_the_model_changes(monkeypatch, tmp_path):
    monkeypatch.setattr(tuning_client, "usable_gpus", list)
    monkeypatch.delenv("GEMMSMITH_SERVER", raising=False)
    model = mlp()
    before = repr(copy.deepcopy(model))
    with pytest.raises(InvalidInput, match=r"^m: "):
        tune(model, m="8..1")
    with pytest.raises(InvalidInput, match=r"^model: should be a torch.nn.Module, not str"):
        tune("gpt2")
    with pytest.raises(InvalidInput, match=r"^server: "):
        tune(model, server="nowhere")
    with pytest.raises(InvalidInput, match=r"^out: the model has no layer"):
        tune(nn.ReLU(), out=tmp_path)
    with pytest.raises(GemmsmithError, match="needs an NVIDIA GPU"):
        tune(model)
    assert repr(model) == before


def test_swapping_loads_no_service_no_compiler_and_no_transformers():
    program = """
import sys, torch, gemmsmith.torch
gemmsmith.torch.swap(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU()), {})
print(sorted({"gemmsmith.service", "gemmsmith.tuner.codegen", "transformers", "torch._dynamo"} & sys.modules.keys()))
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "[]\n"
