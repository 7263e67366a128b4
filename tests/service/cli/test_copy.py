"""`gemmsmith copy`, from a SQLite store into another or into PostgreSQL."""

import json
import shutil

import pytest
from in_process import SLOW, SMALL, command, on_postgresql, on_sqlite, serving
from sqlalchemy import select, text, update

from gemmsmith import GemmsmithError, InvalidInput
from gemmsmith.service.kernels import revocation
from gemmsmith.service.store.settings import Settings
from gemmsmith.service.store.tables import (
    BestRow,
    BlobRow,
    BundleRow,
    KernelRow,
    MeasurementRow,
    RevokedCubinRow,
    SwitchRow,
    TunedIntervalRow,
)

NOTHING = {"kernels": 0, "measurements": 0, "spans": 0, "bundles": 0, "revocations": 0, "left_out": []}
COPIED = KernelRow, MeasurementRow, BestRow, SwitchRow, TunedIntervalRow, RevokedCubinRow, BundleRow, BlobRow


@pytest.fixture
def laptop(api, blank_sqlite, stand_in_tuners, tmp_path_factory):
    shutil.copy(blank_sqlite, folder := tmp_path_factory.mktemp("laptop"))
    with serving(Settings.of(folder), stand_in_tuners) as running:
        yield running


def copy(source, target):
    result = source.command("copy", target.database.settings.database_url, "--json")
    copied = json.loads(result.stdout)
    assert result.exit_code == bool(copied["left_out"])
    return copied


def rows(api):
    with api.database.transaction() as session:
        tables = (table.__table__ for table in COPIED)
        return [sorted(session.execute(select(table)).all(), key=lambda row: repr(row[:3])) for table in tables]


def change(api, statement):
    with api.database.transaction() as session:
        session.execute(statement)


def bundle(api, kernel_id, name="f", **params):
    return api.http.post("/v1/bundles", json={"kernels": [{"name": name, "id": kernel_id}]}, params=params).json()


def manifest(api, kernel_id):
    return api.http.get(f"/v1/kernels/{kernel_id}").json()


def revoke(api, kernel_id):
    api.http.post(f"/v1/kernels/{kernel_id}/revoke", json={"reason": "wrong at M = 3"}).raise_for_status()


@on_postgresql
def test_an_empty_store_gets_every_row_and_a_second_copy_adds_nothing(laptop, api):
    job = laptop.tune(ranged := SMALL | {"m": [63, 64]})
    revoke(laptop, laptop.tune(SMALL | {"n": 24}, draft=True)["kernel_id"])
    bundle(laptop, kernel_id := job["dispatch"][0]["kernel_id"])
    change(laptop, update(KernelRow).filter_by(id=kernel_id).values(hashed_late=True))
    expected = rows(laptop)
    assert all(expected)
    bundle(laptop, kernel_id, "not copied", temporary=True)

    added = {"kernels": len(expected[0]), "measurements": len(expected[1]), "spans": len(job["spans"]), "bundles": 1}
    assert (copy(laptop, api), rows(api)) == (NOTHING | added, expected)
    assert (copy(laptop, api), rows(api)) == (NOTHING, expected)
    answer = api.submit(ranged).json()
    assert (answer["state"], answer["dispatch"], answer["spans"]) == ("succeeded", job["dispatch"], job["spans"])

    unbundled = job["dispatch"][1]["kernel_id"]  # whose figures the target must still be able to fix
    first = bundle(api, unbundled)
    change(api, update(MeasurementRow).values(time_us=1.0))
    assert bundle(api, unbundled) == first


@on_sqlite
def test_the_target_keeps_its_best_kernel_and_its_timings(laptop, api):
    own = manifest(api, api.tune(intrinsics=SLOW)["kernel_id"])
    assert laptop.tune(tuner=laptop.tuners.of(contended=True, speedup=2), intrinsics=SLOW)["kernel_id"] == own["id"]
    faster = laptop.tune()["kernel_id"]
    assert copy(laptop, api) == NOTHING | {"kernels": 1, "measurements": 1, "spans": 1}
    assert api.best().json() == own
    assert manifest(api, faster) == manifest(laptop, faster)


@on_postgresql
def test_a_revoked_cubin_serves_in_neither_store(laptop, api):
    theirs, ours = (store.tune(SMALL | {"m": m})["kernel_id"] for store, m in ((laptop, 63), (api, 64)))
    assert manifest(laptop, theirs)["sha256"] == manifest(api, ours)["sha256"]
    revoke(laptop, theirs)
    assert copy(laptop, api)["revocations"] == 1
    assert [manifest(api, kernel_id)["status"] for kernel_id in (theirs, ours)] == ["revoked"] * 2
    assert "wrong at M = 3" in manifest(api, ours)["notes"][0]


@on_sqlite
def test_a_kernel_whose_cubin_the_target_has_revoked_arrives_revoked(laptop, api):
    theirs, ours = (store.tune(SMALL | {"m": m})["kernel_id"] for store, m in ((laptop, 63), (api, 64)))
    revoke(api, ours)
    copy(laptop, api)
    assert (manifest(api, theirs)["status"], api.count(BestRow)) == ("revoked", 0)


@on_sqlite
def test_a_revocation_of_one_id_is_carried_unless_it_was_for_damage(laptop, api):
    by_hand, damaged = (laptop.tune(SMALL | {"n": n}, draft=True)["kernel_id"] for n in (24, 32))
    copy(laptop, api)
    revocation.withdraw(laptop.database, by_hand, "ops", "from before schema 0005")
    revocation.revoke_owners(laptop.database, manifest(laptop, damaged)["sha256"])
    assert copy(laptop, api) == NOTHING | {"revocations": 1}
    assert manifest(api, by_hand)["notes"][0] == "Revoked by ops: from before schema 0005"
    assert manifest(api, damaged)["status"] == "draft"


@on_sqlite
def test_damage_is_left_out_and_named_while_the_rest_is_copied(laptop, api):
    whole, flipped = (laptop.tune(SMALL | {"n": n}, draft=True)["kernel_id"] for n in (24, 32))
    archives = [bundle(laptop, kernel_id)["sha256"] for kernel_id in (whole, flipped)]
    cubin = laptop.http.get(f"/v1/kernels/{whole}/binary").content
    change(laptop, text(f"UPDATE kernels SET manifest = replace(manifest, '32', '33') WHERE id = '{flipped}'"))
    for digest in (manifest(laptop, whole)["sha256"], archives[0]):
        change(laptop, update(BlobRow).filter_by(sha256=digest).values(data=b"damaged"))
    change(laptop, BundleRow.__table__.delete().where(BundleRow.sha256 == archives[0]))  # so that it cannot be mended

    copied = copy(laptop, api)
    assert (copied["kernels"], copied["bundles"], len(copied["left_out"])) == (1, 0, 3)
    assert all(any(name in reason for reason in copied["left_out"]) for name in (flipped, *archives))
    assert (api.count(BlobRow), api.http.get(f"/v1/kernels/{whole}/binary").content) == (2, cubin)


@on_sqlite
@pytest.mark.parametrize(("url", "message"), [("", "should be"), ("team.db", "should be"), (None, "to copy from")])
def test_a_target_that_cannot_be_right(api, url, message):
    with pytest.raises(InvalidInput, match=f"DATABASE_URL: .*{message}"):
        api.command("copy", api.database.settings.database_url if url is None else url)


@on_sqlite
def test_a_store_that_cannot_be_opened_is_named_and_no_empty_one_is_copied(api, tmp_path):
    with pytest.raises(GemmsmithError, match="in the store to copy to, the database is unavailable"):
        api.command("copy", f"sqlite:///{tmp_path}/absent/gemmsmith.db")
    with pytest.raises(InvalidInput, match=r"mistyped/gemmsmith\.db: does not exist"):
        command(Settings.of(tmp_path / "mistyped"), "copy", api.database.settings.database_url)
