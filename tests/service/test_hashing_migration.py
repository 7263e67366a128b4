"""The migration that hashes manifests does not vouch for one that is already damaged."""

from importlib import import_module

from alembic.migration import MigrationContext
from alembic.operations import Operations
from in_process import SMALL
from sqlalchemy import text

from gemmsmith.service.server.audit import audit
from gemmsmith.service.store.tables import KernelRow
from gemmsmith.service.workers.recheck import recheck
from gemmsmith.service.workers.recheck_state import DatabaseRecheckState


def migrate_again(api):
    with api.database.transaction() as session:
        for undoing in ("TABLE revoked_cubins", "manifest_sha256", "hashed_late"):
            session.execute(text(f"DROP {undoing}" if "TABLE" in undoing else f"ALTER TABLE kernels DROP {undoing}"))
        with Operations.context(MigrationContext.configure(session.connection())):
            import_module("gemmsmith.migrations.versions.0005_hashes").upgrade()


def test_earlier_damage_is_mended_revoked_or_left_to_a_recheck(api):
    bundled, unbundled, reshaped, whole = (api.tune(SMALL | {"m": m})["kernel_id"] for m in (61, 62, 63, 64))
    api.http.post("/v1/bundles", json={"kernels": [{"name": "f", "id": kernel_id} for kernel_id in (bundled, whole)]})
    paths = api.best(m=61).json()["paths"]
    with api.database.transaction() as session:
        for row in (session.get(KernelRow, kernel_id) for kernel_id in (bundled, unbundled)):
            row.manifest = row.manifest | {"paths": [path | {"m_multiple": 3} for path in paths]}
        row = session.get(KernelRow, reshaped)
        row.manifest = row.manifest | {"workload": row.manifest["workload"] | {"n": 66}}
    migrate_again(api)

    assert [api.best(m=m).status_code for m in (61, 61, 63, 63, 64)] == [500, 200, 500, 404, 200]
    assert (api.best(m=61).json()["paths"], audit(api.database).manifests) == (paths, [])
    recheck_state = DatabaseRecheckState(api.database)
    assert set(recheck_state.older()) == {bundled, unbundled, whole}
    assert "recheck" in recheck_state.manifest(whole).notes[0]
    assert (
        recheck(recheck_state, api.tuners.of(), recheck_state.kernel(recheck_state.manifest(whole))).outcome == "passed"
    )
    assert (set(recheck_state.older()), recheck_state.manifest(whole).notes) == ({bundled, unbundled}, ())
