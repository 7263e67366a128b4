"""transformers' experts as a site, through its ExpertsInterface. Imported only for a model that has them."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import transformers
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, ExpertsInterface

from gemmsmith.models import workloads
from gemmsmith.models.layers import UNKNOWN_ACTIVATION, Layer, Module
from gemmsmith.models.sources.replica import Path, replica
from gemmsmith.torch import races
from gemmsmith.torch.layers.comparison import Comparisons, sample, worst_row
from gemmsmith.torch.layers.linear import TYPES, obstacle_of
from gemmsmith.torch.layers.settings import Settings, attribute
from gemmsmith.torch.layers.site import Site
from gemmsmith.torch.operators.dispatch import launched, must_launch
from gemmsmith.torch.operators.fallbacks import EDITED, decline, is_invariant
from gemmsmith.torch.operators.layers import recorded_experts
from gemmsmith.torch.operators.library import traced
from gemmsmith.torch.operators.policy import FUSED, Race
from gemmsmith.torch.operators.registry import Tensor, register
from gemmsmith.tuner.epilogue.pytorch import evaluate, sums_of
from gemmsmith.tuner.runtime.function import Function
from gemmsmith.tuner.workload.fields import Workload

IMPLEMENTATION = "gemmsmith"
NO_ACTIVATION = "no kernel has its experts' activation"


class TunedConfig:
    """A swapped module's view of its config, which other layers and other models may share, and so stays as it is."""

    _experts_implementation = IMPLEMENTATION
    settings: Settings | None = None  # which a pickle lacks, so that transformers runs its experts

    def __init__(self, stock: Any, key: str, parameters: tuple[str, ...]) -> None:
        vars(self).update(stock=stock, key=key, parameters=parameters)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # as copying and pickling ask, before there is a `stock`
            raise AttributeError(name)
        return getattr(self.stock, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.stock, name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {"stock": self.stock}

    def __deepcopy__(self, memo: dict[int, Any]) -> "TunedConfig":
        memo[id(self)] = copied = object.__new__(TunedConfig)
        vars(copied).update(copy.deepcopy(vars(self), memo))
        return copied


def _forward(module: Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    config, inputs = module.config, (hidden_states, top_k_index, top_k_weights)
    own, settings, d = module._parameters, config.settings, None
    if settings is not None and settings.hold():
        parameters = [own[name] if name in own else getattr(module, name) for name in config.parameters]  # for speed
        d = (recorded_experts if traced() else launched)(config.key, *inputs, *parameters)
    elif settings is not None:
        decline(EDITED, is_invariant(config.key))
    return _implementation(module, config.stock)(module, *inputs) if d is None else d


def _implementation(module: Module, config: Any) -> Callable[..., Tensor]:
    eager = type(module).forward.__wrapped__
    return ALL_EXPERTS_FUNCTIONS.get_interface(config._experts_implementation, eager)  # type: ignore[no-any-return]


ExpertsInterface.register(IMPLEMENTATION, _forward)


@dataclass(eq=False)
class ExpertsSite(Site):
    reads: set[Path] = field(default_factory=set)  # what the stock module read when it was compared

    policy = FUSED

    @classmethod
    def of(cls, module: Module, layer: Layer) -> Site:
        if not _dispatches(type(module).forward):
            apart = f"{type(module).__name__} does not go through transformers' ExpertsInterface"
            return Site(layer.path, module, layer.weights, obstacle=apart)
        obstacle = obstacle_of(module, *(getattr(module, name) for name in parameter_names(module)))
        if layer.activation == UNKNOWN_ACTIVATION:
            obstacle = NO_ACTIVATION
        elif not layer.top_k:
            obstacle = "nothing says how many experts a token takes"
        fields = workloads.of_layer(layer, TYPES.get(module.down_proj.dtype))
        return cls(layer.path, module, layer.weights, fields, obstacle)

    def compare(self, comparisons: Comparisons) -> None:
        module, w, names = self.module, self.workload, parameter_names(self.module)
        forward = _comparable(module)

        def trial(reads: set[Path]) -> float:
            with replica(module, reads) as experts:
                x, last = sample(w.k), w.groups - 1
                ids = torch.tensor([[0, last], [last, last // 2], [1, 0]])
                weights = torch.rand(ids.shape, dtype=torch.float32) + 0.1
                found = mixture(w, x, ids, weights, *(getattr(experts, name) for name in names))
                return worst_row(found, forward(experts, x, ids, weights))

        self.obstacle, self.reads = comparisons.verdict(module, (w.function_id, forward), trial)
        others = (path for path in sorted(self.reads - {(name,) for name in names}))
        if unused := next((path for path in others if torch.is_tensor(attribute(module, path))), None):
            self.obstacle = self.obstacle or f"the kernel would not read its {'.'.join(unused)}"
        if not self.obstacle and not Settings.of(module, self.reads).hold():
            self.obstacle = "its activation has a hook"

    def needs_race(self, span: Race) -> bool:
        """cuBLASLt neither sorts nor gates, but has no grouped GEMM either. So the module may be slower or faster."""
        return True

    def rival(self) -> str:
        return f"{self.module.config._experts_implementation} {name_and_version(self.module)}"

    def speedup(self, key: str, x: Tensor, random: torch.Generator) -> float:
        module, w = races.twin(self.module, {}), self.workload
        best, ids = races.routing_scores(len(x), w.groups, random).topk(w.top_k)
        inputs = x, ids, best.softmax(-1).to(x.dtype)
        ours = partial(must_launch, key, *inputs, *(getattr(module, name) for name in parameter_names(module)))
        return races.eager_speedup(partial(_implementation(module, module.config), module, *inputs), ours, x.device)

    def install(self, function: Function) -> None:
        module = self.module
        module.config = TunedConfig(module.config, register(function, self.race.overruled), parameter_names(module))
        vars(module.config)["settings"] = Settings.of(module, self.reads)

    def remove(self) -> None:
        if isinstance(self.module.config, TunedConfig):
            self.module.config = self.module.config.stock


def name_and_version(experts: Module) -> str:
    return f"{type(experts).__name__} of transformers {transformers.__version__}"


def _comparable(module: Module) -> Callable[..., Tensor]:
    """What the stock module runs. Its own code is taken for the GPU libraries that transformers can hand it to."""
    config = module.config.stock if isinstance(module.config, TunedConfig) else module.config
    forward = ALL_EXPERTS_FUNCTIONS.get(config._experts_implementation)
    home = getattr(forward, "__module__", "")
    if forward is None or (home.startswith("transformers.") and home != ExpertsInterface.__module__):
        forward = type(module).forward.__wrapped__
    return forward  # type: ignore[no-any-return]


def mixture(w: Workload, x: Tensor, ids: Tensor, weights: Tensor, up: Tensor, down: Tensor, *biases: Tensor) -> Tensor:
    """What the kernel computes, in the plainest way."""
    up, down = (up, down) if w.b_layout == "row" else (up.mT, down.mT)
    d = torch.zeros_like(x)
    for row, experts in enumerate(ids.tolist()):
        for expert, weight in zip(experts, weights[row], strict=True):
            up_bias, down_bias = [bias[expert] for bias in biases] or (0, 0)
            h = evaluate(w.written_graph, sums_of(x[row] @ up[expert] + up_bias, w.gate), {})["d"]
            d[row] += weight * (h @ down[expert] + down_bias)
    return d


def _dispatches(forward: Callable[..., Tensor]) -> bool:
    return inspect.isfunction(forward) and any(
        value is ALL_EXPERTS_FUNCTIONS for value in inspect.getclosurevars(forward).nonlocals.values()
    )


def parameter_names(module: Module) -> tuple[str, ...]:
    matrices = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
    return *matrices, *(f"{name}_bias" for name in matrices if module.has_bias)
