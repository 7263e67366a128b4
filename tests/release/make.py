"""Makes the fixtures of this folder. They record a release, so they are never made again to mend a test.

    PYTHONPATH=RELEASE/src:RELEASE/tests python tests/release/make.py OUTDIR    # RELEASE is a checkout of c927545f0364
    python tests/release/make.py --packed OUTDIR                                # on an sm_90 GPU

Measured kernels come from the release's stand-in, so their figures are the cost model's, and no kernel has run.
"""

import argparse
import json
import lzma
import pickle
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import gemmsmith

HERE = Path(__file__).parent
PLAIN = {"name": "plain", "m": [16, 64], "n": 64, "k": 128}
BUNDLED = [
    PLAIN | {"m": [16, 512]},
    {"name": "fused", "m": 16, "n": 64, "k": 201, "dtype": "s8", "scale": "row", "bias": True, "out_dtype": "f16"},
    {"name": "sparse", "m": 16, "n": 72, "k": 256, "sparse": "b"},
    {"name": "quantised", "m": 16, "n": 72, "k": 256, "b_dtype": "u4", "group_size": 64, "zero_point": True},
]
IDENTIFIED = [
    {},
    *({"dtype": each} for each in ("bf16", "tf32", "f32", "f64", "s8", "u8", "s4", "u4", "e4m3", "e5m2")),
    *({"activation": each} for each in ("relu", "gelu", "gelu_tanh", "silu")),
    *({"dtype": "e4m3", "scale": each} for each in ("tensor", "row")),
    *({"sparse": each} for each in "ab"),
    {"k": 0},
    {"out_dtype": "f32"},
    {"accumulate": "fast"},
    {"bias": True, "add_c": True},
    {"a_dtype": "s8", "b_dtype": "u8"},
    {"a_layout": "col", "b_layout": "row"},
    {"lda": 256, "ldb": 256, "ldd": 64},
    {"lda": 264, "ldb": 272, "ldd": 80},
    {"a_offset_factor": 1, "b_offset_factor": 2, "d_offset_factor": 4},
    {"batch": 3},
    {"batch": 3, "stride_a": 8192, "stride_b": 0, "stride_d": 2048},
    {"b_dtype": "s8", "group_size": 256},
    {"a_dtype": "bf16", "b_dtype": "u4", "group_size": 32, "zero_point": True},
]


def write(path, value):
    """As JSON unless it is bytes, and compressed if the name says so."""
    data = value if isinstance(value, bytes) else json.dumps(value, indent=1).encode() + b"\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(lzma.compress(data) if path.suffix == ".xz" else data)


def make_lock(settings, out):
    from support import gemmsmith as run
    from support import running_server

    write(workloads := settings.data_dir / "workloads.json", [PLAIN])
    out.mkdir(exist_ok=True)
    with running_server(settings.data_dir, "--no-workers", GEMMSMITH_DATABASE_URL=settings.database_url) as server:
        result = run("lock", workloads, "--arch=sm_90", "--server", server.url, cwd=out)
    assert result.returncode == 0, result.stderr


def fill_store(settings, tuners, out):
    """Leaves the store as a power cut would, and records what the release answers about it."""
    from fleet import Fleet
    from in_process import serving
    from sqlalchemy import text
    from support import eventually

    with serving(settings, tuners) as api, Fleet(settings.data_dir, settings.database_url) as fleet:
        api.tune(PLAIN, trials=2)
        make_lock(settings, out)
        revoked = api.tune(PLAIN | {"name": "revoked", "m": 8})["kernel_id"]
        api.http.post(f"/v1/kernels/{revoked}/revoke", json={"reason": "for the fixture"}).raise_for_status()
        api.tune(PLAIN | {"name": "draft", "m": 4}, draft=True)
        api.http.delete(f"/v1/jobs/{api.submit(PLAIN | {'name': 'cancelled', 'm': 2}).json()['id']}")

        running = api.submit(PLAIN | {"name": "running", "m": 24}, trials=2).json()["id"]
        host = fleet.add_gpu(seconds_a_trial=3)
        eventually(lambda: api.job(running)["progress"]["trials_done"], 200)
        host.kill()
        api.submit(PLAIN | {"name": "queued", "m": 32})
        with api.database.transaction() as session:
            session.execute(text("UPDATE workers SET host = 'release'"))

        answers = {path: api.http.get(path).json() for path in ("/v1/jobs", "/v1/kernels")}
        paths = [f"/v1/jobs/{job['id']}/trials" for job in answers["/v1/jobs"]["items"]]
        paths.append("/v1/kernels/best?m=16&n=64&k=128&arch=sm_90")
        answers |= {path: api.http.get(path).raise_for_status().json() for path in paths}
        write(out / "answers.json.xz", {"headers": api.token("admin"), "answers": answers})


def make_stores(scratch, tuners, out):
    from postgres import Postgres, program

    from gemmsmith.service.cli.serve import migrated
    from gemmsmith.service.settings import Settings

    fill_store(migrated(Settings.of(scratch / "sqlite")).settings, tuners, out / "sqlite")
    with closing(sqlite3.connect(scratch / "sqlite/gemmsmith.db")) as connection:
        connection.execute("VACUUM INTO ?", [str(scratch / "whole.db")])
    write(out / "sqlite/gemmsmith.db.xz", (scratch / "whole.db").read_bytes())

    with Postgres() as postgres:
        url = postgres.database()
        fill_store(migrated(Settings.of(scratch / "postgresql", url)).settings, tuners, out / "postgresql")
        dump = subprocess.check_output([program("pg_dump"), "--no-owner", url])
    write(out / "postgresql/dump.sql.xz", dump)


def make_bundle(scratch, tuners, out):
    from in_process import serving

    from gemmsmith.service.cli.serve import migrated
    from gemmsmith.service.settings import Settings

    with serving(migrated(Settings.of(scratch / "bundle")).settings, tuners) as api:
        for workload in BUNDLED:
            api.tune(workload)
        request = {"workloads": BUNDLED, "arch": ["sm_90"], "prefix": "released"}
        write(out / "bundle.tar.gz", api.http.get(api.http.post("/v1/bundles", json=request).json()["url"]).content)
        write(out / "openapi.json.xz", api.http.get("/openapi.json").json())


def make_tables(out):
    import surface

    from gemmsmith.tuner.workload import Workload

    write(out / "commands.json.xz", surface.commands())
    write(out / "signatures.json.xz", {name: surface.signatures(name) for name in ("gemmsmith", "gemmsmith.torch")})
    rows = []
    for fields in ({"m": 16, "n": 64, "k": 256} | each for each in IDENTIFIED):
        w = Workload.parse(fields)
        rows.append(json.dumps({"fields": fields, "id": w.id, "function_id": w.function_id, "name": w.default_name}))
    write(out / "identities.jsonl", "".join(f"{row}\n" for row in rows).encode())


def make_packed(out):
    """The bytes are those of the release's own `pack` cubins. Small integers keep every product exact."""
    import cupy

    bundle, random = gemmsmith.load(HERE / "bundle.tar.gz"), np.random.default_rng(0)
    k, n, group = 256, 72, 64
    inputs = {
        "sparse": {"values": gemmsmith.prune(random.integers(-4, 5, (k, n)).astype(np.float16))},
        "quantised": {
            "values": random.integers(0, 16, (k, n), np.uint8),
            "scales": random.choice(np.float16([0.5, 1, 2]), (k // group, n)),
            "zeros": random.integers(6, 10, (k // group, n)).astype(np.float16),
        },
    }
    out.mkdir(parents=True, exist_ok=True)
    for name, arrays in inputs.items():
        packed = bundle[name].pack(**{key: cupy.asarray(array) for key, array in arrays.items()})
        np.savez_compressed(out / f"{name}.npz", **arrays, data=packed.data.get(), pack_format=packed.pack_format)


def make_pickles(out):
    weights = gemmsmith.quantise(np.arange(64.0).reshape(32, 2), group_size=32)
    packed = gemmsmith.Packed(np.arange(4, dtype=np.uint8), "sparse1-f16-b-k2-n1", (2, 1))
    (out / "operands.pickle").write_bytes(pickle.dumps((weights, packed)))


def make_the_rest(out):
    from in_process import Tuners

    with TemporaryDirectory() as scratch, Tuners() as tuners:
        make_bundle(Path(scratch), tuners, out)
        make_stores(Path(scratch), tuners, out)
    make_tables(out)
    make_pickles(out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--packed", action="store_true")
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    (make_packed if options.packed else make_the_rest)(options.out.resolve())
