"""The formats that models ship in, as users call them, checked against another implementation's decoding."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from c_api import Library, Status, build_library
from cases import parse

from gemmsmith import Function, InvalidInput
from gemmsmith.intrins.arch import ARCHS
from gemmsmith.tuner.manifest.kernel import Entry
from gemmsmith.tuner.runtime import driver
from gemmsmith.tuner.space.draft import draft

pytestmark = pytest.mark.gpu
torch = pytest.importorskip("torch")

DEVICE = "cuda"
IDS_INT64 = 2
QUANTISING = ["e4m3_tensor", "e4m3_row", "e4m3_block", "s8_tensor", "s8_row"]
NAMES = ["gpt_oss", "qwen3_fp8", "block_fp8", "fp8_weights", "nvfp4", "act_order_gptq", *QUANTISING]
NAMES += ["mxfp8", "mxfp8_experts"]
NAMES += ["w4a8", "w4a8_zeros", "w4a8_mxfp4", "w4a8_experts", "w4a8_mxfp4_experts"]


@pytest.fixture(scope="module")
def layers():
    pytest.importorskip("transformers")
    from checkpoints import layer

    return {name: layer(name) for name in NAMES}


@pytest.fixture(scope="module")
def drafts(layers):
    """As futures, so that one that cannot be built fails only its own tests."""
    arch = ARCHS[driver.gpu(0).arch]

    def entries(case):
        workload, _ = parse(case)
        return [Entry(draft(workload, arch), workload.max_m)]

    with ThreadPoolExecutor() as pool:
        return {name: pool.submit(entries, layer.case) for name, layer in layers.items()}


@pytest.fixture(scope="module")
def library(drafts, tmp_path_factory):
    functions = {name: future.result() for name, future in drafts.items() if not future.exception()}
    return Library(build_library(functions, tmp_path_factory.mktemp("bundle")))


@pytest.fixture
def function(name, drafts):
    return Function(name, drafts[name].result())


@pytest.fixture
def arguments(name, layers, function):
    packed = {key: function.pack(**uploaded(arrays), operand=key) for key, arrays in layers[name].packed.items()}
    return uploaded(layers[name].arguments) | packed


def uploaded(arguments):
    return {name: value.to(DEVICE, copy=True) if torch.is_tensor(value) else value for name, value in arguments.items()}


def distance(got, wanted):
    return float((got.cpu().double() - wanted).norm() / wanted.norm())


@pytest.mark.parametrize("name", NAMES)
def test_a_checkpoints_layer_means_what_it_does_elsewhere(name, layers, function, arguments):
    assert distance(function(**arguments), layers[name].wanted) < layers[name].error


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_fp8", "act_order_gptq"])
def test_one_token_through_the_operator(name, layers, function, arguments):
    from gemmsmith.torch import Operator

    first = {key: value[:1] for key, value in arguments.items() if key in ("a", "ids", "weights")}
    assert distance(Operator(function)(**arguments | first), layers[name].wanted[:1]) < layers[name].error


@pytest.mark.parametrize("name", QUANTISING)
def test_a_row_of_zeros_gives_zeros_and_a_nan_stays_in_its_row(name, function, arguments):
    clean, a = function(**arguments), arguments["a"]
    a[3], a[20, 150] = 0, torch.nan
    d, others = function(**arguments), [row for row in range(len(a)) if row not in (3, 20)]
    assert (d[3] == 0).all()
    assert torch.equal(d[others], clean[others])
    assert name == "s8_tensor" or d[20].isnan().all()  # where neither the integers nor their scale can carry it


@pytest.mark.parametrize("name", ["e4m3_tensor", "s8_tensor"])
def test_a_static_scale_saturates_an_infinity(name, function, arguments):
    arguments["a"][5, 7], arguments["a"][6, 7] = 1e4, -1e4
    saturated = function(**arguments)
    arguments["a"][5, 7], arguments["a"][6, 7] = torch.inf, -3e37
    assert torch.equal(function(**arguments), saturated)


@pytest.mark.parametrize(
    ("name", "operand", "place"), [("gpt_oss", "down", [2, 1, 150]), ("nvfp4", "b", [16, 199]), ("mxfp8", "b", [8, 3])]
)
def test_pack_names_a_scale_that_is_nan(name, operand, place, layers, function):
    given = uploaded(layers[name].packed[operand])
    given["scales"].view(torch.uint8)[tuple(place)] = 0xFF
    with pytest.raises(InvalidInput) as error:
        function.pack(**given, operand=operand)
    assert f"the scale at {place} is NaN" in str(error.value)


@pytest.mark.parametrize("name", ["mxfp8"])
def test_pack_names_a_value_that_is_nan(name, layers, function):
    given = uploaded(layers[name].packed["b"])
    given["values"].view(torch.uint8)[70, 9] = 0xFF
    with pytest.raises(InvalidInput, match=r"the value at \[70, 9\] is NaN"):
        function.pack(**given)


@pytest.mark.parametrize(("name", "zero"), [("w4a8_zeros", 7.5), ("w4a8_zeros", 16)])
def test_pack_names_a_zero_that_fp8_cannot_take(name, zero, layers, function):
    given = uploaded(layers[name].packed["b"])
    given["zeros"][2, 9] = zero
    with pytest.raises(InvalidInput, match=r"\[64, 9\] .* zero is no whole number"):
        function.pack(**given)


@pytest.mark.parametrize("name", NAMES)
def test_c_gives_the_bits_that_python_does(name, layers, function, arguments, library):
    wanted, m = function(**arguments), len(arguments["a"])
    for operand, given in layers[name].packed.items():
        packed = torch.full((library.packed_bytes(name, operand),), 0xFF, dtype=torch.uint8, device=DEVICE)
        assert library.pack_tensors(name, operand, packed, **uploaded(given))[0] == Status.SUCCESS
        assert torch.equal(packed, arguments[operand].data)
        arguments[operand] = packed

    d = torch.full_like(wanted, torch.nan)
    workspace = torch.full((library.size(f"{name}_workspace_bytes", m),), 0xFF, dtype=torch.uint8, device=DEVICE)
    buffers = arguments | {"d": d, "workspace": workspace}
    fields = {key: value.data_ptr() if torch.is_tensor(value) else value for key, value in buffers.items()}
    flags = IDS_INT64 * ("ids" in arguments)
    assert library.call(name, m=m, workspace_bytes=len(workspace), flags=flags, **fields) == Status.SUCCESS
    assert torch.equal(d, wanted)
