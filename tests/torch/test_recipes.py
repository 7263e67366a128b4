"""The documented recipes, traced, on a mock GPU. tests/tuner/runtime/test_epilogue_calls.py calls every one."""

import pytest

torch = pytest.importorskip("torch", reason="needs PyTorch, an optional extra")

from computing_gpu import ComputingGpu, function_for  # noqa: E402
from recipes import RECIPES, arguments_for, check  # noqa: E402

from gemmsmith.torch import Operator  # noqa: E402


@pytest.fixture(autouse=True)
def gpu(mock, tmp_path):
    torch.compiler.reset()
    with ComputingGpu(mock, tmp_path).in_pytorch() as gpu, torch.no_grad():
        yield gpu


@pytest.mark.parametrize("name", ["rope", "gated_residual", "fp8"])
def test_projections_and_folded_indices_are_traced_with_a_dynamic_m(name):
    recipe = RECIPES[name]
    function = function_for(recipe.workload(70))
    operator = Operator(function)
    traced = torch.compile(lambda given: operator(**given), backend="aot_eager", fullgraph=True, dynamic=True)
    for m in (70, 131):
        given, product = arguments_for(recipe.workload(m), "cpu")
        check(recipe, function(**given), given, product)
        check(recipe, traced(given), given, product)
