"""Tunes on a fleet while its processes are killed and its database crashes, and then checks that nothing was lost.

The tests run a short one. For the full one: python tests/fault_run.py
"""

import hashlib
import os
import random
import signal
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from fleet import Fleet, children
from postgres import Postgres, execute
from support import eventually

TRIALS = 3
MODELS = ("Stand-in H100", "Stand-in H200")

# The database itself counts every write that ends a job or changes an ended one, and every finished trial redone.
AUDIT = """
CREATE TABLE audit (what text, job text);
CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS
    $$ BEGIN INSERT INTO audit VALUES (TG_TABLE_NAME, to_jsonb(NEW) ->> TG_ARGV[0]); RETURN NULL; END $$;
CREATE TRIGGER ended AFTER INSERT OR UPDATE ON jobs FOR EACH ROW
    WHEN (NEW.finished_at IS NOT NULL) EXECUTE FUNCTION audit('id');
CREATE TRIGGER redone AFTER UPDATE ON trials FOR EACH ROW EXECUTE FUNCTION audit('job_id');
"""


def fault_run(folder, postgres, *, jobs, workers, kills, seed, seconds_a_trial):
    """Faults are spread over the jobs as they finish, so that each falls while there is work in hand."""
    chance, url, began = random.Random(seed), postgres.migrated_database(), time.monotonic()
    faults = ["postgres", *(("worker", "host", "api", "gpu process")[kill % 4] for kill in range(kills))]
    chance.shuffle(faults)
    execute(url, AUDIT)

    def finished():
        return execute(url, "SELECT count(*) FROM jobs WHERE finished_at IS NOT NULL")[0][0]

    def busy():
        """The hosts with a job in hand or, if there is none, all."""
        holders = execute(url, "SELECT worker_id FROM jobs WHERE state = 'running' ORDER BY 1")
        return [fleet.host_of(worker) for (worker,) in holders] or gpus

    with Fleet(folder, url) as fleet:
        apis = [fleet.add_api() for _ in range(2)]
        gpus = [fleet.add_gpu(MODELS[index % 2], seconds_a_trial=seconds_a_trial) for index in range(workers)]
        accepted = []
        for number, fault in enumerate(faults, 1):
            share = jobs * number // len(faults)
            for m in range(len(accepted) + 1, share + 1):
                options = {"gpu": chance.choice([None, None, *MODELS]), "priority": chance.randint(-2, 2)}
                accepted.append(fleet.submit({"m": m, "n": 64 << m // 25, "k": 64, "dtype": "f32"}, TRIALS, **options))
            eventually(lambda share=share: finished() >= share - 2 * workers, 300)
            time.sleep(chance.uniform(0, 2 * seconds_a_trial))
            if fault == "postgres":
                postgres.crash()
                time.sleep(2)
                postgres.start()
            elif fault in ("api", "host"):
                (host := chance.choice(apis if fault == "api" else busy())).kill()
                host.start()
            else:
                eventually(lambda fault=fault: _kill_one(chance, busy(), fault), 120)
        eventually(lambda: not execute(url, "SELECT id FROM jobs WHERE finished_at IS NULL"), 300)

        for job in map(fleet.ended, accepted):
            assert job["state"] == "succeeded", job
            assert [trial["number"] for trial in fleet.trials(job["id"])] == list(range(TRIALS)), job
            manifest = fleet.get(f"/v1/kernels/{job['kernel_id']}")
            assert (manifest["status"], manifest["workload"]["m"]) == ("verified", job["workload"]["m"])
            assert job["gpu"] in (None, manifest["gpu"])
            cubin = fleet.request("GET", f"/v1/kernels/{job['kernel_id']}/binary").content
            assert hashlib.sha256(cubin).hexdigest() == manifest["sha256"]

    assert len(set(accepted)) == jobs
    assert sorted(map(tuple, execute(url, "SELECT what, job FROM audit"))) == [
        ("jobs", job) for job in sorted(accepted)
    ]
    blobs = execute(url, "SELECT sha256, data FROM blobs")
    assert all(hashlib.sha256(data).hexdigest() == sha256 for sha256, data in blobs)
    return {
        "jobs": jobs,
        "faults": dict(Counter(faults)),
        "times a job was queued again": int(execute(url, "SELECT sum(attempt) FROM jobs")[0][0]),
        "blobs": len(blobs),
        "seconds": round(time.monotonic() - began),
    }


def _kill_one(chance, hosts, kind):
    workers = [pid for host in hosts for pid in host.workers()]
    victims = workers if kind == "worker" else [pid for worker in workers for pid in children(worker)]
    with suppress(ProcessLookupError):
        if victims:
            os.kill(chance.choice(victims), signal.SIGKILL)
            return True
    return False


if __name__ == "__main__":
    with TemporaryDirectory() as scratch, Postgres() as cluster:
        print(fault_run(Path(scratch), cluster, jobs=200, workers=4, kills=30, seed=1, seconds_a_trial=0.3))
