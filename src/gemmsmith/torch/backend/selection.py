"""The pass itself: a function of a functional ATen graph, which puts in the largest fusions that are kept."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from gemmsmith.torch.backend.builder import Builder
from gemmsmith.torch.backend.dataflow import Dataflow
from gemmsmith.torch.backend.functions import Functions
from gemmsmith.torch.backend.fusions import Extent, Fusion, plan_fusion
from gemmsmith.torch.backend.gemms import KINDS, OURS, Gemm, find_gemms
from gemmsmith.torch.backend.judge import Judge, NotTuned, Race, Speedups, reason_of
from gemmsmith.torch.backend.layers import Layer, layer_of
from gemmsmith.torch.backend.nodes import Graph, Node, is_returned, is_view, kind
from gemmsmith.torch.backend.norms import find_norms
from gemmsmith.torch.backend.quantising import quantised_input, takes_blocks
from gemmsmith.torch.backend.replacements import exposed_nodes, replacements_of
from gemmsmith.torch.operators.registry import Tensor, register, workload_of
from gemmsmith.tuner.runtime.function import Function
from gemmsmith.tuner.runtime.inductor_internals import rounds_as_eager, stable_topological_sort
from gemmsmith.tuner.runtime.torch_internals import arguments_of


@dataclass
class Decision:
    """What became of one GEMM."""

    layer: Layer
    extent: int  # of the next fusion to try, or 0
    fusion: Fusion | None = None
    function: Function | None = None
    speedups: Speedups = field(default_factory=dict)
    refusals: list[str] = field(default_factory=list)  # of the larger fusions, from the largest

    def refuse(self, error: Exception) -> None:
        self.extent, self.fusion = 0 if isinstance(error, NotTuned) else self.extent - 1, None
        self.refusals.append(reason_of(error))


class Plan:
    def __init__(self, graph: Graph) -> None:
        _share_views(graph)
        self.builder = Builder(graph)
        if obstacle := _obstacle(graph):
            gemms, left = list[Gemm](), {node: obstacle for node in graph.nodes if kind(node) in KINDS}
        else:
            gemms, left = find_gemms(self.builder)
        self._own_quantisers: set[Gemm] = set()
        self._norms = find_norms(gemms, self.builder)
        largest = Extent.GEMM if rounds_as_eager() else Extent.QUANTISING
        self._open = {gemm: Decision(layer_of(gemm.calls), largest) for gemm in gemms}
        self.decisions = list(self._open.values())
        for call, reason in left.items():  # our own operators keep their functions, which needs no reason
            self.decisions.append(Decision(layer_of([call]), 0, refusals=[reason] * (kind(call) not in OURS)))

    def fusions(self) -> dict[Fusion, Decision]:
        """The largest that have not been refused."""
        while (fusions := self._planned()) is None:
            pass
        return fusions

    def _planned(self) -> dict[Fusion, Decision] | None:
        """None if one has had to shrink. A norm waits only if all the GEMMs that read it will apply it."""
        decisions, builder = self._open, self.builder
        waiting = (norm for norm in self._norms if all(decisions[gemm].extent >= Extent.NORMS for gemm in norm.gemms))
        norms = {gemm: norm for norm in waiting for gemm in norm.gemms}
        quantised = {
            gemm: quantised_input(norms[gemm].scaled if gemm in norms else gemm.a, gemm.fields["k"], builder)
            for gemm, decision in decisions.items()
            if decision.extent >= Extent.NORMS and takes_blocks(gemm) and gemm not in self._own_quantisers
        }
        dataflow, fusions = Dataflow(builder.graph, list(decisions), norms, quantised), {}
        for gemm, decision in decisions.items():
            decision.fusion = None
            if decision.extent and gemm in dataflow.owned:
                try:
                    fusion = plan_fusion(gemm, Extent(decision.extent), dataflow, builder)
                except Exception as error:  # of an operator in a form that was not foreseen
                    decision.refuse(error)
                    return None
                if not _is_in_graph(fusion):
                    fusions[fusion] = decision

        # A GEMM quantises its own input sooner than Inductor would.
        stored = {node for fusion in fusions for node in fusion.stored}
        unserved = [gemm for gemm, nodes in quantised.items() if not stored.issuperset(nodes)]
        self._own_quantisers.update(unserved)
        return None if unserved else fusions


def fuse_gemms(
    graph: Graph, functions: Functions, race: Race, known: Mapping[Node, Tensor] = {}, *, records: bool = True
) -> list[Decision]:
    """Rewrites the graph in place. `known` has the values of its inputs. With `records`, races are kept on disk.

    Until the last step it only adds nodes that nothing uses, so the graph is still right if it raises.
    """
    plan = Plan(graph)
    judge = Judge(plan.builder, race, functions.races if records else None, known)
    while (replacements := _judged(plan, functions, judge)) is None:
        pass
    for old, new in replacements.items():
        old.replace_all_uses_with(new)
    for view in graph.find_nodes(op="call_function", target=torch.ops.aten.view.default) if replacements else ():
        view.target = torch.ops.aten.reshape.default  # as Inductor does, since strides may have changed
    stable_topological_sort(graph)
    graph.eliminate_dead_code()
    return plan.decisions


def _judged(plan: Plan, functions: Functions, judge: Judge) -> dict[Node, Node] | None:
    """The replacements, or None if a fusion was refused, which can change those before and after it."""
    fusions, found = plan.fusions(), dict[Node, Node]()
    functions.obtain(list(fusions))
    exposed = exposed_nodes(plan.builder.graph, fusions)
    for fusion, decision in fusions.items():
        try:
            function = functions.of(fusion)
            replacements = replacements_of(fusion, register(function), plan.builder, exposed)
            decision.speedups = judge.speedups(fusion, function, replacements)
        except Exception as error:
            decision.refuse(error)
        else:
            decision.fusion, decision.function = fusion, function
            found |= replacements
    return found if all(decision.fusion for decision in fusions.values()) else None


def _is_in_graph(fusion: Fusion) -> bool:
    """Whether it is no more than the operator that `tune` has left there."""
    call, *others = fusion.gemm.calls
    return not others and kind(call) in OURS and workload_of(call.args[0]).function_id == fusion.workload.function_id


def _share_views(graph: Graph) -> None:
    """Each layer takes its own views of what all of them read, and equal operands should be one node."""
    known: dict[object, Node] = {}
    for node in list(filter(is_view, graph.nodes)):
        first = known.setdefault((node.target, repr((node.args, node.kwargs))), node)
        if first is not node and not is_returned(node):
            node.replace_all_uses_with(first)
            graph.erase_node(node)


def _obstacle(graph: Graph) -> str:
    """Nodes are moved and their strides change, which is safe in a functional graph that ends by writing its inputs."""
    after_gemm, written = set[Node](), False
    for node in graph.nodes:
        name = kind(node)
        if name in KINDS or after_gemm.intersection(node.all_input_nodes):
            after_gemm.add(node)
        if name.startswith("as_strided") and node in after_gemm:
            return "the graph uses as_strided, which relies on how a result lies in memory"
        written |= name == "copy_"
        writes = name not in ("", "getitem", "copy_") and any(given.is_write for given in arguments_of(node.target))
        if writes or (written and name != "copy_" and node in after_gemm and node.op != "output"):
            return "the graph writes to a tensor before it ends"
    return ""
