"""Which layers a checkpoint's `quantization_config` or hf_quant_config.json quantises, and to what."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby, islice
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic_core import SchemaError, SchemaValidator, core_schema

from gemmsmith.models import formats
from gemmsmith.models.formats import ALL_OF_K, MXFP4, MXFP8, NVFP4, Format
from gemmsmith.models.sources.config import Config
from gemmsmith.models.sources.quantisation_keys import MAX_RULES, Settings, Values
from gemmsmith.tuner.errors import InvalidInput

_MAX_TARGETS = 10 * MAX_RULES  # real configs alternate between formats, layer by layer
# transformers has moved a multimodal model's language model, and a list may be from before or after.
_WRAPPERS = (("model.language_model.", "language_model.model."), ("language_model.model.", "model.language_model."))
_ONE_EXPERT = re.compile(r"(?<=experts)\.\d+(\.\w+)?$")
_MODELOPT = {
    "FP8": formats.scaled("e4m3", "tensor"),
    "FP8_PER_CHANNEL_PER_TOKEN": formats.scaled("e4m3", "row"),
    "FP8_PB_WO": formats.scaled("e4m3", "block", weights_only=True),
    "MXFP4": MXFP4,
    "MXFP8": MXFP8,
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
}


class Modules:
    """A list of modules. An entry is `re:` and a regular expression, or whole parts of a path, with * for anything."""

    def __init__(self, entries: Iterable[str]) -> None:
        self.entries = list(entries)
        self._literal, patterns = set(), []
        for entry in self.entries:
            if entry.startswith("re:"):
                patterns.append(f"^(?:{entry[3:]})")
            elif "*" in entry:
                patterns.append(rf"(?:^|\.){'.*'.join(map(re.escape, entry.split('*')))}(?:$|\.)")
            else:
                self._literal.add(_literal(entry))
        self._pattern = "|".join(patterns)

    def __bool__(self) -> bool:
        return bool(self._literal or self._pattern)

    def holds(self, path: str, *, backtracking: bool) -> bool:
        if self._literal and not self._literal.isdisjoint(_runs(path)):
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


def _literal(entry: str) -> str:
    return entry.removesuffix(".weight").strip(".")


def _runs(path: str) -> Iterator[str]:
    parts = path.split(".")
    return (".".join(parts[start:end]) for end in range(len(parts) + 1) for start in range(end))


def _with_wrappers(paths: Sequence[str]) -> list[str]:
    return [*paths, *(path.replace(*swap, 1) for path in paths for swap in _WRAPPERS if path.startswith(swap[0]))]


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
    classes: dict[str, Format | None] = field(default_factory=dict)  # by a module's class, if no rule matches
    divides: bool = False  # whether FP8 weights are divided by their scales, as GPTQModel's are
    unknown: tuple[str, ...] = ()  # the settings that might change what the tensors mean

    @property
    def is_indiscriminate(self) -> bool:
        """Whether it quantises every layer that it does not name, and names none to leave alone."""
        return bool(self.rest) and not any(rule.modules and not rule.format for rule in self.rules)

    def format_of(
        self, paths: Sequence[str], *, spared: bool, tower: bool, classes: Iterable[str] = ()
    ) -> Format | None:
        """`paths` name one layer. One that is `spared`, as heads and routers are, is quantised only by name."""
        paths = _with_wrappers(paths)
        for rule in self.rules:
            if any(rule.modules.holds(path, backtracking=self.backtracking) for path in paths):
                return rule.format
        if named := self.classes.keys() & classes:
            return self.classes[min(named)]
        return None if spared or (tower and not self.towers) else self.rest

    def exemptions_beside(self, paths: Sequence[str]) -> Iterator[str]:
        """The entries that leave a module unquantised, but name none of `paths`. Only the first patterns are tried."""
        paths = _with_wrappers(paths)
        entries = [entry for rule in self.rules if not rule.format for entry in rule.modules.entries]
        patterns = dict.fromkeys(entry for entry in entries if entry.startswith("re:") or "*" in entry)
        literals = [entry for entry in entries if entry not in patterns]
        runs = {run for path in paths for run in _runs(path)} if literals else set()
        yield from (entry for entry in literals if _ONE_EXPERT.sub("", _literal(entry)) not in runs)
        for entry in islice(patterns, MAX_RULES):
            pattern = Modules([entry])
            if not any(pattern.holds(path, backtracking=self.backtracking) for path in paths):
                yield entry


def read(config: Config, beside: Any) -> Quantisation | None:
    """`beside` is the content of the file that some quantisers write next to the config, or None."""
    own = config.find("quantization_config", "compression_config")
    if isinstance(beside, dict):
        beside = beside.get("quantization", {"quant_method": "gptq"} | beside)
    if not (own or beside):
        return None
    try:
        settings = other = Settings.model_validate(own or beside)
        if beside and settings.quant_method.lower() in (
            "",
            "modelopt",
            "gptq",
            "awq",
            "fp8",
        ):  # whose file may say more
            other = Settings.model_validate(beside)
            method = settings.quant_method.lower()
            if method in ("", "modelopt") or (method == "fp8" and _is_gptqmodels(other)):
                settings, other = other, settings
        if found := _rules(settings, config):
            found = replace(
                found,
                layout=_layout(settings, other),
                rotates=_rotates(settings) or _rotates(other),
                unknown=(*settings.unknown(), *other.unknown()),
            )
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, ("quantization_config", *first["loc"])))
        raise InvalidInput("file", f"{where!r}: {first['msg'].partition(' or instance')[0]}") from None
    nested = own and own not in (config.values.get("quantization_config"), config.values.get("compression_config"))
    return replace(found, towers=False) if found and nested and not beside else found


def _layout(q: Settings, other: Settings) -> str:
    match q.quant_method.lower():
        case "gptq":
            named = (
                name.lower() for source in (q, other) for name in (source.checkpoint_format, source.format) if name
            )
            return "marlin" if q.is_marlin_format else next(named, "gptq")
        case "awq":
            others = {name.lower() for name in (str(q.version), q.checkpoint_format, q.format)} - {"", "gemm", "awq"}
            others |= {q.backend.lower()} & {"llm-awq"}
            return f"AWQ's {min(others)}" if others else "awq"
    return ""


def _rotates(q: Settings) -> bool:
    """A transform of a weight was applied before it was saved."""
    places = (place for transform in q.transform_config.config_groups.values() for place in transform.apply)
    return bool(q.rotation) or any(not place.location.startswith("weight_") for place in places)


def _rules(q: Settings, config: Config) -> Quantisation | None:
    method = q.quant_method.lower()
    kept = [*q.modules_to_not_convert, *q.ignored_layers, *q.llm_int8_skip_modules]
    if method != "fp8":  # ModelOpt adds its own list to such a config, of the layers that it left in FP8
        kept += [*q.ignore, *q.exclude, *q.exclude_modules]
    rules = [_Rule(Modules(kept), None), *_modelopt_layers(q)]
    match method:
        case "fp8" if _is_gptqmodels(q):
            return Quantisation([*rules, *_exceptions(q, _fp8)], _fp8(q), towers=False, divides=True)
        case "fp8":
            if "fp4" in (q.expert_dtype, config.find("expert_dtype")):
                rules.append(_Rule(Modules(["experts"]), MXFP4))
            return Quantisation(rules, _fp8(q))
        case "fbgemm_fp8":
            return Quantisation(rules, formats.scaled("e4m3", "row"))
        case "mxfp8":
            return Quantisation(rules, MXFP8)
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


def _is_gptqmodels(q: Settings) -> bool:
    """Its FP8 has the method and the names of transformers', but scales that are their reciprocals."""
    return bool(q.weight_scale_method or q.weight_scale_semantics)


def _fp8(q: Settings) -> Format:
    weights_only = _is_gptqmodels(q)
    dtype = ((weights_only and q.format) or q.fmt).lower().removeprefix("float8_").removesuffix("fn")
    if dtype not in ("e4m3", "e5m2"):
        return Format(f"FP8 in {dtype}")
    scale = q.weight_scale_method.lower() or ("block" if q.weight_block_size else "row" if weights_only else "tensor")
    scale = formats.blocks(q.weight_block_size) if scale == "block" else scale
    return formats.scaled(dtype, scale, weights_only=weights_only)


def _exceptions(q: Settings, format_of: Callable[[Settings], Format]) -> Iterator[_Rule]:
    """GPTQModel's `dynamic`."""
    for pattern, changes in q.dynamic.items():
        changed = None if pattern.startswith("-:") else format_of(q.changed(changes))
        yield _Rule(Modules([f"re:{re.sub('^[+-]:', '', pattern)}"]), changed)


def _modelopt(algorithm: str) -> Format:
    return _MODELOPT.get(algorithm.upper(), Format(f"ModelOpt's {algorithm}"))


def _modelopt_layers(q: Settings) -> list[_Rule]:
    paths: dict[str, list[str]] = {}
    for path, settings in q.quantized_layers.items():
        paths.setdefault(settings.quant_algo, []).append(path)
    if len(paths) > MAX_RULES:
        raise InvalidInput("file", f"quantized_layers has more than the limit of {MAX_RULES} formats")
    return [_Rule(Modules(module_paths), _modelopt(algorithm)) for algorithm, module_paths in paths.items()]


def _gptq(q: Settings, rules: list[_Rule]) -> Quantisation:
    def format_of(q: Settings) -> Format:
        act_order = q.desc_act and not q.static_groups
        return formats.integers("GPTQ", q.bits, q.group_size, symmetric=q.sym, act_order=act_order)

    rules += _exceptions(q, format_of)
    listed = [name for names in q.modules_in_block_to_quantize for name in names]
    rules.append(_Rule(Modules([*listed, *["lm_head"] * q.lm_head]), format_of(q)))
    return Quantisation(rules, None if listed else format_of(q), towers=False)


def _compressed(q: Settings, rules: list[_Rule]) -> Quantisation:
    if (storage := q.sparsity_config.format) != "dense":
        return Quantisation(rules, Format(f"compressed-tensors' {storage}"))
    targets: dict[str, Format | None] = {}
    for group in q.config_groups.values():
        found = _compressed_format(group.weights, group.input_activations) if group.weights else None
        targets |= dict.fromkeys(group.targets, found)
    classes = {name: targets.pop(name) for name in list(targets) if name.isidentifier() and name[0].isupper()}
    # Whatever the order of the groups, a name beats a pattern, and of two patterns the first in the alphabet wins.
    ordered = sorted(targets, key=lambda target: (target.startswith("re:"), target))
    rules += (_Rule(Modules(run), found) for found, run in groupby(ordered, targets.__getitem__))
    if len(rules) > _MAX_TARGETS:
        raise InvalidInput("file", f"config_groups changes format between targets more than {_MAX_TARGETS:,} times")
    return Quantisation(rules, classes.get("Linear"), classes=classes)


def _compressed_format(w: Values, a: Values | None) -> Format:
    if w.type == "float" and (
        known := {(4, 16): NVFP4, (4, 32): MXFP4, (8, 32): MXFP8}.get((w.num_bits, w.group_size))
    ):
        return known
    w4a8 = a is not None and (w.num_bits, a.num_bits, a.type, a.symmetric) == (4, 8, "float", True)
    if w.type == "int" and (w4a8 or not a) and w.strategy != "block":
        size = w.group_size if w.strategy == "group" else ALL_OF_K
        act_order = w.actorder in (True, "group", "dynamic")
        found = formats.integers("compressed-tensors", w.num_bits, size, symmetric=w.symmetric, act_order=act_order)
        found = replace(found, b_dtype=f"s{w.num_bits}", zero_point=not w.symmetric)
        return formats.w4a8(found) if w4a8 else found
    alike = not a or (a.num_bits, a.type, a.symmetric) == (8, w.type, True)
    if w.num_bits == 8 and w.symmetric and alike and w.strategy in ("tensor", "channel", "block"):
        by_row = w.strategy == "channel" or (a is not None and a.strategy == "token")
        scale = formats.blocks(w.block_structure) if w.strategy == "block" else "row" if by_row else "tensor"
        return formats.scaled("s8" if w.type == "int" else "e4m3", scale, weights_only=not a)
    activations = f" times {'' if a.symmetric else 'asymmetric '}{a.type}{a.num_bits}" if a else ""
    return Format(f"compressed-tensors' {w.type}{w.num_bits} by {w.strategy}{activations}")
