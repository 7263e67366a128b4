"""Which jobs `gc` deletes, and what it says of the store's size."""

import json
from datetime import timedelta

from in_process import SMALL, on_sqlite
from sqlalchemy import select, update

from gemmsmith.service.store.tables import JobRow


def job_ids(api):
    with api.database.transaction() as session:
        return set(session.scalars(select(JobRow.id)))


def test_repeated_and_unfinished_jobs_go_and_the_size_is_reported(api):
    tuned, renamed = api.tune(), api.submit({"m": 64, "n": 64, "k": 256, "dtype": "s8", "name": "other"}).json()
    in_model, *hits = (api.submit().json()["id"] for _ in range(4))
    api.http.post("/v1/models", json={"name": "m", "layers": [{"name": "f", "job_id": in_model}]}).raise_for_status()
    cancelled, charged, queued = (api.submit(retune=True, trials=trials).json()["id"] for trials in (1, 2, 3))
    for job_id in (cancelled, charged):
        assert api.http.delete(f"/v1/jobs/{job_id}").json()["state"] == "cancelled"
    with api.database.transaction() as session:  # which its token's limit counts for a day
        session.execute(update(JobRow).filter_by(id=charged).values(gpu_seconds=5))
    lines = {"kernels": [{"name": "f", "id": tuned["kernel_id"]}]}
    kept, _ = (api.http.post(f"/v1/bundles?temporary={flag}", json=lines | {"prefix": f"p{flag}"}) for flag in (0, 1))

    assert "0 jobs and 0 temporary bundles.\nThe store takes" in api.command("gc").stdout
    report = json.loads(api.command("gc", "--days", 0, "--json").stdout)
    assert job_ids(api) == {tuned["id"], renamed["id"], in_model, charged, queued}
    assert (report["jobs"], report["bundles"]) == (len(hits) + 1, 1)
    assert (report["bundle_bytes"], report["temporary_bytes"]) == (kept.json()["bytes"], 0)
    assert report["bytes"] > report["kernel_bytes"] > 0
    assert "\ngemmsmith_store_bytes " in api.http.get("/metrics").text
    assert [api.http.get(page).status_code for page in ("/", "/functions", "/jobs", "/models")] == [200] * 4


def function_page(api, job_id):
    with api.database.transaction() as session:
        return f"/functions/{session.get(JobRow, job_id).function_id}"


def test_a_function_whose_jobs_were_all_cut_short_keeps_its_page_and_its_bundle(api):
    partial = api.tune(draft=True)["id"]
    with api.database.transaction() as session:  # as if after the first of several values of M
        session.execute(update(JobRow).values(state="cancelled", dispatch=[]))
    again, fruitless = (api.submit(SMALL | {"m": 8, "n": n}).json()["id"] for n in (SMALL["n"], 8))
    for job_id in (again, fruitless):
        api.http.delete(f"/v1/jobs/{job_id}").raise_for_status()
    url = f"{function_page(api, partial)}/bundle.tar.gz"
    before = api.http.get(url).raise_for_status().content

    api.command("gc", "--days", 0)
    assert (job_ids(api), api.http.get(url).content) == ({partial}, before)


@on_sqlite
def test_a_function_keeps_the_name_that_its_bundle_has(api):
    slow, quick, other = (api.tune(SMALL | {"name": name}, draft=True)["id"] for name in ("up", "up", "down"))
    with api.database.transaction() as session:
        session.get(JobRow, slow).finished_at = session.get(JobRow, other).finished_at + timedelta(microseconds=1)
    url = f"{function_page(api, quick)}/bundle.tar.gz"
    before = api.http.get(url).raise_for_status().content

    api.command("gc", "--days", 0)
    assert (job_ids(api), api.http.get(url).content) == ({quick, other}, before)
