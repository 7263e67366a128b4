"""What `out=` holds after a job has failed: through a real store and real workers, with a stand-in for the GPU."""

from functools import partial

import pytest
from stand_in import stand_in_gpu, stand_in_tuner

import gemmsmith

torch = pytest.importorskip("torch", reason="needs PyTorch, an optional extra")

from gemmsmith.torch import tune, tuning_client  # noqa: E402


def test_part_of_a_bundle_never_replaces_a_bundle(tmp_path, monkeypatch, capsys):
    def last_fails(*arguments, ended=tuning_client._ended):
        *jobs, last = ended(*arguments)
        return [*jobs, last.model_copy(update={"state": "failed"})]

    monkeypatch.setenv("GEMMSMITH_DATA_DIR", str(tmp_path / "store"))
    monkeypatch.setattr(tuning_client, "usable_gpus", lambda: [stand_in_gpu()])
    monkeypatch.setattr(
        tuning_client, "subprocess_workers", partial(tuning_client.subprocess_workers, make_tuner=stand_in_tuner)
    )
    model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.Linear(128, 64)).bfloat16()
    wholes = tmp_path / "kernels", tmp_path / "kernels.tar.gz"
    for out in wholes:
        tune(model, m=1, trials=1, out=out)
    monkeypatch.setattr(tuning_client, "_ended", last_fails)
    for out, functions, message in (*((out, 2, "was left as it is") for out in wholes), (tmp_path / "new", 1, "lacks")):
        capsys.readouterr()
        tune(model, m=1, out=out)
        assert len(gemmsmith.load(out)) == functions
        assert message in " ".join(capsys.readouterr().err.split())
