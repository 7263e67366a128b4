"""Which layers a checkpoint's `quantization_config` or hf_quant_config.json quantises, and to what."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, Field, ValidationError, model_validator
from pydantic_core import SchemaError, SchemaValidator, core_schema

from gemmsmith.service.imports.models import formats
from gemmsmith.service.imports.models.config import Config
from gemmsmith.service.imports.models.formats import ALL_OF_K, MXFP4, MXFP8, NVFP4, Format
from gemmsmith.tuner.errors import InvalidInput

_MAX_RULES = 200
# transformers has moved a multimodal model's language model, and a list may be from before or after.
_WRAPPERS = (("model.language_model.", "language_model.model."), ("language_model.model.", "model.language_model."))
_MODELOPT = {
    "FP8": formats.scaled("e4m3", "tensor"),
    "FP8_PER_CHANNEL_PER_TOKEN": formats.scaled("e4m3", "row"),
    "FP8_PB_WO": formats.scaled("e4m3", "block", weights_only=True),
    "MXFP4": MXFP4,
    "MXFP8": MXFP8,
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
}


class _Settings(BaseModel, str_max_length=10_000):
    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class _Values(_Settings):
    """How compressed-tensors describes weights or activations."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str = "tensor"
    group_size: int = ALL_OF_K
    block_structure: list[int] = []
    actorder: str | bool = False


class _Group(_Settings):
    targets: list[str] = ["Linear"]
    weights: _Values | None = None
    input_activations: _Values | None = None


class _Sparsity(_Settings):
    format: str = "dense"


class _Place(_Settings):
    location: str = ""


class _Transform(_Settings):
    apply: list[_Place] = []


class _Transforms(_Settings):
    config_groups: dict[str, _Transform] = {}


class _Algorithm(_Settings):
    quant_algo: str


class _Quantisation(_Settings):
    """The keys of every method that is read."""

    quant_method: str = ""
    modules_to_not_convert: list[str] = []
    ignored_layers: list[str] = []
    llm_int8_skip_modules: list[str] = []
    ignore: list[str] = []
    exclude: list[str] = []
    exclude_modules: list[str] = []
    # fp8
    weight_block_size: list[int] = []
    fmt: str = "e4m3"
    # gptq and awq
    bits: int = 4
    group_size: int = 128
    sym: bool = True
    desc_act: bool = False
    static_groups: bool = False
    lm_head: bool = False
    checkpoint_format: str = ""
    format: str = ""  # GPTQModel's later name for it
    is_marlin_format: bool = False
    rotation: str = ""  # GPTQModel's, which it applies to the input of each down_proj
    version: str | float = "gemm"  # of AWQ's layout
    modules_in_block_to_quantize: list[list[str]] = []
    dynamic: Annotated[dict[str, dict[str, Any]], Field(max_length=_MAX_RULES)] = {}
    # compressed-tensors
    config_groups: Annotated[dict[str, _Group], Field(max_length=_MAX_RULES)] = {}
    sparsity_config: _Sparsity = _Sparsity()
    transform_config: _Transforms = _Transforms()
    # ModelOpt
    quant_algo: str = ""
    quantized_layers: dict[str, _Algorithm] = {}
    # bitsandbytes
    load_in_4bit: bool = False
    bnb_4bit_quant_type: str = "fp4"


class Modules:
    """A list of modules. An entry is `re:` and a regular expression, or whole parts of a path, with * for anything."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._literal, patterns = set(), []
        for entry in entries:
            if entry.startswith("re:"):
                patterns.append(f"^(?:{entry[3:]})")
            elif "*" in entry:
                patterns.append(rf"(?:^|\.){'.*'.join(map(re.escape, entry.split('*')))}(?:$|\.)")
            else:
                self._literal.add(entry.removesuffix(".weight").strip("."))
        self._pattern = "|".join(patterns)

    def __bool__(self) -> bool:
        return bool(self._literal or self._pattern)

    def holds(self, path: str, *, backtracking: bool) -> bool:
        parts = path.split(".")
        runs = (".".join(parts[start:end]) for end in range(len(parts) + 1) for start in range(end))
        if self._literal and not self._literal.isdisjoint(runs):
            return True
        try:
            if backtracking:
                return bool(self._pattern and re.search(self._pattern, path))
            return bool(self._pattern) and self._linear.isinstance_python(path)
        except (SchemaError, re.error) as error:
            problem = f"a pattern of modules in the quantisation config cannot be read ({str(error).splitlines()[-1]})"
            raise InvalidInput("file", f"{problem}; list the modules in its place") from None

    @cached_property
    def _linear(self) -> SchemaValidator:
        """This engine takes linear time, where `re` would let an uploaded pattern run for ever."""
        return SchemaValidator(core_schema.str_schema(pattern=self._pattern))


class _Rule(NamedTuple):
    modules: Modules
    format: Format | None  # None for unquantised


@dataclass(frozen=True)
class Quantisation:
    rules: list[_Rule]  # the first that matches decides
    rest: Format | None  # of the layers that none matches
    towers: bool = True  # whether `rest` includes those outside the language model
    layout: str = ""  # of a `qweight`: gptq, gptq_v2 or awq, or another that no helper reads
    rotates: bool = False  # whether activations are transformed between the layers
    backtracking: bool = False  # whether patterns are Python's, with look-around, as a user's own process may allow

    @property
    def is_indiscriminate(self) -> bool:
        """Whether it quantises every layer that it does not name, and names none to leave alone."""
        return bool(self.rest) and not any(rule.modules and not rule.format for rule in self.rules)

    def format_of(self, paths: Sequence[str], *, spared: bool, tower: bool) -> Format | None:
        """`paths` name one layer. One that is `spared`, as heads and routers are, is quantised only by name."""
        paths = [*paths, *(path.replace(*swap, 1) for path in paths for swap in _WRAPPERS if path.startswith(swap[0]))]
        for rule in self.rules:
            if any(rule.modules.holds(path, backtracking=self.backtracking) for path in paths):
                return rule.format
        return None if spared or (tower and not self.towers) else self.rest


def read(config: Config, beside: Any) -> Quantisation | None:
    """`beside` is the content of the file that some quantisers write next to the config, or None."""
    own = config.find("quantization_config", "compression_config")
    if isinstance(beside, dict):
        beside = beside.get("quantization", {"quant_method": "gptq"} | beside)
    if not (own or beside):
        return None
    try:
        settings = _Quantisation.model_validate(own or beside)
        if beside and settings.quant_method in ("", "modelopt"):
            settings = _Quantisation.model_validate(beside)
        found = _rules(settings, config)
        if found:
            gptq = beside and settings.quant_method.lower() == "gptq"  # whose own file may say more
            other = _Quantisation.model_validate(beside) if gptq else settings
            found = replace(found, layout=_layout(settings, other), rotates=_rotates(settings) or _rotates(other))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, ("quantization_config", *first["loc"])))
        raise InvalidInput("file", f"{where!r}: {first['msg'].partition(' or instance')[0]}") from None
    nested = own and own not in (config.values.get("quantization_config"), config.values.get("compression_config"))
    return replace(found, towers=False) if found and nested and not beside else found


def _layout(q: _Quantisation, other: _Quantisation) -> str:
    match q.quant_method.lower():
        case "gptq":
            named = (name.lower() for each in (q, other) for name in (each.checkpoint_format, each.format) if name)
            return "marlin" if q.is_marlin_format else next(named, "gptq")
        case "awq":
            others = {name.lower() for name in (str(q.version), q.checkpoint_format, q.format)} - {"", "gemm", "awq"}
            return f"AWQ's {min(others)}" if others else "awq"
    return ""


def _rotates(q: _Quantisation) -> bool:
    """A transform of a weight was applied before it was saved."""
    places = (place for transform in q.transform_config.config_groups.values() for place in transform.apply)
    return bool(q.rotation) or any(not place.location.startswith("weight_") for place in places)


def _rules(q: _Quantisation, config: Config) -> Quantisation | None:
    method = q.quant_method.lower()
    kept = [*q.modules_to_not_convert, *q.ignored_layers, *q.llm_int8_skip_modules]
    if method != "fp8":  # ModelOpt adds its own list to such a config, of the layers that it left in FP8
        kept += [*q.ignore, *q.exclude, *q.exclude_modules]
    rules = [_Rule(Modules(kept), None), *_modelopt_layers(q)]
    match method:
        case "fp8":
            if config.find("expert_dtype") == "fp4":
                rules.append(_Rule(Modules(["experts"]), MXFP4))
            scale = formats.blocks(q.weight_block_size) if q.weight_block_size else "tensor"
            return Quantisation(rules, formats.scaled("e5m2" if "e5m2" in q.fmt else "e4m3", scale))
        case "fbgemm_fp8":
            return Quantisation(rules, formats.scaled("e4m3", "row"))
        case "mxfp4":
            return Quantisation([*rules, _Rule(Modules(["experts"]), MXFP4)], None)
        case "awq":
            return Quantisation(rules, formats.integers("AWQ", q.bits, q.group_size, symmetric=False))
        case "gptq":
            return _gptq(q, rules)
        case "compressed-tensors":
            return _compressed(q, rules)
        case "bitsandbytes":
            kind = q.bnb_4bit_quant_type if q.load_in_4bit else "LLM.int8"
            return Quantisation(rules, Format(f"bitsandbytes {kind}", kind))
        case "modelopt" | "" if q.quant_algo:
            return Quantisation(rules, None if q.quantized_layers else _modelopt(q.quant_algo))
        case "modelopt" | "" if not q.model_fields_set & {"bits", "config_groups"}:
            return None  # only the key-value cache is quantised
    return Quantisation(rules, Format(f"quantised by {method or 'an unnamed method'}"))


def _modelopt(algorithm: str) -> Format:
    return _MODELOPT.get(algorithm.upper(), Format(f"ModelOpt's {algorithm}"))


def _modelopt_layers(q: _Quantisation) -> list[_Rule]:
    paths: dict[str, list[str]] = {}
    for path, settings in q.quantized_layers.items():
        paths.setdefault(settings.quant_algo, []).append(path)
    if len(paths) > _MAX_RULES:
        raise InvalidInput("file", f"quantized_layers has more than the limit of {_MAX_RULES} formats")
    return [_Rule(Modules(each), _modelopt(algorithm)) for algorithm, each in paths.items()]


def _gptq(q: _Quantisation, rules: list[_Rule]) -> Quantisation:
    def format_of(q: _Quantisation) -> Format:
        act_order = q.desc_act and not q.static_groups
        return formats.integers("GPTQ", q.bits, q.group_size, symmetric=q.sym, act_order=act_order)

    common = q.model_dump(include={"bits", "group_size", "sym", "desc_act", "static_groups"})
    for pattern, changes in q.dynamic.items():  # GPTQModel's exceptions
        changed = None if pattern.startswith("-:") else format_of(_Quantisation.model_validate(common | changes))
        rules.append(_Rule(Modules([f"re:{re.sub('^[+-]:', '', pattern)}"]), changed))
    listed = [name for names in q.modules_in_block_to_quantize for name in names]
    rules.append(_Rule(Modules([*listed, *["lm_head"] * q.lm_head]), format_of(q)))
    return Quantisation(rules, None if listed else format_of(q), towers=False)


def _compressed(q: _Quantisation, rules: list[_Rule]) -> Quantisation:
    if (storage := q.sparsity_config.format) != "dense":
        return Quantisation(rules, Format(f"compressed-tensors' {storage}"))
    rest = None
    for group in q.config_groups.values():
        found = _compressed_format(group.weights, group.input_activations) if group.weights else None
        rules.append(_Rule(Modules(group.targets), found))
        rest = found if "Linear" in group.targets else rest
    return Quantisation(rules, rest)


def _compressed_format(w: _Values, a: _Values | None) -> Format:
    if w.type == "float" and (
        known := {(4, 16): NVFP4, (4, 32): MXFP4, (8, 32): MXFP8}.get((w.num_bits, w.group_size))
    ):
        return known
    if w.type == "int" and not a and w.strategy != "block":
        size = w.group_size if w.strategy == "group" else ALL_OF_K
        act_order = w.actorder in (True, "group", "dynamic")
        found = formats.integers("compressed-tensors", w.num_bits, size, symmetric=w.symmetric, act_order=act_order)
        return replace(found, b_dtype=f"s{w.num_bits}", zero_point=not w.symmetric)
    alike = not a or (a.num_bits, a.type, a.symmetric) == (8, w.type, True)
    if w.num_bits == 8 and w.symmetric and alike and w.strategy in ("tensor", "channel", "block"):
        by_row = w.strategy == "channel" or (a is not None and a.strategy == "token")
        scale = formats.blocks(w.block_structure) if w.strategy == "block" else "row" if by_row else "tensor"
        return formats.scaled("s8" if w.type == "int" else "e4m3", scale, weights_only=not a)
    activations = f" times {'' if a.symmetric else 'asymmetric '}{a.type}{a.num_bits}" if a else ""
    return Format(f"compressed-tensors' {w.type}{w.num_bits} by {w.strategy}{activations}")
