"""The dashboard's controls, on a real server with a real GPU."""

import re

import pytest
from dashboard_store import text
from support import eventually

pytestmark = pytest.mark.gpu


def test_a_running_job_is_cancelled_from_its_page_and_its_gpu_takes_the_next(server):
    def submitted(**fields):
        form = {"m": 256, "k": 512, "dtype": "f16"} | fields
        response = server.http.post("/submit", data=form, headers={"Origin": server.url})
        assert response.status_code == 303, text(response, response.status_code)
        return response.headers["Location"]

    def job(page, **parameters):
        return server.http.get(f"/v1{page}", params=parameters).json()

    eventually(lambda: any(worker["gpu"] for worker in server.http.get("/v1/workers").json()["items"]))
    page = submitted(n=1048, seconds=600)
    eventually(lambda: job(page)["progress"]["trials_done"])
    shown = server.http.get(page)
    assert "running" in text(shown)
    (cancel,) = re.findall(r'action="([^"]+)"><button\s*>Cancel<', shown.text)
    assert server.http.post(cancel, headers={"Origin": server.url}).headers["Location"] == page
    cancelled = job(page)
    assert cancelled["state"] == "cancelled"

    following = job(submitted(n=1056, trials=2), wait=60)
    assert following["state"] == "succeeded", following
    assert server.http.get(f"/v1/kernels/{following['kernel_id']}").json()["status"] == "verified"
    assert (job(page)["state"], job(page)["progress"]) == ("cancelled", cancelled["progress"])
    assert server.http.get("/v1/kernels/best", params=cancelled["workload"]).status_code == 404
    assert "cancelled" in text(server.http.get(page))
