"""The graph as it will be once GEMMs take over norms and quantising, and each node's owner in it."""

from collections.abc import Mapping, Sequence

from gemmsmith.torch.backend.gemms import Gemm, input_of
from gemmsmith.torch.backend.nodes import Graph, Node, collectives_before, is_fusible, is_view
from gemmsmith.torch.backend.norms import Norm
from gemmsmith.torch.backend.quantising import QuantisedInput


class Dataflow:
    """A node is owned by the last GEMM that it depends on, and only its owner may take it in.

    So whatever else a fusion reads is ready before its GEMM starts, and fusions cannot depend on each other in a cycle.
    """

    def __init__(
        self, graph: Graph, gemms: Sequence[Gemm], norms: Mapping[Gemm, Norm], quantised: Mapping[Gemm, QuantisedInput]
    ) -> None:
        self.norms, self.quantised = norms, quantised
        self._gemms = {call: gemm for gemm in gemms for call in gemm.calls}
        self._collectives = collectives_before(graph)
        self.users: dict[Node, list[Node]] = {node: [] for node in graph.nodes if node.is_impure()}  # of those in use
        for node in reversed(graph.nodes):
            for source in self._inputs(node) if node in self.users else ():
                self.users.setdefault(source, []).append(node)

        self.owners: dict[Node, Gemm | None] = {}
        self.owned: dict[Gemm | None, list[Node]] = {}
        places = {None: -1} | {gemm: place for place, gemm in enumerate(gemms)}
        for node in filter(self.users.__contains__, graph.nodes):
            earlier = map(self.owners.__getitem__, self._inputs(node))
            self.owners[node] = self._gemms.get(node) or max(earlier, key=places.__getitem__, default=None)
            self.owned.setdefault(self.owners[node], []).append(node)

    def is_ready(self, node: Node, gemm: Gemm) -> bool:
        """Whether the GEMM can wait for it."""
        return self.owners[node] is not gemm and self._collectives[node] <= self._collectives[gemm.calls[0]]

    def needs_memory(self, user: Node) -> bool:
        """Whether Inductor would have to store the input of this node, in place of computing it on the way."""
        return any(map(self.needs_memory, self.users[user])) if is_view(user) else not is_fusible(user)

    def _inputs(self, node: Node) -> list[Node]:
        if not (gemm := self._gemms.get(node)):
            return node.all_input_nodes  # type: ignore[no-any-return]
        norm = self.norms.get(gemm)
        a = self.quantised.get(gemm) or [norm.scaled if norm else input_of(node)]
        # The source counts as read, so that a model's last layer shares the function of those that must store it.
        others = (other for other in node.all_input_nodes if other is not input_of(node))
        return [*a, *((norm.source, norm.factor) if norm else ()), *others]
