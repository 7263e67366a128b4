"""Races fused layers and experts against the stock modules, in the spans that cuBLASLt's figure does not settle."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path

import torch
from platformdirs import user_data_path

from gemmsmith.torch.fusion.modules import has_global_hooks
from gemmsmith.torch.layers.site import Site, StockRace
from gemmsmith.torch.operators.fallbacks import OFF_GPU, WATCHED
from gemmsmith.torch.operators.library import traced
from gemmsmith.torch.operators.policy import ALWAYS, Race, races_of
from gemmsmith.torch.operators.registry import Tensor, register
from gemmsmith.torch.races import recorded_speedups
from gemmsmith.tuner.manifest.kernel import choose
from gemmsmith.tuner.runtime import driver
from gemmsmith.tuner.runtime.arrays import TORCH
from gemmsmith.tuner.runtime.function import Function, calls_of, spans_of

_FOLDER = "module-races"
_RECORDING = "a graph is being captured or compiled"
_log = logging.getLogger("gemmsmith.torch")


class StockRaces:
    """Those of one swap. Sites with the same function, rival and device share a race."""

    def __init__(self) -> None:
        self._known: dict[tuple[Function, str, torch.device], StockRace] = {}

    def of(self, site: Site, function: Function) -> StockRace:
        spans = [span for span in map(Race.of, spans_of(function)) if site.needs_race(span)]
        if not spans or site.policy.over(function) == ALWAYS:
            return StockRace()
        weight = next(site.members[0].module.parameters())
        if (kind := (function, site.rival(), weight.device)) not in self._known:
            obstacle = _obstacle(weight)
            self._known[kind] = StockRace(obstacle=obstacle) if obstacle else _raced(site, function, spans, weight)
        return self._known[kind]


def _obstacle(weight: Tensor) -> str:
    if traced():
        return _RECORDING
    if not weight.is_cuda:
        return OFF_GPU
    if torch.cuda.is_current_stream_capturing():
        return _RECORDING
    return WATCHED if has_global_hooks() else ""


def _raced(site: Site, function: Function, spans: list[Race], weight: Tensor) -> StockRace:
    """A span's speedup is the worse of those at its ends. M rises, so a GPU that is nearly full races what fits."""
    every_span = register(function, overruled=[race for race in races_of(function) if race.lost])
    speedups, obstacle = dict[Race, float](), ""

    def run(sizes: Iterable[int]) -> dict[int, float]:
        found, random = {}, torch.Generator(weight.device).manual_seed(0)
        with torch.inference_mode(), torch.autocast(weight.device.type, enabled=False):
            for m in sizes:
                x = torch.randn(m, site.workload.k, generator=random, device=weight.device, dtype=weight.dtype)
                found[m] = site.speedup(every_span, x, random)
        return found

    try:
        gpu, folder = driver.gpu(TORCH.device("weight", weight)), _folder()
        versions = f"PyTorch {torch.__version__}"
        of = {"function": register(function), "gpu": gpu.name, "versions": versions, "rival": site.rival()}
        for span in spans:
            entry = choose(calls_of(function).entries, span.max_m, gpu.arch, gpu.shared_bytes)
            if entry and entry.kernel.manifest.arch == span.arch:
                speedups[span] = min(recorded_speedups(folder, of, (span.min_m, span.max_m), run, _log).values())
    except Exception as error:  # of any code that the model has, or for lack of memory
        _log.debug("gemmsmith could not race %s", site.path, exc_info=error)
        full = isinstance(error, torch.OutOfMemoryError)
        failure = f"it failed with {type(error).__name__}: {error}".splitlines()[0]
        obstacle = "the GPU has too little free memory" if full else failure
    torch.cuda.empty_cache()
    return StockRace(speedups, obstacle)


def _folder() -> Path:
    """In the local store's folder, which is found without loading the service."""
    return Path(os.environ.get("GEMMSMITH_DATA_DIR") or user_data_path("gemmsmith")).expanduser() / _FOLDER
