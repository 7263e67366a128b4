"""The C launcher against a mock driver: what it passes must be what the manifest prescribes."""

import ctypes
import random
import shutil
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import get_args

import pytest
from c_api import (
    NO_PDL,
    STRICT,
    WORKLOADS,
    Args,
    Library,
    Status,
    build,
    build_library,
    build_mock_driver,
    kernel_of,
    run,
)

from gemmsmith import Function
from gemmsmith.tuner.bundle.files import bundle_files
from gemmsmith.tuner.bundle.write import write_folder
from gemmsmith.tuner.manifest.format import Formula, Launch, Path, TensorMap, Word
from gemmsmith.tuner.manifest.kernel import Entry, Kernel
from gemmsmith.tuner.workload.fields import Workload

BUFFERS = ("a", "b", "d", "c", "bias", "a_scale", "b_scale", "workspace")
ADDRESSES = {name: (index + 1) << 40 for index, name in enumerate(BUFFERS)}
STREAM = 0x5000
SM_90, SM_80, OTHER_SM_90, SM_86 = range(4)  # the mock's devices

# The launcher opens the mock in place of libcuda.so.1, which leaves the rest of this process as it is.
REDIRECT = """
#include <string.h>
void *__real_dlopen(const char *, int);
const char *driver_path = "absent";
void *__wrap_dlopen(const char *name, int mode) {
  return strcmp(name, "libcuda.so.1") ? 0 : __real_dlopen(driver_path, mode);
}
"""


def invented(seed, arch="sm_90", **fields):
    """A kernel with random launches, which use all that a manifest can say whatever today's schedules do."""
    rng = random.Random(seed)

    def formula():
        terms = tuple((rng.randint(1, 500), rng.choice([1, 3, 64])) for _ in range(rng.randint(0, 3)))
        return Formula(constant=rng.randint(1, 99), terms=terms, cap=rng.choice([None, None, 132]))

    def word():
        addressed = Word(buffer=rng.choice(BUFFERS), value=formula() * (1 << 20))
        return rng.choice([Word(), Word(value=formula()), addressed, Word(scalar=rng.choice(["alpha", "beta"]))])

    def tensor_map():
        return TensorMap(
            element=rng.choice(get_args(TensorMap.model_fields["element"].annotation)),
            swizzle=rng.choice(get_args(TensorMap.model_fields["swizzle"].annotation)),
            address=Word(buffer=rng.choice(BUFFERS), value=formula()),
            **{name: [formula() for _ in range(count)] for name, count in (("dims", 3), ("strides", 2), ("box", 3))},
        )

    def launch():
        return Launch(
            function=rng.choice(["gemm", "repack", "reduce"]),
            blocks=formula(),
            threads=rng.choice([128, 384]),
            cluster=rng.choice([1, 2, 8]),
            shared_bytes=rng.choice([0, 1024, 200_000]),
            tensor_maps=[rng.choice([None, tensor_map(), tensor_map()]) for _ in range(rng.randint(0, 4))],
            words=[word() for _ in range(rng.randint(1, 20))],
        )

    changes = {
        "id": f"{seed:032x}",
        "arch": arch,
        "alignment": dict.fromkeys(BUFFERS, 16) | {"b": 2},
        "workspace_bytes": formula(),
        "paths": tuple(Path(m_multiple=each, launches=[launch() for _ in range(3)]) for each in (8, 2, 1)),
    }
    return Kernel(kernel_of("fused").manifest.model_copy(update=changes | fields), rng.randbytes(101), "")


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
def built(functions, tmp_path_factory):
    folder = tmp_path_factory.mktemp("launcher")
    mock = build_mock_driver(folder / "mock.so")
    (folder / "redirect.c").write_text(REDIRECT)
    return build_library(functions, folder, folder / "redirect.c", "-Wl,--wrap=dlopen"), mock


class Rig(Library):
    """Fresh copies of the launcher and the mock, with a record of each launch."""

    def __init__(self, functions, launcher, mock):
        super().__init__(launcher)
        self.functions, self.mock, self.launches = functions, ctypes.CDLL(mock), []
        self.path = ctypes.c_char_p.in_dll(self.c, "driver_path")
        self.path.value = mock.encode()
        self.prescribed, self.during_launch = threading.local(), lambda words: None
        pointers = ctypes.POINTER(ctypes.c_uint64)
        self._callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p, pointers, pointers)(self._record)
        ctypes.c_void_p.in_dll(self.mock, "on_launch").value = ctypes.cast(self._callback, ctypes.c_void_p).value
        self.mock.use_device(SM_90)

    def variable(self, name):
        return ctypes.c_int.in_dll(self.mock, name)

    def expect(self, kernel, launches):
        """Only the manifest can say how many bytes each parameter has."""
        self.prescribed.kernel, self.prescribed.launches, self.prescribed.seen = kernel, iter(launches), []
        return self.prescribed.seen

    def _record(self, image, name, config, parameters):
        self.launches.append(name)
        if launch := next(getattr(self.prescribed, "launches", iter(())), None):
            sizes = [128] * len(launch.tensor_maps) + [8 * len(launch.words)]
            passed = [ctypes.string_at(parameters[index], size) for index, size in enumerate(sizes)]
            cubin = ctypes.string_at(image, len(self.prescribed.kernel.cubin))
            self.prescribed.seen.append((cubin, name.decode(), config[:6], passed))
            self.during_launch(passed[-1])

    def arguments(self, name, m):
        manifest = self.functions[name][0].kernel.manifest
        fields = {each: ADDRESSES[each] for each in manifest.alignment}
        return fields | {"m": m, "stream": STREAM, "workspace_bytes": self.size(f"{name}_workspace_bytes", m)}

    def check(self, name, kernel, m, **changes):
        fields = {"alpha": 1.0, "beta": 0.0} | self.arguments(name, m) | changes
        launches = next(path.launches for path in kernel.manifest.paths if m % path.m_multiple == 0)
        seen = self.expect(kernel, launches)
        assert self.call(name, **fields) == Status.SUCCESS
        pdl = kernel.manifest.arch == "sm_90" and not fields.get("flags")
        assert seen == [prescribed(kernel, launch, m, fields, pdl) for launch in launches]


@pytest.fixture
def rig(functions, built, tmp_path):
    return Rig(functions, *(str(shutil.copy(each, tmp_path)) for each in built))


def prescribed(kernel, launch, m, inputs, pdl):
    def word(each):
        if each.scalar in ("alpha", "beta"):
            return struct.pack("d", inputs[each.scalar])
        return struct.pack("q", each.value(m) + inputs.get(each.buffer or each.scalar, 0))

    def tensor_map(each):
        numbers = [formula(m) for formula in (*each.dims, *each.strides, *each.box)]
        return struct.pack("8s8s9Q40x", each.element.encode(), word(each.address), *numbers, each.swizzle)

    config = [launch.blocks(m), launch.threads, launch.shared_bytes, launch.cluster, pdl, inputs["stream"]]
    maps = [tensor_map(each) if each else bytes(128) for each in launch.tensor_maps]
    return kernel.cubin, launch.function, config, [*maps, b"".join(map(word, launch.words))]


@pytest.mark.parametrize("name", WORKLOADS)
def test_real_kernels_are_launched_as_prescribed(rig, name):
    for m in (1, 37, 64, 4096, 3_000_001):
        rig.check(name, kernel_of(name), m, alpha=0.25)
        rig.check(name, kernel_of(name), m, flags=NO_PDL)


def test_the_kernel_follows_m_and_the_device(rig):
    small, middle, large, older = (entry.kernel for entry in rig.functions["mixed"])
    for m, kernel in ((1, small), (8, small), (9, middle), (98, middle), (100, middle), (101, large), (5000, large)):
        rig.check("mixed", kernel, m, alpha=-1.5, beta=1e-3)
    rig.mock.use_device(SM_80)
    rig.check("mixed", older, 16)
    assert rig.call("mixed", **rig.arguments("mixed", 4097)) == Status.M_OUT_OF_RANGE


def test_workspace_bytes_are_those_of_python(rig):
    for name, entries in rig.functions.items():
        for m in (-1, 0, 1, 8, 9, 100, 101, 4096, 9999):
            assert rig.size(f"{name}_workspace_bytes", m) == Function(name, entries).workspace_bytes(m)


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
def test_a_call_that_must_launch_nothing(rig, name, changes, status):
    assert rig.call(name, **rig.arguments(name, 16) | changes) == status
    assert rig.launches == []


def test_what_may_be_left_out_or_loosely_aligned(rig):
    rig.check("mixed", rig.functions["mixed"][0].kernel, 8, c=0, b=ADDRESSES["b"] + 2)
    rig.check("empty", rig.functions["empty"][0].kernel, 8, a=0, b=0)
    rig.check("mixed", rig.functions["mixed"][0].kernel, 8, c=ADDRESSES["d"], beta=1.0)
    rig.check("integer", rig.functions["integer"][0].kernel, 8, beta=1.0)
    rig.check("w4", kernel_of("w4"), 8, pack_format=kernel_of("w4").manifest.pack_format.encode())
    assert rig.pack_format("w4").decode() == kernel_of("w4").manifest.pack_format


def test_nothing_is_read_past_the_end_of_an_older_callers_struct(rig):
    rig.check("fused", kernel_of("fused"), 16, size=Args.offsets.offset, offsets=1, down_bias=1)


def test_a_newer_caller_is_served_unless_it_sets_a_new_field(rig):
    known = bytes(Args(size=ctypes.sizeof(Args) + 8, alpha=1, **rig.arguments("fused", 16)))
    assert rig.c.gemmsmith_fused(known + bytes(8)) == Status.SUCCESS
    assert rig.c.gemmsmith_fused(known + bytes(7) + b"\1") == Status.INVALID_ARGUMENT
    assert rig.c.gemmsmith_fused(None) == Status.INVALID_ARGUMENT


@pytest.mark.parametrize(
    ("init_result", "status"),
    [(None, Status.NO_DRIVER), (34, Status.NO_DRIVER), (100, Status.NO_DEVICE), (803, Status.DRIVER_ERROR)],
)
def test_a_machine_that_cannot_run_says_why(rig, init_result, status):
    if init_result:
        rig.variable("init_result").value = init_result
    else:
        rig.path.value = b"no-such-library.so"
    assert (rig.init(), rig.call("fused", **rig.arguments("fused", 1))) == (status, status)


def test_another_architecture_is_refused(rig):
    rig.mock.use_device(SM_86)
    assert (rig.init(), rig.call("mixed", **rig.arguments("mixed", 1))) == (Status.WRONG_ARCH, Status.WRONG_ARCH)


@pytest.mark.parametrize("failing", ["load_result", "launch_result"])
def test_a_driver_error_is_reported_and_does_not_stick(rig, failing):
    rig.variable(failing).value = 2
    assert rig.call("fused", **rig.arguments("fused", 1)) == Status.DRIVER_ERROR
    assert rig.c.gemmsmith_driver_error() == 2
    rig.variable(failing).value = 0
    rig.check("fused", kernel_of("fused"), 1)


def test_after_init_a_call_loads_and_allocates_nothing(rig):
    assert rig.init() == Status.SUCCESS
    loads = rig.variable("loads").value
    for name in rig.functions:
        assert rig.call(name, **rig.arguments(name, 37)) == Status.SUCCESS
    assert (rig.variable("loads").value, rig.variable("allocations").value) == (loads, 0)


def test_threads_load_a_kernel_once_for_each_context(rig):
    start = threading.Barrier(8)

    def work(thread):
        rig.mock.use_device((SM_90, OTHER_SM_90)[thread % 2])
        start.wait()
        for m in range(1, 20):
            rig.check("fused", kernel_of("fused"), m, stream=STREAM + thread)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert rig.variable("loads").value == 2
    rig.mock.reset_device()
    rig.check("fused", kernel_of("fused"), 1)
    assert rig.variable("loads").value == 3


def test_a_thread_with_no_context_takes_its_streams_or_the_first_gpus(rig):
    small, *_, older = (entry.kernel for entry in rig.functions["mixed"])
    stream = ctypes.c_uint64()
    rig.mock.use_device(SM_80)
    rig.mock.cuStreamCreate(ctypes.byref(stream), 0)
    for handle, kernel in ((stream.value, older), (0, small), (2, small)):
        rig.mock.use_device(-1)
        rig.check("mixed", kernel, 1, stream=handle)


@pytest.mark.parametrize(
    ("name", "extra", "place"), [("w4", {"scales": 64, "zeros": 66}, (12, 5)), ("sparse", {}, (5, 12))]
)
def test_pack(rig, name, extra, place):
    kernel, m = kernel_of(name), 37
    pack, size = kernel.manifest.pack, rig.size(f"{name}_packed_bytes", m)
    fields = {"m": m, "values": 32, "row_stride": 300, "column_stride": 1, "packed": 4096, "stream": STREAM} | extra
    fields["packed_bytes"] = size
    at = 8 * [word.buffer for word in pack.launch.words].index("fault")

    seen = rig.expect(kernel, [pack.launch])
    assert (rig.pack(name, **fields)[0], size) == (Status.SUCCESS, pack.bytes(m))
    strides = (300, 1) if pack.operand == "a" else (1, 300)
    inputs = fields | dict(zip(("row_stride", "k_stride"), strides, strict=True))
    inputs |= {"source": 32, "fault": struct.unpack_from("q", seen[0][3][-1], at)[0]}
    assert seen == [prescribed(kernel, pack.launch, m, inputs, False)]

    def fail_at_row_5_and_k_12(words):
        fault = ctypes.c_uint64.from_address(struct.unpack_from("q", words, at)[0])
        fault.value = min(fault.value, 5 * kernel.manifest.workload.k + 12)

    rig.expect(kernel, [pack.launch])
    rig.during_launch = fail_at_row_5_and_k_12
    assert rig.pack(name, **fields) == (Status.NOT_PACKABLE, place)
    assert rig.variable("allocations").value == 0

    for changes in ({"packed_bytes": size - 1}, {"row_stride": 0, "column_stride": 0}, {"zeros": 0 if extra else 64}):
        assert rig.pack(name, **fields | changes)[0] == Status.INVALID_ARGUMENT
    assert rig.pack(name, **fields | {"packed": 4104})[0] == Status.MISALIGNED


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
    assert numbers == ["5", "6", str(ctypes.sizeof(Args)), "96", "1"]
    assert [line.partition(":")[0] for line in statuses.splitlines()] == [f"GEMMSMITH_{each.name}" for each in Status]
