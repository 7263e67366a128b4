"""One table of calls through the Python and the C launcher, on a mock driver. They must launch the same bytes, or both
refuse. Then what Python alone must do."""

import copy
import ctypes
import pickle
import struct
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import cupy
import ml_dtypes
import numpy as np
import pytest
from c_api import NO_PDL, WORKLOADS, Status, kernel_of
from mock_gpu import (
    OTHER_SM_90,
    SM_80,
    SM_86,
    SM_87,
    SM_89,
    SM_90,
    SM_103,
    SM_121,
    STREAM,
    MockedLibrary,
    build_redirected,
    invented,
    prescribed,
)

from gemmsmith import Function, GemmsmithError, InvalidInput, Packed
from gemmsmith.intrins.dtype import DTYPES
from gemmsmith.tuner.manifest.format import Formula
from gemmsmith.tuner.manifest.kernel import Entry
from gemmsmith.tuner.runtime import arrays, tensor_maps
from gemmsmith.tuner.runtime.launcher import Launcher
from gemmsmith.tuner.workload.arguments import STANDARD_ARGUMENTS, Array, arrays_of
from gemmsmith.tuner.workload.fields import Workload

NAMES = [*(argument.name for argument in STANDARD_ARGUMENTS), "workspace"]
AT = {name: (index + 1) << 40 for index, name in enumerate(NAMES)}
IDS_INT64, WEIGHTS_LIKE_A = 2, 4
EXPERTS = {"groups": 4, "top_k": 2, "gate": "halves", "activation": "silu", "bias": True, "dtype": "bf16"}


def made_up(seed, fields, arch="sm_90", shared_bytes=1024, max_ms=(None,) * 3):
    """Random launches, over the buffers that a real workload has."""
    workload = Workload.parse({"m": 8, "n": 32, "k": 64} | fields)
    alignment = {name: array.alignment for name, array in arrays_of(workload).items()} | {"workspace": 16}
    kernel = invented(seed, arch, list(alignment), workload=workload, alignment=alignment)
    paths = []
    for path, max_m in zip(kernel.manifest.paths, max_ms, strict=True):
        launches = tuple(launch.model_copy(update={"shared_bytes": shared_bytes}) for launch in path.launches)
        paths.append(path.model_copy(update={"launches": launches, "max_m": max_m}))
    resources = kernel.manifest.resources.model_copy(update={"shared_bytes": shared_bytes})
    return kernel.labelled(paths=tuple(paths), resources=resources)


@pytest.fixture(scope="module")
def functions():
    alone = {name: kernel_of(name) for name in WORKLOADS} | {
        "experts": made_up(1, EXPERTS, max_ms=(16, 64, None)),
        "grouped": made_up(2, {"groups": 4, "bias": True}),
        "qkv": made_up(10, {"widths": "16,8,8", "bias": True}),
        "integer": made_up(3, {"dtype": "s8", "add_c": True}),
        "empty": made_up(4, {"k": 0}),
    }
    family = [
        Entry(made_up(5, {}, "sm_80"), 8),
        Entry(made_up(6, {}, "sm_80", 150_000), 100),
        Entry(made_up(7, {}, "sm_80"), 200),
        Entry(made_up(8, {}, "sm_89"), 16),
        Entry(made_up(9, {}, "sm_100", 200_000), 100),
    ]
    return {name: [Entry(kernel, kernel.manifest.max_m)] for name, kernel in alone.items()} | {"family": family}


@pytest.fixture(scope="module")
def built(functions, mock, tmp_path_factory):
    folder = tmp_path_factory.mktemp("launchers")
    return build_redirected(functions, folder), mock


@pytest.fixture
def gpu(built, tmp_path):
    with MockedLibrary(*built, tmp_path).in_python() as gpu:
        yield gpu


def array_at(address, array, device=SM_90, dtype=None):
    """CuPy needs no GPU to describe memory."""
    name = dtype or DTYPES[array.dtype].array
    kind = np.dtype(getattr(ml_dtypes, name, name))
    memory = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, 1 << 39, None, device), 0)
    return cupy.ndarray(array.shape, kind, memory, tuple(stride * kind.itemsize for stride in array.strides))


@dataclass
class Case:
    function: str
    m: int
    at: dict = field(default_factory=dict)  # other addresses, with 0 to leave an array out
    scalars: dict = field(default_factory=dict)
    flags: int = 0
    device: int = SM_90
    line: int = 0  # of the function, whose kernel serves the call
    path: int | None = None
    workspace_bytes: int = 1 << 30
    refusal: tuple[Status, str] | None = None  # with the field that Python names

    def __repr__(self):
        return f"{self.function}-{self.m}-{'-'.join([*self.at, *self.scalars])}-{self.flags}-{self.device}"

    def addresses(self, manifest):
        return {name: AT[name] for name in [*arrays_of(manifest.workload), "workspace"]} | self.at

    def all_scalars(self, manifest):
        return {"alpha": 1.0, "beta": float(bool(self.addresses(manifest).get("c")))} | self.scalars

    def in_c(self, gpu, manifest):
        gpu.mock.use_device(self.device)
        fields = {"m": self.m, "flags": self.flags, "stream": STREAM, "workspace_bytes": self.workspace_bytes}
        return gpu.call(self.function, **fields, **self.addresses(manifest), **self.all_scalars(manifest))

    def arrays(self, manifest):
        w, bytes_ = manifest.workload, lambda size: Array("u8", (size,), (1,), 1)
        forms = arrays_of(w.replace(m=self.m)) | {"workspace": bytes_(self.workspace_bytes)}
        if manifest.pack:
            forms[manifest.pack.operand] = bytes_(manifest.pack.bytes(self.m))
        dtypes = {"ids": "int64"} if self.flags & IDS_INT64 else {}
        dtypes |= {"weights": "bfloat16"} if self.flags & WEIGHTS_LIKE_A else {}
        given = {
            name: array_at(address, forms.get(name, forms["d"]), self.device, dtypes.get(name))
            for name, address in self.addresses(manifest).items()
            if address
        }
        if manifest.pack:
            operand = w.operand(manifest.pack.operand).at(self.m)
            given[operand.name] = Packed(given[operand.name], manifest.pack_format, (operand.rows, operand.columns))
        return {"out" if name == "d" else name: array for name, array in given.items()}

    def in_python(self, function, manifest):
        return function(**self.arrays(manifest), **self.scalars, stream=STREAM, pdl=not self.flags & NO_PDL)


SERVED = [
    *(Case(name, m, scalars={"alpha": 0.25}) for name in WORKLOADS for m in (1, 37, 4096)),
    *(Case(name, 64, flags=NO_PDL) for name in WORKLOADS),
    Case("fused", 0),
    Case("fused", 5, {"c": 0}),
    Case("fused", 5, {"c": AT["d"]}, {"beta": -0.5}),
    Case("fused", 5, {"bias": AT["bias"] + 2}),
    Case("integer", 8, scalars={"beta": 1}),
    Case("empty", 8, {"a": AT["d"]}),
    Case("grouped", 24),
    Case("qkv", 24),
    *(Case("experts", m, path=path) for m, path in ((16, 0), (24, 1), (64, 1), (72, 2), (7, 2))),
    *(
        Case("experts", m, flags=flags)
        for m in (16, 6, 7)
        for flags in (IDS_INT64, IDS_INT64 | WEIGHTS_LIKE_A | NO_PDL)
    ),
    Case("experts", 16, {"weights": AT["weights"] + 2}, flags=WEIGHTS_LIKE_A),
    Case("experts", 16, {"ids": AT["ids"] + 4}),
    *(Case("family", m, device=SM_80, line=line) for m, line in ((8, 0), (9, 1), (100, 1), (101, 2))),
    *(Case("family", m, device=SM_86, line=line) for m, line in ((8, 0), (101, 2))),
    *(Case("family", m, device=SM_89, line=line) for m, line in ((8, 3), (16, 3), (101, 2))),
    Case("family", 8, device=SM_103, line=4),
    Case("fused", 8, device=OTHER_SM_90),
]
REFUSED = [
    Case("qkv", 8, {"b2": 0}, refusal=(Status.INVALID_ARGUMENT, "b2")),
    Case("qkv", 8, {"b1": AT["b1"] + 2}, refusal=(Status.MISALIGNED, "b1")),
    Case("qkv", 8, {"d2": AT["b1"]}, refusal=(Status.INVALID_ARGUMENT, "d2")),
    Case("qkv", 8, {"d2": AT["d1"]}, refusal=(Status.INVALID_ARGUMENT, "d1")),
    Case("grouped", 8, {"b1": AT["b1"]}, refusal=(Status.INVALID_ARGUMENT, "b1")),
    *(
        Case(function, 16, {name: AT[name] + by}, flags=flags, refusal=(Status.MISALIGNED, called))
        for function, name, by, flags, called in (
            ("fused", "a", 2, 0, "a"),
            ("fused", "d", 8, 0, "out"),
            ("fused", "bias", 1, 0, "bias"),
            ("w4", "b", 8, 0, "b"),
            ("grouped", "offsets", 2, 0, "offsets"),
            ("grouped", "workspace", 8, 0, "workspace"),
            ("experts", "down", 8, 0, "down"),
            ("experts", "ids", 4, IDS_INT64, "ids"),
            ("experts", "weights", 2, 0, "weights"),
        )
    ),
    *(
        Case(function, 16, at, scalars, refusal=(Status.INVALID_ARGUMENT, called))
        for function, at, scalars, called in (
            *(("fused", {"d": AT[name]}, {}, "out") for name in "ab"),
            *(("experts", {name: 0}, {}, name) for name in ("bias", "ids", "weights", "down", "down_bias")),
            *(("columns", {name: AT[name]}, {}, name) for name in NAMES[3:-1]),
            ("grouped", {"offsets": 0}, {}, "offsets"),
            ("scaled", {"b_scale": 0}, {}, "b_scale"),
            ("fused", {"c": 0}, {"beta": 1}, "c"),
            ("integer", {}, {"alpha": 2}, "alpha"),
            ("integer", {}, {"beta": 0.5}, "beta"),
        )
    ),
    Case("experts", 16, workspace_bytes=1, refusal=(Status.WORKSPACE_TOO_SMALL, "workspace")),
    *(Case("family", 201, device=device, refusal=(Status.M_OUT_OF_RANGE, "m")) for device in (SM_80, SM_89)),
    Case("experts", 2**29 + 1, workspace_bytes=1 << 39, refusal=(Status.M_OUT_OF_RANGE, "m")),  # too many blocks
    *(
        Case("family", 17, device=device, refusal=(Status.WRONG_ARCH, "arch")) for device in (SM_86, SM_89)
    ),  # shared memory
    *(Case("family", 8, device=device, refusal=(Status.WRONG_ARCH, "arch")) for device in (SM_87, SM_90, SM_121)),
]


def launches_of(case, kernel, **inputs):
    manifest = kernel.manifest
    launches = (manifest.path(case.m) if case.path is None else manifest.paths[case.path]).launches if case.m else ()
    inputs = case.addresses(manifest) | case.all_scalars(manifest) | {"stream": STREAM} | inputs
    pdl = int(manifest.arch[3:]) >= 90 and not case.flags & NO_PDL
    return launches, [
        prescribed(kernel, launch, case.m, inputs | {"types": case.flags & ~NO_PDL}, pdl) for launch in launches
    ]


@pytest.mark.parametrize("case", SERVED, ids=repr)
def test_both_launch_the_bytes_that_the_manifest_prescribes(gpu, functions, case):
    entries = functions[case.function]
    kernel, function = entries[case.line].kernel, Function(case.function, entries)
    launches, expected = launches_of(case, kernel)
    for _ in ("first", "repeated"):
        from_python = gpu.expect(kernel, launches)
        case.in_python(function, kernel.manifest)
        assert from_python == expected
    from_c = gpu.expect(kernel, launches)
    assert case.in_c(gpu, kernel.manifest) == Status.SUCCESS
    assert from_c == expected
    assert len(gpu.launches) == 3 * len(launches)


@pytest.mark.parametrize("language", ["Python", "C"])
def test_in_a_graph_a_call_overlaps_only_with_another_of_ours(gpu, functions, language):
    case, entries, last_node = Case("experts", 7), functions["experts"], gpu.variable("last_node")
    kernel, function = entries[0].kernel, Function("experts", entries)
    launches = kernel.manifest.path(case.m).launches

    def overlaps(others_before):
        last_node.value += others_before
        seen = gpu.expect(kernel, launches)
        case.in_c(gpu, kernel.manifest) if language == "C" else case.in_python(function, kernel.manifest)
        first, *rest = (config[4] for _, _, config, _ in seen)
        assert set(rest) == {1}
        return first

    assert [overlaps(offset) for offset in (0, 1000, 0, 0, 1, 0)] == [1, 0, 1, 1, 0, 1]


@pytest.mark.parametrize("case", REFUSED, ids=repr)
def test_both_refuse_before_any_launch(gpu, functions, case):
    entries = functions[case.function]
    manifest, function = entries[0].kernel.manifest, Function(case.function, entries)
    for _ in ("first", "after a good call"):
        gpu.launches.clear()
        with pytest.raises(InvalidInput) as error:
            case.in_python(function, manifest)
        assert ((case.in_c(gpu, manifest), error.value.field), gpu.launches) == (case.refusal, [])
        Case(case.function, 16, flags=case.flags, device=SM_80 if case.function == "family" else SM_90).in_python(
            function, manifest
        )


def test_both_refuse_a_driver_before_release_580(gpu, functions):
    gpu.variable("version").value, manifest = 12090, kernel_of("fused").manifest
    assert (gpu.init(), Case("fused", 8).in_c(gpu, manifest)) == (Status.NO_DRIVER, Status.NO_DRIVER)
    with pytest.raises(GemmsmithError, match=r"CUDA 12\.9.*release 580"):
        Case("fused", 8).in_python(Function("fused", functions["fused"]), manifest)


def test_a_kernel_from_another_architecture_is_said_to_be_so(gpu, functions, caplog):
    kernel = functions["family"][0].kernel.labelled(gpu="A100")
    for device in (SM_80, SM_86, SM_86):
        Case("family", 8, device=device).in_python(Function("up", [Entry(kernel, 8)]), kernel.manifest)
    assert caplog.messages == [
        "up runs a kernel built for sm_80 and measured on A100; tune it on Mock 3 (sm_86) for speed"
    ]
    with pytest.raises(InvalidInput, match="99 KiB of shared memory"):
        Case("family", 9, device=SM_86).in_python(Function("up", functions["family"]), kernel.manifest)


def check(gpu, function, kernel, case, stream=STREAM):
    launches, expected = launches_of(case, kernel, stream=stream)
    seen = gpu.expect(kernel, launches)
    function(**case.arrays(kernel.manifest), **case.scalars, stream=stream)
    assert seen == expected


def test_a_tensor_map_is_made_once_for_an_address_and_is_right_when_its_slot_is_reused(gpu, functions, monkeypatch):
    monkeypatch.setattr(tensor_maps, "SLOTS", 16)
    function, kernel = Function("f", functions["grouped"]), functions["grouped"][0].kernel
    cases = [Case("grouped", 64, {name: AT[name] + 256 * index for name in "abd"}) for index in range(40)]
    counts = []
    for case in (*cases[:3], *cases[:3], *cases, Case("grouped", 65), *cases):
        check(gpu, function, kernel, case)
        counts.append(gpu.variable("encodings").value)
    assert counts[1] < counts[2] == counts[5]


def test_threads_with_other_addresses_streams_and_contexts_do_not_mix(gpu, functions):
    function, kernel = Function("f", functions["experts"]), functions["experts"][0].kernel

    def work(thread):
        gpu.mock.use_device((SM_90, SM_80, -1)[thread % 3])
        for step in range(20):
            at = {name: AT[name] + 4096 * (20 * thread + step) for name in ("a", "d", "ids", "workspace")}
            check(gpu, function, kernel, Case("experts", 8 + step // 10, at, {"alpha": thread}), STREAM + thread)
        gpu.mock.cuCtxGetCurrent(ctypes.byref(context := ctypes.c_void_p()))
        assert bool(context) == (thread % 3 != 2)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))


def test_a_call_with_no_workspace_takes_and_returns_its_own(gpu, functions):
    function, kernel, held = Function("f", functions["grouped"]), functions["grouped"][0].kernel, []
    gpu.during_launch = lambda words: held.append(gpu.variable("allocations").value)
    gpu.expect(kernel, kernel.manifest.path(8).launches)
    Case("grouped", 8, {"workspace": 0}).in_python(function, kernel.manifest)
    assert (held, gpu.variable("allocations").value) == ([1, 1, 1], 0)


def test_a_failed_launch_is_reported_and_does_not_stick(gpu, functions):
    function, kernel = Function("f", functions["fused"]), kernel_of("fused")
    gpu.variable("launch_result").value = 2
    with pytest.raises(GemmsmithError, match="CUDA_ERROR_OUT_OF_MEMORY"):
        Case("fused", 8).in_python(function, kernel.manifest)
    gpu.variable("launch_result").value = 0
    check(gpu, function, kernel, Case("fused", 8))


def test_an_unknown_keyword_is_a_type_error(functions):
    with pytest.raises(TypeError, match="'biass'"):
        Function("f", functions["fused"])(None, None, biass=None)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda function: pickle.loads(pickle.dumps(function))])
def test_a_function_that_has_been_called_can_be_copied(gpu, functions, duplicate):
    function, kernel = Function("f", functions["fused"]), kernel_of("fused")
    check(gpu, function, kernel, Case("fused", 8))
    check(gpu, duplicate(function), kernel, Case("fused", 8))


def test_the_tuner_runs_a_launcher_by_the_names_of_its_arguments(gpu, functions):
    kernel, case = functions["experts"][0].kernel, Case("experts", 7)
    launcher, (launches, expected) = Launcher(kernel.manifest, kernel.cubin, SM_90), launches_of(case, kernel)
    seen = gpu.expect(kernel, launches)
    launcher.run(7, case.addresses(kernel.manifest) | {"alpha": 1, "beta": 0}, STREAM)
    launcher.unload()
    assert seen == expected


def test_pack_launches_as_prescribed_and_finds_the_fault(gpu):
    kernel = kernel_of("w4")
    launch, launcher = kernel.manifest.pack.launch, Launcher(kernel.manifest, kernel.cubin, SM_90)
    inputs = {"source": 32, "scales": 64, "zeros": 66, "packed": 4096, "row_stride": 1, "k_stride": -300}
    at = 8 * [word.buffer for word in launch.words].index("fault")
    seen = gpu.expect(kernel, [launch])
    assert launcher.pack(1, inputs, STREAM) is None
    inputs |= {"stream": STREAM, "fault": struct.unpack_from("q", seen[0][3][-1], at)[0]}
    assert seen == [prescribed(kernel, launch, 1, inputs, False)]

    def fail_at_row_5_and_k_12(words):
        ctypes.c_uint64.from_address(struct.unpack_from("q", words, at)[0]).value = 5 * kernel.manifest.workload.k + 12

    gpu.expect(kernel, [launch])
    gpu.during_launch = fail_at_row_5_and_k_12
    assert (launcher.pack(1, inputs, STREAM), gpu.variable("allocations").value) == ((5, 12), 0)


class Foreign:
    """Exports a copy of its array, as some libraries do, which lives only as long as the capsule."""

    def __init__(self, *shape):
        self.shape, self.streams, self.exported = shape, [], lambda: None

    def __dlpack_device__(self):
        return 2, SM_90

    def __dlpack__(self, stream):
        array = np.zeros(self.shape, np.float16)
        self.streams.append(stream)
        self.exported = weakref.ref(array)
        return array.__dlpack__()


@pytest.mark.parametrize(
    ("given", "current", "told"), [(None, 0, 1), (None, STREAM, STREAM), (0, STREAM, 1), (7, 0, 7)]
)
def test_a_dlpack_array_is_exported_once_for_the_launchs_stream_and_held_until_then(
    gpu, monkeypatch, given, current, told
):
    kernel, a, alive = made_up(1, {}).labelled(workspace_bytes=Formula()), Foreign(8, 64), []
    monkeypatch.setattr(arrays.CUPY, "streams", lambda *_: lambda: current)
    function, gpu.during_launch = (
        Function("f", [Entry(kernel, 8)]),
        lambda words: alive.append(a.exported() is not None),
    )
    others = Case("f", 8).arrays(kernel.manifest)
    for _ in range(2):
        seen = gpu.expect(kernel, kernel.manifest.path(8).launches)
        function(a, others["b"], out=others["out"], stream=given)
        assert {config[-1] or 1 for _, _, config, _ in seen} == {told}
    assert (a.streams, alive, a.exported()) == ([told] * 2, [True] * 6, None)
