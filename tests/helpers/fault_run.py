"""Tunes on a fleet while its processes are killed, its database is lost and its blobs are corrupted. Then checks that
no job was lost, and that no damaged byte was served.

The tests run a short one. For the full one, on both databases: python tests/helpers/fault_run.py [sqlite|postgresql]
"""

import hashlib
import json
import os
import random
import signal
import sqlite3
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing, nullcontext, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from fleet import Fleet, children
from postgres import Postgres, execute
from support import COMMAND, environment, eventually

from gemmsmith.service.cli.serve import migrated
from gemmsmith.service.server.audit import audit
from gemmsmith.service.store.settings import Settings
from gemmsmith.service.store.tables import BlobRow
from gemmsmith.tuner.bundle.verify import read_archive

TRIALS = 3
MODELS = ("Stand-in H100", "Stand-in H200")
KILLS = ("worker", "host", "api", "gpu process")
WRITERS, LOCKS = 16, 4

# The database itself counts every write that ends a job or changes an ended one, and every finished trial redone.
# A finalist gains its `final_us` later, which redoes nothing.
AUDIT_POSTGRESQL = """
CREATE TABLE audit (what text, job text);
CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS
    $$ BEGIN INSERT INTO audit VALUES (TG_TABLE_NAME, to_jsonb(NEW) ->> TG_ARGV[0]); RETURN NULL; END $$;
CREATE TRIGGER ended AFTER INSERT OR UPDATE ON jobs FOR EACH ROW
    WHEN (NEW.finished_at IS NOT NULL) EXECUTE FUNCTION audit('id');
CREATE TRIGGER redone AFTER UPDATE OF schedule, outcome, time_us, detail, elapsed_s ON trials
    FOR EACH ROW EXECUTE FUNCTION audit('job_id');
"""
AUDIT_SQLITE = """
CREATE TABLE audit (what text, job text);
CREATE TRIGGER born AFTER INSERT ON jobs WHEN NEW.finished_at BEGIN INSERT INTO audit VALUES ('jobs', NEW.id); END;
CREATE TRIGGER ended AFTER UPDATE ON jobs WHEN NEW.finished_at BEGIN INSERT INTO audit VALUES ('jobs', NEW.id); END;
CREATE TRIGGER redone AFTER UPDATE OF schedule, outcome, time_us, detail, elapsed_s ON trials
    BEGIN INSERT INTO audit VALUES ('trials', NEW.job_id); END;
"""


class Store:
    """The fleet's database: in a PostgreSQL cluster or, with none, a SQLite file."""

    def __init__(self, folder, postgres):
        self._postgres, self._file = postgres, folder / "gemmsmith.db"
        self.url = postgres.migrated_database() if postgres else f"sqlite:///{self._file}"
        self.database = migrated(Settings.of(folder, self.url))
        if postgres:
            execute(self.url, AUDIT_POSTGRESQL)
        else:
            with closing(sqlite3.connect(self._file)) as connection:
                connection.executescript(AUDIT_SQLITE)

    def rows(self, statement):
        with self.database.reading() as connection:
            return connection.exec_driver_sql(statement).all()

    def number(self, statement):
        return int(self.rows(statement)[0][0])

    def lose(self, seconds):
        """SQLite has no server to crash, so another program holds its write lock."""
        if self._postgres:
            self._postgres.crash()
            time.sleep(seconds)
            self._postgres.start()
        else:
            with closing(sqlite3.connect(self._file, timeout=60)) as connection:
                connection.execute("BEGIN EXCLUSIVE")
                time.sleep(seconds)

    def corrupt(self, chance, sha256):
        with self.database.transaction() as session:
            data = bytearray((row := session.get(BlobRow, sha256)).data)
            data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
            row.data = bytes(data)


def fault_run(folder, postgres, *, jobs, workers, kills, corruptions, outage_s, rounds, seed, seconds_a_trial):
    """Faults are spread over the jobs as they finish, so that each falls while there is work in hand.

    With `rounds` of writers, their locks come from commands that wait through the outage.
    """
    chance, store, began = random.Random(seed), Store(folder, postgres), time.monotonic()
    faults = ["outage", *["corruption"] * corruptions, *(KILLS[kill % len(KILLS)] for kill in range(kills))]
    chance.shuffle(faults)
    tally, accepted, locking = Counter(), [], []

    def finished():
        return store.number("SELECT count(*) FROM jobs WHERE finished_at IS NOT NULL")

    def busy():
        """The hosts with a job in hand or, if there is none, all."""
        running = store.rows("SELECT worker_id FROM jobs WHERE state = 'running' ORDER BY 1")
        return [fleet.host_of(worker) for (worker,) in running] or gpus

    def download(sha256):
        data = fleet.request("GET", f"/v1/blobs/{sha256}").content
        assert hashlib.sha256(data).hexdigest() == sha256
        tally["downloads checked"] += 1
        return data

    def bundle(kernel_id):
        made = fleet.request("POST", "/v1/bundles", json={"kernels": [{"name": "f", "id": kernel_id}]}).json()
        read_archive("bundle", download(made["sha256"]))
        return made["sha256"]

    def corrupt():
        """A cubin, a source or an archive. It is then downloaded, or bundled, or left for whoever comes across it."""
        query = "SELECT id, cubin_sha256, source_sha256 FROM kernels WHERE served ORDER BY 1"
        kernel_id, *parts = chance.choice(eventually(lambda: store.rows(query), 300))
        store.corrupt(chance, victim := chance.choice([*parts, bundle(kernel_id)]))
        chance.choice([lambda: download(victim), lambda: bundle(kernel_id), lambda: None])()

    with Fleet(folder, store.url) as fleet:
        apis = [fleet.add_api() for _ in range(2)]
        server = fleet.urls[0]
        gpus = [fleet.add_gpu(MODELS[index % 2], seconds_a_trial=seconds_a_trial) for index in range(workers)]
        for number, fault in enumerate(faults, 1):
            share = jobs * number // len(faults)
            for m in range(len(accepted) + 1, share + 1):
                options = {"gpu": chance.choice([None, None, *MODELS]), "priority": chance.randint(-2, 2)}
                accepted.append(fleet.submit({"m": m, "n": 64 << m // 25, "k": 64, "dtype": "f32"}, TRIALS, **options))
            eventually(lambda share=share: finished() >= share - 2 * workers, 300)
            time.sleep(chance.uniform(0, 2 * seconds_a_trial))
            if fault == "outage":
                locking = _start_locks(fleet, store, folder, server) if rounds else []
                tally["commands waiting at the outage"] = sum(process.poll() is None for process in locking)
                store.lose(outage_s)
            elif fault == "corruption":
                corrupt()
            elif fault in ("api", "host"):
                (host := chance.choice(apis if fault == "api" else busy())).kill()
                host.start()
            else:
                eventually(lambda fault=fault: _kill_one(chance, busy(), fault), 120)
        eventually(lambda: not store.rows("SELECT id FROM jobs WHERE finished_at IS NULL"), 300)
        assert [process.wait(300) for process in locking] == [0] * len(locking)

        for job in map(fleet.ended, accepted):
            assert job["state"] == "succeeded", job
            assert [trial["number"] for trial in fleet.trials(job["id"])] == list(range(TRIALS)), job
            manifest = fleet.get(f"/v1/kernels/{job['kernel_id']}")
            assert (manifest["status"], manifest["workload"]["m"]) == ("verified", job["workload"]["m"])
            assert job["gpu"] in (None, manifest["gpu"])
            download(manifest["sha256"])
        for _ in range(rounds):
            bundles = [json.loads((folder / f"{index}.lock").read_text())["sha256"] for index in range(LOCKS)]
            store.corrupt(chance, chance.choice(bundles))
            written = _write_at_once(folder, server)
            assert written in [read_archive("bundle", download(bundle)) for bundle in bundles]
            tally["folders left whole"] += 1

    assert len(set(accepted)) == jobs
    audited = Counter(map(tuple, store.rows("SELECT what, job FROM audit")))
    ended_once = Counter(("jobs", job) for (job,) in store.rows("SELECT id FROM jobs WHERE state = 'succeeded'"))
    faulty = store.rows("SELECT job_id, outcome, detail FROM trials WHERE outcome != 'ok'")
    assert audited == ended_once, (audited - ended_once, ended_once - audited, faulty)
    tally["mended by doctor"] = len(audit(store.database).damaged)
    tally["mended on reading"] = sum(host.log.read_text().count("damaged blob made again") for host in fleet.hosts)
    blobs = store.rows("SELECT sha256, data FROM blobs")
    assert all(hashlib.sha256(data).hexdigest() == sha256 for sha256, data in blobs)
    assert not store.rows("SELECT id FROM kernels WHERE revoked_at IS NOT NULL")
    figures = {
        "jobs": store.number("SELECT count(*) FROM jobs"),
        "faults": dict(Counter(faults)),
        "times a job was queued again": store.number("SELECT sum(attempt) FROM jobs"),
        "blobs": len(blobs),
        "seconds": round(time.monotonic() - began),
    }
    store.database.engine.dispose()
    return figures | tally


def _start_locks(fleet, store, folder, server):
    """Returns once each command's job has been accepted."""
    eventually(lambda: fleet.answers(server), 120)
    options = ["--dtype=f32", "--arch=sm_90", "--trials=20", "--name=locked", f"--server={server}", "--timeout=900"]
    commands = [
        [*COMMAND, "lock", f"8x{72 + 8 * index}x64", f"--lock={folder}/{index}.lock", *options]
        for index in range(LOCKS)
    ]
    started = [subprocess.Popen(command, env=environment(), stdout=subprocess.DEVNULL) for command in commands]
    eventually(lambda: store.number("SELECT count(*) FROM jobs WHERE name = 'locked'") == LOCKS, 120)
    return started


def _write_at_once(folder, server):
    """Gives the files that `gemmsmith fetch`, of different locks, leaves in one folder."""
    with TemporaryDirectory() as cache:
        fetch = [*COMMAND, "fetch", f"--server={server}", f"--out={folder}/out", f"--cache-dir={cache}"]
        commands = [[*fetch, f"--lock={folder}/{index % LOCKS}.lock"] for index in range(WRITERS)]
        writers = [subprocess.Popen(command, env=environment(), stdout=subprocess.DEVNULL) for command in commands]
        assert [writer.wait(300) for writer in writers] == [0] * WRITERS
    files = (path for path in (folder / "out").rglob("*") if path.is_file())
    return {str(path.relative_to(folder / "out")): path.read_bytes() for path in files}


def _kill_one(chance, hosts, kind):
    workers = [pid for host in hosts for pid in host.workers()]
    victims = workers if kind == "worker" else [pid for worker in workers for pid in children(worker)]
    with suppress(ProcessLookupError):
        if victims:
            os.kill(chance.choice(victims), signal.SIGKILL)
            return True
    return False


if __name__ == "__main__":
    for kind in sys.argv[1:] or ("sqlite", "postgresql"):
        # SQLite's writers wait 30 s for a lock, so a shorter outage would fail nothing.
        size = {"jobs": 100, "workers": 4, "kills": 16, "corruptions": 20, "outage_s": 40 if kind == "sqlite" else 8}
        with TemporaryDirectory() as scratch, nullcontext() if kind == "sqlite" else Postgres() as cluster:
            print(kind, fault_run(Path(scratch), cluster, **size, rounds=5, seed=1, seconds_a_trial=0.3), flush=True)
