"""The field `epilogue`: what a text means, what is said of a wrong one, and the one text that a workload keeps."""

import pickle
import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_epilogues import random_text

from gemmsmith import InvalidInput
from gemmsmith.intrins.arch import ARCHS
from gemmsmith.tuner.codegen.plan import Plan
from gemmsmith.tuner.codegen.source import generate
from gemmsmith.tuner.codegen.target import Target
from gemmsmith.tuner.epilogue.language import ACROSS_COLUMNS, FUNCTIONS
from gemmsmith.tuner.epilogue.parser import Context, parse
from gemmsmith.tuner.epilogue.pytorch import evaluate, sums_of
from gemmsmith.tuner.measure.sources import comparison_source
from gemmsmith.tuner.space.legal import build_space
from gemmsmith.tuner.workload.arguments import arguments_of, output_arguments
from gemmsmith.tuner.workload.fields import Workload

M, N = 6, 256
GATED, LAYER = {"gate": "halves"}, {"groups": 4, "top_k": 2}
RESIDUAL = "d[m, n] = acc + residual[m, n]; squares[m] = row_sum(d * d)"
D = "d[m, n] = "


def workload(text, **fields):
    return Workload.parse({"m": M, "n": N, "k": 64, "dtype": "bf16", "epilogue": text} | fields)


def refusal(text, **fields):
    with pytest.raises(InvalidInput) as raised:
        workload(text, **fields)
    return str(raised.value)


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch", reason="needs PyTorch, an optional extra")


def inputs_of(torch, w):
    """The sums, and what a call gives, in f64."""
    generator = torch.Generator().manual_seed(0)
    shapes = {own.keyword: own.array(w).shape for own in arguments_of(w) if own.tensor and not own.output}
    product, *arrays = (
        torch.randn(shape, dtype=torch.float64, generator=generator) for shape in ((M, w.b_columns), *shapes.values())
    )
    numbers = {name: 0.5 + len(name) for name in w.epilogue_graph.number_slots}
    return sums_of(product, w.gate), dict(zip(shapes, arrays, strict=True)) | numbers


# What a text means.


@pytest.mark.parametrize(
    ("text", "arrays"),
    [
        (D + "acc + x[m, n]", {"x": ("bf16", (M, N))}),
        (D + "acc * x[m] + y[n]", {"x": ("f32", (M,)), "y": ("bf16", (N,))}),
        (D + "acc * x[m // 4, n] + y[m % 5]", {"x": ("bf16", (2, N)), "y": ("f32", (5,))}),
        (D + "acc * x[m, n % 64] * y[m, n // 100]", {"x": ("bf16", (M, 64)), "y": ("f32", (M, 3))}),
        ("x: f32; y: float16; " + D + "acc + x[m, n] + y[m]", {"x": ("f32", (M, N)), "y": ("f16", (M,))}),
        (D + "acc + x[n]; x: e5m2", {"x": ("e5m2", (N,))}),
        (D + "acc; y[m, n] = d * 2; s[m] = row_max(y)", {"y": ("bf16", (M, N)), "s": ("f32", (M,))}),
        (D + "acc; s[m, n // 64]: bf16 = block_sum(d, 64)", {"s": ("bf16", (M, 4))}),
        ("d[m, n]: e4m3 = acc", {"out": ("e4m3", (M, N))}),
        ("t: f32 = acc * gain; " + D + "t", {}),
    ],
)
def test_each_array_gets_its_type_and_shape(text, arrays):
    w = workload(text)
    found = {argument.keyword: argument.array(w)[:2] for argument in arguments_of(w)[2:]}
    assert found == {"out": ("bf16", (M, N))} | arrays


def test_outputs_come_in_the_order_of_their_assignments():
    w = workload("z[m] = row_sum(acc); d[m, n] = acc; y[m, n] = -acc", widths="128,64,64")
    assert [argument.keyword for argument in output_arguments(w)] == ["z", "out", "d1", "d2", "y"]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("acc - x[m, n] - 2 / y[n] * -acc", lambda t, acc, x, y: acc - x - 2 / y * -acc),
        ("acc - (x[m, n] - +1) / (gain * 3)", lambda t, acc, x, gain: acc - (x - 1) / (gain * 3)),
        ("(acc < 0) + 2 * (acc >= 1) + 4 * (acc > 2)", lambda t, acc: (acc < 0) + 2 * (acc >= 1) + 4 * (acc > 2)),
        (
            "acc * (n == 3) + (m != 2) + (n % 4 <= 1)",
            lambda t, acc: acc * (t.arange(N) == 3) + (t.arange(M) != 2)[:, None] + (t.arange(N) % 4 <= 1),
        ),
        ("where(acc > 0, acc, x[m])", lambda t, acc, x: t.where(acc > 0, acc, x[:, None])),
        ("min(acc, 1) + max(acc, 0.5)", lambda t, acc: acc.clamp(max=1) + acc.clamp(min=0.5)),
        ("clamp(acc, -1, .5)", lambda t, acc: acc.clamp(-1, 0.5)),
        *(
            (f"{name}(abs(acc))", lambda t, acc, name=name: getattr(t, name)(acc.abs()))
            for name in ("log", "sqrt", "rsqrt")
        ),
        *(
            (f"{name}(acc)", lambda t, acc, name=name: getattr(t, name)(acc))
            for name in ("exp", "tanh", "erf", "sigmoid", "relu")
        ),
        ("silu(acc) + gelu(acc)", lambda t, acc: acc * acc.sigmoid() + acc / 2 * (1 + (acc / 2**0.5).erf())),
        ("gelu_tanh(acc)", lambda t, acc: t.nn.functional.gelu(acc, approximate="tanh")),
        ("rotate_half(acc, 2)", lambda t, acc: t.stack([-acc[:, 1::2], acc[:, ::2]], -1).flatten(1)),
        ("block_max(acc, 64)", lambda t, acc: acc.view(M, 4, 64).amax(-1).repeat_interleave(64, 1)),
        ("acc * x[m // 4, n % 64]", lambda t, acc, x: acc * x.repeat_interleave(4, 0)[:M].repeat(1, 4)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_expression_means_what_it_does_in_pytorch(torch, expression, expected):
    sums, given = inputs_of(torch, w := workload(D + expression))
    found = evaluate(w.written_graph, sums, given)["d"]
    torch.testing.assert_close(found, expected(torch, sums["whole"], **given).double())


def test_a_name_has_its_latest_value_and_an_output_can_be_read_again(torch):
    text = "t = min(gate, 1); t = t * up; d[m, n] = t; t = d[m, n] + d; s[m] = row_max(t); r[m] = s + row_sum(up)"
    sums, given = inputs_of(torch, w := workload(text, **GATED))
    d = sums["gate"].clamp(max=1) * sums["up"]
    expected = {"d": d, "s": 2 * d.amax(1), "r": 2 * d.amax(1) + sums["up"].sum(1)}
    torch.testing.assert_close(evaluate(w.written_graph, sums, given), expected)


# Mistakes. Each has ‸ at the place that its error must name.


@pytest.mark.parametrize(
    ("marked", "problem", "fields"),
    [
        (D + "acc +‸", "invalid syntax", {}),
        (D + "relu‸(acc", "was never closed", {}),
        ("t = acc\r\n\r\n\t  " + D + "t ‸× 2  # ×", "the character '×' has no meaning", {}),
        (D + "acc ‸^ 2", "the character '^'", {}),
        (D + "‸'acc'", "the character", {}),
        (D + "acc‸\0", "the character", {}),
        (D + "acc‸\ud800", r"the character '\ud800'", {}),
        ("t = acc‸\\n" + D + "t", "put ; between statements", {}),
        (D + "acc * ‸lambda", "lambda is a word of Python's", {}),
        (D + "acc + ‸in[m, n]", "in is a word of Python's", {}),
        (D + "where(‸True, acc, 0)", "True is a word of Python's", {}),
        ("‸import os", "import is a word of Python's", {}),
        ("‸relu(acc)", "should be one assignment", {}),
        (D + "acc\n‸+ x[m, n]", "should be one assignment", {}),
        (D + "acc; ‸d += 1", "should be one assignment", {}),
        ("‸t = d[m, n] = acc", "should be one assignment", {}),
        ("‸t, u = acc, acc", "should be a name", {}),
        ("‸d = acc", "as d[m, n]", {}),
        ("‸d[m] = row_sum(acc)", "so it is d[m, n]", {}),
        ("‸d[n, m] = acc", "the indices should be", {}),
        ("d[‸i, j] = acc", "an index is m or n", {}),
        (D + "acc + x[‸:, n]", "an index is m or n", {}),
        (D + "acc + x[‸m + 1, n]", "an index is m or n", {}),
        (D + "acc + x[n % ‸0]", "from 2 up", {}),
        (D + "acc + x[n // ‸2.0]", "a whole number", {}),
        (D + "acc + x[n // ‸2147483648]", "a whole number", {}),
        (D + "acc + ‸x[m % 2000000000, n]", "2000000000 × 256 elements pass an array's limit of 1073741824", {}),
        (D + "acc + ‸x[m % 2000000000]", "2000000000 × 1 elements", {}),
        (D + "acc + ‸x[m, n % 2000000000]", "2000000000 columns, but n is only 256", {}),
        (D + "‸acc % 2", "an index is m or n", {}),
        (D + "acc + ‸x[m][n]", "should be a name", {}),
        (D + "‸acc[m, n]", "acc is no array", {}),
        (D + "acc + x[m] + ‸x[n]", "other indices elsewhere", {}),
        (D + "acc + x[m] + ‸x", "needs its indices", {}),
        (D + "acc + x + ‸x[m]", "where it is a number", {}),
        (D + "acc + ‸d[m, n]", "an input needs a name of its own", {}),
        (D + "‸t; t = acc", "read before it is assigned", {}),
        (D + "acc; ‸d[m, n] = d * 2", "assigned only once", {}),
        ("y = acc; ‸y[m, n] = y", "already a temporary", {}),
        (D + "acc; ‸s[n] = x[n]", "an output is s[m, n]", {}),
        (D + "acc; ‸s[m] = d", "needs row_sum or row_max", {}),
        (D + "acc; ‸s[m, n // 128] = block_max(d, 64)", "needs block_sum or block_max", {}),
        (D + "acc; ‸s = row_sum(d)", "s is never used. An output has indices", {}),
        ("‸t = acc + x[m, n]; " + D + "acc", "t is never used", {}),
        (D + "‸acc / row_sum(acc)", "only an output [m] can use them", {}),
        ("‸" + D + "row_max(acc)", "only an output [m] can use them", {}),
        (D + "acc; s[m] = ‸row_sum(row_max(d))", "only an output [m] can use them", {}),
        (D + "‸Acc + x[m, n]", "did you mean acc?", {}),
        (D + "silu(gate) * ‸upp", "did you mean up?", GATED),
        ("hidden = relu(acc); " + D + "acc * ‸hiden", "did you mean hidden?", {}),
        (D + "‸acc", "the sums are gate and up", GATED),
        (D + "acc * ‸up", "the sum is acc", {}),
        (D + "‸acc ** 2", "there is no **", {}),
        (D + "‸acc if acc > 0 else 0", "write where(", {}),
        (D + "‸0 < acc < 1", "compare two values at a time", {}),
        (D + "‸acc > 0 and acc < 1", "multiply two", {}),
        (D + "‸torch.sigmoid(acc)", "did you mean sigmoid(…)?", {}),
        (D + "‸eval(acc)", "there is no such function; they are where, min", {}),
        (D + "‸clamp(acc, min=0)", "no keywords", {}),
        (D + "‸clamp(acc, 0)", "clamp takes 3 arguments, not 2", {}),
        (D + "‸block_sum(acc)", "takes 2 arguments, not 1", {}),
        (D + "‸acc.T", "should be a number, a name", {}),
        (D + "acc * ‸2j", "should be a number, a name", {}),
        (D + "acc * ‸1e39", "too large for f32", {}),
        (D + "rotate_half(acc, ‸96)", "a power of two from 2 to 256", {}),
        (D + "rotate_half(acc, ‸512)", "a power of two from 2 to 256", {"n": 512}),
        (D + "block_sum(gate * up, ‸256)", "a power of two from 2 to 128", GATED),
        (D + "block_sum(acc, ‸128)", "should divide n, which is 192", {"n": 192}),
        ("x: ‸s8; " + D + "acc + x[n]", "one of f16, bf16, f32, e4m3, e5m2", {}),
        ("x: ‸bf16; " + D + "acc + x[n]", "one of f32, f64", {"dtype": "f64"}),
        ("x: f32; ‸x: f16; " + D + "acc + x[n]", "already has the type f32", {}),
        ("‸y: f16; " + D + "acc + x[n]", "there is no array y", {}),
        ("‸t: bf16 = acc; " + D + "t", "only an array has a type", {}),
        (D + "acc; ‸s[m] = row_sum(d)", "with top_k, the only output is D", LAYER),
        ("‸d[m, n]: f32 = acc", "with top_k, the only output is D", LAYER),
        *((f"‸{name} = 1; {D}acc", "has a meaning of its own", {}) for name in ("m", "acc", "exp", "row_sum")),
        *(
            (f"{D}acc + ‸{name}[n]", f"already has an argument {name}", {})
            for name in ("a", "b", "out", "beta", "workspace", "stream", "pdl", "self")
        ),
        (D + "acc; ‸d1[m, n] = d", "already has an argument d1", {"widths": "128,128"}),
        (D + "acc * ‸weights[m]", "already has an argument weights", LAYER),
        (D + "‸alpha * acc", "alpha is already applied in acc", {}),
        (D + "acc + ‸bias[n]", "bias is already applied in acc", {"bias": True}),
    ],
    ids=lambda value: ascii(value) if isinstance(value, str) and "‸" in value else "",
)
def test_a_mistake_is_named_at_its_place(marked, problem, fields):
    *above, before = marked.partition("‸")[0].split("\n")
    said = refusal(marked.replace("‸", ""), **fields)
    assert re.match(rf"epilogue: line {len(above) + 1}, column {len(before) + 1}\b", said), said
    assert problem in said and "\n" not in said


def test_an_error_quotes_its_place_and_can_leave_its_process():
    with pytest.raises(InvalidInput) as raised:
        workload("t = acc\n  d[m, n] = t + rleu(residual[m, n] * gamma[n])")
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.field, error.problem) == (
        "epilogue",
        "line 2, column 17, at 'rleu(residual[m, n] * ga…': there is no such function; did you mean relu(…)?",
    )


@pytest.mark.parametrize(
    ("text", "fields", "said"),
    [
        ("t = acc", {}, "epilogue: must assign D, as in d[m, n] = acc"),
        ("# d[m, n] = acc", GATED, "epilogue: must assign D, as in d[m, n] = gate * up"),
        ([D + "acc"], {}, "epilogue: should be a valid string"),
        (D + "acc", {"activation": "relu"}, "activation: cannot go with an epilogue"),
        (D + "acc", {"add_c": True}, "add_c: cannot go with an epilogue"),
        (D + "acc", {"dtype": "s8"}, "out_dtype: must be f16, bf16 or f32"),
    ],
    ids=ascii,
)
def test_a_mistake_with_no_place_names_its_field(text, fields, said):
    assert refusal(text, **fields).startswith(said)


def _sums_of_twenty(count):
    terms = [f"t{start} = acc" + f" + {start}" * min(20, count - start) for start in range(0, count, 20)]
    return "\n".join(f"{term}\ny{index}[m, n] = {term.split()[0]}" for index, term in enumerate(terms)) + f"\n{D}acc"


@pytest.mark.parametrize(
    ("limit", "text_of", "problem"),
    [
        (2000, lambda size: (D + "acc #").ljust(size, "-"), "has 2001 characters, and the limit is 2000"),
        (32, lambda size: D + "abs(" * size + "acc" + ")" * size, "more deeply than the limit of 32"),
        (32, lambda size: D + "-1" + " * acc" * size, "more deeply than the limit of 32"),
        (32, lambda size: "t = acc\n" + "t = t * t\n" * size + D + "t", "more deeply than the limit of 32"),
        (128, _sums_of_twenty, "limit of 128 operations"),
        (8, lambda size: D + "block_sum(" * size + "acc" + ", 2)" * size, "limit of 8 functions across columns"),
        (12, lambda size: D + "acc" + "".join(f" + x{i}[n]" for i in range(size)), "limit of 12 arrays"),
        (12, lambda size: D + "acc" + "".join(f"; y{i}[m, n] = d" for i in range(size)), "limit of 12 arrays"),
        (4, lambda size: D + "acc" + "".join(f" + x{i}" for i in range(size)), "limit of 4 numbers"),
        (32, lambda size: D + "acc + " + "x" * size, "at most 32 characters"),
    ],
)
def test_a_limit_can_be_reached_and_not_passed(limit, text_of, problem):
    fields = {"dtype": "e4m3", "scale": "row", "bias": True}  # whose own operations do not count
    w = workload(text_of(limit), **fields)
    assert Workload.parse(w.fields()).epilogue_graph == w.epilogue_graph
    assert problem in refusal(text_of(limit + 1), **fields)


def test_a_text_that_would_be_stored_too_long_is_refused():
    name = "x" * 32
    rows = (f"y{row}[m,n]=acc" + "".join(f"*(t+{10 * row + i})" for i in range(10)) for row in range(5))
    assert "when spaced out" in refusal(";".join([f"t={name}[m,n]", *rows, "d[m,n]=acc"]))


@pytest.mark.parametrize(
    "text",
    [
        "-" * 1980 + "acc",
        "acc" + "+1" * 990,
        "(" * 990 + "acc" + ")" * 990,
        "abs(" * 190 + "acc" + ")" * 190,
        "min(1, " * 150 + "acc acc" + ")" * 150,
        "x[" * 600,
        "9" * 1980,
        "x" * 10**7,
    ],
    ids=lambda text: text[:8],
)
def test_a_text_that_is_hard_to_parse_is_refused_like_any_other(text):
    assert refusal(D + text).startswith("epilogue: ")


# Identity.


@pytest.mark.parametrize(
    "text",
    [
        "d[m,n]=acc+residual[m,n];squares[m]=row_sum(d*d);",
        "\n    d[m, n] = (acc +\n        residual[m, n])  # h\r\n\r\n\tsquares[m] = row_sum(d[m, n] * d)\n",
        "\ufeffd[m,\xa0n] = acc + \\\n residual[m, n]\u200b\rsquares[m] = row_sum(d * d)",
        "h = acc + residual[m, n]; square = h * h; d[m, n] = h; squares[m] = row_sum(square)",
        "int = acc; int = int + residual[m, n]; unused = relu(int); d[m, n] = int; squares[m] = row_sum(int * d)",
        "residual: bfloat16; d[m, n]: bf16 = +acc + residual[m, n]; squares[m]: f32 = row_sum((d) * (d))",
    ],
    ids=ascii,
)
def test_spacing_temporaries_and_stated_defaults_change_no_identity(text):
    assert (workload(text).epilogue, workload(text).id) == (RESIDUAL, workload(RESIDUAL).id)


def test_what_a_caller_sees_changes_the_identity():
    others = [RESIDUAL.replace("residual", "h"), RESIDUAL.replace("squares", "s"), f"residual: f32; {RESIDUAL}"]
    others.append("h = acc + residual[m, n]; squares[m] = row_sum(h * h); d[m, n] = h")
    assert len({workload(text).function_id for text in (RESIDUAL, *others)}) == 5
    assert workload(" \n").id == workload(None).id


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        ("r=relu(acc)\nd[m,n]=r*r", "t1 = relu(acc); d[m, n] = t1 * t1"),
        ("r=acc*t1;d[m,n]=r/r+t2[n]", "t3 = acc * t1; d[m, n] = t3 / t3 + t2[n]"),
        ("d[m,n]=((acc-1)-(2-acc))/(acc*(3*acc))", "d[m, n] = (acc - 1 - (2 - acc)) / (acc * (3 * acc))"),
        ("d[m,n]=-(acc+1)*-acc- -2*--3+-0", "d[m, n] = -(acc + 1) * -acc - -2 * 3 + 0"),
        ("d[m,n]=acc*1.0*.50*1E-6*1_000*0x10*1e9", "d[m, n] = acc * 1 * 0.5 * 1e-06 * 1000 * 16 * 1000000000.0"),
        ("d[m,n]=acc*3e38", "d[m, n] = acc * 3e+38"),
        ("d[m,n]=((acc<1)==(m>=2))*(n%4)/(n//8)", "d[m, n] = ((acc < 1) == (m >= 2)) * (n % 4) / (n // 8)"),
        (
            "s=block_max(abs(acc),128)/448;d[m,n]:e4m3=acc/s+x[m%3,n//2];y[m,n//128]:fp16=s;x:half",
            "x: f16; d: e4m3; y: f16; t1 = block_max(abs(acc), 128) / 448; "
            "d[m, n] = acc / t1 + x[m % 3, n // 2]; y[m, n // 128] = t1",
        ),
        (
            "y[m,n]=rotate_half(acc,2);d[m,n]=y;z[m,n]=acc;s[m]=row_max(z)",
            "y[m, n] = rotate_half(acc, 2); d[m, n] = y; z[m, n] = acc; s[m] = row_max(acc)",
        ),
    ],
)
def test_the_canonical_text_never_changes_since_stored_identities_hash_it(text, canonical):
    assert workload(text).epilogue == canonical


def test_an_identity_never_changes():
    assert workload(RESIDUAL).function_id == "c0eec6261f2477594bd5d7b52f8ca2be"


# Properties.

BASES = [{}, GATED, {"dtype": "f64"}, {"dtype": "s8", "scale": "row", "bias": True}, {"widths": "128,128"}]
WORDS = [*FUNCTIONS, *ACROSS_COLUMNS, *"d acc gate up m n t t1 x y f32 e4m3 0 2 128 1e-6 if".split()]  # noqa: SIM905
WORDS += [*"+-*/%()[],;:=<.#\\\n ", "//", "**", "==", "[m]", "[n]", "[m, n]", "t = ", "; y[m] = ", ""]


def drawn(seed):
    draw = random.Random(seed)
    fields = draw.choice(BASES)
    return random_text(draw, workload(None, **fields)), fields


def check_workload_or_refusal(text, fields):
    try:
        w = workload(text, **fields)
    except InvalidInput as error:
        assert error.field == "epilogue" and "\n" not in error.problem
        return None
    again = Workload.parse(w.fields())
    assert again == w
    assert w.epilogue_graph.tensor_slots == w.written_graph.tensor_slots
    assert not w.epilogue or w.written_graph == parse(text, Context(N, w.out_dtype, w.gate != "none"))
    assert [argument.array(w) for argument in arguments_of(w)]
    return w


@settings(max_examples=150)
@given(st.text() | st.lists(st.sampled_from(WORDS)).map(lambda words: D + " ".join(words)))
def test_any_text_gives_a_workload_or_an_error_of_its_field(text):
    check_workload_or_refusal(text, {})


def test_so_does_a_right_text_with_a_slip_in_it():
    accepted = []
    for seed in range(300):
        (text, fields), draw = drawn(seed % 60), random.Random(seed)
        words = re.findall(r"\w+|\W", text)
        words[draw.randrange(len(words))] = draw.choice([draw.choice(WORDS), draw.choice(words)])
        accepted.append(bool(check_workload_or_refusal("".join(words), fields)))
    assert 15 < sum(accepted) < 285


def test_the_canonical_text_computes_what_the_original_does_in_python(torch):
    """Python itself runs the original, statement by statement, so that the parser is no judge of its own reading."""

    class Indexed:
        def __init__(self, array):
            self.array = array

        def __getitem__(self, indices):
            return self.array[tuple(index.long() for index in (indices if isinstance(indices, tuple) else [indices]))]

    def wide(x):
        return torch.as_tensor(x, dtype=torch.float64).expand(M, N)

    def in_blocks(function):
        return lambda x, width: function(blocks := wide(x).unflatten(1, (-1, width))).expand_as(blocks).flatten(1)

    known = {name: lambda *x, own=own: own.pytorch(torch, *map(wide, x)) for name, own in FUNCTIONS.items()} | {
        "m": torch.arange(M).double()[:, None],
        "n": torch.arange(N).double()[None],
        "wide": wide,
        "row_sum": lambda x: wide(x).sum(1, keepdim=True),
        "row_max": lambda x: wide(x).amax(1, keepdim=True),
        "block_sum": in_blocks(lambda x: x.sum(2, keepdim=True)),
        "block_max": in_blocks(lambda x: x.amax(2, keepdim=True)),
        "rotate_half": in_blocks(lambda x: torch.cat([-x.chunk(2, 2)[1], x.chunk(2, 2)[0]], 2)),
    }
    for seed in range(60):
        text, fields = drawn(seed)
        sums, given = inputs_of(torch, w := check_workload_or_refusal(text, fields))
        names = known | sums | {"acc": sums.get("whole")}
        names |= {name: Indexed(value) if torch.is_tensor(value) else value for name, value in given.items()}
        for name, expression in re.findall(r"(?:^|; |\n)(\w+)[^;\n=]* = ([^;\n]*)", text):
            names[name] = wide(eval(re.sub(r"(?<![\w)])\(", "wide(", expression), names))
        for name, found in evaluate(w.written_graph, sums, given).items():
            expected = names[name][:, 0] if found.ndim == 1 else names[name][:, :: N // found.shape[1]]
            torch.testing.assert_close(found, expected, msg=text)


@pytest.mark.parametrize(
    "text",
    [
        "zq0 = acc * zq1[m] + zq2[n % 4]; d[m, n] = zq0 * zq0 + zq3  # zq4",
        "d[m, n] = acc + zq0[m, n] * zq1; zq2[m, n] = rotate_half(d, 2); zq3[m] = row_sum(d) * zq4[m]",
    ],
)
def test_no_name_of_the_users_reaches_a_cuda_source(text):
    w, arch = workload(text, n=64), ARCHS["sm_90"]
    templates = {schedule.intrinsic[:3]: schedule for schedule in build_space(w, Target.typical(arch))}
    sources = [generate(Plan(w, arch, schedule)) for schedule in templates.values()]
    assert len(sources) > 1 and all("tensor0" in source for source in sources)
    assert not any("zq" in source for source in (*sources, comparison_source(w.epilogue_graph)))
