"""Finds a model's fusions, as sites, and puts them in."""

import ast
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial, reduce
from itertools import cycle, groupby, islice, pairwise
from typing import Any, NamedTuple

import torch

from gemmsmith.models import workloads
from gemmsmith.models.layers import Module
from gemmsmith.models.sources.modules import form_of
from gemmsmith.models.sources.replica import Path, has_own_forward, replica
from gemmsmith.torch import races
from gemmsmith.torch.fusion.comparison import distance_of
from gemmsmith.torch.fusion.decorators import undecorated
from gemmsmith.torch.fusion.flow import Flow
from gemmsmith.torch.fusion.modules import Fusion, activate, fused_class, in_sequence, stock_class
from gemmsmith.torch.fusion.patterns import Pattern, patterns_of
from gemmsmith.torch.fusion.source import Source
from gemmsmith.torch.layers.adapters import layer_under
from gemmsmith.torch.layers.comparison import Comparisons
from gemmsmith.torch.layers.discovery import checked
from gemmsmith.torch.layers.settings import Settings
from gemmsmith.torch.layers.site import Product, Site
from gemmsmith.torch.operators.dispatch import must_launch
from gemmsmith.torch.operators.policy import ALWAYS, FUSED, Policy, Race
from gemmsmith.torch.operators.registry import Tensor, register
from gemmsmith.tuner.runtime.function import Function
from gemmsmith.tuner.runtime.torch_internals import BUILT_IN_FUNCTIONS

# Only their functions are tried as activations. Others might count their calls, or act otherwise in training.
_STATELESS = (
    "torch",
    BUILT_IN_FUNCTIONS,
    "torch.nn.functional",
    "torch.nn.modules.activation",
    "transformers.activations",
)


class Activation(NamedTuple):
    name: str  # as in a workload
    function: Callable[[Tensor], Tensor]
    attribute: str | None  # of the module, unless it is a global
    settings: Settings | None  # if it is a module


@dataclass(eq=False, kw_only=True)
class FusedSite(Site):
    """Its module is the one that calls the layers."""

    layers: Sequence[Site]
    pattern: Pattern
    activation: Activation | None
    product: Product = field(init=False)

    @property
    def policy(self) -> Policy:  # type: ignore[override]
        return ALWAYS if self.layers[0].policy == ALWAYS else FUSED

    @property
    def members(self) -> Sequence[Site]:
        return self.layers

    @property
    def label(self) -> str:
        others = [*self.pattern.layers[1:], *([self.workload.activation] if self.activates else [])]
        return " + ".join([self.layers[0].label, *others])

    @property
    def activates(self) -> bool:
        """Whether its function has the activation, which an adapter leaves to PyTorch."""
        return self.workload.activation != "none"

    @cached_property
    def spare(self) -> Site | None:
        """What serves the layers where something must come between them and their activation."""
        return self.layers[0].unactivated(self.layers) if self.activates else None

    @property
    def layer_class(self) -> Any:
        """The stock one."""
        return getattr(self.layers[0], "stock", type(self.layers[0].module))

    def needs_race(self, span: Race) -> bool:
        """The stock module does cuBLASLt's work in more calls, so a kernel that beat cuBLASLt needs none."""
        return span.lost

    def rival(self) -> str:
        """The function's workload says the rest."""
        activation = self.activation.function if self.activation and self.activates else None
        return f"{self.layer_class.__name__}, {getattr(activation, '__name__', type(activation).__name__)}"

    def speedup(self, key: str, x: Tensor, random: torch.Generator) -> float:
        def stock(layers: Sequence[Module]) -> object:
            parts = [self.layer_class.forward(layer, x) for layer in layers]
            if self.activation and self.activates:
                return activate(self.activation.function, parts, self.pattern.gated)
            return parts

        def ours(layers: Sequence[Module]) -> object:
            biases = [layer.bias for layer in layers if layer.bias is not None]
            return must_launch(key, x, *(layer.weight for layer in layers), *biases)

        own = [layer.module for layer in self.layers]
        count = races.copies_needed(self.weights * x.element_size())
        copies = [own, *([races.cloned(layer) for layer in own] for _ in range(count - 1))]
        calls = list(islice(cycle(copies), max(races.FEWEST_CALLS, count)))
        return races.speedup([partial(stock, one) for one in calls], [partial(ours, one) for one in calls], x.device)

    def install(self, function: Function) -> None:
        """`connect` completes it, once every layer has its final class."""
        self.product = self.layers[0].fuse(self.layers, register(function, self.race.overruled))

    def fusion(self) -> Fusion:
        layers, names = tuple(layer.module for layer in self.layers), list(self.pattern.between)
        names += [self.activation.attribute] if self.activation and self.activation.attribute else []
        found = [
            *zip(self.pattern.layers, layers, strict=True),
            *((name, getattr(self.module, name)) for name in names),
        ]
        return Fusion(
            layers=layers,
            names=self.pattern.layers,
            called=tuple(self.module._modules[name] for name in self.pattern.layers),
            product=self.product,
            activation=self.activation.function if self.activation else None,
            activates=self.activates,
            gated=self.pattern.gated,
            modules=tuple(
                (name, child, type(child), vars(child).get("forward"))
                for name, child in found
                if name in self.module._modules
            ),
            functions=tuple((name, value) for name, value in found if name not in self.module._modules),
            stock=(self.layer_class, self.layer_class.forward),
            settings=self.activation.settings if self.activation else None,
            batch_invariant=self.workload.batch_invariant,
        )


def fusions_of(model: Module, sites: Sequence[Site]) -> list[FusedSite]:
    """No layer is in two, except in those that have an obstacle."""
    free = {site.module: site for site in sites if not site.obstacle and site.workload.groups == 1}
    fusions, comparisons = [], Comparisons()
    for path, parent in model.named_modules():
        called = {name: layer_under(child) for name, child in parent._modules.items()}
        children = {name: free[layer] for name, layer in called.items() if layer in free and _bare(layer)}
        for pattern, activation in _patterns(parent, children) if children and "forward" not in vars(parent) else ():
            members = [children[name] for name in pattern.layers]
            available = len(set(members)) == len(members) and all(member.module in free for member in members)
            if available and (site := _fused(path, parent, members, pattern, activation)):
                fusions.append(site)
                site.obstacle = _difference(site, children, comparisons)
                if not site.obstacle:
                    free = {module: site for module, site in free.items() if site not in members}
    return fusions


def connect(installed: Sequence[FusedSite]) -> None:
    """Gives each module a `forward` that calls its fusions."""
    for parent, group in groupby(installed, lambda site: site.module):
        sites, stock = list(group), stock_class(parent)
        parent.__class__ = _class_for(stock, stock.forward, _read(stock.forward), tuple(site.pattern for site in sites))
        parent.gemmsmith_fusions = tuple(site.fusion() for site in sites)


def _difference(site: FusedSite, layers: Mapping[str, Site], comparisons: Comparisons) -> str | None:
    """Whether the edit changes what `forward` computes. An nn.Sequential's is not edited."""
    forward = stock_class(site.module).forward
    if forward is torch.nn.Sequential.forward or not (read := _read(forward)):
        return None
    source, flow = read
    edits = site.pattern.edits(partial(_run, flow.this, 0))
    form = "halves" if site.pattern.gated else "none", site.activation.name if site.activation else "none"
    kind = site.pattern, site.workload.function_id, form
    return comparisons.verdict(site.module, kind, partial(distance_of, site, form, layers, source, edits)).obstacle


def _patterns(parent: Module, children: Mapping[str, Site]) -> Iterator[tuple[Pattern, Activation | None]]:
    forward = stock_class(parent).forward
    if forward is torch.nn.Sequential.forward:
        for (name, _), (following, module) in pairwise(parent._modules.items()):
            if name in children and (activation := _activation(module, following)):
                yield Pattern((name,), lambda run: {}), activation
    elif read := _read(forward):
        source, flow = read
        for pattern in patterns_of(flow, {name: _kind(site) for name, site in children.items()}):
            between = [parent._modules.get(name) for name in pattern.between]
            if not all(child is not None and _bare(child) and not child._modules for child in between):
                continue
            if not pattern.activation:
                yield pattern, None
            elif activation := _called(parent, source, flow, pattern.activation):
                yield pattern, activation


def _fused(
    path: str, parent: Module, members: list[Site], pattern: Pattern, activation: Activation | None
) -> FusedSite | None:
    """With an adapter, the function leaves the activation out, unless the layers have a spare one that does."""
    own = [member.fields for member in members]
    bare = [parent._modules[name] for name in pattern.layers] == [member.module for member in members]
    if activation and (bare or members[0].unactivated(members)):
        fields = workloads.fused(own, activation.name, gated=pattern.gated)
    else:
        fields = workloads.fused(own) if len(members) > 1 else None
    if not fields or not members[0].fuses(members):
        return None
    weights = sum(member.weights for member in members)
    site = FusedSite(path, parent, weights, fields, layers=members, pattern=pattern, activation=activation)
    return None if checked(site).obstacle else site


def _called(parent: Module, source: Source, flow: Flow, call: ast.Call) -> Activation | None:
    """The activation that a call applies: an attribute of the module, or a global such as F.gelu."""
    first, *rest = ast.unparse(call.func).split(".")
    code, attribute = source.function.__code__, flow.attribute(call)
    if attribute:
        function = parent._modules.get(attribute) or vars(parent).get(attribute)
    elif first in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
        return None
    else:
        function = reduce(lambda owner, name: getattr(owner, name, None), rest, source.function.__globals__.get(first))
    return _activation(
        function, attribute, **{str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
    )


def _activation(function: Any, attribute: str | None, /, **options: Any) -> Activation | None:
    """It is known by what it computes."""
    if getattr(function, "__module__", None) not in _STATELESS:
        return None
    if not isinstance(function, torch.nn.Module):
        form, settings = form_of(partial(function, **options)), None
    elif not _bare(function) or _own_tensors(function):
        return None
    else:
        reads: set[Path] = set()
        with replica(function, reads) as copied:
            form = form_of(partial(copied, **options))
        settings = Settings.of(function, reads)
    function = partial(function, **options) if options else function
    return Activation(form[1], function, attribute, settings) if form else None


def _read(forward: Callable[..., Any]) -> tuple[Source, Flow] | None:
    body = undecorated(forward)
    return _read_once(body, getattr(body, "__code__", None))  # a notebook that reloads a file changes the code


@cache
def _read_once(forward: object, code: object) -> tuple[Source, Flow] | None:
    source = Source.of(forward)
    return (source, Flow(source)) if source else None


@cache
def _class_for(stock: Any, forward: object, read: tuple[Source, Flow] | None, patterns: tuple[Pattern, ...]) -> type:
    if forward is torch.nn.Sequential.forward:
        return fused_class(stock, in_sequence)
    source, flow = read  # type: ignore[misc]
    edits: dict[ast.AST, Any] = {}
    for index, pattern in enumerate(patterns):
        edits |= pattern.edits(partial(_run, flow.this, index))
    return fused_class(stock, source.edited(edits))


def _run(this: str, index: int, x: ast.expr) -> ast.expr:
    call = ast.parse(f"{this}.gemmsmith_fusions[{index}].run({this})", mode="eval").body
    for node in ast.walk(call):
        ast.copy_location(node, x)
    assert isinstance(call, ast.Call)
    return ast.Call(call.func, [*call.args, x], [])


def _kind(site: Site) -> object:
    return type(site), *sorted((site.fields | {"n": 0}).items())


def _bare(module: Module) -> bool:
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return not any(hooks) and not has_own_forward(module)


def _own_tensors(module: Module) -> list[Tensor]:
    own = (*module._parameters.values(), *module._buffers.values())
    return [parameter for parameter in own if parameter is not None and not torch.nn.parameter.is_lazy(parameter)]
