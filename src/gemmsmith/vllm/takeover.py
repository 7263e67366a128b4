"""Decides for each site, while vLLM processes its weights, whether its function takes over."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import geometric_mean
from typing import Any

import torch
import vllm
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from gemmsmith.models.layers import Module
from gemmsmith.torch.operators.registry import Tensor, register
from gemmsmith.torch.races import recorded_speedups, twin
from gemmsmith.tuner.runtime import driver
from gemmsmith.tuner.runtime.function import Function
from gemmsmith.vllm import log, race
from gemmsmith.vllm.comparison import compare, compare_norm
from gemmsmith.vllm.formats import Unsupported
from gemmsmith.vllm.functions import Functions
from gemmsmith.vllm.norms import NormSite, pass_of
from gemmsmith.vllm.site import Left, Site
from gemmsmith.vllm.verdicts import Verdict, sizes_to_race

Process = Callable[[Module], None]  # a method's process_weights_after_loading
Race = Callable[[Iterable[int]], dict[int, float]]  # gives the speedup at each M


@dataclass
class Takeover:
    config: Any  # vLLM's
    functions: Functions
    taken: list[Site] = field(default_factory=list)
    fused: list[NormSite] = field(default_factory=list)
    left: list[Left] = field(default_factory=list)
    _speedups: dict[tuple[str, ...], dict[int, float]] = field(default_factory=dict)

    def offer(self, site: Site) -> None:
        """The decision is made when vLLM comes to the layer."""
        if reason := self.functions.lack(site.workload):
            self.left.append(Left(site.path, reason))
            return
        method, function = site.layer.quant_method, self.functions.by_id[site.workload.function_id]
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
        return _won(verdict, speedups)

    def _raced(self, site: Site, our_layer: Module) -> dict[int, float]:
        scheduler, is_head = self.config.scheduler_config, isinstance(site.layer, VocabParallelEmbedding)
        largest = scheduler.max_num_seqs if is_head else scheduler.max_num_batched_tokens
        rival = " ".join(type(part).__name__ for part in site.rival() if part is not None)

        def run(sizes: Iterable[int]) -> dict[int, float]:
            log.info("gemmsmith is racing %s against vLLM's %s", site.path, rival)
            return race.speedups(site, our_layer, sizes)

        return self._recorded(site.key, rival, site.gpu, largest, run)

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def offer_norms(self, sites: Sequence[NormSite]) -> None:
        """Comes after vLLM has processed the layers. Of norms that a graph cannot tell apart, all are fused or none."""
        norm_pass, by_pattern = pass_of(self.config), defaultdict(list)
        for site in sites:
            by_pattern[site.pattern].append(site)
        for pattern, alike in by_pattern.items():
            try:
                if pattern in norm_pass.refused:
                    raise Unsupported("a graph cannot tell it from a norm of the other model that was left")
                norm_pass.fusions[pattern] = self._norm_keys(alike)
                self.fused += alike
            except Exception as error:
                norm_pass.refuse(pattern)
                for site in alike:
                    self._leave(site, error)

    def _norm_keys(self, alike: Sequence[NormSite]) -> tuple[str, str]:
        """Raises Unsupported unless they are to be fused."""
        if reason := self.functions.lack(*alike[0].workloads):
            raise Unsupported(reason)
        first, second = (register(self.functions.by_id[w.function_id]) for w in alike[0].workloads)
        for site in alike:
            if site.before not in self.taken or site.after not in self.taken:
                raise Unsupported("a layer beside it is vLLM's")
            site.keys = first, second
            compare_norm(site)
        speedups = self._raced_norm(alike[0])
        _won(Verdict.for_all(speedups), speedups)
        return first, second

    def _raced_norm(self, site: NormSite) -> dict[int, float]:
        def run(sizes: Iterable[int]) -> dict[int, float]:
            log.info("gemmsmith is racing %s, fused and apart", site.path)
            return race.norm_speedups(site, sizes)

        rival = ", ".join(f"{layer.key} at {layer.verdict}" for layer in (site.before, site.after))
        largest = self.config.scheduler_config.max_num_batched_tokens
        return self._recorded(", ".join(site.keys), rival, site.before.gpu, largest, run)

    def _recorded(self, function: str, rival: str, gpu: int, largest: int, run: Race) -> dict[int, float]:
        versions = f"vLLM {vllm.__version__}, PyTorch {torch.__version__}"
        of = {"function": function, "gpu": driver.gpu(gpu).name, "versions": versions, "rival": rival}
        if (kind := (*of.values(), str(largest))) not in self._speedups:
            sizes = sizes_to_race(self._captured, largest)
            self._speedups[kind] = recorded_speedups(self.functions.races, of, sizes, run, log)
        return self._speedups[kind]

    @property
    def _captured(self) -> list[int]:
        return self.config.compilation_config.cudagraph_capture_sizes or []

    def _leave(self, site: Site | NormSite, error: Exception) -> None:
        log.debug("gemmsmith leaves %s", site.path, exc_info=error)
        failure = f"it could not be checked: {type(error).__name__}: {error}".splitlines()[0]
        self.left.append(Left(site.path, str(error) if isinstance(error, Unsupported) else failure))


def _won(verdict: Verdict, speedups: Mapping[int, float]) -> Verdict:
    if not verdict:
        raise Unsupported(f"vLLM is as fast: our speedup is {geometric_mean(speedups.values()):.2f}")
    return verdict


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
