"""Certifying stored cubins again, on a real GPU."""

import hashlib
import json

import pytest
from support import gemmsmith

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.service.cli.serve import migrated
from gemmsmith.service.kernels import store
from gemmsmith.service.store.settings import Settings
from gemmsmith.tuner.codegen.build import build
from gemmsmith.tuner.manifest.format import CERTIFICATION, Measurement
from gemmsmith.tuner.manifest.kernel import Kernel
from gemmsmith.tuner.runtime.driver import attached_gpus
from gemmsmith.tuner.space.draft import draft
from gemmsmith.tuner.workload.fields import Workload


@pytest.mark.gpu
def test_recheck_passes_a_right_cubin_and_revokes_a_wrong_one(tmp_path):
    gpu, workload = attached_gpus()[0], Workload.parse({"m": 64, "n": 256, "k": 256, "dtype": "f16"})
    measurement = Measurement(baseline=None, checks=(), driver="", trials=1, tuning_seconds=1, certification=1)
    right = draft(workload, ARCHS[gpu.arch]).labelled(gpu=gpu.name, time_us=1.0, measurement=measurement)
    cubin = build(workload.replace(activation="relu"), ARCHS[gpu.arch], right.manifest.schedule).cubin
    wrong = Kernel(right.manifest, cubin, right.source).labelled(id="0" * 32, sha256=hashlib.sha256(cubin).hexdigest())
    database = migrated(Settings.of(tmp_path))
    with database.transaction() as session:
        ids = [store.save(session, kernel).id for kernel in (right, wrong)]

    result = gemmsmith("recheck", "--json", "--data-dir", tmp_path)
    outcomes = {line["id"]: line["outcome"] for line in map(json.loads, result.stdout.splitlines())}
    assert (result.returncode, outcomes) == (1, {ids[0]: "passed", ids[1]: "failed"}), result
    with database.transaction() as session:
        passed, failed = (store.manifest_of(session, store.row_of(session, kernel_id)) for kernel_id in ids)
    assert (passed.status, passed.measurement.certification, failed.status) == ("verified", CERTIFICATION, "revoked")
