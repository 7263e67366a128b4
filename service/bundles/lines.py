"""The `kernels` of a request for a bundle."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from gemmsmith.service.schemas import Job
from gemmsmith.tuner.manifest.span import Span
from gemmsmith.tuner.workload.spec import Spec


def lines_of_job(spec: Spec, job: Job) -> list[dict[str, Any]]:
    if job.spans:
        return lines_of_spans(spec, job.spans)
    return [{"name": spec.name, "id": line.kernel_id, "max_m": line.max_m} for line in job.dispatch]


def lines_of_spans(spec: Spec, spans: Sequence[Span]) -> list[dict[str, Any]]:
    """Takes those of one architecture. The first kernel also serves every M below them, and the last all above."""
    runs = [list(run) for _, run in groupby(spans, lambda span: span.kernel_id)]
    limits = [*(run[-1].max_m for run in runs[:-1]), spec.workloads[-1].max_m]
    return [
        {"name": spec.name, "id": run[0].kernel_id, "max_m": limit, "spans": [span.model_dump() for span in run]}
        for run, limit in zip(runs, limits, strict=True)
    ]
