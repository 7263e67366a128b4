"""The backend's pass on random graphs of GEMMs, views, pointwise operators and reductions."""

# ruff: noqa: F811 (tests take the fixtures that are imported)

import random

import pytest

torch = pytest.importorskip("torch", reason="needs PyTorch, an optional extra")

from compiled_graphs import backend  # noqa: E402, F401
from torch._inductor.decomposition import select_decomp_table  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.nn import functional as F  # noqa: E402

from gemmsmith.torch.backend.functions import Functions  # noqa: E402
from gemmsmith.torch.backend.options import Options  # noqa: E402
from gemmsmith.torch.backend.selection import fuse_gemms  # noqa: E402

WIDTH = 32


def program(seed):
    """It has the same steps each time that it runs, and takes its weights and operands from one flat tensor."""

    def run(x, numbers):
        rng, values, free = random.Random(seed), [], iter(numbers.unbind())

        def operand(*shape):
            return next(free)[: torch.Size(shape).numel()].view(shape)

        def linear(y):
            n = rng.choice([WIDTH, WIDTH, 2 * WIDTH])
            return F.linear(y, operand(n, y.shape[-1]), operand(n) if rng.random() < 0.4 else None) / 4

        def halves(y, dim):
            low, high = y.chunk(2, dim)
            return rng.choice([torch.cat((-high, low), dim), torch.cat((high, -low), dim), F.silu(low) * high, high])

        def step(y):
            dim, other = rng.choice([-1, -1, rng.randrange(y.ndim)]) % y.ndim, rng.randrange(y.ndim)
            even, alike = y.shape[dim] % 2 == 0, [value for value in values if value.shape == y.shape]
            steps = [
                lambda: y.unflatten(dim, (2, -1) if rng.random() < 0.5 else (-1, 2)) if even else y,
                lambda: y.transpose(dim, other),
                lambda: y.flatten(max(dim - 1, 0), dim),
                lambda: y.contiguous(),
                lambda: y * operand(*(rng.choice([1, size]) for size in y.shape[other:])),
                lambda: y - rng.choice(alike),
                lambda: rng.choice([F.gelu, torch.tanh, F.relu, torch.neg])(y),
                lambda: y - rng.choice([torch.mean, torch.amax])(y, dim, keepdim=True) / 2,
                lambda: halves(y, dim) if even else y,
                lambda: linear(y) if y.shape[-1] == WIDTH else y,
            ]
            return rng.choice(steps)()

        values += [linear(x) for _ in range(rng.randint(1, 3))]
        for _ in range(rng.randint(3, 9)):
            values.append(step(rng.choice(values[-3:])))
        return [value for value in values[:-1] if rng.random() < 0.2] + values[-1:]

    return run


@pytest.mark.parametrize("seed", range(25))
def test_no_fusion_is_wrong_and_the_results_keep_their_strides(backend, seed):
    torch.manual_seed(seed)
    inputs = torch.randn([(2, 4, WIDTH), (1, 1, WIDTH), (4, WIDTH)][seed % 3]), torch.randn(24, 2 * WIDTH**2)
    module = make_fx(program(seed), select_decomp_table(), tracing_mode="fake")(*inputs)
    module.graph.eliminate_dead_code()
    decisions = fuse_gemms(module.graph, Functions(Options()), lambda *_: 2, records=False)
    module.recompile()
    assert [decision.refusals for decision in decisions if decision.refusals or not decision.fusion] == []
    for found, expected in zip(module(*inputs), program(seed)(*inputs), strict=True):
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
        assert found.squeeze().dim_order() == expected.squeeze().dim_order()
