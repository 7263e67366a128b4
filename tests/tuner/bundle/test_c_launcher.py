"""The C launcher against a mock driver: what it passes must be what the manifest prescribes."""

import ctypes
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from c_api import (
    NO_PDL,
    STRICT,
    WORKLOADS,
    Args,
    PackArgs,
    Status,
    build,
    kernel_of,
    run,
)
from mock_gpu import (
    BUFFERS,
    OTHER_SM_90,
    SM_80,
    SM_90,
    SM_121,
    STREAM,
    MockedLibrary,
    build_redirected,
    invented,
    prescribed,
)

from gemmsmith import Function
from gemmsmith.tuner.bundle.files import bundle_files
from gemmsmith.tuner.bundle.write import write_folder
from gemmsmith.tuner.manifest.format import Formula
from gemmsmith.tuner.manifest.kernel import Entry
from gemmsmith.tuner.workload.fields import Workload

ADDRESSES = {name: (index + 1) << 40 for index, name in enumerate(BUFFERS)}


@pytest.fixture(scope="module")
def functions():
    def alone(kernel):
        return [Entry(kernel, kernel.manifest.max_m)]

    return {name: alone(kernel_of(name)) for name in WORKLOADS} | {
        "mixed": [
            Entry(invented(1), 8),
            Entry(invented(2), 100),
            Entry(invented(3), 5000),
            Entry(invented(4, "sm_80"), 4096),
        ],
        "integer": alone(invented(5, workload=Workload.parse({"m": 8, "n": 8, "k": 8, "dtype": "s8"}))),
        "empty": alone(invented(6, workload=Workload.parse({"m": 8, "n": 8, "k": 0}))),
    }


@pytest.fixture(scope="module")
def built(functions, mock, tmp_path_factory):
    folder = tmp_path_factory.mktemp("launcher")
    return build_redirected(functions, folder), mock


class BenchmarkRunner(MockedLibrary):
    def __init__(self, functions, *files):
        super().__init__(*files)
        self.functions = functions

    def arguments(self, name, m):
        manifest = self.functions[name][0].kernel.manifest
        fields = {argument: ADDRESSES[argument] for argument in manifest.alignment}
        return fields | {"m": m, "stream": STREAM, "workspace_bytes": self.size(f"{name}_workspace_bytes", m)}

    def check(self, name, kernel, m, **changes):
        fields = {"alpha": 1.0, "beta": 0.0} | self.arguments(name, m) | changes
        launches = kernel.manifest.path(m).launches
        seen = self.expect(kernel, launches)
        assert self.call(name, **fields) == Status.SUCCESS
        pdl = kernel.manifest.arch == "sm_90" and not fields.get("flags")
        assert seen == [prescribed(kernel, launch, m, fields, pdl) for launch in launches]


@pytest.fixture
def runner(functions, built, tmp_path):
    return BenchmarkRunner(functions, *built, tmp_path)


@pytest.mark.parametrize("name", WORKLOADS)
def test_real_kernels_are_launched_as_prescribed(runner, name):
    for m in (1, 37, 64, 4096, 3_000_001):
        runner.check(name, kernel_of(name), m, alpha=0.25)
        runner.check(name, kernel_of(name), m, flags=NO_PDL)


def test_the_kernel_follows_m_and_the_device(runner):
    small, middle, large, older = (entry.kernel for entry in runner.functions["mixed"])
    for m, kernel in ((1, small), (8, small), (9, middle), (98, middle), (100, middle), (101, large), (5000, large)):
        runner.check("mixed", kernel, m, alpha=-1.5, beta=1e-3)
    runner.mock.use_device(SM_80)
    runner.check("mixed", older, 16)
    assert runner.call("mixed", **runner.arguments("mixed", 4097)) == Status.M_OUT_OF_RANGE


def test_workspace_bytes_are_those_of_python(runner):
    for name, entries in runner.functions.items():
        for m in (-1, 0, 1, 8, 9, 100, 101, 4096, 9999):
            assert runner.size(f"{name}_workspace_bytes", m) == Function(name, entries).workspace_bytes(m)


@pytest.mark.parametrize(
    ("name", "changes", "status"),
    [
        ("mixed", {"m": 0, "a": 0, "d": 0, "workspace": 0}, Status.SUCCESS),
        ("mixed", {"m": -1}, Status.M_OUT_OF_RANGE),
        ("mixed", {"m": 5001}, Status.M_OUT_OF_RANGE),
        ("fused", {"m": 2**31}, Status.M_OUT_OF_RANGE),
        ("mixed", {"a": ADDRESSES["a"] + 2}, Status.MISALIGNED),
        ("mixed", {"b": ADDRESSES["b"] + 1}, Status.MISALIGNED),
        ("mixed", {"workspace": ADDRESSES["workspace"] + 8}, Status.MISALIGNED),
        ("mixed", {"workspace": 0}, Status.WORKSPACE_TOO_SMALL),
        ("mixed", {"workspace_bytes": 0}, Status.WORKSPACE_TOO_SMALL),
        *(
            ("mixed", {missing: 0}, Status.INVALID_ARGUMENT)
            for missing in ("a", "b", "d", "bias", "a_scale", "b_scale")
        ),
        ("mixed", {"c": 0, "beta": 1}, Status.INVALID_ARGUMENT),
        ("columns", {"bias": ADDRESSES["bias"]}, Status.INVALID_ARGUMENT),
        ("columns", {"c": ADDRESSES["c"], "beta": 1}, Status.INVALID_ARGUMENT),
        ("integer", {"alpha": 2}, Status.INVALID_ARGUMENT),
        ("integer", {"beta": 0.5}, Status.INVALID_ARGUMENT),
        ("mixed", {"flags": 2}, Status.INVALID_ARGUMENT),
        ("mixed", {"size": 0}, Status.INVALID_ARGUMENT),
        ("mixed", {"size": Args.pack_format.offset}, Status.INVALID_ARGUMENT),
        *(("mixed", {"d": ADDRESSES[operand]}, Status.INVALID_ARGUMENT) for operand in "ab"),
        *(
            ("mixed", {lacked: 1 << 50}, Status.INVALID_ARGUMENT)
            for lacked in ("offsets", "ids", "weights", "down", "down_bias")
        ),
        ("w4", {"pack_format": b"quantised1-s8"}, Status.WRONG_PACK_FORMAT),
    ],
)
def test_a_call_that_must_launch_nothing(runner, name, changes, status):
    assert runner.call(name, **runner.arguments(name, 16) | changes) == status
    assert runner.launches == []


def test_what_may_be_left_out_or_loosely_aligned(runner):
    runner.check("mixed", runner.functions["mixed"][0].kernel, 8, c=0, b=ADDRESSES["b"] + 2)
    runner.check("empty", runner.functions["empty"][0].kernel, 8, a=0, b=0)
    runner.check("mixed", runner.functions["mixed"][0].kernel, 8, c=ADDRESSES["d"], beta=1.0)
    runner.check("integer", runner.functions["integer"][0].kernel, 8, beta=1.0)
    runner.check("w4", kernel_of("w4"), 8, pack_format=kernel_of("w4").manifest.pack_format.encode())
    assert runner.pack_format("w4").decode() == kernel_of("w4").manifest.pack_format


def test_nothing_is_read_past_the_end_of_an_older_callers_struct(runner):
    runner.check("fused", kernel_of("fused"), 16, size=Args.offsets.offset, offsets=1, down_bias=1)


def test_a_newer_caller_is_served_unless_it_sets_a_new_field(runner):
    known = bytes(Args(size=ctypes.sizeof(Args) + 8, alpha=1, **runner.arguments("fused", 16)))
    assert runner.c.gemmsmith_fused(known + bytes(8)) == Status.SUCCESS
    assert runner.c.gemmsmith_fused(known + bytes(7) + b"\1") == Status.INVALID_ARGUMENT
    assert runner.c.gemmsmith_fused(None) == Status.INVALID_ARGUMENT


@pytest.mark.parametrize(
    ("init_result", "status"),
    [(None, Status.NO_DRIVER), (34, Status.NO_DRIVER), (100, Status.NO_DEVICE), (803, Status.DRIVER_ERROR)],
)
def test_a_machine_that_cannot_run_says_why(runner, init_result, status):
    if init_result:
        runner.variable("init_result").value = init_result
    else:
        runner.path.value = b"no-such-library.so"
    assert (runner.init(), runner.call("fused", **runner.arguments("fused", 1))) == (status, status)


def test_another_architecture_is_refused(runner):
    runner.mock.use_device(SM_121)
    assert (runner.init(), runner.call("mixed", **runner.arguments("mixed", 1))) == (
        Status.WRONG_ARCH,
        Status.WRONG_ARCH,
    )


@pytest.mark.parametrize("failing", ["load_result", "launch_result"])
def test_a_driver_error_is_reported_and_does_not_stick(runner, failing):
    runner.variable(failing).value = 2
    assert runner.call("fused", **runner.arguments("fused", 1)) == Status.DRIVER_ERROR
    assert runner.c.gemmsmith_driver_error() == 2
    runner.variable(failing).value = 0
    runner.check("fused", kernel_of("fused"), 1)


def test_after_init_a_call_loads_and_allocates_nothing(runner):
    assert runner.init() == Status.SUCCESS
    loads = runner.variable("loads").value
    for name in runner.functions:
        assert runner.call(name, **runner.arguments(name, 37)) == Status.SUCCESS
    assert (runner.variable("loads").value, runner.variable("allocations").value) == (loads, 0)


def test_threads_load_a_kernel_once_for_each_context(runner):
    start = threading.Barrier(8)

    def work(thread):
        runner.mock.use_device((SM_90, OTHER_SM_90)[thread % 2])
        start.wait()
        for m in range(1, 20):
            runner.check("fused", kernel_of("fused"), m, stream=STREAM + thread)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert runner.variable("loads").value == 2
    runner.mock.reset_device()
    runner.check("fused", kernel_of("fused"), 1)
    assert runner.variable("loads").value == 3


def test_a_thread_with_no_context_takes_its_streams_or_the_first_gpus(runner):
    small, *_, older = (entry.kernel for entry in runner.functions["mixed"])
    stream = ctypes.c_uint64()
    runner.mock.use_device(SM_80)
    runner.mock.cuStreamCreate(ctypes.byref(stream), 0)
    for handle, kernel in ((stream.value, older), (0, small), (2, small)):
        runner.mock.use_device(-1)
        runner.check("mixed", kernel, 1, stream=handle)


@pytest.mark.parametrize(
    ("name", "extra", "place"), [("w4", {"scales": 64, "zeros": 66}, (12, 5)), ("sparse", {}, (5, 12))]
)
def test_pack(runner, name, extra, place):
    kernel, m = kernel_of(name), 37
    pack, size = kernel.manifest.pack, runner.size(f"{name}_packed_bytes", m)
    fields = {"m": m, "values": 32, "row_stride": 300, "column_stride": 1, "packed": 4096, "stream": STREAM} | extra
    fields["packed_bytes"] = size
    at = 8 * [word.buffer for word in pack.launch.words].index("fault")

    seen = runner.expect(kernel, [pack.launch])
    assert (runner.pack(name, **fields)[0], size) == (Status.SUCCESS, pack.bytes(m))
    strides = (300, 1) if pack.operand == "a" else (1, 300)
    inputs = fields | dict(zip(("row_stride", "k_stride"), strides, strict=True))
    inputs |= {"source": 32, "fault": struct.unpack_from("q", seen[0][3][-1], at)[0]}
    assert seen == [prescribed(kernel, pack.launch, m, inputs, False)]

    def fail_at_row_5_and_k_12(words):
        fault = ctypes.c_uint64.from_address(struct.unpack_from("q", words, at)[0])
        fault.value = min(fault.value, 5 * kernel.manifest.workload.k + 12)

    runner.expect(kernel, [pack.launch])
    runner.during_launch = fail_at_row_5_and_k_12
    assert runner.pack(name, **fields) == (Status.NOT_PACKABLE, place)
    assert runner.variable("allocations").value == 0

    for changes in ({"packed_bytes": size - 1}, {"row_stride": 0, "column_stride": 0}, {"zeros": 0 if extra else 64}):
        assert runner.pack(name, **fields | changes)[0] == Status.INVALID_ARGUMENT
    assert runner.pack(name, **fields | {"packed": 4104})[0] == Status.MISALIGNED


def test_two_bundles_link_into_one_program(tmp_path):
    for seed, prefix in enumerate(("first", "second")):
        write_folder(
            bundle_files({"a.b": [Entry(invented(seed, workspace_bytes=Formula(constant=seed + 5)), 9)]}, prefix),
            tmp_path / prefix,
        )
    (tmp_path / "main.c").write_text("""
        #include <stdio.h>
        #include "first/first.h"
        #include "second/second.h"
        int main(void) {
          gemmsmith_args args = GEMMSMITH_ARGS_INIT;
          gemmsmith_pack_args pack = GEMMSMITH_PACK_ARGS_INIT;
          printf("%zu %zu ", first_a_b_workspace_bytes(1), second_a_b_workspace_bytes(1));
          printf("%zu %zu %g ", args.size, pack.size, args.alpha);
          for (int i = 0; i <= GEMMSMITH_DRIVER_ERROR; i++) puts(gemmsmith_status_string((gemmsmith_status)i));
          return 0;
        }
    """)
    build("cc", *STRICT, *tmp_path.rglob("*.c"), "-ldl", "-lpthread", "-o", tmp_path / "main")
    *numbers, statuses = run(tmp_path / "main").stdout.split(" ", 5)
    assert numbers == ["5", "6", str(ctypes.sizeof(Args)), str(ctypes.sizeof(PackArgs)), "1"]
    assert [line.partition(":")[0] for line in statuses.splitlines()] == [
        f"GEMMSMITH_{status.name}" for status in Status
    ]


def test_the_header_gives_n_and_k_unless_a_function_has_that_name(tmp_path):
    entries = [Entry(invented(0, workload=Workload.parse({"m": 8, "n": 24, "k": 40})), 9)]
    write_folder(bundle_files(dict.fromkeys(["a.b", "up", "up_N"], entries), "net"), tmp_path)
    (tmp_path / "main.c").write_text("""
        #include "net.h"
        #if net_a_b_N != 24 || net_a_b_K != 40 || net_up_K != 40 || defined net_up_N
        #error
        #endif
        gemmsmith_status (*const function)(const gemmsmith_args *) = net_up_N;
    """)
    build("cc", *STRICT, "-fsyntax-only", tmp_path / "main.c")
