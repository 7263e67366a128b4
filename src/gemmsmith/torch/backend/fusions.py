"""A fusion: a GEMM with the values that its kernel stores, and so its workload."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from gemmsmith.torch.backend.builder import Builder
from gemmsmith.torch.backend.dataflow import Dataflow
from gemmsmith.torch.backend.expressions import Expr, apply, in_order, side_by_side, substituted, sum_of, text_of
from gemmsmith.torch.backend.gemms import GATED, Gemm
from gemmsmith.torch.backend.nodes import (
    FLOATS,
    Node,
    Unsupported,
    example,
    is_fusible,
    is_returned,
    is_tensor,
    is_view,
    kind,
)
from gemmsmith.torch.backend.pointwise import COMPARISONS
from gemmsmith.torch.backend.quantising import FP8, QuantisedInput
from gemmsmith.torch.backend.tracing import Trace, Value
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.workload.arguments import projection_names
from gemmsmith.tuner.workload.fields import Workload

_MOST_OUTPUTS = 4
_TYPES = FLOATS | {FP8: "e4m3"}


class Extent(IntEnum):
    """How much a fusion takes in. If one loses, the next smaller is tried."""

    GEMM = 1
    EPILOGUE = 2
    NORMS = 3  # also the norm before or an input in FP8, and the outputs that spare a kernel after
    QUANTISING = 4  # also an output in FP8, with its scales


class Output(NamedTuple):
    expr: Expr
    dtype: torch.dtype
    projection: int
    block: int = 1
    of_row: bool = False

    @property
    def indices(self) -> str:
        return "m" if self.of_row else "m, n" if self.block == 1 else f"m, n // {self.block}"


@dataclass(eq=False)
class Fusion:
    gemm: Gemm
    workload: Workload  # at M = 1
    inputs: dict[str, Node]  # by keyword
    stored: dict[Node, tuple[int, Value]]  # the nodes that it replaces, each with the index of its output
    absorbed: set[Node]  # with those, all that it computes
    neighbours: list[Node]  # the nodes after it that would have shared a kernel with the absorbed ones
    results: list[Node]  # those of its stored nodes and its neighbours that the rest of the graph reads
    quantised: QuantisedInput | None  # its input, if the GEMM before quantises that


def plan_fusion(gemm: Gemm, extent: Extent, dataflow: Dataflow, builder: Builder) -> Fusion:
    return _Planner(gemm, extent, dataflow, builder).fusion()


class _Planner:
    """It starts by storing every traced value that an untraced node reads, and gives nodes back to Inductor."""

    def __init__(self, gemm: Gemm, extent: Extent, dataflow: Dataflow, builder: Builder) -> None:
        self._gemm, self._extent, self._dataflow, self._builder = gemm, extent, dataflow, builder
        self._trace = Trace(gemm, dataflow, builder)
        self._values, self._dtype = self._trace.values, example(gemm.a).dtype
        self._given_back: set[Node] = set()
        self._stored = {node for node in self._values if self._readers(node)}

    def fusion(self) -> Fusion:
        while True:
            if not (unwanted := self._unwanted() or self._surplus()):
                try:
                    return self._finished()
                except InvalidInput as error:  # such as a limit of the language
                    if not (unwanted := self._last(self._stored)):
                        raise Unsupported(str(error)) from None
            self._stored.remove(unwanted)
            self._given_back.add(unwanted)
            self._stored.update((self._values.keys() & unwanted.all_input_nodes) - self._given_back)

    def _readers(self, node: Node) -> list[Node]:
        """The users that stay in the graph."""
        return [user for user in self._dataflow.users[node] if user not in self._values or user in self._given_back]

    def _last(self, nodes: Iterable[Node]) -> Node | None:
        return max((node for node in nodes if node not in self._gemm.results), default=None)

    def _unwanted(self) -> Node | None:
        return self._last(node for node in self._stored if not self._is_worth_storing(node))

    def _is_worth_storing(self, node: Node) -> bool:
        value = self._values[node]
        if any(node in quantised for quantised in self._dataflow.quantised.values()):
            return self._extent == Extent.QUANTISING
        if is_view(node) and is_returned(node):  # it has to stay a view of its base
            return False
        storable = is_tensor(node) and example(node).dtype in FLOATS and self._trace.is_whole(value)
        if self._extent == Extent.GEMM or not storable or (value.block > 1 and not value.of_row):
            return False
        needed = any(map(self._dataflow.needs_memory, self._readers(node)))
        if value.of_row or self._follows_from_others(value.expr):
            return needed and self._extent >= Extent.NORMS
        return needed or example(node).element_size() <= self._dtype.itemsize

    def _follows_from_others(self, expr: Expr) -> bool:
        """Whether Inductor could compute it from what else is stored."""
        others = {self._values[node].expr for node in self._stored} - {expr}
        parts = in_order([expr], lambda part: part not in others)
        return not any(part.operation == "sum" and part not in others for part in parts)

    def _output(self, node: Node) -> Output:
        value = self._values[node]
        return Output(value.expr, example(node).dtype, value.projection, value.block, value.of_row)

    @property
    def _is_gated(self) -> bool:
        return any(self._values[node].projection == GATED for node in self._stored)

    def _surplus(self) -> Node | None:
        """A stored node for which a workload has no room, or which does not go with another."""
        outputs = set(map(self._output, self._stored))
        if self._is_gated or len(self._gemm.widths) == 1:
            fits = len(outputs) <= _MOST_OUTPUTS and any(output.block == 1 for output in outputs)
            return self._compared() if fits else self._last(self._stored)
        for projection in range(len(self._gemm.widths)):  # each has a D, all of one type, and no further output
            nodes = [node for node in self._stored if self._values[node].projection == projection]
            own = set(map(self._output, nodes))
            if len(own) > 1 or any(output.dtype != self._dtype for output in own):
                return self._last(nodes)
        return None

    def _compared(self) -> Node | None:
        """One of two outputs that meet in a comparison. Each is rounded by itself, so their ties would be lost."""
        sources = {node: {node} for node in self._stored}
        for node in self._dataflow.owned[self._gemm]:
            if node not in self._values or node in self._given_back:
                sources[node] = {found for source in node.all_input_nodes for found in sources.get(source, ())}
                meet = kind(node) in COMPARISONS and len(set(map(self._output, sources[node]))) > 1
                if meet and (last := self._last(sources[node])):
                    return last
        return None

    def _finished(self) -> Fusion:
        gemm, nodes = self._gemm, sorted(self._stored)
        if self._is_gated or len(gemm.widths) == 1:
            outputs = sorted(dict.fromkeys(map(self._output, nodes)), key=lambda output: output.block)
            places = [outputs.index(self._output(node)) for node in nodes]
        else:
            outputs, places = [self._all_projections()], [self._values[node].projection for node in nodes]
        fields, inputs = self._product()
        epilogue, arrays = self._epilogue(outputs, fields["n"])
        stored = {node: (place, self._values[node]) for node, place in zip(nodes, places, strict=True)}
        norm = self._dataflow.norms.get(gemm)
        absorbed = {
            *gemm.calls,
            *gemm.views,
            *self._values,
            *self._trace.operands.computed,
            *(norm.nodes if norm else ()),
        }
        neighbours = self._neighbours()
        results = [node for node in (*nodes, *neighbours) if set(self._readers(node)).difference(neighbours)]
        workload = Workload.parse(fields | epilogue | {"m": 1})
        return Fusion(
            gemm, workload, inputs | arrays, stored, absorbed, neighbours, results, self._dataflow.quantised.get(gemm)
        )

    def _all_projections(self) -> Output:
        """One expression for all their columns."""
        stored = {self._values[node].projection: self._values[node].expr for node in self._stored}
        starts = [columns.start for columns in self._gemm.columns]
        exprs = (stored.get(index) or self._trace.result(index) for index in range(len(starts)))
        alike = [substituted(expr, sum_of(index), sum_of(0)) for index, expr in enumerate(exprs)]
        return Output(side_by_side(alike, starts), self._dtype, 0)

    def _product(self) -> tuple[dict[str, Any], dict[str, Node]]:
        """The fields and the inputs, but for the epilogue's."""
        gemm, builder, norm = self._gemm, self._builder, self._dataflow.norms.get(self._gemm)
        fields = gemm.fields | {"n": sum(gemm.widths), "bias": any(gemm.biases) and not norm}
        fields |= {"widths": gemm.widths} if gemm.widths[1:] else {}
        fields |= {"gate": "halves", "n": gemm.widths[0]} if self._is_gated else {}
        inputs = {"a": norm.scaled if norm else builder.reshape(gemm.a, (-1, fields["k"]))} | gemm.scales
        if quantised := self._dataflow.quantised.get(gemm):
            fields |= {"a_from": "none", "out_dtype": FLOATS[self._dtype]}
            inputs |= {"a": quantised.values, "a_scale": quantised.scales}
        inputs |= zip(projection_names("b", len(gemm.weights)), gemm.weights, strict=True)
        if fields["bias"]:
            biases = (
                bias or builder.zeros(width, gemm.a) for bias, width in zip(gemm.biases, gemm.widths, strict=False)
            )
            inputs |= zip(projection_names("bias", len(gemm.biases)), biases, strict=True)
        return fields, inputs

    def _epilogue(self, outputs: list[Output], n: int) -> tuple[dict[str, str], dict[str, Node]]:
        """Its fields and its inputs. What `activation` can say is said so, to share the functions of `tune`."""
        if not outputs[1:] and outputs[0].dtype == self._dtype:
            for name in ("none", "relu", "silu", "gelu", "gelu_tanh"):
                activated = sum_of(0) if name == "none" else apply(name, sum_of(0))
                if outputs[0].expr is (apply("*", activated, sum_of(1)) if self._is_gated else activated):
                    return {"activation": name}, {}
        names = ["d", *(f"y{index}" for index in range(1, len(outputs)))]
        named = list(zip(names, outputs, strict=True))
        targets = {f"{name}[{output.indices}]": output.expr for name, output in named}
        text, inputs = text_of(targets, n, gated=self._is_gated)
        return {"epilogue": "".join(f"{name}: {_TYPES[output.dtype]}; " for name, output in named) + text}, inputs

    def _neighbours(self) -> list[Node]:
        owners, found = self._dataflow.owners, dict[Node, None]()
        for node in self._dataflow.owned[self._gemm]:
            if is_fusible(node) and (node not in self._values or node in self._given_back):
                own = {source for source in node.all_input_nodes if owners[source] is self._gemm}
                others = (source for source in node.all_input_nodes if source not in own and is_tensor(source))
                if own <= self._stored | found.keys() and all(example(other).dtype in FLOATS for other in others):
                    found[node] = None
        return list(found)
