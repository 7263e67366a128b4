"""Decides for each site, while vLLM processes its weights, whether its function takes over."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch
import vllm
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from gemmsmith.models.layers import Module
from gemmsmith.torch.operators.registry import Tensor
from gemmsmith.torch.races import recorded_speedups
from gemmsmith.tuner.runtime import driver
from gemmsmith.tuner.runtime.function import Function
from gemmsmith.vllm import log, race
from gemmsmith.vllm.comparison import compare
from gemmsmith.vllm.discovery import Left
from gemmsmith.vllm.formats import Unsupported
from gemmsmith.vllm.site import Site, twin
from gemmsmith.vllm.verdicts import Verdict, sizes_to_race

Process = Callable[[Module], None]  # a method's process_weights_after_loading


@dataclass
class Takeover:
    config: Any  # vLLM's
    races: Path  # their folder
    taken: list[Site] = field(default_factory=list)
    left: list[Left] = field(default_factory=list)
    _speedups: dict[tuple[str, ...], dict[int, float]] = field(default_factory=dict)

    def offer(self, site: Site, function: Function) -> None:
        """The decision is made when vLLM comes to the layer."""
        method = site.layer.quant_method
        site.bind(function)
        method.process_weights_after_loading = partial(
            self._process, site, function, method.process_weights_after_loading
        )

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def _process(self, site: Site, function: Function, stock: Process, layer: Module) -> None:
        method = layer.quant_method
        del method.process_weights_after_loading
        try:
            repacked = site.weights.repacked(layer, function)
        except Exception as error:
            self._leave(site, error)
            stock(layer)
            return
        stock(layer)
        if all(_holds(layer._parameters.get(name), data) for name, data in repacked.items()):
            repacked = {}
        try:
            verdict = self._verdict(site, repacked)
        except Exception as error:  # of any code that vLLM has
            self._leave(site, error)
            return
        if repacked:
            site.weights.replace(layer, repacked)
            method.process_weights_after_loading = partial(_reload, site, function, stock)
        site.install(verdict)
        self.taken.append(site)

    def _verdict(self, site: Site, repacked: Mapping[str, Tensor]) -> Verdict:
        our_layer = twin(site.layer, repacked) if repacked else site.layer
        compare(site, our_layer)
        speedups = self._raced(site, our_layer)
        if repacked or site.workload.batch_invariant:
            verdict = Verdict.for_all(speedups)
        else:
            verdict = Verdict.by_size(speedups, self._captured)
        if not verdict:
            raise Unsupported(f"vLLM is as fast: our speedup is {geometric_mean(speedups.values()):.2f}")
        return verdict

    def _raced(self, site: Site, our_layer: Module) -> dict[int, float]:
        scheduler, is_head = self.config.scheduler_config, isinstance(site.layer, VocabParallelEmbedding)
        largest = scheduler.max_num_seqs if is_head else scheduler.max_num_batched_tokens
        of = {
            "function": site.key,
            "gpu": driver.gpu(site.gpu).name,
            "versions": f"vLLM {vllm.__version__}, PyTorch {torch.__version__}",
            "rival": " ".join(type(part).__name__ for part in site.rival() if part is not None),
        }

        def run(sizes: Iterable[int]) -> dict[int, float]:
            log.info("gemmsmith is racing %s against vLLM's %s", site.path, of["rival"])
            return race.speedups(site, our_layer, sizes)

        if (kind := (*of.values(), str(largest))) not in self._speedups:
            sizes = sizes_to_race(self._captured, largest)
            self._speedups[kind] = recorded_speedups(self.races, of, sizes, run, log)
        return self._speedups[kind]

    @property
    def _captured(self) -> list[int]:
        return self.config.compilation_config.cudagraph_capture_sizes or []

    def _leave(self, site: Site, error: Exception) -> None:
        log.debug("gemmsmith leaves %s", site.path, exc_info=error)
        failure = f"it could not be checked: {type(error).__name__}: {error}".splitlines()[0]
        self.left.append(Left(site.path, str(error) if isinstance(error, Unsupported) else failure))


@torch.no_grad()  # type: ignore[untyped-decorator]
def _reload(site: Site, function: Function, stock: Process, layer: Module) -> None:
    """New weights have come in the checkpoint's layout. vLLM copies the result to where its graphs read it."""
    repacked = site.weights.repacked(layer, function)
    stock(layer)
    site.weights.replace(layer, repacked)


def _holds(parameter: Tensor | None, data: Tensor) -> bool:
    """Whether vLLM's processing left these very bytes, so that both sides can read them."""
    return (
        parameter is not None and parameter.is_contiguous() and torch.equal(parameter.flatten().view(torch.uint8), data)
    )
