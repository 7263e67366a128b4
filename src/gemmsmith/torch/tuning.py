"""`tune` and `workloads`: from a model to the functions that it needs."""

import csv
from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from gemmsmith.models.layers import Module
from gemmsmith.models.rows import DEFAULT_M
from gemmsmith.models.sources.modules import layers_of
from gemmsmith.torch.example import ExampleRunner
from gemmsmith.torch.layers.discovery import sites_of, unknown_modules
from gemmsmith.torch.layers.linear import LinearSite
from gemmsmith.torch.placement import place, wanted
from gemmsmith.torch.report import Placement, Report, report_of
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.workload.spec import Spec

Rows = int | str | Sequence[int]  # values of M

_COLUMNS = ("name", "m", "n", "k", "dtype", "bias")


def tune(
    model: Module,
    m: Rows = DEFAULT_M,
    *,
    out: str | PathLike[str] | None = None,
    server: str | None = None,
    trials: int | None = None,
    seconds: float | None = None,
    batch_invariant: bool = False,
    example: Callable[[], object] | None = None,
) -> Report:
    """Tunes what the store lacks for the model's layers, swaps them in place, and prints the report that it returns.

    `m` has the numbers of tokens that a call will have. `out` keeps a bundle, for `swap`. `trials` and `seconds` limit
    the search. With `batch_invariant`, a swapped layer gives a row the same bits at every M. `example` calls the
    model: it is run before and after the swap, and the report says what changed.
    """
    from gemmsmith.torch.outline import outline_of  # these load the service
    from gemmsmith.torch.tuning_client import obtain

    if not isinstance(model, torch.nn.Module):
        raise InvalidInput("model", f"should be a torch.nn.Module, not {type(model).__name__}")
    if example is not None and (not callable(example) or isinstance(example, torch.nn.Module)):
        raise InvalidInput("example", "should be a function that calls the model, such as `lambda: model(ids)`")
    needed = wanted(model, sites := sites_of(model), adapters=batch_invariant)  # PyTorch's GEMMs are not invariant
    specs = specs_of((site.fields | {"batch_invariant": batch_invariant} for site in needed), m)
    outline = outline_of(model, sites, needed, batch_invariant=batch_invariant)
    devices = {tensor.get_device() for tensor in (*model.parameters(), *model.buffers()) if tensor.is_cuda}
    runner = ExampleRunner(example, devices) if example else None
    if runner:
        runner.results()  # a wrong example should not wait for the tuning
    functions, failures = obtain(specs, devices, out=out, server=server, trials=trials, seconds=seconds, model=outline)
    before = runner.baseline() if runner else None
    placements = place(model, functions, failures)
    seen = runner.compared(before, placements) if runner and before else None
    layers = [placement.layer for placement in placements]
    others = [Placement(site, site, None, str(site.obstacle)) for site in unknown_modules(model, layers)]
    report = report_of(placements + others, seen)
    print(report)
    return report


def workloads(model: Module, m: Rows, *, out: str | PathLike[str] | None = None) -> list[dict[str, Any]]:
    """One workload for each kind of nn.Linear, as `Client.submit` takes it. `out` is a CSV for `gemmsmith tune`."""
    rows = {}
    for module, layer in layers_of(model, torch.nn.Linear):
        if not (site := LinearSite.of(module, layer)).obstacle:
            spec = _spec(site.fields, m)
            values_of_m = ",".join(str(workload.m) for workload in spec.workloads)
            rows[spec.name] = {"name": spec.name, "m": values_of_m} | site.fields
    if out is not None:
        with Path(out).open("w", newline="") as file:
            writer = csv.DictWriter(file, _COLUMNS)
            writer.writeheader()
            writer.writerows(rows.values())
    return list(rows.values())


def specs_of(fields: Iterable[Mapping[str, Any]], m: Rows) -> list[Spec]:
    """One for each distinct workload, under its default name."""
    distinct = {tuple(field.items()): field for field in fields}.values()
    return list({spec.name: spec for spec in (_spec(distinct_fields, m) for distinct_fields in distinct)}.values())


def _spec(fields: Mapping[str, Any], m: Rows) -> Spec:
    return Spec.parse({**fields, "m": list(m) if isinstance(m, range) else m})
