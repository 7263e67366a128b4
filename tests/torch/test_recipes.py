"""The documented recipes on a mock GPU, which computes them with the epilogue's PyTorch version."""

import pytest

torch = pytest.importorskip("torch", reason="needs PyTorch, an optional extra")

from c_api import build_mock_driver  # noqa: E402
from computing_gpu import ComputingGpu, function_for  # noqa: E402
from recipes import RECIPES, arguments_for, check  # noqa: E402

from gemmsmith.torch import Operator  # noqa: E402


@pytest.fixture(scope="module")
def mock_driver(tmp_path_factory):
    return build_mock_driver(tmp_path_factory.mktemp("driver") / "mock.so")


@pytest.fixture(autouse=True)
def gpu(mock_driver, tmp_path):
    torch.compiler.reset()
    with ComputingGpu(mock_driver, tmp_path).in_pytorch() as gpu, torch.no_grad():
        yield gpu


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_gives_its_formula_when_called_and_when_traced(name):
    recipe = RECIPES[name]
    function = function_for(recipe.workload(70))
    operator = Operator(function)
    traced = torch.compile(lambda given: operator(**given), backend="aot_eager", fullgraph=True, dynamic=True)
    for m in (70, 131):
        given, product = arguments_for(recipe.workload(m), "cpu")
        check(recipe, function(**given), given, product)
        check(recipe, traced(given), given, product)
