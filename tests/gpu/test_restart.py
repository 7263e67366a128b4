"""A real server on a real GPU, killed in the middle of tuning."""

import pytest
from fleet import Fleet
from support import eventually

TRIALS = 24


@pytest.mark.gpu
def test_a_restart_keeps_the_finished_trials_and_the_job_goes_on(tmp_path):
    with Fleet(tmp_path, f"sqlite:///{tmp_path}/gemmsmith.db") as fleet:
        server = fleet.add_api(["serve"])
        job_id = fleet.submit({"m": 512, "n": 1024, "k": 1024, "dtype": "f16"}, TRIALS, arch=None)
        kept = eventually(lambda: fleet.trials(job_id))
        server.kill()
        server.start()

        job = fleet.ended(job_id)
        assert job["state"] == "succeeded", (job, server.log.read_text())
        assert "job queued again" in server.log.read_text(), "the kill came after the job had ended"
        trials = fleet.trials(job_id)
        assert [trial["number"] for trial in trials] == list(range(TRIALS))
        assert trials[: len(kept)] == kept
        assert fleet.get(f"/v1/kernels/{job['kernel_id']}")["status"] == "verified"
