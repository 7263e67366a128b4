"""The graph as it will be once some norms are applied after their GEMMs, and each node's owner in it."""

from collections.abc import Sequence

from gemmsmith.torch.backend.gemms import Gemm, input_of
from gemmsmith.torch.backend.nodes import Graph, Node, is_fusible, is_view
from gemmsmith.torch.backend.norms import Norm


class Dataflow:
    """A node is owned by the last GEMM that it depends on, and only its owner may take it in.

    So whatever else a fusion reads is ready before its GEMM starts, and fusions cannot depend on each other in a cycle.
    """

    def __init__(self, graph: Graph, gemms: Sequence[Gemm], norms: Sequence[Norm]) -> None:
        self.norms = {gemm: norm for norm in norms for gemm in norm.gemms}
        self._gemms = {call: gemm for gemm in gemms for call in gemm.calls}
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

    def needs_memory(self, user: Node) -> bool:
        """Whether Inductor would have to store the input of this node, in place of computing it on the way."""
        return any(map(self.needs_memory, self.users[user])) if is_view(user) else not is_fusible(user)

    def _inputs(self, node: Node) -> list[Node]:
        if node not in self._gemms or not (norm := self.norms.get(self._gemms[node])):
            return node.all_input_nodes  # type: ignore[no-any-return]
        others = (other for other in node.all_input_nodes if other is not input_of(node))
        # The source counts as read, so that a model's last layer shares the function of those that must store it.
        return [norm.source, norm.scaled, norm.factor, *others]
