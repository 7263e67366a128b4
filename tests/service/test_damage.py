"""Damage in the store: none is served, and what can be made again is."""

import json
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path

import pytest
from in_process import SLOW, SMALL, on_postgresql, on_sqlite, problem, serving
from sqlalchemy import delete, select, text, update

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.service.cli import doctor
from gemmsmith.service.http.access import Policy
from gemmsmith.service.kernels import manifests, store
from gemmsmith.service.store import blobs, gc
from gemmsmith.service.store.tables import BlobRow, BundleRow, KernelRow, now
from gemmsmith.tuner.bundle.archive import from_archive, to_archive
from gemmsmith.tuner.bundle.index import CHECKSUMS, sha256, write_checksums
from gemmsmith.tuner.errors import GemmsmithError
from gemmsmith.tuner.space.draft import draft
from gemmsmith.tuner.workload.fields import Workload


def corrupt(api, *hashes):
    with api.database.transaction() as session:
        for digest in hashes:
            row = session.get(BlobRow, digest)
            row.data = row.data[:100] + bytes([row.data[100] ^ 1]) + row.data[101:]


def damaged(api):
    with api.database.transaction() as session:
        return [row.sha256 for row in session.scalars(select(BlobRow)) if sha256(row.data) != row.sha256]


def parts(api, kernel_id):
    """The hashes of its cubin and its source."""
    manifest = api.http.get(f"/v1/kernels/{kernel_id}").json()
    return manifest["sha256"], manifest["provenance"]["source_sha256"]


def bundle(api, kernel_id, name="f", **options):
    return api.http.post("/v1/bundles", json={"kernels": [{"name": name, "id": kernel_id}]}, **options)


def of_another_generator(api, kernel_id):
    """Gives it a source that the generator does not write, and returns its hash."""
    with api.database.transaction() as session:
        row = session.get(KernelRow, kernel_id)
        row.source_sha256 = blobs.put(session, b"// from an earlier release\n" * 9)
        row.manifest = row.manifest | {"provenance": row.manifest["provenance"] | {"source_sha256": row.source_sha256}}
        row.manifest_sha256 = manifests.hash_of(row.manifest)
    return row.source_sha256


def examine(api, monkeypatch):
    """What `doctor` says of the store."""
    monkeypatch.setattr(doctor, "_gpus", lambda: "not asked")
    result = api.command("doctor", "--json")
    (check,) = (line for line in map(json.loads, result.stdout.splitlines()) if line["check"] == "store")
    assert result.exit_code == (not check["ok"])
    return check["ok"], check["detail"]


def test_damaged_bytes_are_made_again_whoever_reads_them(api):
    kernel_id = api.tune(draft=True)["kernel_id"]
    (cubin, source), made = parts(api, kernel_id), bundle(api, kernel_id).json()
    paths = {cubin: f"/v1/kernels/{kernel_id}/binary", source: f"/v1/kernels/{kernel_id}/source"}
    for wanted, path in [*paths.items(), (cubin, f"/v1/blobs/{cubin}"), (made["sha256"], made["url"])]:
        corrupt(api, *{cubin, source, made["sha256"]} - set(damaged(api)))
        assert sha256(api.http.get(path).content) == wanted
        assert wanted not in damaged(api)
    corrupt(api, cubin, source, made["sha256"])
    assert (bundle(api, kernel_id).json(), damaged(api)) == (made, [])


@on_sqlite
def test_a_kernel_that_cannot_be_made_again_is_revoked_and_retuned(api):
    kernel_id = api.tune()["kernel_id"]
    corrupt(api, of_another_generator(api, kernel_id))
    assert "damaged" in problem(bundle(api, kernel_id), 500)["detail"]
    assert "damaged" in api.http.get(f"/v1/kernels/{kernel_id}").json()["notes"][0]
    (retune,) = api.http.get("/v1/jobs", params={"state": "queued"}).json()["items"]
    assert retune["workload"]["m"] == SMALL["m"]


@on_sqlite
def test_a_bundled_kernel_is_mended_from_its_bundle(api):
    kernel_id = api.tune(draft=True)["kernel_id"]
    source = of_another_generator(api, kernel_id)
    made = bundle(api, kernel_id).json()
    corrupt(api, source, parts(api, kernel_id)[0])
    assert (bundle(api, kernel_id).json(), damaged(api)) == (made, [])


@on_sqlite
def test_a_job_goes_on_without_a_best_kernel_that_cannot_be_made_again(api):
    slow = api.tune(intrinsics=SLOW)["kernel_id"]
    corrupt(api, of_another_generator(api, slow))
    assert api.tune()["kernel_id"] == api.best().json()["id"] != slow
    assert api.http.get(f"/v1/kernels/{slow}").json()["status"] == "revoked"


def test_doctor_finds_and_mends_damage_that_nobody_has_read(api, monkeypatch):
    mendable, lost = (api.tune(SMALL | {"n": n}, draft=True)["kernel_id"] for n in (64, 128))
    archive = bundle(api, mendable).json()["sha256"]
    assert examine(api, monkeypatch)[0]
    corrupt(api, parts(api, mendable)[0], archive, source := of_another_generator(api, lost))
    ok, detail = examine(api, monkeypatch)
    assert (ok, damaged(api)) == (False, [source])
    assert "3 of 6 blobs are damaged" in detail and f"revoked {lost}" in detail
    assert examine(api, monkeypatch)[0]


@on_sqlite
def test_doctor_finds_a_bundle_that_was_made_of_a_damaged_cubin(api, monkeypatch):
    kernel_id = api.tune(draft=True)["kernel_id"]
    files = from_archive(api.http.get(bundle(api, kernel_id).json()["url"]).content)
    files[f"kernels/{kernel_id}.cubin"] += b"\0"
    del files[CHECKSUMS]
    with api.database.transaction() as session:
        archive = blobs.put(session, to_archive(files | {CHECKSUMS: write_checksums(files)}))
    ok, detail = examine(api, monkeypatch)
    assert not ok and archive in detail and "lock --update" in detail


@on_sqlite
def test_a_damaged_sqlite_file_is_named_with_its_remedy(api, monkeypatch):
    api.submit()
    with api.database.reading() as connection:
        query = "SELECT rootpage FROM sqlite_master WHERE tbl_name IN ('tokens', 'jobs') AND rootpage"
        pages = connection.scalars(text(query)).all()
        size = connection.scalar(text("PRAGMA page_size"))
        connection.execute(text("PRAGMA wal_checkpoint(TRUNCATE)"))
    api.database.engine.dispose()
    with Path(api.database.engine.url.database).open("r+b") as file:
        for page in pages:
            file.seek((page - 1) * size)
            file.write(b"\xff" * size)
    with pytest.raises(GemmsmithError, match="restore a backup"):
        gc.collect(api.database, now())
    assert "restore a backup" in problem(api.http.get("/v1/jobs"), 500)["detail"]
    ok, detail = examine(api, monkeypatch)
    assert not ok and "restore a backup" in detail


def damage_manifest(api, old='"blocks": {"constant": 0', new='"blocks": {"constant": 1'):
    """By default, one bit of the grid."""
    changed = "replace(CAST(manifest AS text), :old, CAST(:new AS text))"
    if api.database.engine.dialect.name == "postgresql":
        changed = f"CAST({changed} AS json)"
    with api.database.transaction() as session:
        session.execute(text(f"UPDATE kernels SET manifest = {changed}"), {"old": old, "new": new})


def test_a_manifest_with_a_flipped_bit_is_never_served_and_is_made_again(api, monkeypatch):
    kernel_id = api.tune()["kernel_id"]
    by_id = partial(api.http.get, f"/v1/kernels/{kernel_id}")
    for request in (api.best, by_id, partial(bundle, api, kernel_id)):
        right = request().json()
        damage_manifest(api)
        assert f"the manifest of {kernel_id} is damaged" in problem(request(), 500)["detail"]
        assert request().json() == right
    damage_manifest(api)
    assert [api.http.get(f"/kernels/{kernel_id}/download.json").status_code for _ in range(2)] == [500, 200]

    damage_manifest(api)
    assert examine(api, monkeypatch) == (False, f"1 manifests are damaged: made the manifest of {kernel_id} again")
    assert examine(api, monkeypatch)[0]


@on_sqlite
@pytest.mark.parametrize("damaged_key", ["paths", '"pathz"', b'"\xff"'])
def test_an_unreadable_manifest_is_mended_from_its_bundle(api, monkeypatch, damaged_key):
    kernel_id = api.tune(draft=True)["kernel_id"]
    made = bundle(api, kernel_id).json()
    damage_manifest(api, '"paths"', damaged_key)
    assert "made the manifest" in examine(api, monkeypatch)[1]
    assert bundle(api, kernel_id).json() == made


def test_a_kernel_whose_manifest_is_lost_is_revoked_and_a_job_goes_on(api, monkeypatch):
    kernel_id, job_id = api.tune()["kernel_id"], api.submit(retune=True).json()["id"]
    damage_manifest(api, '"stages"', '"stagez"')
    ok, detail = examine(api, monkeypatch)
    assert not ok and f"revoked {kernel_id}, whose manifest is lost" in detail
    assert examine(api, monkeypatch)[0]
    assert (api.best().status_code, api.http.get("/v1/kernels").json()["items"]) == (404, [])
    assert [api.http.get(page).status_code for page in ("/", "/kernels", "/jobs", "/functions")] == [200] * 4
    assert api.run(job_id)["kernel_id"] == api.best().json()["id"] != kernel_id


@on_sqlite
def test_a_job_mends_the_manifest_of_its_rival(api):
    api.tune(intrinsics=SLOW)
    job_id = api.submit().json()["id"]
    damage_manifest(api)
    assert api.run(job_id)["state"] == "succeeded"
    assert api.http.get("/v1/kernels").status_code == 200


@on_postgresql
def test_gc_waits_for_a_kernel_that_is_being_saved(api):
    loser, twin = (draft(Workload.parse(SMALL | {"m": m}), ARCHS["sm_90"]) for m in (63, 64))
    for saved in (twin, loser):  # one that has the cubin of a loser, and then the loser itself
        with api.database.transaction() as session:
            session.execute(delete(KernelRow))
            store.save(session, loser)
        with ThreadPoolExecutor(1) as pool, api.database.transaction() as session:
            store.save(session, saved)
            wait([collecting := pool.submit(gc.collect, api.database, now())], timeout=0.3)
            session.execute(update(KernelRow).filter_by(id=saved.manifest.id).values(served=True))
        collecting.result()
        assert api.http.get(f"/v1/kernels/{saved.manifest.id}/binary").content == saved.cubin


def test_callers_that_may_only_read_share_a_quota_for_their_bundles(store_settings, monkeypatch):
    with serving(store_settings, policy=Policy(anonymous_reads=True)) as api:
        kernel_id, member, reader = api.tune(draft=True)["kernel_id"], api.token("tune"), api.token("read")

        def stored(*bundles):
            return [api.http.head(bundle["url"]).status_code == 200 for bundle in bundles]

        kept, temporary = bundle(api, kernel_id, "kept", headers=member).json(), bundle(api, kernel_id, "a").json()
        with api.database.transaction() as session:  # as schema 0001 left it
            session.execute(delete(BundleRow).filter_by(sha256=kept["sha256"]))
        adopted = bundle(api, kernel_id, "adopted").json()
        assert bundle(api, kernel_id, "kept").json() == kept
        bundle(api, kernel_id, "adopted", headers=member)
        read = bundle(api, kernel_id, "read", headers=reader).json()
        declined = bundle(api, kernel_id, "declined", headers=member, params={"temporary": True}).json()
        assert stored(kept, adopted, temporary, read, declined) == [True] * 5
        gc.collect(api.database, now())
        assert stored(kept, adopted, temporary, read, declined) == [True, True, False, False, False]
        assert (kept["temporary"], temporary["temporary"]) == (False, True)

        monkeypatch.setattr("gemmsmith.service.bundles.store.MAX_TEMPORARY_BYTES", 2.5 * temporary["bytes"])
        assert stored(*[bundle(api, kernel_id, name).json() for name in "abc"], kept) == [False, True, True, True]
        monkeypatch.setattr("gemmsmith.service.bundles.store.MAX_TEMPORARY_BYTES", 1)
        assert "token" in problem(bundle(api, kernel_id, "d"), 401)["detail"]
        assert stored(bundle(api, kernel_id, "d", headers=member, params={"temporary": True}).json()) == [True]
