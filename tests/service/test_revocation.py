"""A revocation covers a cubin, under every id that it has or will have."""

from concurrent.futures import ThreadPoolExecutor, wait

from in_process import SMALL, on_postgresql, on_sqlite

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.service.kernels import revocation, store
from gemmsmith.tuner.space.draft import draft
from gemmsmith.tuner.workload.fields import Workload


def manifest(api, kernel_id):
    return api.http.get(f"/v1/kernels/{kernel_id}").json()


def cubins(api, job):
    return {manifest(api, line["kernel_id"])["sha256"] for line in job["dispatch"] + job["spans"]}


def revoke(api, kernel_id):
    return api.http.post(f"/v1/kernels/{kernel_id}/revoke", json={"reason": "NaN"}).raise_for_status().json()


def test_the_cubin_of_a_revoked_kernel_serves_no_m(api):
    function = SMALL | {"m": "5,6,7,8"}
    job, other = api.tune(function), api.tune(SMALL | {"n": 128})["kernel_id"]
    five, six, *_ = (line["kernel_id"] for line in job["dispatch"])
    cubin = revoke(api, six)["sha256"]

    assert manifest(api, five)["sha256"] == cubin
    assert manifest(api, five)["notes"] == [f"Revoked by local: has the cubin of {six}, which was revoked: NaN"]
    assert api.best(m=5).status_code == 404
    assert api.http.post("/v1/bundles", json={"kernels": [{"name": "f", "id": five}]}).status_code == 409
    assert cubin not in cubins(api, api.tune(function)) | cubins(api, api.tune(SMALL | {"m": 4}))
    assert manifest(api, other)["status"] == "verified"


@on_sqlite
def test_a_later_generator_that_makes_the_same_cubin_does_not_bring_it_back(api, monkeypatch):
    cubin = revoke(api, api.tune()["kernel_id"])["sha256"]
    for user in ("tuner.codegen.build", "service.kernels.best", "service.kernels.store"):
        monkeypatch.setattr(f"gemmsmith.{user}.codegen_fingerprint", lambda: "later")
    assert cubin not in cubins(api, api.tune(SMALL | {"m": 63}, api.tuners.of(speedup=1.11)))
    stored = api.http.get("/v1/kernels").json()["items"]
    assert [kernel["status"] for kernel in stored if kernel["sha256"] == cubin] == ["revoked"] * 2


@on_postgresql
def test_a_revocation_waits_for_a_twin_that_is_being_saved(api):
    kernel_id, twin = api.tune(draft=True)["kernel_id"], draft(Workload.parse(SMALL | {"m": 63}), ARCHS["sm_90"])
    with ThreadPoolExecutor(1) as pool, api.database.transaction() as session:
        store.save(session, twin)
        wait([revoking := pool.submit(revocation.revoke, api.database, kernel_id, "ops", "NaN")], timeout=0.3)
    assert revoking.result().status == manifest(api, twin.manifest.id)["status"] == "revoked"
