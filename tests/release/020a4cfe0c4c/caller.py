"""A program written against the release's Python interface. It must run as it stands."""

import numpy as np

import gemmsmith


def fetch(path, **connection):
    """Bundles a function that the server has tuned, with its spans, and opens it."""
    workload = {"name": "mlp", "m": 16, "n": 64, "k": 128, "gate": "halves", "activation": "relu"}
    with gemmsmith.Client("http://localhost", **connection) as client:
        job = client.submit(workload, arch="sm_90")
        assert job.state == "succeeded" and job.id in [listed.id for listed in client.jobs(state="succeeded")]
        assert (job.spans[0].min_m, job.spans[-1].max_m) == (1, 16)
        assert job.kernel_id in [manifest.id for manifest in client.manifests(arch="sm_90")]
        assert client.manifest(job.kernel_id).workload.gate == "halves"
        page = client.add_model("mine", [{"name": "mlp", "job_id": job.id, "count": 2}], ["a convolution"])
        assert page.startswith("/models/")
        spans = [
            {key: getattr(span, key) for key in ("arch", "min_m", "max_m", "kernel_id", "speedup")}
            for span in job.spans
        ]
        bundle = client.bundle(kernels=[{"name": "mlp", "id": job.kernel_id, "spans": spans}])
        path.write_bytes(client.blob(bundle.sha256))
        client.revoke(job.kernel_id, "to see that it can be")
        assert client.manifest(job.kernel_id).status == "revoked"
    assert gemmsmith.load(path)["mlp"].spans == spans


def prepare_weights():
    """Unpacks an act-order layer of GPTQ, whose every value is 3 and every zero is 1."""
    qweight, qzeros = np.full((8, 8), 0x33333333, np.int32), np.full((2, 1), 0x11111111, np.int32)
    scales, g_idx = np.float16([[1] * 8, [2] * 8]), np.arange(64, dtype=np.int32) % 2
    w = gemmsmith.unpack_gptq(qweight, qzeros, scales, g_idx, bits=4, group_size=32, checkpoint_format="gptq_v2")
    assert w.workload["act_order"] and w.order[:3].tolist() == [0, 2, 4]
    assert w.dequantise()[:4, 0].tolist() == [2, 4, 2, 4]


def multiply(path, cupy):
    """Calls the dense function of the release's bundle, inside its spans and past them."""
    plain, random = gemmsmith.load(path)["plain"], np.random.default_rng(0)
    for m in (1, 16, 40, 700):
        x, weight = (random.integers(-2, 3, (rows, 128)).astype(np.float16) for rows in (m, 64))
        assert (plain(cupy.asarray(x), cupy.asarray(weight).T).get() == x @ weight.T).all()
