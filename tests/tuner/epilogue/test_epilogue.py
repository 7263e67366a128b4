"""What is derived from an epilogue's graph, as far as it can be checked with no GPU."""

import math
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import environment

import gemmsmith
from gemmsmith.tuner.epilogue.cublaslt import cublaslt_epilogue
from gemmsmith.tuner.epilogue.functions import ACTIVATIONS
from gemmsmith.tuner.epilogue.pytorch import activated
from gemmsmith.tuner.workload.arguments import arrays_of
from gemmsmith.tuner.workload.fields import Workload

TRUE = {
    "none": lambda x: x,
    "relu": lambda x: max(x, 0),
    "gelu": lambda x: x / 2 * math.erfc(-x / math.sqrt(2)),
    "gelu_tanh": lambda x: x / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "silu": lambda x: x / (1 + math.exp(-x)),
}
TRUE_GATED = {name: lambda gate, up, true=true: true(gate) * up for name, true in TRUE.items()}
TRUE_GATED["swiglu_oai"] = lambda g, up: (min(max(up, -7), 7) + 1) * min(g, 7) / (1 + math.exp(-1.702 * min(g, 7)))

NEW_ACTIVATION = """
from gemmsmith.tuner.epilogue.graph import Load

@activation
def gained_relu(x):
    return relu(x) * Load(Tensor("gain", ("member", "m")))
"""
USE_IT = """
from gemmsmith.intrins.arch import ARCHS
from gemmsmith.tuner.bundle.files import bundle_files
from gemmsmith.tuner.codegen.compiler import compile_source
from gemmsmith.tuner.manifest.kernel import Entry
from gemmsmith.tuner.measure.sources import comparison_source
from gemmsmith.tuner.runtime.signature import call_signature
from gemmsmith.tuner.space.draft import draft
from gemmsmith.tuner.workload.fields import Workload

w = Workload.parse({"m": 5, "n": 64, "k": 64, "batch": 3, "activation": "gained_relu"})
kernel = draft(w, ARCHS["sm_80"])
compile_source(comparison_source(w.epilogue_graph), ARCHS["sm_80"])
assert "tensor0" in {word.buffer for word in kernel.manifest.launches[0].words}
assert b'.name = "gain"' in bundle_files({"f": [Entry(kernel, 5)]})["gemmsmith.c"]
print(call_signature(w, 7, {})["gain"].shape)
"""


def workload(**fields):
    return Workload.parse({"m": 16, "n": 32, "k": 128} | fields)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_in_pytorch_gives_its_formula(name):
    torch = pytest.importorskip("torch", reason="needs PyTorch, an optional extra")
    gates, ups = [-9.0, -0.5, 0.25, 8.0], [9.0, -8.0, 2.0, 0.5]
    expected = torch.tensor(list(map(TRUE_GATED[name], gates, ups)), dtype=torch.float64)
    halves = torch.tensor(gates + ups, dtype=torch.float64)
    torch.testing.assert_close(activated(halves, "halves", name), expected)
    torch.testing.assert_close(activated(halves.view(2, 4).T.flatten(), "interleaved", name), expected)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "DEFAULT"),
        ({"dtype": "s8", "add_c": True}, "DEFAULT"),
        ({"dtype": "e4m3", "scale": "row", "bias": True, "add_c": True}, "BIAS"),
        ({"dtype": "e4m3", "scale": "tensor", "activation": "relu"}, "RELU"),
        ({"bias": True, "activation": "gelu_tanh"}, "GELU_BIAS"),
        ({"activation": "gelu"}, None),
        ({"activation": "silu", "bias": True}, None),
        ({"gate": "halves"}, None),
        ({"gate": "interleaved", "activation": "relu"}, None),
    ],
)
def test_cublaslt_is_given_only_an_epilogue_that_it_has(fields, expected):
    assert cublaslt_epilogue(workload(**fields).epilogue_graph) == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"bias": True, "add_c": True}, {"c", "bias"}),
        ({"dtype": "s8", "scale": "row", "gate": "halves"}, {"a_scale", "b_scale"}),
        ({"b_dtype": "e4m3", "scale": "tensor"}, {"b_scale"}),
    ],
)
def test_a_graph_reads_the_arrays_that_a_call_takes(fields, expected):
    w = workload(**fields)
    assert {tensor.name for tensor in w.epilogue_graph.inputs} == arrays_of(w).keys() - {"a", "b", "d"} == expected


def test_one_new_function_gives_an_activation_with_an_input_for_each_row(tmp_path):
    package = tmp_path / "gemmsmith"
    shutil.copytree(Path(gemmsmith.__file__).parent, package)
    with (package / "tuner" / "epilogue" / "functions.py").open("a") as file:
        file.write(NEW_ACTIVATION)
    variables = environment(PYTHONPATH=str(tmp_path))
    result = subprocess.run([sys.executable, "-c", USE_IT], capture_output=True, text=True, env=variables)
    assert result.stdout == "(3, 7)\n", result.stderr
