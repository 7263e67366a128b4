"""`swap`: puts a bundle's functions into a model."""

import logging
from collections import Counter
from collections.abc import Mapping

import torch

from gemmsmith.models.layers import Module
from gemmsmith.torch.fusion.modules import unfuse
from gemmsmith.torch.fusion.sites import connect, fusions_of
from gemmsmith.torch.layers.discovery import sites_of
from gemmsmith.torch.layers.site import Site
from gemmsmith.torch.operators.fallbacks import warn
from gemmsmith.torch.operators.policy import archs_without_spans
from gemmsmith.torch.report import LOST, LOST_TO_STOCK, Outcome, Placement, left_to_pytorch, races_in_words
from gemmsmith.torch.stock_races import StockRaces
from gemmsmith.tuner.runtime.function import Function, calls_of

_NO_KERNEL = "the bundle has no kernel for"
_IN_ADAPTER = "an adapter's small GEMMs are left to PyTorch"
_log = logging.getLogger("gemmsmith.torch")


def swap(model: Module, bundle: Mapping[str, Function]) -> list[Outcome]:
    """Makes each layer call its function of `bundle`, in place. Logs a warning for those that it leaves alone.

    Layers are fused where the bundle has a function for that. They stay the same objects, with the same parameters.
    The outcomes are those of every `nn.Linear`, and of each other layer that was swapped.
    """
    placements = place(model, bundle)
    for reason, count in Counter(placement.reason for placement in placements if not placement.function).items():
        _log.warning("gemmsmith left %d of %d linear layers alone: %s", count, len(placements), reason)
    for obstacle in sorted({placement.site.race.obstacle for placement in placements} - {""}):
        _log.warning("gemmsmith could not race some layers against the stock modules, because %s", obstacle)
    if names := {
        placement.function.name
        for placement in placements
        if placement.function and archs_without_spans(placement.function)
    }:
        _log.warning(
            "gemmsmith has no spans for %s, which may be slower than PyTorch away from the tuned values of M; "
            "`gemmsmith tune --out` or `gemmsmith lock --update` on a GPU adds them",
            ", ".join(sorted(names)),
        )
    return [placement.outcome for placement in placements if placement.function or _is_linear(placement.layer.module)]


def _is_linear(module: Module) -> bool:
    """Or one of our own, which stands in the place of one."""
    return isinstance(module, torch.nn.Linear) or hasattr(type(module), "gemmsmith_site")


def wanted(model: Module, sites: list[Site] | None = None, *, adapters: bool = False) -> list[Site]:
    """The sites whose functions serve the model best. It is not changed."""
    sites = [site for site in sites or sites_of(model) if adapters or not site.in_adapter]
    fusions = [fusion for fusion in fusions_of(model, sites) if not fusion.obstacle]
    fused = {member for fusion in fusions for member in fusion.members}
    alone = (site for site in sites if not site.obstacle and site not in fused)
    return [*fusions, *alone, *(fusion.spare for fusion in fusions if fusion.spare)]


def place(model: Module, bundle: Mapping[str, Function], failures: Mapping[str, str] = {}) -> list[Placement]:
    """Replaces any earlier swap. `failures` says why functions are missing, by their default names."""
    functions = {calls_of(function).workload.function_id: function for function in bundle.values()}
    sites, tried = sites_of(model), dict[Site, list[Placement]]()
    unfuse(model)
    warn.cache_clear()
    for site in sites:
        site.remove()
    fusions, installed, races = fusions_of(model, sites), set(), StockRaces()
    refused = {member: fusion for fusion in fusions if fusion.obstacle for member in fusion.members}
    for site in (*(fusion for fusion in fusions if not fusion.obstacle), *sites):
        function, reason = _match(site, functions, failures, races)
        if function:
            site.install(function)
            installed.add(site)
        for member in site.members:
            tried.setdefault(member, []).append(Placement(member, site, function, reason, refused.get(member)))
    connect(fused := [site for site in fusions if site in installed])
    for spare in (site.spare for site in fused if site.spare):
        if function := _match(spare, functions, failures, races)[0]:
            spare.install(function)
    return [max(tried[site], key=_priority) for site in sites]


def _priority(placement: Placement) -> tuple[bool, bool, bool]:
    """A layer is reported with its fusion, unless the layer did better alone or the bundle has nothing for either."""
    served, known = placement.function is not None, not placement.reason.startswith(_NO_KERNEL)
    return served, known, known == (placement.site is not placement.layer)


def _match(
    site: Site, functions: Mapping[str, Function], failures: Mapping[str, str], races: StockRaces
) -> tuple[Function | None, str]:
    """The function that the site should call, if any, and why. A batch-invariant one comes first."""
    if site.obstacle:
        return None, site.obstacle
    invariant = site.workload.replace(batch_invariant=True)
    if invariant.function_id in functions or invariant.default_name in failures:
        site.workload = invariant
    if not (function := functions.get(site.workload.function_id)):
        name = site.workload.default_name
        return None, failures.get(name, _IN_ADAPTER if site.in_adapter else f"{_NO_KERNEL} {name}")
    site.race = races.of(site, function)
    figures, policy = races_in_words(function), site.policy.over(function, site.race.overruled)
    if not policy.ever_pays(function):
        return None, LOST_TO_STOCK if site.race.speedups else f"{LOST}: {figures}"
    return function, figures + left_to_pytorch(function, policy)
