"""/v1/kernels/best under load, beside an empty FastAPI route. Needs wrk and PostgreSQL's server programs.

    PYTHONPATH=tests/helpers python benchmarks/load.py

Each request has a token and asks for a kernel drawn uniformly from all that are stored. The rows are copies of one
draft with placeholder timings, in a database that is thrown away. Rivals take turns, so that noise falls on all.
"""

import json
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from fleet import Fleet
from postgres import Postgres, execute
from sqlalchemy import insert

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.service.kernels import store
from gemmsmith.service.store import tokens
from gemmsmith.service.store.database import Database
from gemmsmith.service.store.settings import Settings
from gemmsmith.service.store.tables import BestRow, KernelRow, MeasurementRow
from gemmsmith.tuner.manifest.format import CERTIFICATION, Measurement
from gemmsmith.tuner.space.draft import draft
from gemmsmith.tuner.workload.fields import Workload

SIZES = (10_000, 100_000)
ROUNDS, SECONDS, CONNECTIONS = 9, 2, 64

EMPTY = """
import sys, fastapi, uvicorn
app = fastapi.FastAPI()
@app.get("/v1/kernels/best")
async def empty() -> None: pass
uvicorn.run(app, port=int(sys.argv[-1]), access_log=False)
"""
SCRIPT = """
request = function()
    return wrk.format("GET", "/v1/kernels/best?n=4096&k=4096&dtype=bf16&arch=sm_90&m=" .. math.random(%d))
end
init = function(arguments) math.randomseed(arguments[1]) end
done = function(summary, latency)
    local errors = summary.errors
    print(string.format("[%%f, %%f, %%d]", summary.requests / summary.duration * 1e6, latency:percentile(99) / 1e3,
        errors.status + errors.connect + errors.read + errors.timeout))
end
"""


def fill(database, size):
    """Returns a token."""
    workload = Workload.parse({"m": size + 1, "n": 4096, "k": 4096, "dtype": "bf16"})
    measurement = Measurement(baseline=None, checks=(), driver="none", trials=0, tuning_seconds=0)
    details = measurement.model_dump(mode="json") | {"certification": CERTIFICATION}
    with database.transaction() as session:
        row = store.save(session, draft(workload, ARCHS["sm_90"]))
        model = {column.name: getattr(row, column.name) for column in KernelRow.__table__.columns} | {"served": True}
        for first in range(1, size, 5000):
            ids = {m: workload.replace(m=m).id for m in range(first, first + 5000)}
            kernels = [model | {"id": kernel_id, "workload_id": kernel_id, "m": m} for m, kernel_id in ids.items()]
            timing = {"gpu": "placeholder", "time_us": 1, "details": details}
            best = {"gpu": "placeholder", "arch": "sm_90", "open_search": True}
            session.execute(insert(KernelRow), kernels)
            session.execute(insert(MeasurementRow), [timing | {"kernel_id": kernel_id} for kernel_id in ids.values()])
            session.execute(insert(BestRow), [best | {"kernel_id": e, "workload_id": e} for e in ids.values()])
        return tokens.create(session, "load", "read")


def measure(fleet, script, seed):
    """Requests a second, and p99 in ms."""
    header = f"Authorization: {fleet.headers['Authorization']}"
    command = ["wrk", "-t1", f"-c{CONNECTIONS}", f"-d{SECONDS}s", "-s", script, "-H", header, fleet.urls[0], str(seed)]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    rate, p99, errors = json.loads(output.splitlines()[-1])
    assert not errors, output
    return rate, p99


def peak_mib(fleet):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{fleet.hosts[0].process.pid}/status").read_text())[1]) / 1024


def main():
    with ExitStack() as stack:
        scratch, postgres = Path(stack.enter_context(TemporaryDirectory())), stack.enter_context(Postgres())
        rivals = {}
        for size in (0, *SIZES):
            url, script = postgres.migrated_database(), scratch / f"{size}.lua"
            script.write_text(SCRIPT % (size or SIZES[-1]))
            settings = Settings.of(scratch / str(size), url)
            fleet = stack.enter_context(Fleet(settings.data_dir, url))
            fleet.headers = {"Authorization": f"Bearer {fill(Database(settings), size)}"}
            execute(url, "VACUUM ANALYZE")
            fleet.add_api() if size else fleet.add_api(["-c", EMPTY], program=[sys.executable])
            fleet.get("/v1/kernels/best", m=1, n=4096, k=4096, dtype="bf16")
            rivals[size] = fleet, script
        rounds = [{size: measure(*rival, seed) for size, rival in rivals.items()} for seed in range(ROUNDS + 1)][1:]

        def spread(values, pattern):
            return f"{median(values):{pattern}} ({min(values):{pattern}} to {max(values):{pattern}})"

        for size, (fleet, _) in rivals.items():
            rates, p99s = zip(*(figures[size] for figures in rounds), strict=True)
            name = f"{size} kernels" if size else "empty route"
            print(f"{name}: {spread(rates, '.0f')} a second, p99 {spread(p99s, '.1f')} ms, {peak_mib(fleet):.0f} MiB")
        small, large = SIZES
        print("rate against the empty route:", spread([figures[large][0] / figures[0][0] for figures in rounds], ".2f"))
        print(
            f"p99 against {small} kernels:",
            spread([figures[large][1] / figures[small][1] for figures in rounds], ".2f"),
        )


if __name__ == "__main__":
    main()
