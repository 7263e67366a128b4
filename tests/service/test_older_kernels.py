"""Kernels of release c927545f0364: a job certifies them, and those that its f64 fault can affect stay out of use."""

from dataclasses import replace
from functools import cache

import pytest
from cases import ONE_F64_FRAGMENT, parse
from in_process import H100, SMALL, on_sqlite, problem
from sqlalchemy import update

import gemmsmith
from gemmsmith.intrins.arch import ARCHS
from gemmsmith.service.kernels import store
from gemmsmith.service.store.tables import BestRow, KernelRow, MeasurementRow
from gemmsmith.tuner.bundle.archive import to_archive
from gemmsmith.tuner.bundle.files import bundle_files
from gemmsmith.tuner.bundle.write import write_bundle
from gemmsmith.tuner.manifest.format import CERTIFICATION, Measurement
from gemmsmith.tuner.manifest.kernel import Entry
from gemmsmith.tuner.space.draft import draft
from gemmsmith.tuner.workload.fields import Workload

F64 = parse(ONE_F64_FRAGMENT)[0].fields()
FIRST = Measurement(baseline="cuBLASLt", checks=(), driver="stand-in", trials=1, tuning_seconds=1, certification=1)
FIGURES = {"gpu": H100, "time_us": 1.0, "baseline_us": 2.0, "speedup": 2.0, "measurement": FIRST}

drafted = cache(lambda workload: draft(workload, ARCHS["sm_90"]))


def first_draft(fields=F64):
    kernel = drafted(Workload.parse(fields))
    provenance = kernel.manifest.provenance.model_copy(update={"generator": "6f00ac2d5ffb2743"})
    return kernel.labelled(id="01d" + kernel.manifest.id[3:], provenance=provenance)


def first_verified(fields=F64):
    return first_draft(fields).labelled(status="verified", **FIGURES)


def store_as_best(api, kernel):
    with api.database.transaction() as session:
        row = store.save(session, kernel)
        session.add(BestRow(workload_id=row.workload_id, arch=row.arch, gpu=H100, kernel_id=row.id, open_search=True))
    return row.id


def manifest(api, kernel_id):
    return api.http.get(f"/v1/kernels/{kernel_id}").json()


def bundle(api, kernel_id):
    return api.http.post("/v1/bundles", json={"kernels": [{"name": "f", "id": kernel_id}]})


def test_a_suspect_kernel_is_served_only_once_a_job_has_certified_it(api, tmp_path):
    kernel_id = store_as_best(api, first_verified())
    with api.database.transaction() as session:  # as if the second release had bundled it
        session.execute(update(KernelRow).values(bundled_figures=FIGURES | {"measurement": FIRST.model_dump()}))
    assert "sums can be wrong" in problem(api.best(F64), 404)["detail"]
    assert "sums can be wrong" in problem(bundle(api, kernel_id), 409)["detail"]
    assert api.http.post("/v1/bundles", json={"workloads": [F64], "arch": ["sm_90"]}).status_code == 404
    assert manifest(api, kernel_id)["notes"][0].startswith("Do not use it")

    job = api.tune(F64)
    assert (job["kernel_id"], job["progress"]["trials_done"], api.best(F64).json()["id"]) == (kernel_id, 0, kernel_id)
    (tmp_path / "f.tar.gz").write_bytes(api.http.get(bundle(api, kernel_id).json()["url"]).content)
    (line,) = gemmsmith.load(tmp_path / "f.tar.gz")["f"].dispatch
    assert line["manifest"]["measurement"]["certification"] == CERTIFICATION


@on_sqlite
@pytest.mark.parametrize("fields", [F64, SMALL])
def test_a_job_replaces_an_older_kernel_that_fails(api, fields):
    old = first_verified(fields)
    store_as_best(api, old)
    api.register()
    job = api.tune(fields, api.tuners.of(wrong_at_odd_m=(old.manifest.schedule,)), trials=2)
    assert manifest(api, job["kernel_id"])["sha256"] != old.manifest.sha256
    assert f"failed certification {CERTIFICATION}" in manifest(api, old.manifest.id)["notes"][0]


@on_sqlite
def test_a_job_certifies_any_older_kernel_if_a_worker_can(api):
    kernel_id = api.tune()["kernel_id"]
    with api.database.transaction() as session:
        measured = session.get(MeasurementRow, (kernel_id, H100))
        measured.details = measured.details | {"certification": 1}
    assert (api.best().json()["id"], api.submit().json()["kernel_id"]) == (kernel_id, kernel_id)
    api.register()
    assert api.tune()["kernel_id"] == kernel_id
    assert manifest(api, kernel_id)["measurement"]["certification"] == CERTIFICATION


@on_sqlite
def test_a_suspect_draft_is_passed_over_for_a_new_one(api):
    with api.database.transaction() as session:
        old = store.save(session, first_draft()).id
    assert api.best(F64, allow_draft=True).status_code == 404
    assert api.tune(F64, draft=True)["kernel_id"] == api.best(F64, allow_draft=True).json()["id"] != old


@on_sqlite
def test_a_bundle_with_a_suspect_kernel_is_neither_loaded_nor_written_but_can_be_rechecked(api, tmp_path):
    path, verified = tmp_path / "f.tar.gz", first_verified()
    for kernel in (first_draft(), verified):
        path.write_bytes(to_archive(bundle_files({"f": [Entry(kernel, 64)]})))
        with pytest.raises(gemmsmith.InvalidInput, match=r"'f' has the kernel 01d.*lock --update"):
            gemmsmith.load(path)
        with pytest.raises(gemmsmith.InvalidInput, match="sums can be wrong"):
            write_bundle(path.read_bytes(), tmp_path / "kernels")
        assert kernel.manifest.id in api.command("recheck", path).stdout
    assert not (tmp_path / "kernels").exists()

    schedule = verified.manifest.schedule
    two_fragments = verified.labelled(schedule=replace(schedule, warp_n=2 * schedule.warp_n))
    for kernel in (two_fragments, first_verified(SMALL), drafted(verified.manifest.workload)):
        path.write_bytes(to_archive(bundle_files({"f": [Entry(kernel, 64)]})))
        assert list(gemmsmith.load(path)) == ["f"]
