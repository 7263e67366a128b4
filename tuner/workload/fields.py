"""A workload: D = activation(alpha * scales * A B + beta * C + bias) or an epilogue, in one normal form."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import replace
from difflib import get_close_matches
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise, starmap
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from gemmsmith.intrins.dtype import DTYPES, FP8_TYPES, Type, parse_type
from gemmsmith.intrins.intrinsic import Layout
from gemmsmith.tuner.epilogue.functions import ACTIVATIONS
from gemmsmith.tuner.epilogue.graph import Epilogue
from gemmsmith.tuner.epilogue.language import MAX_LENGTH
from gemmsmith.tuner.epilogue.lowering import lowered
from gemmsmith.tuner.epilogue.parser import Context, parse
from gemmsmith.tuner.epilogue.printer import canonical_text
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.workload import rules
from gemmsmith.tuner.workload.operand import MAX_SIZE, Operand, round_up
from gemmsmith.tuner.workload.rules import BYTE_SCALES

SCALE_BLOCK = 128
SCALE_WINDOW = 4  # block scales of one row that kernels load at once: the 16 bytes that TMA needs
MAX_GROUPS = 1024  # a kernel keeps 12 bytes for each in shared memory
MAX_TOP_K = 64
MAX_PROJECTIONS = 3  # q, k and v
CALL_KEYWORDS = ("self", "a", "b", "out", "alpha", "beta", "workspace", "stream", "pdl")

_parsed = lru_cache(maxsize=1024)(parse)


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a whole number")
    return value


def _word(value: object) -> object:
    if not isinstance(value, str):
        return value
    word = value.strip().lower()
    return {"column": "col", "bfloat16": "bf16", "float16": "f16", "fp16": "f16", "ue8m0": "e8m0"}.get(word, word)


def _widths(value: object) -> str:
    """One text for a list, or for its numbers as a user typed them."""
    numbers = [str(item).strip() for item in (value if isinstance(value, list | tuple) else str(value).split(","))]
    if not 2 <= len(numbers) <= MAX_PROJECTIONS or not all(re.fullmatch("[0-9]{1,10}", item) for item in numbers):
        raise ValueError(f"should be 2 or {MAX_PROJECTIONS} whole numbers with commas between, as in 4096,1024,1024")
    return ",".join(str(int(number)) for number in numbers)


Count = Annotated[int, Field(ge=0, le=MAX_SIZE), BeforeValidator(_not_boolean)]
Size = Annotated[int, Field(ge=1, le=MAX_SIZE), BeforeValidator(_not_boolean)]
SpeltType = Annotated[Type, BeforeValidator(lambda value: parse_type(str(value)))]
Spelt = BeforeValidator(_word)
if TYPE_CHECKING:
    ActivationName = str
else:
    ActivationName = Literal[tuple(ACTIVATIONS)]


def digest(value: object) -> str:
    """The SHA-256 of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


class Workload(BaseModel):
    """Make one with `parse`. None stands for packed strides, and for an offset factor of 16 bytes' worth."""

    model_config = ConfigDict(frozen=True)

    m: Size
    n: Size
    k: Count
    a_dtype: SpeltType = "f16"
    b_dtype: SpeltType = "f16"
    out_dtype: SpeltType = "f16"
    accumulate: Annotated[Literal["exact", "fast"], Spelt] = "exact"
    a_layout: Annotated[Layout, Spelt] = "row"
    b_layout: Annotated[Layout, Spelt] = "col"
    lda: Count | None = None
    ldb: Count | None = None
    ldd: Size | None = None
    a_offset_factor: Size | None = None
    b_offset_factor: Size | None = None
    d_offset_factor: Size | None = None
    batch: Size = 1
    stride_a: Count | None = None
    stride_b: Count | None = None
    stride_d: Size | None = None
    bias: Annotated[bool, Spelt] = False
    add_c: Annotated[bool, Spelt] = False
    activation: Annotated[ActivationName, Spelt] = "none"
    scale: Annotated[Literal["none", "tensor", "row", "block"], Spelt] = "none"
    group_size: Size | None = None
    zero_point: Annotated[bool, Spelt] = False
    sparse: Annotated[Literal["none", "a", "b"], Spelt] = "none"
    gate: Annotated[Literal["none", "halves", "interleaved"], Spelt] = "none"
    groups: Annotated[int, Field(ge=1, le=MAX_GROUPS), BeforeValidator(_not_boolean)] = 1
    top_k: Annotated[int, Field(ge=1, le=MAX_TOP_K), BeforeValidator(_not_boolean)] | None = None
    a_from: Annotated[Literal["none", "bf16", "f16"], Spelt] = "none"
    scale_dtype: Annotated[Literal["e8m0", "e4m3"], Spelt] | None = None
    act_order: Annotated[bool, Spelt] = False
    batch_invariant: Annotated[bool, Spelt] = False
    widths: Annotated[str, BeforeValidator(_widths)] | None = None
    epilogue: str | None = None

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> "Workload":
        """Checks and normalises fields as users write them: as values or as text, with None or "" for a default."""
        for key in fields:
            if key not in cls.model_fields and key != "dtype":
                close = get_close_matches(str(key), FIELDS, n=1)
                remedy = f"did you mean {close[0]}?" if close else f"the fields are {', '.join(FIELDS)}"
                raise InvalidInput(str(key), f"is not a workload field; {remedy}")
        given = {key: value for key, value in fields.items() if value is not None and str(value).strip()}
        try:
            dtype = parse_type(str(given.pop("dtype", "f16")))
        except ValueError as error:
            raise InvalidInput("dtype", str(error)) from None
        try:
            workload = cls.model_validate({"a_dtype": dtype, "b_dtype": dtype} | given)
        except ValidationError as error:
            first = error.errors()[0]
            problem = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
            raise InvalidInput(str(first["loc"][0]), "is required" if first["type"] == "missing" else problem) from None
        if "out_dtype" not in given:
            workload = workload.replace(out_dtype=workload.default_out_dtype)
        workload = workload._with_byte_scales()
        rules.check(workload)
        if workload.gate != "none" and not workload.separate_weights:  # it has one B and one D either way
            workload = workload.replace(widths=None)
        return workload._with_canonical_epilogue()._with_normal_strides()

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """A quantised model that an earlier release pickled has workloads without the fields that came later."""
        super().__setstate__(self.model_construct(state["__pydantic_fields_set__"], **state["__dict__"]).__getstate__())

    def replace(self, **changes: Any) -> "Workload":
        """A copy with other values, unchecked."""
        return self.model_construct(**{name: getattr(self, name) for name in type(self).model_fields} | changes)

    def fields(self) -> dict[str, Any]:
        """The fields that differ from their defaults: what `parse` needs to give this workload back."""
        fields = self.model_dump(exclude_defaults=True) | {"out_dtype": self.out_dtype}
        if self.out_dtype == self.default_out_dtype:
            del fields["out_dtype"]
        return fields

    @cached_property
    def id(self) -> str:
        return digest(self.fields())[:32]

    @cached_property
    def function_id(self) -> str:
        """The identity of the workloads that differ from this one only in M."""
        return digest(self.fields() | {"m": None})[:32]

    @property
    def default_name(self) -> str:
        types = self.a_dtype if self.a_dtype == self.b_dtype else f"{self.a_dtype}_{self.b_dtype}"
        plain = self.fields().keys() <= {"m", "n", "k", "a_dtype", "b_dtype"}
        return f"gemm_n{self.n}_k{self.k}_{types}" + ("" if plain else f"_{self.function_id[:8]}")

    @property
    def operations(self) -> int:
        """Multiplications and additions, as if dense."""
        return sum(2 * part.m * part.b_columns * part.k * part.batch for part in self.parts)

    @property
    def b_columns(self) -> int:
        return self.n if self.gate == "none" else 2 * self.n

    @cached_property
    def projections(self) -> tuple[range, ...]:
        """The columns of B that belong to each of the linear layers that share A."""
        widths = map(int, self.widths.split(",")) if self.widths else [self.b_columns]
        return tuple(starmap(range, pairwise([0, *accumulate(widths)])))

    @property
    def separate_weights(self) -> bool:
        """Whether each projection has a B and a bias of its own. Quantised weights stay one array."""
        return bool(self.widths) and DTYPES[self.b_dtype].bits >= 16

    @property
    def separate_outputs(self) -> bool:
        """Whether each projection has a D of its own."""
        return bool(self.widths) and self.gate == "none"

    @property
    def weights_only(self) -> bool:
        """Whether a narrow B is widened to a 16-bit A's type."""
        return DTYPES[self.a_dtype].bits == 16 and DTYPES[self.b_dtype].bits <= 8

    @property
    def w4a8(self) -> bool:
        """Whether a 4-bit B is widened to FP8."""
        return self.a_dtype == "e4m3" and DTYPES[self.b_dtype].bits == 4

    @property
    def widens_b(self) -> bool:
        """Whether the tensor cores get B in A's type, which is wider than its own."""
        return self.weights_only or self.w4a8

    @property
    def with_16_bit_a(self) -> "Workload":
        """For W4A8, the same weights times an A that is not quantised; or else itself."""
        return self.replace(a_dtype="bf16", a_from="none", scale="none") if self.w4a8 else self

    @property
    def sums_in_one_order(self) -> bool:
        """Whether every kernel must. Integer sums are the same in any."""
        return self.batch_invariant and not DTYPES[self.a_dtype].integer

    @property
    def scales_a(self) -> bool:
        return self.scale != "none" and not self.weights_only

    @property
    def epilogue_graph(self) -> Epilogue:
        """With `top_k`, the first GEMM's."""
        return lowered(
            scale=self.scale,
            scales_a=self.scales_a,
            add_c=self.add_c,
            bias=self.bias,
            gated=self.gate != "none",
            activation=self.activation,
            integer=DTYPES[self.out_dtype].integer,
            written=(self.epilogue, self._epilogue_context) if self.epilogue else None,
        )

    @property
    def written_graph(self) -> Epilogue:
        """Its `epilogue` or its activation alone, as a function of the sums after `alpha`, `scale` and `bias`."""
        if self.epilogue:
            return _parsed(self.epilogue, self._epilogue_context)
        return ACTIVATIONS[self.activation].alone(gated=self.gate != "none")

    @property
    def _epilogue_context(self) -> Context:
        return Context(self.n, self.out_dtype, self.gate != "none", only_d=bool(self.top_k))

    @property
    def applies_a_function(self) -> bool:
        """Whether more is done to the sums than to scale them and add to them."""
        return self.activation != "none" or bool(self.epilogue)

    @property
    def d_dtype(self) -> Type:
        """An epilogue may give D a type of its own."""
        declared = self.written_graph.d.tensor.dtype if self.epilogue else "out"
        return self.out_dtype if declared == "out" else declared

    @property
    def given_a_dtype(self) -> Type:
        return self.a_dtype if self.a_from == "none" else self.a_from

    @property
    def parts(self) -> tuple["Workload", ...]:
        """Itself or, for a layer of experts, its two grouped GEMMs."""
        return (self.up, self.down) if self.top_k else (self,)

    @property
    def gemms(self) -> tuple["Workload", ...]:
        """Its parts as they are multiplied."""
        return tuple(part if part.a_from == "none" and not part.act_order else part.prepared for part in self.parts)

    @cached_property
    def prepared(self) -> "Workload":
        """With an A that has been quantised or reordered into workspace."""
        return self.replace(a_from="none", lda=round_up(self.k, 16), a_offset_factor=None)

    @cached_property
    def up(self) -> "Workload":
        """A layer's first GEMM, with a row for each token and expert. It writes to aligned workspace."""
        pairs = self.m * (self.top_k or 1)
        return self.replace(m=pairs, top_k=None, ldd=round_up(self.n, 8), d_offset_factor=None)

    @cached_property
    def down(self) -> "Workload":
        """Its second, which reads that, and writes what is then weighted and summed."""
        plain = {"gate": "none", "activation": "none", "epilogue": None, "a_offset_factor": None}
        return self.up.replace(n=self.k, k=self.n, lda=self.up.ldd, ldd=round_up(self.k, 8), **plain)

    @property
    def packed_operand(self) -> Literal["a", "b"] | None:
        """The operand that goes through `pack`."""
        return "b" if self.group_size else None if self.sparse == "none" else self.sparse

    def operand(self, name: Literal["a", "b", "d"]) -> Operand:
        return self.operands[name]

    @cached_property
    def operands(self) -> dict[str, Operand]:
        m, k, batch, a = self.m, self.k, self.batch, self.given_a_dtype
        n, each_b, width = self.b_columns, batch * self.groups, k if self.top_k else self.n
        return {
            "a": Operand("a", a, m, k, self.a_layout, self.lda, batch, self.stride_a, self.a_offset_factor),
            "b": Operand("b", self.b_dtype, k, n, self.b_layout, self.ldb, each_b, self.stride_b, self.b_offset_factor),
            "d": Operand("d", self.d_dtype, m, width, "row", self.ldd, batch, self.stride_d, self.d_offset_factor),
        }

    @property
    def max_m(self) -> int:
        """The largest M that explicit strides leave room for."""
        return min(self.operand("a").max_m, self.operand("d").max_m, MAX_SIZE // (self.top_k or 1))

    @property
    def default_out_dtype(self) -> Type:
        a, b = DTYPES[self.a_dtype], DTYPES[self.b_dtype]
        if self.a_from != "none" or self.weights_only:
            return self.given_a_dtype
        if self.scale != "none" or self.a_dtype in FP8_TYPES:
            return "bf16"
        if a.integer:
            return "s32" if a.signed or b.signed else "u32"
        return "f32" if self.a_dtype == "tf32" else self.a_dtype

    def _with_byte_scales(self) -> "Workload":
        """Either of `group_size` and `scale_dtype` tells the other."""
        for scale_dtype, size in BYTE_SCALES.get(self.b_dtype, {}).items():
            if (self.scale_dtype, self.group_size) in ((scale_dtype, None), (None, size)):
                return self.replace(scale_dtype=scale_dtype, group_size=size)
        return self

    def _with_canonical_epilogue(self) -> "Workload":
        if not self.epilogue:
            return self
        from gemmsmith.tuner.workload.arguments import STANDARD_ARGUMENTS  # which are declared in terms of a Workload

        taken = (*CALL_KEYWORDS, *(argument.name for argument in STANDARD_ARGUMENTS if argument.applies(self)))
        graph = _parsed(self.epilogue, replace(self._epilogue_context, taken=taken))
        if len(text := canonical_text(graph, self.out_dtype)) > MAX_LENGTH:
            raise InvalidInput(
                "epilogue", f"takes {len(text)} characters when spaced out, and the limit is {MAX_LENGTH}"
            )
        return self.replace(epilogue=text)

    def _with_normal_strides(self) -> "Workload":
        """Drops what only restates a default, so that equal workloads have one identity."""
        changes: dict[str, object] = {}
        for operand in self.operands.values():
            name, bits = operand.name, DTYPES[operand.dtype].bits
            operand.check()
            if operand.given_ld is not None:
                restated = operand.ld == operand.packed_ld and not operand.runs_along_m
                changes[f"ld{name}"] = None if restated else operand.ld
            if self.batch == 1 or (name == "b" and self.stride_b == operand.lines * operand.ld):
                changes[f"stride_{name}"] = None
            factor = operand.promised_bytes * 8 // bits
            changes[f"{name}_offset_factor"] = None if operand.promised_bytes == 16 else factor
        if packed := self.packed_operand:
            changes[f"{packed}_layout"] = type(self).model_fields[f"{packed}_layout"].default
        return self.replace(**changes)


FIELDS = ("name", "m", "n", "k", "dtype", *list(Workload.model_fields)[3:])
