"""The C launcher on a GPU: the CMake example is right, and C gives the bits that Python does."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from c_api import NO_PDL, WORKLOADS, Library, Status, build_example, build_library, kernel_of, run
from support import gemmsmith

from gemmsmith.tuner.manifest.kernel import Entry
from gemmsmith.tuner.runtime import driver
from gemmsmith.tuner.runtime.launcher import Launcher

pytestmark = pytest.mark.gpu

POISON = 0xFF
ALPHA, BETA = 0.5, -2.0


def test_the_example_is_right_from_eight_threads(server, tmp_path):
    lock, qkv = tmp_path / "gemmsmith.lock", ("1,4096x512x256", "--name", "qkv", "--dtype", "bf16")
    locked = gemmsmith("lock", *qkv, "--trials", 4, "--lock", lock, "--server", server.url)
    assert locked.returncode == 0 and "draft" not in lock.read_text(), locked.stderr
    result = run(build_example(tmp_path / "build", lock, f"-DGEMMSMITH_SERVER={server.url}"))
    assert result.stdout.splitlines() == [f"M = {m}: right in 8 threads" for m in (1, 37, 4096)], result.stderr


@pytest.fixture(scope="module")
def kernels():
    with ThreadPoolExecutor() as pool:
        return dict(zip(WORKLOADS, pool.map(kernel_of, WORKLOADS, [driver.gpu(0).arch] * len(WORKLOADS)), strict=True))


@pytest.fixture(scope="module")
def built(kernels, tmp_path_factory):
    functions = {name: [Entry(kernel, kernel.manifest.max_m)] for name, kernel in kernels.items()}
    return build_library(functions, tmp_path_factory.mktemp("bundle"))


@pytest.fixture
def library(built, tmp_path):
    """A copy that has loaded no kernel yet."""
    with driver.current(0):
        yield Library(shutil.copy(built, tmp_path))


@pytest.fixture
def stream(library):
    import cupy

    return cupy.cuda.Stream(non_blocking=True)


def upload(array):
    import cupy

    memory = cupy.asarray(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
    cupy.cuda.runtime.deviceSynchronize()
    return memory


def poisoned(size):
    return upload(np.full(max(1, size), POISON, np.uint8))


def addresses(buffers):
    return {name: memory.data.ptr for name, memory in buffers.items()}


def unpacked(workload, m):
    """What `pack` takes, with the row and column strides of its row-major values."""
    random = np.random.default_rng(m)
    if workload.sparse == "a":
        values = random.normal(size=(m, workload.k)).astype(np.float16)
        values[:, np.arange(workload.k) % 4 >= 2] = 0
        return {"values": values}, (workload.k, 1)
    groups = (workload.k // workload.group_size, workload.n)
    return {
        "values": random.integers(0, 16, (workload.k, workload.n), np.uint8),
        "scales": random.normal(size=groups).astype(np.float16),
        "zeros": random.integers(0, 16, groups).astype(np.float16),
    }, (workload.n, 1)


def pack_in_c(library, name, m, arrays, strides, stream):
    buffers = {key: upload(array) for key, array in arrays.items()}
    packed = poisoned(library.size(f"{name}_packed_bytes", m))
    fields = {"row_stride": strides[0], "column_stride": strides[1], "packed_bytes": packed.size}
    return packed, library.pack(name, m=m, **addresses(buffers), packed=packed.data.ptr, **fields, stream=stream.ptr)


class Call:
    """Random operands, and the output that the Python launcher makes of them."""

    def __init__(self, library, name, kernel, m, stream):
        manifest, w, random = kernel.manifest, kernel.manifest.workload, np.random.default_rng(m)
        sizes = {operand: w.operand(operand).at(m).total_bytes for operand in "abd"}
        sizes |= {"c": sizes["d"], "bias": 4 * w.n, "a_scale": 4 * m, "b_scale": 4 * w.n}
        # With this mask, the top byte of every float type makes a finite value of moderate size.
        inputs = (argument for argument in manifest.alignment if argument not in ("d", "workspace"))
        self.buffers = {
            tensor: upload(random.integers(0, 256, sizes[tensor], np.uint8) & 0x83 | 0x3C) for tensor in inputs
        }
        self.buffers["workspace"] = poisoned(library.size(f"{name}_workspace_bytes", m))
        if manifest.pack:
            self.buffers[manifest.pack.operand], (status, _) = pack_in_c(library, name, m, *unpacked(w, m), stream)
            assert status == Status.SUCCESS
        self.fields = addresses(self.buffers) | {"alpha": ALPHA, "beta": BETA if w.add_c else 0.0}

        expected, self.d = poisoned(sizes["d"]), poisoned(sizes["d"])
        Launcher(manifest, kernel.cubin, 0).run(m, self.fields | {"d": expected.data.ptr}, stream.ptr)
        stream.synchronize()
        self.expected = expected.get()
        assert (self.expected != POISON).mean() > 0.5
        self.buffers["workspace"].set(np.full(self.buffers["workspace"].size, POISON, np.uint8))
        driver.ok(driver.cu.cuCtxSynchronize())
        self.fields |= {"m": m, "d": self.d.data.ptr, "workspace_bytes": self.buffers["workspace"].size}
        self.fields["stream"] = stream.ptr


@pytest.mark.parametrize("name", WORKLOADS)
def test_c_gives_the_bits_of_python(library, kernels, stream, name):
    assert library.init() == Status.SUCCESS
    for m, flags in ((1, 0), (37, NO_PDL), (4096, 0)):
        call = Call(library, name, kernels[name], m, stream)
        assert library.call(name, **call.fields, flags=flags) == Status.SUCCESS
        stream.synchronize()
        assert np.array_equal(call.d.get(), call.expected), f"M = {m}"


@pytest.mark.parametrize("init", [True, False])
@pytest.mark.parametrize("name", ["fused", "columns"])
def test_a_captured_call_runs_when_its_graph_does(library, kernels, stream, name, init):
    import cupy

    call = Call(library, name, kernels[name], 37, stream)
    assert not init or library.init() == Status.SUCCESS
    stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
    status = library.call(name, **call.fields)
    graph = stream.end_capture()
    stream.synchronize()
    assert status == Status.SUCCESS and (call.d.get() == POISON).all()
    graph.launch(stream)
    stream.synchronize()
    assert np.array_equal(call.d.get(), call.expected)


def test_a_thread_with_no_context_takes_that_of_its_stream(library, kernels, stream):
    call = Call(library, "fused", kernels["fused"], 37, stream)
    with ThreadPoolExecutor() as pool:
        assert pool.submit(library.call, "fused", **call.fields).result() == Status.SUCCESS
    stream.synchronize()
    assert np.array_equal(call.d.get(), call.expected)


@pytest.mark.parametrize("name", ["w4", "sparse"])
def test_c_packs_as_python_does_and_finds_a_bad_value(library, kernels, stream, name):
    manifest, m = kernels[name].manifest, 37
    arrays, strides = unpacked(manifest.workload, m)
    packed, (status, _) = pack_in_c(library, name, m, arrays, strides, stream)

    buffers = {"source" if key == "values" else key: upload(array) for key, array in arrays.items()}
    buffers["packed"] = poisoned(manifest.pack.bytes(m))
    row_stride, k_stride = strides if manifest.pack.operand == "a" else strides[::-1]
    arguments = addresses(buffers) | {"row_stride": row_stride, "k_stride": k_stride}
    assert Launcher(manifest, kernels[name].cubin, 0).pack(m, arguments, stream.ptr) is None
    assert status == Status.SUCCESS and np.array_equal(packed.get(), buffers["packed"].get())

    arrays["values"][5, 8:12] = 99  # beyond 4 bits, and not 2:4
    assert pack_in_c(library, name, m, arrays, strides, stream)[1] == (Status.NOT_PACKABLE, (5, 8))
