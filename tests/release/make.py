"""Makes a release's fixtures with that release's own code. They are a record, so never make them again to mend a test.

    PYTHONPATH=RELEASE/src:RELEASE/tests:tests/helpers python tests/release/make.py tests/release/COMMIT
    PYTHONPATH=RELEASE/src python tests/release/make.py --packed tests/release/COMMIT

RELEASE is its checkout, and the second command needs an sm_90 GPU.

This file fits the latest release, 020a4cfe0c4c. That commit has the version of it that made the earlier one's fixtures.
Measured kernels come from the release's stand-in, so their figures are the cost model's, and no kernel has run.
"""

import argparse
import json
import lzma
import pickle
import re
import sqlite3
import subprocess
from contextlib import closing
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import gemmsmith

PLAIN = {"name": "plain", "m": [16, 64], "n": 64, "k": 128}
GATE = {"gate": "halves", "activation": "relu"}
LOCKED = [PLAIN, PLAIN | GATE | {"name": "gated", "m": 16}]
U4 = {"b_dtype": "u4", "group_size": 64, "zero_point": True}
PACKED = {
    "sparse": {"sparse": "b"} | GATE,
    "gated": U4 | GATE,
    "grouped": U4 | {"groups": 3},
    "ordered": U4 | {"act_order": True},
    "nvfp4": {"a_dtype": "bf16", "b_dtype": "e2m1", "scale_dtype": "e4m3", "out_dtype": "f32"},
    "experts": {"n": 64, "b_dtype": "e2m1", "scale_dtype": "e8m0", "groups": 3, "top_k": 2, "bias": True} | GATE,
}
BUNDLED = [PLAIN, *({"name": name, "m": 16, "n": 72, "k": 256} | fields for name, fields in PACKED.items())]

EPILOGUE = {
    "bias": [False, True],
    "add_c": [False, True],
    "activation": ["none", "relu", "gelu", "gelu_tanh", "silu", "swiglu_oai"],
    "gate": ["none", "halves", "interleaved"],
    "scale": ["none", "tensor", "row", "block"],
}
LAYER = {"groups": 8, "top_k": 2, "gate": "halves", "activation": "silu"}
IDENTIFIED = [
    *PACKED.values(),
    {"groups": 8},
    {"groups": 8, "top_k": 2, "activation": "gelu"},
    LAYER,
    LAYER | {"dtype": "e4m3", "scale": "block", "a_from": "bf16"},
    LAYER | {"a_dtype": "bf16", "b_dtype": "e2m1", "group_size": 16, "scale": "tensor"},
    LAYER | {"a_dtype": "bf16", "b_dtype": "e2m1", "group_size": 32, "gate": "interleaved", "activation": "swiglu_oai"},
    *({"dtype": "s8", "scale": scale, "a_from": "f16"} for scale in ("tensor", "row")),
    *({"b_dtype": "e4m3", "scale": scale} for scale in EPILOGUE["scale"]),
    {"dtype": "s8", "activation": "relu", "bias": True, "add_c": True},
    {"batch_invariant": True},
]


def write(path, value):
    """As JSON unless it is bytes, and compressed if the name says so."""
    data = value if isinstance(value, bytes) else json.dumps(value, indent=1).encode() + b"\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(lzma.compress(data) if path.suffix == ".xz" else data)


def make_lock(settings, workloads, out, *options):
    from support import gemmsmith as run
    from support import running_server

    write(out / "workloads.json", workloads)
    with running_server(settings.data_dir, "--no-workers", GEMMSMITH_DATABASE_URL=settings.database_url) as server:
        result = run("lock", "workloads.json", "--arch=sm_90", "--server", server.url, *options, cwd=out)
    assert result.returncode == 0, result.stderr
    return json.loads((out / "gemmsmith.lock").read_text())


def fill_store(settings, tuners, out):
    """Leaves the store as a power cut would, and records what the release answers about it."""
    from fleet import Fleet
    from in_process import serving
    from sqlalchemy import text
    from support import eventually

    with serving(settings, tuners) as api, Fleet(settings.data_dir, settings.database_url) as fleet:
        tuned = [api.tune(workload, trials=2) for workload in LOCKED]
        make_lock(settings, LOCKED, out, "--dtype=f16")  # an option for it to remember
        revoked = api.tune(PLAIN | {"name": "revoked", "m": 8})["kernel_id"]
        api.http.post(f"/v1/kernels/{revoked}/revoke", json={"reason": "for the fixture"}).raise_for_status()
        api.tune(PLAIN | {"name": "draft", "m": 4}, draft=True)
        api.http.delete(f"/v1/jobs/{api.submit(PLAIN | {'name': 'cancelled', 'm': 2}).json()['id']}")

        running = api.submit(PLAIN | {"name": "running", "m": 24}, trials=2).json()["id"]
        host = fleet.add_gpu(seconds_a_trial=3)
        eventually(lambda: api.job(running)["progress"]["trials_done"], 200)
        host.kill()
        queued = api.submit(PLAIN | GATE | {"name": "queued", "m": 32}).json()
        layers = [{"name": f"mlp.{job['name']}", "job_id": job["id"], "count": 24} for job in (*tuned, queued)]
        model = {"name": "released-model", "layers": layers, "left_out": ["conv1 is a convolution"]}
        page = api.http.post("/v1/models", json=model).raise_for_status().json()["url"]
        with api.database.transaction() as session:
            session.execute(text("UPDATE workers SET host = 'release'"))

        answers = {path: api.http.get(path).json() for path in ("/v1/jobs", "/v1/kernels")}
        paths = [f"/v1/jobs/{job['id']}/trials" for job in answers["/v1/jobs"]["items"]]
        paths.append("/v1/kernels/best?m=16&n=64&k=128&arch=sm_90")
        answers |= {path: api.http.get(path).raise_for_status().json() for path in paths}
        write(out / "answers.json.xz", {"headers": api.token("admin"), "answers": answers, "models": {page: model}})


def make_stores(scratch, tuners, out):
    from postgres import Postgres, program

    from gemmsmith.service.cli.serve import migrated
    from gemmsmith.service.store.settings import Settings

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
    from gemmsmith.service.store.settings import Settings

    with serving(migrated(Settings.of(scratch / "bundle")).settings, tuners) as api:
        for workload in BUNDLED:
            api.tune(workload)
        lock = make_lock(api.database.settings, BUNDLED, scratch, "--prefix=released")
        write(out / "bundle.tar.gz", api.http.get(f"/v1/blobs/{lock['sha256']}").content)
        write(out / "openapi.json.xz", api.http.get("/openapi.json").json())


def make_surface(out):
    """Of Python's names, only those that the release's docs have as code are promised."""
    import surface

    docs = "".join(path.read_text() for path in (Path(gemmsmith.__file__).parents[2] / "docs").glob("*.md"))
    words = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`.*?`", docs, re.DOTALL))))
    words |= {"__call__", "__enter__", "__exit__"}
    signatures = {
        module: {name: found for name, found in surface.signatures(module).items() if set(name.split(".")) <= words}
        for module in ("gemmsmith", "gemmsmith.torch")
    }
    write(out / "signatures.json.xz", signatures)
    write(out / "commands.json.xz", surface.commands())


def make_identities(out):
    """Has every epilogue that the release accepts."""
    from gemmsmith.tuner.workload.fields import Workload
    from gemmsmith.tuner.workload.packing import packing_of

    epilogues = (dict(zip(EPILOGUE, values, strict=True)) for values in product(*EPILOGUE.values()))
    rows = []
    for fields in [*IDENTIFIED, *({"dtype": "f16" if e["scale"] == "none" else "e4m3"} | e for e in epilogues)]:
        try:
            w = Workload.parse(full := {"m": 16, "n": 64, "k": 256} | fields)
        except gemmsmith.InvalidInput:
            assert fields not in IDENTIFIED
            continue
        packs = [packing.format for part in w.parts if (packing := packing_of(part))]
        rows.append({"fields": full, "id": w.id, "function_id": w.function_id, "name": w.default_name, "packs": packs})
    write(out / "identities.json.xz", rows)


def unpacked_operands():
    """What `pack` takes, by function and operand. Small integers and powers of two keep every product exact."""
    random, k, n = np.random.default_rng(0), 256, 72

    def u4(n, *groups):
        return {
            "values": random.integers(0, 16, (*groups, k, n), np.uint8),
            "scales": random.choice(np.float16([0.5, 1, 2]), (*groups, k // 64, n)),
            "zeros": random.integers(6, 10, (*groups, k // 64, n)).astype(np.float16),
        }

    def e2m1(k, n, group, scales, *groups):
        return {
            "values": random.integers(0, 256, (*groups, k // 2, n), np.uint8),
            "scales": random.choice(np.uint8(scales), (*groups, k // group, n)),
        }

    e4m3, e8m0 = [0x30, 0x38, 0x40], [126, 127, 128]  # 0.5, 1 and 2
    return {
        "sparse.b": {"values": gemmsmith.prune(random.integers(-4, 5, (k, 2 * n)).astype(np.float16))},
        "gated.b": u4(2 * n),
        "grouped.b": u4(n, 3),
        "ordered.b": u4(n) | {"order": np.argsort(random.permutation(k) // 64, kind="stable").astype(np.int32)},
        "nvfp4.b": e2m1(k, n, 16, e4m3),
        "experts.b": e2m1(k, 128, 32, e8m0, 3),
        "experts.down": e2m1(64, k, 32, e8m0, 3),
    }


def make_packed(out):
    """The bytes are those of the release's own `pack` kernels."""
    import cupy

    bundle = gemmsmith.load(out / "bundle.tar.gz")
    (out / "packed").mkdir(exist_ok=True)
    for stem, arrays in unpacked_operands().items():
        name, operand = stem.split(".")
        packed = bundle[name].pack(**{key: cupy.asarray(array) for key, array in arrays.items()}, operand=operand)
        np.savez_compressed(
            out / f"packed/{stem}.npz", **arrays, data=packed.data.get(), pack_format=packed.pack_format
        )


def make_pickles(out):
    weights = gemmsmith.quantise(np.arange(64.0).reshape(32, 2), group_size=32)
    packed = gemmsmith.Packed(np.arange(4, dtype=np.uint8), "sparse1-f16-b-k2-n1", (2, 1))
    (out / "operands.pickle").write_bytes(pickle.dumps((weights, packed)))


def make_the_rest(out):
    from in_process import Tuners

    with TemporaryDirectory() as scratch, Tuners() as tuners:
        make_bundle(Path(scratch), tuners, out)
        make_stores(Path(scratch), tuners, out)
    make_surface(out)
    make_identities(out)
    make_pickles(out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--packed", action="store_true")
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    (make_packed if options.packed else make_the_rest)(options.out.resolve())
