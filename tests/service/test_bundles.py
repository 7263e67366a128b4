"""A bundle's hash, on both databases, while its kernels are raced again."""

import json
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

from in_process import H100, H200, SMALL

from gemmsmith.service.bundles.figures import frozen
from gemmsmith.service.kernels import store
from gemmsmith.tuner.bundle.verify import read_archive
from gemmsmith.tuner.manifest.format import Measurement

RACE = Measurement(baseline="cuBLASLt", checks=(), driver="stand-in", trials=1, tuning_seconds=0)


def race(api, kernel_id, gpu, speedup):
    figures = {"gpu": gpu, "time_us": 8 / speedup, "baseline_us": 8.0, "speedup": speedup, "measurement": RACE}
    with api.database.transaction() as session:
        kernel = store.load(session, store.manifest_of(session, store.row_of(session, kernel_id)))
        return store.manifest_of(session, store.save(session, kernel.labelled(**figures)), gpu)


def bundle(api, kernel_id, name="f"):
    """Its hash, and the manifest in it."""
    made = api.http.post("/v1/bundles", json={"kernels": [{"name": name, "id": kernel_id}]}).json()
    files = read_archive("bundle", api.http.get(made["url"]).content)
    return made["sha256"], json.loads(files[f"kernels/{kernel_id}.json"])


def test_a_verified_kernel_keeps_the_figures_of_its_first_bundle(api):
    kernel_id = api.tune(SMALL, draft=True)["kernel_id"]
    assert bundle(api, kernel_id)[1]["status"] == "draft"
    race(api, kernel_id, H100, 0.5)
    sha256, first = bundle(api, kernel_id)
    assert (first["status"], first["gpu"], first["speedup"]) == ("verified", H100, 0.5)

    for gpu in (H100, H200):
        race(api, kernel_id, gpu, 2.0)
        assert bundle(api, kernel_id) == (sha256, first)
    assert bundle(api, kernel_id, "renamed")[1] == first
    assert api.http.get(f"/v1/kernels/{kernel_id}").json()["speedup"] == 2


def test_first_bundles_that_saw_different_races_agree(api):
    kernel_id, together = api.tune(SMALL, draft=True)["kernel_id"], Barrier(4)

    def freeze(manifest):
        with api.database.transaction() as session:
            together.wait(30)
            return frozen(session, manifest).speedup

    with ThreadPoolExecutor(4) as pool:
        speedups = set(pool.map(freeze, [race(api, kernel_id, H100, speedup) for speedup in (1.0, 2.0, 3.0, 4.0)]))
    assert speedups == {bundle(api, kernel_id)[1]["speedup"]}
