"""All that a program could use in a release is still there. Only what is optional may be added."""

import pickle

import numpy as np
import pytest
import surface

import gemmsmith
from gemmsmith.intrins.arch import ARCHS
from gemmsmith.tuner.space.draft import draft
from gemmsmith.tuner.workload.fields import Workload
from gemmsmith.tuner.workload.packing import packing_of

PROSE = {"title", "description", "summary", "examples", "info", "tags"}


def test_workloads_keep_their_identities(release):
    for row in release.json("identities"):
        w = Workload.parse(row["fields"])
        assert (w.id, w.function_id, w.default_name) == (row["id"], row["function_id"], row["name"]), row["fields"]
        if "packs" in row:
            assert [packing.format for part in w.parts if (packing := packing_of(part))] == row["packs"]


def test_packed_operands_keep_their_formats_and_sizes(release):
    """tests/gpu/test_release.py checks their bytes."""
    functions = gemmsmith.load(release.bundle)
    for path in (release.folder / "packed").iterdir():
        (name, operand), saved = path.stem.split("."), np.load(path)
        workload = Workload.parse(functions[name].dispatch[0]["manifest"]["workload"])
        pack, pack_format = draft(workload, ARCHS["sm_90"]).manifest.packs[operand]
        assert (pack_format, pack.bytes(1)) == (str(saved["pack_format"]), saved["data"].size)


def test_pickled_operands_still_open(release):
    weights, packed = pickle.loads((release.folder / "operands.pickle").read_bytes())
    today = gemmsmith.quantise(np.arange(64.0).reshape(32, 2), group_size=32)
    assert np.array_equal(weights.dequantise(), today.dequantise())
    assert isinstance(packed, gemmsmith.Packed)
    assert (packed.data.tolist(), packed.pack_format, packed.shape) == ([0, 1, 2, 3], "sparse1-f16-b-k2-n1", (2, 1))


def test_commands_keep_their_options(release):
    today = surface.commands()
    for command, options in release.json("commands").items():
        for name, option in options.items():
            kept = today[command].pop(name)
            assert kept["required"] <= option["required"] and kept["many"] >= option["many"], (command, name)
            assert all(kept[key] == option[key] for key in ("flag", "default", "variable")), (command, name)
        assert not any(added["required"] for added in today[command].values()), command


@pytest.mark.parametrize("module", ["gemmsmith", "gemmsmith.torch"])
def test_python_keeps_its_signatures(release, module):
    if module == "gemmsmith.torch":
        pytest.importorskip("torch", reason="needs PyTorch, an optional extra")
    today = surface.signatures(module)
    for name, parameters in release.json("signatures")[module].items():
        assert name in today
        for place, parameter in enumerate(parameters or ()):
            by_name = parameter["kind"] in ("KEYWORD_ONLY", "VAR_KEYWORD")
            assert parameter in (today[name] if by_name else today[name][place : place + 1]), name
        added = [parameter for parameter in today[name] or () if parameter not in (parameters or ())]
        assert all(parameter["default"] or parameter["kind"].startswith("VAR_") for parameter in added), name


def test_the_helpers_for_weights_serve_the_python_caller(release):
    release.caller.prepare_weights()


def losses(today, old, path=""):
    """Where an OpenAPI document no longer says what the old one did. Keys and members of lists may be added."""
    if isinstance(old, dict) and isinstance(today, dict):
        for key in old.keys() - (set() if path.endswith("properties") else PROSE):
            yield from losses(today[key], old[key], f"{path}/{key}") if key in today else [f"{path}/{key}"]
    elif isinstance(old, list) and isinstance(today, list):
        yield from (f"{path}: {item}" for item in old if all(any(losses(other, item)) for other in today))
    elif today != old:
        yield f"{path}: {old}"


def demands(document):
    """The parameters and the fields of bodies that a request must have."""
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            body = operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema", {})
            body = document["components"]["schemas"].get(body.get("$ref", "").rpartition("/")[2], body)
            parameters = {
                parameter["name"] for parameter in operation.get("parameters", ()) if parameter.get("required")
            }
            yield (method, path), parameters | set(body.get("required", ()))


@pytest.mark.parametrize("store_settings", ["sqlite"], indirect=True)
def test_the_rest_api_keeps_its_routes_and_fields(release, api):
    today, old = api.http.get("/openapi.json").json(), release.json("openapi")
    assert list(losses(today, old)) == []
    demanded = dict(demands(today))
    assert [route for route, names in demands(old) if demanded[route] - names] == []
