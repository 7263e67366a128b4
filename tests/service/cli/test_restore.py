"""A lock whose bundle the store does not keep: after a backup was restored, or since a reader made it."""

import json
from pathlib import Path

import pytest
from commands import command as command
from in_process import on_postgresql, on_sqlite
from sqlalchemy import delete, null, select, update

from gemmsmith import GemmsmithError, load
from gemmsmith.service.store import gc
from gemmsmith.service.store.tables import BlobRow, BundleRow, KernelRow, MeasurementRow, now

LOCK = "lock 8,64x64x256 --dtype s8 --name f --arch sm_90 --trials 1"


def locked():
    return json.loads(Path("gemmsmith.lock").read_text())


def is_served(api):
    return api.http.get(f"/v1/blobs/{locked()['sha256']}").is_success


def restore_backup(api, *also):
    """One from after the tuning, and before the lock."""
    with api.database.transaction() as session:
        session.execute(delete(BlobRow).where(BlobRow.sha256.in_(select(BundleRow.sha256))))
        for statement in (update(KernelRow).values(bundled_figures=null()), *also):
            session.execute(statement)
    assert not is_served(api)


@on_postgresql
def test_fetch_and_lock_make_the_same_bundle_again(api, command):
    command(LOCK)
    before = locked()
    assert before["functions"]["f"]["spans"]
    for line in (LOCK, "fetch"):
        restore_backup(api)
        command(line)
        assert is_served(api) and locked() == before

    kernel_id = before["functions"]["f"]["dispatch"][0]["kernel_id"]
    api.http.post(f"/v1/kernels/{kernel_id}/revoke", json={"reason": "wrong"}).raise_for_status()
    assert f"f pins {kernel_id}, which `gemmsmith lock --update` replaces" in command(LOCK).stderr
    restore_backup(api)
    with pytest.raises(GemmsmithError, match="a pin is revoked"):
        command("fetch --cache-dir empty")
    command("fetch --cache-dir empty --allow-revoked")


@on_sqlite
def test_a_bundle_that_would_differ_needs_a_new_lock_with_the_same_pins(api, command):
    command(LOCK)
    before = locked()
    restore_backup(api, update(MeasurementRow).values(time_us=MeasurementRow.time_us * 2))
    with pytest.raises(GemmsmithError, match="`gemmsmith lock FILE` records that one"):
        command("fetch")
    assert "same kernels" in command(LOCK).stderr
    assert locked()["sha256"] != before["sha256"] and locked()["functions"] == before["functions"]
    command("fetch")
    assert list(load("kernels")) == ["f"]


@on_sqlite
def test_a_lock_whose_kernels_are_gone_too_says_so(api, command):
    command(line := "lock 8x24x32 --draft --arch sm_80")
    restore_backup(api, delete(KernelRow))
    for failing in (line, "fetch"):
        with pytest.raises(GemmsmithError, match=r"lacks a kernel that the lock pins.*--update"):
            command(failing)
    command(f"{line} --update")
    assert is_served(api)


@on_sqlite
def test_only_a_lock_by_a_caller_that_may_tune_is_kept_for_good(api, command):
    options = "8x24x32 --draft --arch sm_80"
    command(f"tune {options} --prefix once --out once")
    command(f"lock {options}")
    reader, tuner = api.token("read"), api.token("tune")
    assert "scope tune" in command(f"lock {options} --prefix other", reader).stderr
    gc.collect(api.database, now())
    assert api.count(BundleRow) == 1
    command("fetch", reader)
    assert "scope tune" not in command(f"lock {options}", tuner).stderr
    gc.collect(api.database, now())
    assert api.count(BundleRow) == 2
