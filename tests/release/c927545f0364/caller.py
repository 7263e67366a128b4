"""A program written against the release's Python interface. It must run as it stands."""

import numpy as np

import gemmsmith


def fetch(path, **connection):
    """Bundles a function that the server has tuned, and opens it."""
    workload = {"name": "up", "m": [16, 64], "n": 64, "k": 128}
    with gemmsmith.Client("http://localhost", **connection) as client:
        job = client.job(client.submit(workload, arch="sm_90", budget={"trials": 2}, priority=1).id, wait=1)
        assert (job.state, job.progress.workloads_done) == ("succeeded", 2)
        best = client.best({"m": 16, "n": 64, "k": 128}, arch="sm_90")
        assert (best.status, best.workload.n, best.speedup > 1) == ("verified", 64, True)
        assert client.kernel(client.manifest(best.id)).cubin.startswith(b"\x7fELF")
        assert client.import_file(b"m,n,k\n1,2,3\n").workloads[0]["n"] == 2
        try:
            client.submit({"m": 1, "n": 0, "k": 1})
        except gemmsmith.InvalidInput as error:
            refused = error.field
        assert refused == "n"
        bundle = client.bundle(kernels=[{"name": "up", "id": line.kernel_id} for line in job.dispatch])
        path.write_bytes(client.blob(bundle.sha256))
    up = gemmsmith.load(path)["up"]
    assert (up.name, up.workspace_bytes(0)) == ("up", 0)
    assert [line["manifest"]["workload"]["m"] for line in up.dispatch] == [16, 64]


def prepare_weights():
    weight = np.tile(np.float16([[1], [-7], [7], [2]]), (32, 8))
    quantised = gemmsmith.quantise(weight, b_dtype="s8", group_size=64)
    assert (quantised.q.shape, quantised.scales.shape, quantised.zeros) == ((128, 8), (2, 8), None)
    assert np.allclose(quantised.dequantise(), weight, atol=0.05)
    assert gemmsmith.prune(weight, sparse="b")[:4, 0].tolist() == [0, -7, 7, 0]


def multiply(path, cupy):
    """Calls the dense functions of the release's bundle."""
    functions, random = gemmsmith.load(path), np.random.default_rng(0)
    for m in (1, 16, 700):
        x, weight = (random.integers(-2, 3, (rows, 128)).astype(np.float16) for rows in (m, 64))
        y = functions["plain"](cupy.asarray(x), cupy.asarray(weight).T, alpha=0.5, pdl=False)
        assert (y.get() == x @ weight.T / 2).all()

    x, weight = (random.integers(-2, 3, (rows, 201), np.int8) for rows in (9, 64))
    bias, fused, y = np.arange(64, dtype=np.float16), functions["fused"], cupy.empty((9, 64), np.float16)
    fused(
        cupy.asarray(x),
        cupy.asarray(weight).T,
        out=y,
        bias=cupy.asarray(bias),
        a_scale=cupy.asarray(np.full(9, 4, np.float32)),
        b_scale=cupy.asarray(np.full(64, 0.5, np.float32)),
        workspace=cupy.empty(fused.workspace_bytes(9), np.uint8),
        stream=cupy.cuda.get_current_stream(),
    )
    assert (y.get() == 2 * (x.astype(int) @ weight.T) + bias).all()
