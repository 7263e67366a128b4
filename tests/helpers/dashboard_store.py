"""A store with the figures that a test needs, and a page as a person reads it."""

import html
import re
from dataclasses import replace
from functools import cache

from in_process import H100, SMALL

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.service.kernels import store
from gemmsmith.service.schemas import JobRequest
from gemmsmith.service.store.database import insert
from gemmsmith.service.store.tables import BestRow, JobRow, TunedIntervalRow, now
from gemmsmith.tuner.bundle.index import sha256
from gemmsmith.tuner.manifest.format import Measurement
from gemmsmith.tuner.space.draft import draft
from gemmsmith.tuner.workload.fields import Workload

OWN = {"Origin": "http://localhost"}
RACED = Measurement(baseline="cuBLASLt", checks=("stand-in",), driver="stand-in", trials=1, tuning_seconds=1)


@cache
def compiled():
    return draft(Workload.parse(SMALL), ARCHS["sm_90"])


def put(api, kernel_id, speedup=None, gpu=H100, best=True, pinned=False, raced=None, **fields):
    """Stores the one compiled kernel under another id and workload: a draft, unless it has a speedup."""
    workload = Workload.parse(SMALL | fields)
    cubin = compiled().cubin + kernel_id.encode()  # its own, or one revocation would take them all
    kernel = replace(compiled(), cubin=cubin).labelled(id=kernel_id, workload=workload, sha256=sha256(cubin))
    if speedup:
        figures = {"time_us": 10, "baseline_us": 10 * speedup, "speedup": speedup}
        kernel = kernel.labelled(gpu=gpu, **figures, measurement=RACED.model_copy(update=raced))
    with api.database.transaction() as session:
        store.save(session, kernel)
        if speedup and best:
            place = {"workload_id": workload.id, "arch": "sm_90", "gpu": gpu, "open_search": not pinned}
            insert(session, BestRow, kernel_id=kernel_id, **place)


def add_spans(api, low_id, high_id, spans):
    """Takes a kernel's id, the first and last M and the speedup of each span between two kernels."""
    fields = ("kernel_id", "min_m", "max_m", "speedup")
    stored = [dict(zip(fields, span, strict=True), arch="sm_90") for span in spans]
    with api.database.transaction() as session:
        session.add(TunedIntervalRow(low_id=low_id, high_id=high_id, gpu=H100, spans=stored, raced_at=now()))


def add_job(api, job_id, **fields):
    """One that has ended, whether or not today's generator has a kernel for it."""
    w = Workload.parse(SMALL | fields)
    request = JobRequest(workload=w.fields(), arch="sm_90")
    same = request.model_dump(include={"arch", "draft", "priority"}) | {"request": request.model_dump()}
    with api.database.transaction() as session:
        session.add(JobRow(id=job_id, name="-", function_id=w.function_id, state="succeeded", **same))


def text(response, status=200):
    assert response.status_code == status, response.text
    visible = re.sub(r"<figure class=\"chart\".*?</figure>|<[^>]*>", " ", response.text)
    return " ".join(html.unescape(visible).split())


def snippets(response):
    """Any epilogue, and then curl, CMake, Python, PyTorch and C, as they are shown."""
    assert response.status_code == 200, response.text
    return [html.unescape(snippet) for snippet in re.findall(r"<pre[^>]*><code>(.*?)</code>", response.text, re.S)]


def function_page(**fields):
    return f"/functions/{Workload.parse(SMALL | fields).function_id}"


def add_model(api, counts, name="model", left_out=(), engine=None, **options):
    """Takes the count and the fields of each layer, by name. Returns the address of its page."""
    layers = [
        {"name": layer, "count": count, "job_id": api.submit(SMALL | fields | {"name": layer}, **options).json()["id"]}
        for layer, (count, fields) in counts.items()
    ]
    model = {"name": name, "layers": layers, "left_out": left_out, "engine": engine}
    return api.http.post("/v1/models", json=model).json()["url"]
