"""The calls in a `forward` that one call can replace, and the edits that replace them."""

import ast
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from gemmsmith.torch.fusion.flow import Flow
from gemmsmith.torch.fusion.source import Edits
from gemmsmith.tuner.workload.fields import MAX_PROJECTIONS

Run = Callable[[ast.expr], ast.expr]  # makes the fused call, of its input


@dataclass(frozen=True)
class Pattern:
    layers: tuple[str, ...]  # the module's attributes, in the order of B's columns
    edits: Callable[[Run], Edits] = field(compare=False)
    activation: ast.Call | None = None
    gated: bool = False
    between: tuple[str, ...] = ()  # other modules that are called on the layers' results


def patterns_of(flow: Flow, kinds: Mapping[str, object]) -> Iterator[Pattern]:
    """Those that save the most come first. `kinds` has the module's layers: only equal kinds go together."""
    for block in flow.blocks:
        calls = {
            step: name
            for step in block
            if isinstance(step, ast.Call) and not step.keywords
            if (name := flow.attribute(step)) and name in kinds and flow.calls_to(name) == 1
        }
        for call in calls:
            yield from _gate_and_up(flow, call, calls)
            yield from _gate_in_halves(flow, call, calls[call])
            yield from _activated(flow, call, calls[call])
        for kind in dict.fromkeys(kinds[name] for name in calls.values()):
            yield from _siblings(flow, {call: name for call, name in calls.items() if kinds[name] == kind})


def _activated(flow: Flow, call: ast.Call, name: str) -> Iterator[Pattern]:
    """act(self.up(x))"""
    if act := _applied(flow, call):
        yield Pattern((name,), lambda run: {call: lambda new: run(new.args[0]), act: _argument}, act)


def _gate_and_up(flow: Flow, gate: ast.Call, calls: Mapping[ast.Call, str]) -> Iterator[Pattern]:
    """act(self.gate(x)) * self.up(x)"""
    if not (act := _applied(flow, gate)) or not (product := _product(flow, act)):
        return
    if not (up := next((call for call in calls if call is not gate and flow.consumer(call) is product), None)):
        return
    first, second = sorted((gate, up), key=list(calls).index)
    kept = _operand(product, flow.use(act if first is gate else up))
    if flow.same_input(first, second, allowed=[act]):
        edits: Edits = {second: lambda _: ast.Constant(None), act: _argument, product: kept}
        yield Pattern((calls[gate], calls[up]), lambda run: {first: lambda new: run(new.args[0]), **edits}, act, True)


def _gate_in_halves(flow: Flow, call: ast.Call, name: str) -> Iterator[Pattern]:
    """gate, up = self.both(x).chunk(2, dim=-1); act(gate) * up"""
    if not isinstance(chunk := flow.consumer(call), ast.Call) or not isinstance(chunk.func, ast.Attribute):
        return
    if not ast.unparse(chunk).endswith((".chunk(2, dim=-1)", ".chunk(2, -1)")):
        return
    match flow.parents[chunk]:
        case ast.Assign([ast.Tuple([first, second])]) if (gate := flow.read(first)) and (up := flow.read(second)):
            act = _applied(flow, gate)
            if act and (product := _product(flow, act)) and flow.parents[up] is product:
                edits: Edits = {
                    chunk: lambda new: ast.Tuple([new.func.value, ast.Constant(None)], ast.Load()),
                    act: _argument,
                    product: _operand(product, flow.use(act)),
                }
                yield Pattern((name,), lambda run: {call: lambda new: run(new.args[0]), **edits}, act, True)


def _siblings(flow: Flow, calls: Mapping[ast.Call, str]) -> Iterator[Pattern]:
    """self.q(x), self.k(x), self.v(x)"""
    chains = {call: chain for call in calls if (chain := _into_heads(flow, call))}
    runs: list[list[ast.Call]] = []
    for call in chains:
        run = runs[-1] if runs else []
        between = [step for member in run for step in chains[member]]
        if 0 < len(run) < MAX_PROJECTIONS and flow.same_input(run[-1], call, between):
            run.append(call)
        else:
            runs.append([call])
    for members in (run for run in runs if len(run) > 1):
        modules = [name for member in members for step in chains[member] if (name := flow.attribute(step))]
        names = tuple(calls[member] for member in members)
        yield Pattern(names, _sharing(members, f"_fused_{names[0]}"), between=tuple(modules))


def _sharing(calls: list[ast.Call], variable: str) -> Callable[[Run], Edits]:
    """The first call puts all the outputs in a variable, and each call takes its own from there."""

    def output(index: int, outputs: ast.expr) -> ast.expr:
        return ast.Subscript(outputs, ast.Constant(index), ast.Load())

    def later(index: int) -> Callable[[ast.Call], ast.expr]:
        return lambda _: output(index, ast.Name(variable, ast.Load()))

    return lambda run: {
        **{call: later(index) for index, call in enumerate(calls)},
        calls[0]: lambda new: output(0, ast.NamedExpr(ast.Name(variable, ast.Store()), run(new.args[0]))),
    }


def _into_heads(flow: Flow, call: ast.Call) -> list[ast.AST] | None:
    """The steps from a layer to a transposition, which touch only its result and so leave its input as it was."""
    chain: list[ast.AST] = []
    while step := flow.consumer(chain[-1] if chain else call):
        chain.append(step)
        if _method(step) in ("transpose", "permute"):
            return chain
        if not (isinstance(step, ast.BinOp) or _reshapes(step) or (flow.attribute(step) and not step.keywords)):  # type: ignore[attr-defined]
            break
    return None


def _reshapes(step: ast.AST) -> bool:
    match step:
        case ast.Call(args=[ast.Attribute()] | [], func=ast.Attribute(attr="view")):  # perhaps as another type
            return False
    return _method(step) in ("view", "reshape", "unflatten")


def _method(step: ast.AST) -> str | None:
    return step.func.attr if isinstance(step, ast.Call) and isinstance(step.func, ast.Attribute) else None


def _applied(flow: Flow, node: ast.AST) -> ast.Call | None:
    """The call that has the node's value as its only argument, constants aside."""
    call = flow.consumer(node)
    if isinstance(call, ast.Call) and call.args == [flow.use(node)]:
        return (
            call if all(keyword.arg and isinstance(keyword.value, ast.Constant) for keyword in call.keywords) else None
        )
    return None


def _product(flow: Flow, node: ast.AST) -> ast.BinOp | None:
    product = flow.consumer(node)
    return product if isinstance(product, ast.BinOp) and isinstance(product.op, ast.Mult) else None


def _argument(call: ast.Call) -> ast.expr:
    return call.args[0]


def _operand(product: ast.BinOp, kept: ast.AST | None) -> Callable[[ast.BinOp], ast.expr]:
    return lambda new: new.left if product.left is kept else new.right
