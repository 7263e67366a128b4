"""Times every page of the dashboard on a real server over a large store, and fails if one is too slow or too large.

    PYTHONPATH=tests/helpers python benchmarks/dashboard.py [--kernels 100000] [--trials 2000]

The store is synthetic and temporary: copies of one real manifest with other sizes, and random figures.
"""

import argparse
import random
import statistics
import sys
import time
from dataclasses import asdict
from datetime import timedelta
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import quote, urlencode

from sqlalchemy import insert
from support import running_server

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.service.dashboard.pages import PAGE_SIZE
from gemmsmith.service.kernels import manifests
from gemmsmith.service.schemas import JobRequest
from gemmsmith.service.store import blobs
from gemmsmith.service.store.database import Database
from gemmsmith.service.store.settings import Settings
from gemmsmith.service.store.tables import BestRow, JobRow, KernelRow, LayerRow, MeasurementRow, ModelRow, TrialRow, now
from gemmsmith.tuner.codegen.target import Target
from gemmsmith.tuner.manifest.format import Measurement
from gemmsmith.tuner.space.draft import draft
from gemmsmith.tuner.space.legal import build_space
from gemmsmith.tuner.workload.fields import Workload

LIMIT_MS, LIMIT_BYTES = 500, 1_000_000
REPEATS = 5
MODELS = {"small": 20, "large": 2000}  # by id, their numbers of layers
ARCH, GPU = ARCHS["sm_90"], "NVIDIA H100 80GB HBM3"
MODEL = Workload.parse({"m": 512, "n": 4096, "k": 4096, "dtype": "bf16"})
VALUES_OF_M = [1 << power for power in range(10)]
DETAILS = Measurement(baseline="cuBLASLt", checks=(), driver="synthetic", trials=64, tuning_seconds=1).model_dump()


def fill(database, kernels, trials):
    """One job for each function, and every kernel the best of its workload. Returns the long job and an old kernel."""
    rng, kernel, began = random.Random(0), draft(MODEL, ARCH), now() - timedelta(days=7)
    manifest = kernel.manifest.model_dump(mode="json", include=set(kernel.manifest.model_fields_set))
    rows = {table: [] for table in (KernelRow, MeasurementRow, BestRow, JobRow, TrialRow, ModelRow, LayerRow)}
    with database.transaction() as session:
        shared = {
            "arch": ARCH.name,
            "intrinsic": kernel.manifest.schedule.intrinsic,
            "generator": kernel.manifest.provenance.generator,
            "cubin_sha256": blobs.put(session, kernel.cubin),
            "source_sha256": blobs.put(session, kernel.source.encode()),
        }
        for index in range(kernels // len(VALUES_OF_M)):
            ids, made = {}, {"created_at": began + timedelta(seconds=index)}
            for m in VALUES_OF_M:
                workload = MODEL.replace(m=m, n=64 * (1 + index % 500), k=64 * (1 + index // 500))
                ids[str(m)] = kernel_id = f"{rng.getrandbits(128):032x}"
                rows[KernelRow].append(
                    {"id": kernel_id, "workload_id": workload.id, "function_id": workload.function_id}
                    | manifests.columns(manifest | {"id": kernel_id, "workload": workload.model_dump()})
                    | workload.model_dump(include={"m", "n", "k", "a_dtype", "b_dtype"})
                    | shared
                    | made
                )
                time_us, speedup = rng.uniform(5, 500), round(rng.lognormvariate(0.05, 0.15), 4)
                figures = {"time_us": time_us, "baseline_us": time_us * speedup, "speedup": speedup}
                where = {"kernel_id": kernel_id, "gpu": GPU}
                rows[MeasurementRow].append(where | figures | {"details": DETAILS})
                rows[BestRow].append(where | {"workload_id": workload.id, "arch": ARCH.name, "open_search": True})
            name = f"layer_{index}"
            request = JobRequest(workload=workload.fields() | {"name": name, "m": VALUES_OF_M}, arch=ARCH.name)
            rows[JobRow].append(
                {"id": f"{index:032x}", "name": name, "function_id": workload.function_id, "state": "succeeded"}
                | {"request": request.model_dump(), "kernel_ids": ids}
                | {"dispatch": [{"max_m": int(m), "kernel_id": kernel_id} for m, kernel_id in ids.items()]}
                | request.model_dump(include={"arch", "draft", "priority"})
                | made
            )
        job = rows[JobRow][-1]
        for number, schedule in enumerate(islice(cycle(build_space(MODEL, Target.typical(ARCH))), trials)):
            ended = {"outcome": "ok", "time_us": rng.uniform(30, 90), "detail": ""}
            if number % 20 == 0:
                ended = {"outcome": "compile_error", "time_us": None, "detail": "error " * 166}
            place = {"job_id": job["id"], "m": 1, "number": number, "elapsed_s": number / 10}
            rows[TrialRow].append(place | ended | {"schedule": asdict(schedule)})
        for model_id, layers in MODELS.items():
            rows[ModelRow].append({"id": model_id, "name": model_id, "left_out": [], "created_at": began})
            for position, job_row in enumerate(rows[JobRow][-layers:]):
                layer = {"name": job_row["name"], "count": 32, "job_id": job_row["id"], "joined": False}
                rows[LayerRow].append({"model_id": model_id, "position": position} | layer)
        for table, values in rows.items():
            session.execute(insert(table), values)
    return job, rows[KernelRow][PAGE_SIZE]


def paths(job, kernel):
    """Every page, with searches that match everything, a little and nothing."""
    deep = urlencode({"after": kernel["id"], "after_gpu": GPU})
    filters = ["", deep, "status=best", "status=verified", f"gpu={quote(GPU)}", "dtype=bf16&arch=sm_90", "q=layer"]
    filters += ["q=layer_17", "q=16x4096x64", "q=wgmma", f"function={kernel['function_id']}"]
    filters += ["q=absent", "dtype=s4", "arch=sm_80", "gpu=other", "status=draft", "status=stale", "status=revoked"]
    filters += ["q=fp8", "q=gate", "q=123456", "status=contended"]
    queries = [f"show={show}&{condition}".rstrip("&") for condition in filters for show in ("newest", "losses")]
    return [
        *("/", "/submit?m=512&n=4096&k=4096&dtype=e4m3", "/submit/file", "/jobs", "/docs", "/sign-in"),
        *("/models", "/models/small", "/models/large", "/models/large?tokens=100&sort=-share"),
        *("/functions", "/functions?q=layer_17", "/functions?q=fp8"),
        f"/functions/{kernel['function_id']}",
        *(f"/jobs/{job['id']}{query}" for query in ("", "?sort=outcome")),
        *(f"/kernels?{query}" for query in queries),
        *(f"/kernels/{kernel['id']}{rest}" for rest in ("", "/source")),
        *("/intrinsics", "/intrinsics/wgmma_m64n256k32_e4m3_e4m3_f32"),
    ]


def measure(client, path):
    """Milliseconds for each of a few requests, and the size of the page."""
    times = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        response = client.get(path).raise_for_status()
        times.append(1000 * (time.perf_counter() - began))
    return times, len(response.content)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", type=int, default=100_000)
    parser.add_argument("--trials", type=int, default=2000)
    options = parser.parse_args()
    with TemporaryDirectory() as folder:
        database = Database(Settings.of(Path(folder)))
        database.migrate()
        job, kernel = fill(database, options.kernels, options.trials)
        database.engine.dispose()
        with running_server(Path(folder), "--no-workers") as server:
            measured = {path: measure(server.http, path) for path in paths(job, kernel)}
    print("median ms  worst ms      kB  page")
    for path, (times, size) in measured.items():
        print(f"{statistics.median(times):9.0f} {max(times):9.0f} {size / 1000:7.0f}  {path}")
    over = [path for path, (times, size) in measured.items() if max(times) > LIMIT_MS or size > LIMIT_BYTES]
    sys.exit(f"over {LIMIT_MS} ms or {LIMIT_BYTES:,} bytes: {', '.join(over)}" if over else 0)


if __name__ == "__main__":
    main()
