"""`--for torch` gives the functions that `tune` and `from_pretrained` ask for, and no others."""

# ruff: noqa: F811 (tests take the fixtures that are imported)

import io
import json
import resource
import runpy
import sys
from contextlib import redirect_stdout
from dataclasses import replace

import pytest

torch = pytest.importorskip("torch", reason="needs PyTorch, an optional extra")
pytest.importorskip("transformers", reason="needs transformers, an optional extra")

from model_configs import BLOCK_FP8, LLAMA, imported, options  # noqa: E402
from quantised_checkpoints import CASES, check_logits, edit_tensors, nvfp4, write  # noqa: E402
from quantised_fixtures import NARROW, gpu  # noqa: E402, F401
from quantised_gpu import function_for  # noqa: E402
from tiny_models import CONFIGS, tiny  # noqa: E402

from gemmsmith import InvalidInput  # noqa: E402
from gemmsmith.models.sources import builder_process  # noqa: E402
from gemmsmith.service.cli.imports import ModelOptions  # noqa: E402
from gemmsmith.service.cli.lock_options import given_source, read_with_options  # noqa: E402
from gemmsmith.service.client.lock import Source  # noqa: E402
from gemmsmith.service.imports.files import read_path  # noqa: E402
from gemmsmith.torch import from_pretrained  # noqa: E402
from gemmsmith.torch.placement import wanted  # noqa: E402

SMALL = LLAMA | {"num_hidden_layers": 1}


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    """Another would import PyTorch again."""

    def ask(module, question):
        monkeypatch.setattr(sys, "stdin", io.StringIO(question))
        with redirect_stdout(io.StringIO()) as printed:
            runpy.run_module(module, run_name="__main__")
        return printed.getvalue()

    monkeypatch.setattr(builder_process, "_ask", ask)
    monkeypatch.setattr(resource, "setrlimit", lambda *_: None)


def for_torch(path, **given):
    return [spec.workloads[0] for spec in read_path(path, options(engine="torch", **given)).specs]


def identities(workloads):
    return {w.function_id for w in workloads}


@pytest.mark.parametrize("family", ["llama", "qwen2", "phi3", "gpt2", "bert", "t5", "qwen3_moe", "gpt_oss"])
def test_a_config_gives_what_tune_asks_for(tmp_path, family):
    (model := tiny(family, torch.float16)).save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)  # which keeps T5's wo in f32
    assert identities(for_torch(tmp_path / "config.json")) == identities(site.workload for site in wanted(loaded))


@pytest.mark.parametrize(
    "case",
    [
        *(CASES[name] for name in ("awq", "fp8_tensor", "experts_gptq", "experts_fp8_block", "experts_gpt_oss")),
        replace(CASES["gptq"], family="gpt2", layers=r".*\.c_\w+", sizes=NARROW),
        replace(CASES["w4a16"], family="falcon", layers=r".*(query_key_value|dense\w*)", sizes=NARROW),
    ],
    ids=lambda case: f"{case.family} {case.config['quant_method']}",
)
def test_a_quantised_checkpoint_or_its_config_gives_what_from_pretrained_asks_for(gpu, tmp_path, monkeypatch, case):
    monkeypatch.setitem(CONFIGS, "falcon", {})
    write(case, tmp_path)
    from_pretrained(tmp_path, m=8)
    assert identities(for_torch(tmp_path)) == identities(for_torch(tmp_path / "config.json")) == identities(gpu.tuned)


@pytest.mark.parametrize(
    "case",
    [
        CASES["experts_nvfp4_modelopt"],  # whose headers alone show that only the experts are quantised
        CASES["experts_int8"],
        CASES["gptq_act_order"],
        CASES["nvfp4"],
        replace(CASES["nvfp4"], write=lambda n, k: nvfp4(n, k, shared=False)),  # which cannot be fused
    ],
)
def test_such_a_bundle_serves_the_checkpoint_whatever_its_weights(gpu, tmp_path, case):
    stock, workloads = write(case, tmp_path), for_torch(tmp_path)
    check_logits(from_pretrained(tmp_path, bundle={w.default_name: function_for(w) for w in workloads}), stock, case)
    from_pretrained(tmp_path, m=8)
    exact = "experts" in case.layers  # the others have functions for layers that are fused, and for those that are not
    assert identities(gpu.tuned) == identities(workloads) if exact else identities(gpu.tuned) < identities(workloads)


def test_such_a_bundle_serves_awq_that_scales_an_activation(gpu, tmp_path):
    case = replace(CASES["awq"], family="gpt_neox", layers=r".*dense\w*", sizes=NARROW)
    stock, scales = write(case, tmp_path), {"gpt_neox.layers.0.mlp.act.scales": torch.ones(128).half()}
    edit_tensors(tmp_path, lambda tensors: tensors.update(scales))
    bundle = {w.default_name: function_for(w) for w in for_torch(tmp_path)}
    check_logits(from_pretrained(tmp_path, bundle=bundle), stock, case)


def test_functions_are_named_for_their_layers_and_what_stays_pytorchs_is_listed():
    found = imported(SMALL | {"model_type": "mixtral"}, engine="torch", batch_invariant=True)
    assert [spec.name for spec in found.specs] == ["qkv", "out", "experts", "head"]
    assert all(spec.workloads[0].batch_invariant for spec in found.specs)
    assert found.reasons == ["router: MixtralTopKRouter multiplies in its own code"]
    workloads = {spec.name: spec.workloads[0] for spec in imported(SMALL, engine="torch", dtype="tf32").specs}
    assert {w.a_dtype for w in workloads.values()} == {"tf32"}
    assert (workloads["qkv"].widths, workloads["gate_up"].activation) == ("512,256,256", "silu")
    specs = imported(SMALL | {"quantization_config": BLOCK_FP8}, engine="torch").specs
    assert [spec.name for spec in specs] == ["qkv", "out", "gate_up", "down", "spare_gate_up", "head"]


@pytest.mark.parametrize(
    ("changes", "given", "message"),
    [
        ({}, {"engine": "jax"}, "for: should be torch"),
        ({}, {"fuse": True}, "fuse: does not go with --for torch"),
        ({}, {"tp": 2}, "tp: .* one GPU"),
        ({}, {"b_dtype": "e4m3"}, "b_dtype: .* takes --m, --dtype and --batch-invariant"),
        ({}, {"dtype": "e4m3"}, "dtype: should be the type that the model is loaded in"),
        ({"quantization_config": BLOCK_FP8}, {"dtype": "f32"}, "dtype: should be f16 or bf16"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, {}, "bitsandbytes LLM.int8, which no kernel takes"),
        ({"model_type": ""}, {}, "cannot build the model"),
    ],
)
def test_what_gemmsmith_torch_would_not_ask_for_is_refused(changes, given, message):
    with pytest.raises(InvalidInput, match=message):
        imported(SMALL | changes, **{"engine": "torch"} | given)


@pytest.mark.parametrize("store_settings", ["sqlite"], indirect=True)
def test_the_api_takes_the_engine(api):
    answer = api.http.post("/v1/imports?m=8&for=torch", content=json.dumps(SMALL)).json()
    assert answer["workloads"][0].items() >= {"name": "qkv", "widths": "512,256,256"}.items()
    refusal = api.http.post("/v1/imports?for=torch", content="m,n,k\n8,8,8")
    assert refusal.is_client_error and "applies only to a model" in refusal.text


def test_a_lock_remembers_the_engine(tmp_path):
    (config := tmp_path / "config.json").write_text(json.dumps(SMALL))
    targets = [str(config)]
    specs, source = read_with_options(targets, given_source(targets, {"m": "8"}, ModelOptions(engine="torch")), None)
    saved = source.model_dump_json(exclude_defaults=True)
    assert (json.loads(saved)["for"], str(source)) == ("torch", "--m 8 --for torch")
    again = given_source(targets, {}, ModelOptions())
    assert read_with_options(targets, again, Source.model_validate_json(saved)) == (specs, source)


@pytest.mark.parametrize("family", ["deepseek_v4", "nemotron_h", "llama4_text"])
def test_every_way_of_importing_gives_the_experts_that_tune_asks_for(tmp_path, family):
    (model := tiny(family, torch.float16)).save_pretrained(tmp_path)
    (expected,) = identities(site.workload for site in wanted(model) if site.workload.top_k)
    for path, given in [(tmp_path, {"engine": "torch"}), (tmp_path, {}), (tmp_path / "config.json", {})]:
        specs = read_path(path, options(**given or {"experts": True})).specs
        assert [spec.workloads[0].function_id for spec in specs if spec.workloads[0].top_k] == [expected]
