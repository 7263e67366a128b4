"""An epilogue's arrays and numbers through `Function`, `Operator` and C, on a mock GPU that computes from addresses."""

import ctypes

import pytest
from c_api import Args, Status
from mock_gpu import build_redirected

from gemmsmith import InvalidInput
from gemmsmith.tuner.manifest.kernel import Entry
from gemmsmith.tuner.workload.arguments import arguments_of, output_arguments
from gemmsmith.tuner.workload.fields import Workload

torch = pytest.importorskip("torch", reason="needs PyTorch, an optional extra")

from computing_gpu import ComputingLibrary, function_for, kernel_for  # noqa: E402
from recipes import RECIPES, arguments_for, check  # noqa: E402

from gemmsmith.torch import Operator  # noqa: E402

M, N = 5, 32
NORM = (
    "squares[m] = row_sum(acc * acc); d[m, n] = acc * gain + residual[m, n] - shift; "
    "scaled[m, n] = d * gamma[n] * factor[m] + wide[m, n]; wide: f32"
)
# Names that C, a call of another workload, or the launchers' own code has a use for.
INPUTS = ("c", "bias", "bias1", "down", "tensor1", "tensor0", "int", "size")
NUMBERS = ("number1", "number0", "key", "NULL")
OUTPUTS = ("launch", "d1", "tensors", "address")
TERMS = [*(f"{name}[m, n]" for name in INPUTS), *NUMBERS]
NAMES = "; ".join(
    [
        "d[m, n] = acc + " + " + ".join(f"{weight} * {term}" for weight, term in enumerate(TERMS, 1)),
        *(f"{name}[m, n] = d * {weight}" for weight, name in enumerate(OUTPUTS, 2)),
    ]
)
WORKLOADS = {name: recipe.workload(M) for name, recipe in RECIPES.items()} | {
    name: Workload.parse({"m": M, "n": N, "k": 16} | fields)
    for name, fields in {
        "norm": {"dtype": "bf16", "bias": True, "epilogue": NORM},
        "names": {"dtype": "f32", "epilogue": NAMES},
        "scaled": {"dtype": "e4m3", "scale": "row", "epilogue": "d[m, n] = acc; largest[m] = row_max(d)"},
    }.items()
}


@pytest.fixture(scope="module")
def built(mock, tmp_path_factory):
    folder = tmp_path_factory.mktemp("epilogues")
    functions = {name: [Entry(kernel_for(w), w.max_m)] for name, w in WORKLOADS.items()}
    return build_redirected(functions, folder), mock


@pytest.fixture
def gpu(built, tmp_path):
    with ComputingLibrary(*built, tmp_path).in_pytorch() as gpu, torch.no_grad():
        yield gpu


def arguments(name, m=M):
    return arguments_for(WORKLOADS[name].replace(m=m), "cpu")


def blank(w, argument):
    array = argument.array(w)
    kind = {"bf16": torch.bfloat16, "f32": torch.float32, "e4m3": torch.float8_e4m3fn}[array.dtype]
    return torch.zeros(array.shape, dtype=kind)


def blank_outputs(name):
    return {argument.keyword: blank(WORKLOADS[name], argument) for argument in output_arguments(WORKLOADS[name])}


def status_in_c(gpu, name, given, **changes):
    """Takes Python's keywords. The tables come in an order that is not the epilogue's."""
    own = {argument.keyword for argument in arguments_of(WORKLOADS[name]) if argument.tensor}
    fields, tensors, numbers, workspace = {}, [], [], torch.empty(64, dtype=torch.uint8)
    for keyword, value in sorted(given.items(), reverse=True):
        if not torch.is_tensor(value):
            numbers.append((keyword, value))
        elif keyword in own:
            tensors.append((keyword, value.data_ptr()))
        else:
            fields["d" if keyword == "out" else keyword] = value.data_ptr()
    fields |= {"m": M, "workspace": workspace.data_ptr(), "workspace_bytes": 64}
    return gpu.call(name, **fields | {"named_tensors": tensors, "named_numbers": numbers} | changes)


def in_python(gpu, name, given):
    return function_for(WORKLOADS[name])(**given)


def in_an_operator(gpu, name, given):
    return Operator(function_for(WORKLOADS[name]))(**given)


def in_c(gpu, name, given):
    outputs = {keyword: given.get(keyword, output) for keyword, output in blank_outputs(name).items()}
    assert status_in_c(gpu, name, given | outputs) == Status.SUCCESS
    return tuple(outputs.values())


def check_norm(outputs, given, product):
    acc = product + given["bias"]
    d = acc * given["gain"] + given["residual"] - given["shift"]
    expected = acc.square().sum(1), d, d * given["gamma"] * given["factor"][:, None] + given["wide"]
    assert [output.dtype for output in outputs] == [torch.float32, torch.bfloat16, torch.bfloat16]
    torch.testing.assert_close([output.double() for output in outputs], list(expected), rtol=0.01, atol=1e-3)


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_gives_what_pytorch_does_however_it_is_called(gpu, name):
    given, product = arguments(name)
    for call in (in_python, in_an_operator, in_c):
        check(RECIPES[name], call(gpu, name, given), given, product)


@pytest.mark.parametrize("call", [in_python, in_an_operator, in_c])
def test_a_name_that_others_use_is_only_the_epilogues(gpu, call):
    given, d = arguments("names")
    given |= {name: 10.0**power for power, name in enumerate(NUMBERS)}
    d += sum(weight * given[name] for weight, name in enumerate((*INPUTS, *NUMBERS), 1))
    torch.testing.assert_close(call(gpu, "names", given), tuple((d * weight).float() for weight in range(1, 6)))


def test_each_call_takes_its_own_numbers_and_arrays(gpu):
    function = function_for(WORKLOADS["norm"])
    operator = Operator(function)
    compiled = torch.compile(lambda given: operator(**given), backend="aot_eager", fullgraph=True, dynamic=True)
    for m, gain in ((M, 2), (M, -0.5), (9, -0.5)):
        given, product = arguments("norm", m)
        given |= {"gain": gain, "shift": 0.0}
        for outputs in (function(**given), function(**dict(reversed(given.items()))), compiled(given)):
            check_norm(outputs, given, product)


@pytest.mark.parametrize("chosen", [["out"], ["d"], ["scaled"], ["scaled", "squares"], ["scaled", "out", "squares"]])
def test_outputs_keep_their_order_whichever_are_given(gpu, chosen):
    function, (given, product) = function_for(WORKLOADS["norm"]), arguments("norm")
    for _ in ("first", "repeated"):
        blanks = blank_outputs("norm")
        outputs = function(**given, **{name: blanks["out" if name == "d" else name] for name in chosen})
        check_norm(outputs, given, product)
        returned = {name for (name, own), output in zip(blanks.items(), outputs, strict=True) if own is output}
        assert returned == {"out" if name == "d" else name for name in chosen}


@pytest.mark.parametrize("call", [in_python, in_c])
@pytest.mark.parametrize("output", ["out", "scaled"])
def test_an_output_may_overwrite_an_input_like_itself(gpu, call, output):
    given, product = arguments("norm")
    h = given["residual"].clone()
    outputs = call(gpu, "norm", given | {"residual": h, output: h})
    check_norm(outputs, given, product)
    assert outputs[1 if output == "out" else 2] is h


def shifted(tensor):
    return torch.zeros(tensor.numel() + 1, dtype=tensor.dtype)[1:].view(tensor.shape)


def over(tensor, like):
    """An array like another, at this one's address."""
    memory = (ctypes.c_char * like.nbytes).from_address(tensor.data_ptr())
    return torch.frombuffer(memory, dtype=like.dtype).view_as(like)


def refuse_in_python(gpu, function, good, wrong, error, message):
    for _ in ("first", "after a good call"):
        gpu.launches.clear()
        with pytest.raises(error, match=message):
            function(**wrong)
        assert gpu.launches == []
        function(**good)


@pytest.mark.parametrize(
    ("name", "change", "message", "status"),
    [
        ("residual", None, "residual: is needed", Status.INVALID_ARGUMENT),
        ("gain", None, "gain: is needed by this workload's epilogue, as a number", Status.INVALID_ARGUMENT),
        ("residual", lambda _: 1.0, "residual: should be a .* array, not float", Status.INVALID_ARGUMENT),
        ("gain", torch.tensor, "gain: should be a number, not Tensor", Status.INVALID_ARGUMENT),
        *(
            (name, shifted, f"{name}: its address lacks the 16-byte alignment", Status.MISALIGNED)
            for name in ("residual", "gamma", "wide")
        ),
        ("gain", str, "gain: should be a number, not str", None),
        ("residual", torch.Tensor.float, "residual: has type float32, but the kernel takes bfloat16", None),
        ("factor", torch.Tensor.bfloat16, "factor: has type bfloat16, but the kernel takes float32", None),
        ("residual", lambda x: x[1:], r"residual: has shape \(4, 32\)", None),
        ("factor", lambda x: x[:1].expand(M), "factor: has strides .* make it contiguous", None),
        ("residual", lambda x: x.T.contiguous().T, "residual: has strides .* lay it out like D", None),
    ],
)
def test_a_wrong_input_is_refused_before_any_launch(gpu, name, change, message, status):
    function, (good, _) = function_for(WORKLOADS["norm"]), arguments("norm")
    wrong = {key: value for key, value in good.items() if key != name} | ({name: change(good[name])} if change else {})
    for called in (function, Operator(function)):
        refuse_in_python(gpu, called, good, wrong, InvalidInput, message)
    assert not status or status_in_c(gpu, "norm", wrong | blank_outputs("norm")) == status


@pytest.mark.parametrize(
    ("function", "output", "other", "message"),
    [
        ("norm", "scaled", "out", "out: is also the output scaled"),
        ("norm", "squares", "factor", "squares: is also an input, factor"),
        ("norm", "out", "wide", "out: is also an input, wide"),
        ("norm", "squares", "residual", "squares: is also an input, residual"),
        ("norm", "squares", "a", "squares: is also an input, a"),
        ("norm", "squares", "bias", "squares: is also an input, bias"),
        ("scaled", "largest", "a_scale", "largest: is also an input, a_scale"),
    ],
)
def test_an_output_may_overwrite_nothing_else(gpu, function, output, other, message):
    w = WORKLOADS[function]
    given = {argument.keyword: blank(w, argument) for argument in arguments_of(w)}
    given |= {"b": given["b"].T.contiguous().T} | dict.fromkeys(w.epilogue_graph.number_slots, 1)
    given[output] = over(given[other], like=given[output])
    with pytest.raises(InvalidInput, match=message):
        in_python(gpu, function, given)
    assert (status_in_c(gpu, function, given), gpu.launches) == (Status.INVALID_ARGUMENT, [])


def test_a_keyword_that_the_call_lacks_is_refused(gpu):
    function, (good, _) = function_for(WORKLOADS["norm"]), arguments("norm")
    for called in (function, Operator(function)):
        refuse_in_python(gpu, called, good, good | {"gama": good["gamma"]}, TypeError, "'gama'; .* are residual, gamma")
        refuse_in_python(gpu, called, good, good | {"c": good["residual"]}, InvalidInput, "c: is not part of")
        refuse_in_python(gpu, called, good, good | {"beta": 1}, InvalidInput, "beta: is not part of")
    scaled = blank_outputs("norm")["scaled"]
    refuse_in_python(gpu, function, good, good | {"out": scaled, "d": scaled}, TypeError, "'d'")
    refuse_in_python(gpu, Operator(function), good, good | {"scaled": scaled}, InvalidInput, "scaled: is an output")


@pytest.mark.parametrize(
    "changes",
    [
        {"named_numbers": [("gain", 1), ("shfit", 1)]},
        {"named_numbers": [("gain", 1), ("gain", 1)]},
        {"named_numbers": [("gain", 1), ("shift", 1), ("gain", 2)]},
        {"named_numbers": [("gain", 1), (None, 1)]},
        {"named_numbers": [], "numbers_count": 2},
        {"named_tensors": [], "tensors_count": 6},
        {"gama": 1 << 40},
        {"gamma": 1 << 40},  # for the second time
        {"tensor0": 1 << 40},
        {"beta": 1},
        {"size": Args.numbers.offset},
    ],
    ids=str,
)
def test_c_refuses_a_wrong_table(gpu, changes):
    given = arguments("norm")[0] | blank_outputs("norm")
    assert (status_in_c(gpu, "norm", given, **changes), gpu.launches) == (Status.INVALID_ARGUMENT, [])


def test_c_allocates_no_output(gpu):
    given = arguments("norm")[0] | blank_outputs("norm")
    del given["squares"]
    assert status_in_c(gpu, "norm", given) == Status.INVALID_ARGUMENT
