"""Stored kernels over REST, on both databases: which is best, and what is kept."""

import hashlib
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from datetime import timedelta
from importlib import import_module

import pytest
from alembic.migration import MigrationContext
from alembic.operations import Operations
from in_process import H100, H200, SLOW, SMALL, on_sqlite, problem
from sqlalchemy import text

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.service.kernels import revocation, store
from gemmsmith.service.store import gc
from gemmsmith.service.store.tables import BestRow, BlobRow, KernelRow, TrialRow, now
from gemmsmith.tuner.errors import GemmsmithError
from gemmsmith.tuner.manifest.format import Manifest, Measurement
from gemmsmith.tuner.space.draft import draft
from gemmsmith.tuner.workload.fields import Workload


def manifest(api, kernel_id):
    return api.http.get(f"/v1/kernels/{kernel_id}").json()


class Overtaken:
    """A tuner whose first race is followed by `meanwhile`, before its result is stored."""

    def __init__(self, tuner, meanwhile):
        self.gpu, self._tuner, self._meanwhile, self.rivals = tuner.gpu, tuner, meanwhile, []

    def __getattr__(self, name):
        return getattr(self._tuner, name)

    def conclude(self, searched, best):
        result = self._tuner.conclude(searched, best)
        self.rivals.append(best and best.manifest.id)
        if len(self.rivals) == 1:
            self._meanwhile()
        return result


def test_best_is_the_manifest_by_id_and_its_bytes_match_their_hashes(api):
    kernel_id = api.tune()["kernel_id"]
    best = api.best().json()
    assert best == manifest(api, kernel_id) == api.http.get("/v1/kernels").json()["items"][0]
    assert (best["status"], best["stale"], best["gpu"], best["notes"]) == ("verified", False, H100, [])
    for part, sha256 in (("binary", best["sha256"]), ("source", best["provenance"]["source_sha256"])):
        assert hashlib.sha256(api.http.get(f"/v1/kernels/{kernel_id}/{part}").content).hexdigest() == sha256


def test_blobs_are_stored_once_and_can_be_cached_for_ever(api):
    first, second = (manifest(api, api.tune(SMALL | {"m": m}, draft=True)["kernel_id"]) for m in (63, 64))
    assert (first["sha256"], api.count(KernelRow), api.count(BlobRow)) == (second["sha256"], 2, 2)

    path = f"/v1/blobs/{first['sha256']}"
    got, head = api.http.get(path), api.http.head(path)
    assert got.headers["ETag"] == head.headers["ETag"] == f'"{hashlib.sha256(got.content).hexdigest()}"'
    assert (head.content, int(head.headers["Content-Length"])) == (b"", len(got.content))
    assert api.http.get(path, headers={"If-None-Match": got.headers["ETag"]}).status_code == 304
    assert api.http.get(path, headers={"If-None-Match": '"other"'}).status_code == 200
    problem(api.http.get(f"/v1/blobs/{'0' * 64}"), 404)


def test_a_draft_is_never_served_unless_asked_for(api):
    api.tune(draft=True)
    assert "allow_draft=true" in problem(api.best(), 404)["detail"]
    served = api.best(allow_draft=True).json()
    assert served == manifest(api, served["id"])
    assert (served["status"], served["time_us"], served["speedup"]) == ("draft", None, None)
    verified = api.tune(intrinsics=SLOW)["kernel_id"]
    assert api.best(allow_draft=True).json()["id"] == verified


def test_a_lookup_refuses_what_it_does_not_know(api):
    for field, value in {"dtpye": "f16", "allow_draft": "perhaps", "arch": "sm_1", "m": [1, 2], "gpu": "\0"}.items():
        assert problem(api.best(**{field: value}), 422)["field"] == field


def test_a_changed_generator_marks_old_kernels_stale_and_still_serves_them(api, monkeypatch):
    kernel_id = api.tune()["kernel_id"]
    monkeypatch.setattr(store, "codegen_fingerprint", lambda: "that of the next release")
    best = api.best().json()
    assert (best["id"], best["stale"], best["status"]) == (kernel_id, True, "verified")
    assert "older generator" in best["notes"][0]


def test_a_miss_names_what_was_asked_for_and_what_is_stored(api):
    api.tune()
    assert "on sm_86: it is stored for sm_90" in problem(api.best(arch="sm_86"), 404)["detail"]
    assert "it is stored for m = 64" in problem(api.best(m=65), 404)["detail"]
    assert len(api.http.get("/v1/jobs").json()["items"]) == 1


def test_a_slower_retune_changes_nothing(api):
    earlier = api.tune()["kernel_id"]
    slower = manifest(api, api.tune(intrinsics=SLOW, retune=True)["kernel_id"])
    assert api.best().json()["id"] == earlier
    assert slower["time_us"] > api.best().json()["time_us"]


def test_a_kernel_from_another_model_is_served_and_labelled(api):
    from_h100 = api.tune()["kernel_id"]
    served = api.best(arch="sm_90", gpu=H200).json()
    assert (served["id"], served["gpu"], served["notes"]) == (from_h100, H100, [f"Measured on {H100}, not on {H200}."])

    from_h200 = api.tune(tuner=api.tuners.of(H200, speedup=0.8), gpu=H200, intrinsics=SLOW)["kernel_id"]
    served = api.best(arch="sm_90", gpu=H200).json()
    assert (served["id"], served["notes"]) == (from_h200, ["cuBLASLt is faster: this kernel has 0.800× its speed."])
    assert api.best(arch="sm_90", gpu=H100).json()["id"] == from_h100


def test_a_model_that_no_worker_has_now_gets_the_kernel_of_its_own_architecture(api):
    measurement = Manifest.model_validate(manifest(api, api.tune()["kernel_id"])).measurement
    older = draft(Workload.parse(SMALL), ARCHS["sm_80"]).labelled(gpu="A100", time_us=99, measurement=measurement)
    with api.database.transaction() as session:
        store.save(session, older)
    assert [api.best(gpu=gpu).json()["arch"] for gpu in ("A100", H100)] == ["sm_80", "sm_90"]


@on_sqlite
def test_a_gpu_gets_the_nearest_kernel_that_runs_on_it_and_is_told_so(api):
    measurement = Measurement(baseline="cuBLASLt", checks=(), driver="stand-in", trials=1, tuning_seconds=0)

    def store_for(arch, time_us, m=64, shared_bytes=1024):
        kernel = draft(Workload.parse(SMALL), ARCHS[arch], SLOW)
        fields = kernel.manifest.model_dump(mode="json")
        fields["workload"]["m"], fields["id"] = m, f"{arch}_{m}_{time_us}"
        fields["paths"][0]["launches"][0]["shared_bytes"] = shared_bytes
        kernel = replace(kernel, manifest=Manifest.model_validate(fields))
        with api.database.transaction() as session:
            store.save(session, kernel.labelled(gpu=f"a GPU of {arch}", time_us=time_us, measurement=measurement))

    def bundled(*archs, m=64):
        made = api.http.post("/v1/bundles", json={"workloads": [SMALL | {"name": "f", "m": m}], "arch": archs})
        return [line["kernel_id"] for line in made.json()["functions"]["f"]]

    store_for("sm_80", 1)
    assert "Built for sm_80, and never run or timed on sm_89." in api.best(arch="sm_89").json()["notes"]
    assert bundled("sm_86", "sm_89") == ["sm_80_64_1"]
    assert api.submit(arch="sm_89", intrinsics=SLOW).status_code == 202
    store_for("sm_86", 2)
    served = [api.best(arch=arch).json().get("arch") for arch in ("sm_75", "sm_80", "sm_86", "sm_87", "8.8", "sm_89")]
    assert served == [None, "sm_80", "sm_86", None, "sm_86", "sm_86"]

    store_for("sm_80", 1, m=65, shared_bytes=100 << 10)
    assert api.best(m=65, arch="sm_80").status_code == 200
    assert "shared memory" in problem(api.best(m=65, arch="sm_86"), 404)["detail"]
    store_for("sm_80", 2, m=65)
    assert bundled("sm_80", m=65) == ["sm_80_65_1"]
    assert bundled("sm_80", "sm_86", m=65) == bundled("sm_86", "sm_80", m=65) == ["sm_80_65_2"]


def test_a_revocation_during_the_end_of_a_search_keeps_the_kernel_from_being_best(api):
    workload, kernel_id = Workload.parse(SMALL), api.tune(draft=True)["kernel_id"]
    with ThreadPoolExecutor(1) as pool, api.database.transaction(lock=workload.id) as session:
        wait([revoking := pool.submit(revocation.revoke, api.database, kernel_id, "ops", "wrong")], timeout=0.3)
        session.add(BestRow(workload_id=workload.id, arch="sm_90", gpu=H100, kernel_id=kernel_id, open_search=True))
    assert (revoking.result().status, api.count(BestRow)) == ("revoked", 0)


def test_a_contended_timing_never_displaces_a_clean_one(api):
    crowded = api.tuners.of(contended=True, speedup=2)
    clean = manifest(api, api.tune(intrinsics=SLOW)["kernel_id"])
    api.tune(tuner=crowded, intrinsics=SLOW, retune=True)  # the same kernel, timed again
    assert api.tune(tuner=crowded)["kernel_id"] == clean["id"]  # a faster one
    assert api.best().json() == clean

    (faster,) = (kernel for kernel in api.http.get("/v1/kernels").json()["items"] if kernel["id"] != clean["id"])
    assert faster["time_us"] < clean["time_us"]
    assert "another process" in faster["notes"][0]
    assert api.tune()["kernel_id"] == faster["id"]  # the contended search settled nothing
    assert api.best().json()["notes"] == []


def test_a_winner_races_again_if_the_best_kernel_changed_during_its_search(api):
    rival = []
    tuner = Overtaken(api.tuners.of(), lambda: rival.append(api.tune()["kernel_id"]))
    api.tune(tuner=tuner, intrinsics=SLOW)
    assert tuner.rivals == [None, *rival]
    assert [api.best().json()["id"]] == rival


def test_a_kernel_is_not_verified_by_a_run_of_other_bytes(api):
    kernel = draft(Workload.parse(SMALL), ARCHS["sm_90"])
    other = replace(kernel, cubin=b"other").labelled(sha256=hashlib.sha256(b"other").hexdigest())
    with api.database.transaction() as session:
        store.save(session, kernel)
    with pytest.raises(GemmsmithError, match="other bytes"), api.database.transaction() as session:
        store.save(session, other)


def test_a_revoked_kernel_says_who_and_why_and_is_never_best_again(api):
    revoked = api.tune()["kernel_id"]
    api.http.headers.update(api.token("admin", "release team"))
    path = f"/v1/kernels/{revoked}/revoke"
    assert problem(api.http.post(path, json={"reason": " "}), 422)["field"] == "reason"
    first = api.http.post(path, json={"reason": "NaN at M = 3"}).json()
    assert (first["status"], first["notes"]) == ("revoked", ["Revoked by release team: NaN at M = 3"])
    assert api.http.post(path, json={"reason": "again"}).json() == manifest(api, revoked) == first
    assert api.http.get(f"/v1/kernels/{revoked}/binary").status_code == 200
    assert "revoked" in problem(api.best(allow_draft=True), 404)["detail"]
    assert api.tune()["kernel_id"] == api.best().json()["id"] != revoked


def test_the_runner_up_replaces_a_revoked_best_kernel_until_a_new_search(api):
    runner_up, revoked = api.tune(intrinsics=SLOW)["kernel_id"], api.tune()["kernel_id"]
    revocation.revoke(api.database, revoked, "ops", "wrong")
    with api.database.transaction() as session:
        assert [(row.kernel_id, row.gpu) for row in session.query(BestRow)] == [(runner_up, H100)]
    assert api.best().json()["id"] == runner_up
    assert api.submit().status_code == 202

    with api.database.transaction() as session:  # as a release that left no best kernel stored it
        for undoing in (
            "DELETE FROM best",
            "DROP TABLE bundles",
            "ALTER TABLE workers DROP fault",
        ):
            session.execute(text(undoing))
        with Operations.context(MigrationContext.configure(session.connection())):
            import_module("gemmsmith.migrations.versions.0003_trust").upgrade()
        assert [(row.kernel_id, row.gpu) for row in session.query(BestRow)] == [(runner_up, H100)]


def test_gc_takes_old_trials_and_losers_but_nothing_that_was_given_out(api):
    def loser(n):
        """Of a race that it could not win, since its timing was contended."""
        earlier = api.tune(SMALL | {"n": n}, intrinsics=SLOW)["kernel_id"]
        api.tune(SMALL | {"n": n}, api.tuners.of(contended=True, speedup=2))
        newest = api.http.get("/v1/kernels").json()["items"][0]
        assert newest["id"] != earlier
        return newest

    forgotten, fetched, bundled, downloaded = map(loser, (64, 128, 192, 256))
    manifest(api, fetched["id"])
    api.http.get(f"/v1/blobs/{downloaded['sha256']}")
    bundle = api.http.post("/v1/bundles", json={"kernels": [{"name": "f", "id": bundled["id"]}]}).json()

    assert gc.collect(api.database, now() - timedelta(hours=1)) == (0, 0, 0, 0)
    assert gc.collect(api.database, now()) == (8, 1, 0, 0)
    assert (api.count(TrialRow), api.count(KernelRow)) == (0, 7)
    problem(api.http.get(f"/v1/kernels/{forgotten['id']}"), 404)
    problem(api.http.get(f"/v1/blobs/{forgotten['sha256']}"), 404)
    for path in (bundle["url"], *(f"/v1/kernels/{kernel['id']}/binary" for kernel in (fetched, bundled, downloaded))):
        assert api.http.get(path).status_code == 200
