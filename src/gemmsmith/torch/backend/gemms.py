"""The GEMMs of a graph, whether PyTorch's or our own operators. Those that share an input are joined."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, combinations, pairwise, starmap
from typing import Any, NamedTuple

from gemmsmith.torch.backend.builder import Builder
from gemmsmith.torch.backend.coordinates import Coordinates
from gemmsmith.torch.backend.nodes import (
    FLOATS,
    Graph,
    Node,
    Unsupported,
    collectives_before,
    example,
    is_cast,
    is_reshape,
    is_view,
    kind,
    shape_of,
    source_of,
    strides_of,
    view_users,
)
from gemmsmith.torch.backend.pointwise import POINTWISE
from gemmsmith.torch.layers.linear import type_of
from gemmsmith.torch.operators.quantised import constants_of
from gemmsmith.torch.operators.registry import workload_of
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.runtime.arrays import TORCH
from gemmsmith.tuner.workload.fields import MAX_PROJECTIONS, Workload
from gemmsmith.tuner.workload.rules import WIDTH_MULTIPLE

GATED = -1  # in the place of a projection, for what is made of both the gate and the up one
OURS = ("gemmsmith.linear", "gemmsmith.fused", "gemmsmith.quantised", "gemmsmith.experts")
KINDS = ("mm", "addmm", "_grouped_mm", *OURS)
_ACTIVATIONS = ("none", "relu", "silu", "gelu", "gelu_tanh")  # which an epilogue has too


class Result(NamedTuple):
    projection: int
    coordinates: Coordinates


@dataclass(eq=False)
class Gemm:
    calls: list[Node]  # the operators that compute it in the graph
    a: Node  # with any leading dimensions
    fields: dict[str, Any]  # of its workload, but for those of its projections and its epilogue
    widths: list[int]  # of its projections
    weights: list[Node]  # one for each projection, contiguous as they lie; or a quantised one for all
    biases: list[Node | None]  # likewise
    results: dict[Node, Result]
    scales: dict[str, Node] = field(default_factory=dict)  # by the names of their arguments
    activation: str = "none"  # which one of our operators already applies
    views: set[Node] = field(default_factory=set)  # between its calls and its results

    @property
    def columns(self) -> list[range]:
        return list(starmap(range, pairwise([0, *accumulate(self.widths)])))

    @property
    def is_quantised(self) -> bool:
        return kind(self.calls[0]) == "gemmsmith.quantised"

    @property
    def rows(self) -> Any:
        """M, as an int or a SymInt."""
        return example(self.a).numel() // self.fields["k"]


def input_of(call: Node) -> Node:
    return call.args[1][0] if kind(call) == "gemmsmith.quantised" else call.args[kind(call) in ("addmm", *OURS)]


def find_gemms(builder: Builder) -> tuple[list[Gemm], dict[Node, str]]:
    """In the order of their first calls, which is one that they can run in; and why each other call is left alone."""
    siblings: dict[object, list[Gemm]] = {}
    left = {}
    latest, collectives = _latest_calls(builder.graph), collectives_before(builder.graph)
    for call in (node for node in latest if kind(node) in KINDS and not _is_outer_product(node)):
        try:
            gemm = _read(call, builder)
        except Unsupported as reason:
            left[call] = str(reason)
            continue
        shared = source_of(gemm.a, is_reshape), collectives[call], *gemm.fields.items()
        group = siblings.setdefault(shared if _is_joinable(gemm) else call, [])
        earlier = (latest[node] for node in call.all_input_nodes)
        if group and any(other and other >= group[0].calls[0] for other in earlier):  # its weights come too late
            group = siblings.setdefault(call, [])
        group.append(gemm)
    gemms = [
        _joined(chunk) if chunk[1:] else _split(chunk[0], builder)
        for group in siblings.values()
        for chunk in _chunks(group)
    ]
    return sorted(gemms, key=lambda gemm: gemm.calls[0]), left


def _is_outer_product(call: Node) -> bool:
    """It sums nothing, and so is no layer. On a GPU, RoPE's table of angles is one."""
    k = shape_of(call.args[0])[-1] if kind(call) == "mm" else None
    return isinstance(k, int) and k == 1


def _latest_calls(graph: Graph) -> dict[Node, Node | None]:
    """For each node, the last GEMM that it depends on."""
    latest: dict[Node, Node | None] = {}
    for node in graph.nodes:
        earlier = filter(None, map(latest.__getitem__, node.all_input_nodes))
        latest[node] = node if kind(node) in KINDS else max(earlier, default=None)
    return latest


# One call.


def _read(call: Node, builder: Builder) -> Gemm:
    if kind(call) == "_grouped_mm":
        raise Unsupported("for experts, call gemmsmith.torch.tune before compiling")
    a = input_of(call)
    try:
        TORCH.device("a", example(a))
    except InvalidInput:
        raise Unsupported("it is not on a GPU") from None
    if example(a).dtype not in FLOATS:
        raise Unsupported(f"its input is {example(a).dtype}, and an epilogue computes in f32")
    if not builder.symbols.knows(a):
        raise Unsupported("its M depends on data")
    if 0 in shape_of(a):
        raise Unsupported("its input is empty")
    return _read_ours(call, builder) if kind(call) in OURS else _read_pytorchs(call, builder)


def _read_pytorchs(call: Node, builder: Builder) -> Gemm:
    *biases, a, b = call.args
    k, n = shape_of(b)
    if not isinstance(k, int) or not isinstance(n, int):
        raise Unsupported("its N or K is dynamic")
    if min(k, n) < WIDTH_MULTIPLE:
        raise Unsupported(f"its N or K is below {WIDTH_MULTIPLE}")
    if strides_of(b) not in ((1, k), (n, 1)) or not _is_aligned(b):
        raise Unsupported("its weight is not contiguous, or not aligned to 16 bytes")
    if any(factor != 1 for factor in call.kwargs.values()) or any(shape_of(bias) != (n,) for bias in biases):
        raise Unsupported("its addmm adds something other than a bias")
    by_rows = strides_of(b) == (n, 1)
    fields = {"k": k, "dtype": type_of(example(b))} | ({"b_layout": "row"} if by_rows else {})
    weight = b if by_rows else builder.permute(b, (1, 0))
    return Gemm([call], a, fields, [n], [weight], biases or [None], _results({call: 0}))


def _is_aligned(node: Node) -> bool:
    offset = example(node).storage_offset()
    return isinstance(offset, int) and not offset * example(node).element_size() % 16


def _read_ours(call: Node, builder: Builder) -> Gemm:
    w = workload_of(call.args[0])
    if w.top_k or w.batch_invariant or w.gate == "interleaved" or w.activation not in _ACTIVATIONS or w.epilogue:
        raise Unsupported("it keeps its function")
    gated, widths = w.gate != "none", [len(columns) for columns in w.projections]
    if kind(call) == "gemmsmith.linear":
        fields, results = _plain_fields(w), _results({call: 0})
        return Gemm([call], call.args[1], fields, widths, [call.args[2]], [call.args[3]], results)
    results = _results({part: GATED if gated else part.args[1] for part in call.users})
    if kind(call) == "gemmsmith.quantised":
        scales = dict(zip(constants_of(w), call.args[1][1:], strict=True))
        fields = {
            name: value for name, value in w.fields().items() if name not in ("m", "gate", "activation", "widths")
        }
        weights, biases = [scales.pop("b")], [scales.pop("bias", None)]
    else:
        scales, fields = {}, _plain_fields(w)
        weights, biases = list(call.args[2]), list(call.args[3]) or [None] * len(widths)
        if gated and not w.widths:
            if w.b_layout == "row" or w.n % WIDTH_MULTIPLE:
                raise Unsupported("it keeps its function")
            halves = range(w.n), range(w.n, 2 * w.n)
            weights, biases = (
                [whole and builder.rows(whole, half) for half in halves] for (whole,) in (weights, biases)
            )
    widths = [w.n, w.n] if gated else widths
    return Gemm([call], input_of(call), fields, widths, weights, biases, results, scales, w.activation)


def _plain_fields(w: Workload) -> dict[str, Any]:
    return {"k": w.k, "dtype": w.a_dtype} | ({"b_layout": "row"} if w.b_layout == "row" else {})


def _results(projections: dict[Node, int]) -> dict[Node, Result]:
    return {node: Result(index, Coordinates.of_result(shape_of(node))) for node, index in projections.items()}


# Several calls that are one GEMM.


def _is_joinable(gemm: Gemm) -> bool:
    """Whether it could be one of the `widths` of a workload."""
    plain = len(gemm.widths) == 1 and gemm.activation == "none" and not gemm.is_quantised
    return plain and "b_layout" not in gemm.fields and not gemm.widths[0] % WIDTH_MULTIPLE


def _chunks(siblings: list[Gemm]) -> Iterator[Sequence[Gemm]]:
    """A gate goes with its up projection, and the others go in threes, or in twos as keys and values do."""
    reached, rest = {gemm: _reached(gemm.calls[0]) for gemm in siblings}, list(siblings)
    for pair in combinations(siblings, 2):
        if pair[0].widths == pair[1].widths and set(pair) <= set(rest) and reached[pair[0]] & reached[pair[1]]:
            rest = [gemm for gemm in rest if gemm not in pair]
            yield pair
    size = MAX_PROJECTIONS if len(rest) % 2 else 2
    yield from (rest[start : start + size] for start in range(0, len(rest), size))


def _reached(node: Node) -> set[Node]:
    """By going forward through views and pointwise operators."""
    found, waiting = set(), [node]
    while waiting:
        for user in waiting.pop().users:
            if user not in found and (is_view(user) or is_cast(user) or kind(user) in POINTWISE):
                found.add(user)
                waiting.append(user)
    return found


def _joined(siblings: Sequence[Gemm]) -> Gemm:
    return replace(
        siblings[0],
        calls=[gemm.calls[0] for gemm in siblings],
        widths=[gemm.widths[0] for gemm in siblings],
        weights=[gemm.weights[0] for gemm in siblings],
        biases=[gemm.biases[0] for gemm in siblings],
        results=_results({gemm.calls[0]: index for index, gemm in enumerate(siblings)}),
    )


# One call that is several projections.


def _split(gemm: Gemm, builder: Builder) -> Gemm:
    """If its result is only ever cut into two or three runs of columns, each of those is a projection."""
    if not _is_joinable(gemm):
        return gemm
    ((root, (_, coordinates)),) = gemm.results.items()
    if any(not kind(user) or "." in kind(user) for user in view_users(root)):  # which may rely on how the parts lie
        return gemm
    views, parts = {root: coordinates}, dict[Node, Coordinates]()
    for whole in (waiting := [root]):
        for user in whole.users:
            if not is_view(user) or not (found := views[whole].viewed(user)) or not found.columns():
                return gemm
            is_whole = found.columns() == range(gemm.widths[0])
            (views if is_whole else parts)[user] = found
            waiting += [user] * is_whole
    columns = {part: found.columns() or range(0) for part, found in parts.items()}
    runs = sorted(set(columns.values()), key=lambda run: run.start)
    tiled = [0, *(run.stop for run in runs)] == [*(run.start for run in runs), gemm.widths[0]]
    if not tiled or len(runs) > MAX_PROJECTIONS or any(len(run) % WIDTH_MULTIPLE for run in runs):
        return gemm
    return replace(
        gemm,
        widths=list(map(len, runs)),
        weights=[builder.rows(gemm.weights[0], run) for run in runs],
        biases=[gemm.biases[0] and builder.rows(gemm.biases[0], run) for run in runs],
        results={part: Result(runs.index(columns[part]), replace(parts[part], start=0)) for part in parts},
        views=set(views),
    )
