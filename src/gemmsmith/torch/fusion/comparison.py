"""Runs a `forward` as it is written and as a fusion edits it, as far as the last statement that is edited.

Each layer has been compared with its kernel already. Here a cheap function of the same shape stands in for it.
"""

import ast
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from gemmsmith.models.sources.replica import Path, replica
from gemmsmith.torch.fusion.source import Edits, Source
from gemmsmith.torch.layers.comparison import sample, worst_row
from gemmsmith.torch.layers.site import Site
from gemmsmith.torch.operators.registry import Tensor
from gemmsmith.tuner.epilogue.pytorch import activated
from gemmsmith.tuner.runtime.torch_internals import tree_leaves

Form = tuple[str, str]  # a gate and an activation, as in a workload


def distance_of(
    site: Site, form: Form, layers: Mapping[str, Site], source: Source, edits: Edits, reads: set[Path]
) -> float:
    """`layers` are all of the module's. It is 0 if the stock code cannot get that far on one tensor alone."""
    stand_ins: dict[str, Any] = {
        name: partial(_layer, *item) for name, item in zip(layers, enumerate(layers.values()), strict=True)
    }
    members = [stand_ins[name] for member in site.members for name in layers if layers[name] is member]
    stand_ins |= {
        name: _stop for name, child in site.module._modules.items() if _is_large(child) and name not in layers
    }
    stand_ins["gemmsmith_fusions"] = (SimpleNamespace(run=partial(_fused, form, members)),)
    body = source.definition.body
    last = max(index for index, statement in enumerate(body) if any(node in edits for node in ast.walk(statement)))

    def results(changes: Edits) -> list[Tensor]:
        forward = source.edited({**changes, body[last]: partial(_returning, _live(body[last + 1 :]))})
        with replica(site.module, reads, stand_ins) as module:
            x = torch.stack([sample(site.workload.k), sample(site.workload.k)])
            return [leaf for leaf in tree_leaves(forward(module, x, **_others(forward))) if torch.is_tensor(leaf)]

    try:
        expected = results({})
    except Exception:  # it needs its other arguments, or a module that is too large to try
        return 0
    if not all(tensor.isfinite().all() for tensor in expected):
        return 0
    return max((worst_row(*pair) for pair in zip(results(edits), expected, strict=True)), default=0)


def _layer(seed: int, site: Site, x: Tensor) -> Tensor:
    """Each output is one input, scaled and shifted."""
    generator, w = torch.Generator().manual_seed(seed), site.workload
    scale, shift = torch.randn(2, w.n, dtype=torch.float32, generator=generator)
    return x[..., torch.randint(w.k, (w.n,), generator=generator)].contiguous() * scale + shift


def _fused(form: Form, layers: list[Callable[[Tensor], Tensor]], parent: object, x: Tensor) -> Any:
    parts, (gate, activation) = [layer(x) for layer in layers], form
    return parts if activation == "none" else activated(torch.cat(parts, -1), gate, activation)


def _is_large(child: Any) -> bool:
    return child is not None and any(tensor.ndim > 1 for tensor in (*child.parameters(), *child.buffers()))


def _stop(*args: Any, **kwargs: Any) -> None:
    raise NotImplementedError


def _others(forward: Callable[..., Any]) -> dict[str, None]:
    """None for each argument after the first that has no default."""
    parameters = list(inspect.signature(forward).parameters.values())[2:]
    named = (one for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY))
    return dict.fromkeys(parameter.name for parameter in named if parameter.default is parameter.empty)


def _live(statements: list[ast.stmt]) -> list[str]:
    """The names that these read before they have assigned them."""
    live, assigned = set[str](), set[str]()
    for statement in statements:
        names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
        live |= {name.id for name in names if isinstance(name.ctx, ast.Load)} - assigned
        assigned |= {name.id for name in names if isinstance(name.ctx, ast.Store)}
    return sorted(live)


def _returning(names: list[str], statement: ast.stmt) -> ast.stmt:
    (end,) = ast.parse(f"return [*map(locals().get, {names})]").body
    return ast.If(ast.Constant(True), [statement, end], [])
