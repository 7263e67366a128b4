"""From a config or a checkpoint to rows: one for each kind of layer."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from math import gcd
from typing import Any

from gemmsmith.models import builder_process, quantisation, safetensors, sharding
from gemmsmith.models.config import Config, Model
from gemmsmith.models.families import FAMILIES
from gemmsmith.models.formats import PLAIN_TYPES
from gemmsmith.models.layers import UNKNOWN_ACTIVATION, Layer
from gemmsmith.models.names import EXPERT, Named, named, role_of
from gemmsmith.models.quantisation import Quantisation
from gemmsmith.models.rows import Fields, Item, LeftOut, Note, Options, Row, whole
from gemmsmith.models.safetensors import Tensors
from gemmsmith.models.types import TYPE_FIELDS, Types, spelt
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.workload.fields import SCALE_BLOCK
from gemmsmith.tuner.workload.rules import GROUP_SIZES


@dataclass(frozen=True)
class Checkpoint:
    """As much of one as there is."""

    config: dict[str, Any] = field(default_factory=dict)
    quantiser: Any = None  # the content of hf_quant_config.json or quantize_config.json
    tensors: Tensors | None = None


def read(checkpoint: Checkpoint, options: Options) -> Iterator[Item]:
    """The rows have the options' types already, since those go to some layers only."""
    if "m" not in options.fields:
        raise InvalidInput("m", "a model has no number of tokens; give some, such as --m 1,16,512 or --m 1..4096")
    config = Config(checkpoint.config)
    model, layers = _layers(checkpoint, config)
    yield from map(Note, model.notes)

    formats = {layer.format for layer in layers if layer.format and layer.format.quantised}
    stated = spelt(config.find("dtype", "torch_dtype")) or model.dtype
    assumed = "bf16" if any(stored_format.b_dtype in ("e4m3", "e2m1") for stored_format in formats) else "f16"
    given = {name: value for name, value in options.fields.items() if name in TYPE_FIELDS}
    types = Types(stated or assumed, given, quantised=bool(formats))
    typed = types.activations or (types.weights and not formats and "dtype" in given)
    if not (stated or typed) and (formats or not model.stored):
        yield Note(f"the model names no type, so {assumed} is assumed; {'--a-dtype' if formats else '--dtype'} sets it")
    yield from _notes(layers, types, options)

    arranged, notes = _arranged(layers, model.heads, types, options)
    yield from notes
    for name, layer, count in _distinct(arranged):
        yield _row(name, layer, count, types)


def _arranged(layers: list[Named], heads: int | None, types: Types, options: Options) -> tuple[list[Named], list[Note]]:
    """The GEMMs that one GPU runs."""
    arranged: list[Named] = []
    notes: list[Note] = []
    undivided = []
    for part in sharding.parts_of(layers):
        shares = {}
        for layer, known in sharding.share(part, heads, options):
            shares[layer.role] = layer
            undivided += [] if known else [layer.name]
            notes += _cut_groups(part[layer.role], layer, types)
        for layer in (sharding.join(shares) if options.fuse else shares).values():
            apart = layer.role == "experts" and not options.whole_experts
            arranged += sharding.one_expert(layer, fuse=options.fuse) if apart else [layer]
    if names := ", ".join(dict.fromkeys(undivided)):
        notes.append(Note(f"engines differ in how they divide these, so --tp leaves them whole: {names}"))
    return arranged, notes


def _layers(checkpoint: Checkpoint, config: Config) -> tuple[Model, list[Named]]:
    declared = quantisation.read(config, checkpoint.quantiser)
    if checkpoint.tensors is not None:
        model = safetensors.read(checkpoint.tensors, config, declared)
    elif family := FAMILIES.get(config.model_type):
        model = Model(list(family(config)), config.heads)
    elif config.model_type:
        model = builder_process.build(config)
    else:
        raise InvalidInput("file", "has no model_type; give the checkpoint's folder, or list the layers in a CSV")
    layers = [_with_format(named(layer), model, declared) for layer in _stack_experts(model, config)]
    if not layers:
        missing = "".join(f"; {note}" for note in model.notes)
        raise InvalidInput("file", f"the model has no linear layers, and convolutions are not imported{missing}")
    unsure = dict.fromkeys(layer.name for layer in layers if layer.format and not layer.is_usual)
    if unsure and declared and declared.is_indiscriminate and not model.stored:
        assumption = f"the config exempts no modules, so it is assumed that these are quantised: {', '.join(unsure)}"
        model.notes.append(f"{assumption}; the checkpoint's folder tells for certain")
    return model, layers


def _stack_experts(model: Model, config: Config) -> Iterator[Layer]:
    """Checkpoints, and older models, have a module for each expert."""
    experts: dict[str, dict[str | None, list[Layer]]] = {}
    for layer in model.layers:
        if found := EXPERT.fullmatch(layer.path):
            experts.setdefault(found[1], {}).setdefault(role_of(f"experts.{found[2]}"), []).append(layer)
        else:
            yield layer
    for path, roles in experts.items():
        shapes = {
            (down_layer.n, down_layer.k, down_layer.bias, model.stored.get(down_layer.path))
            for down_layer in roles.get("down", ())
        }
        stored = {model.stored.get(layer.path) for layers in roles.values() for layer in layers}
        if len(shapes) == len(stored) == 1 and set(roles) - {"gate"} in ({"up", "down"}, {"gate_up", "down"}):
            down, gate = roles["down"][0], "none" if set(roles) == {"up", "down"} else "halves"
            model.aliases[path] = [down.path]
            routing = len(roles["down"]), config.top_k, gate, config.activation
            yield Layer(path, down.k, down.n, down.bias, down.b_layout, *routing)
        else:  # they differ, so each stays a layer of its own
            yield from (layer for layers in roles.values() for layer in layers)


def _with_format(layer: Named, model: Model, declared: Quantisation | None) -> Named:
    paths = [layer.path, *model.aliases.get(layer.path, ())]
    if model.stored:
        return replace(layer, format=next(model.stored[path] for path in paths if path in model.stored))
    if not declared:
        return layer
    if layer.role == "experts":  # a list may name the experts one by one
        paths += [f"{layer.path}.0.{name}" for name in ("down_proj", "w2")]
    return replace(layer, format=declared.format_of(paths, spared=layer.is_head_or_router, tower=bool(layer.tower)))


def _notes(layers: list[Named], types: Types, options: Options) -> Iterator[Note]:
    has_experts = any(layer.role == "experts" for layer in layers)
    if has_experts and not options.whole_experts:
        yield Note("each expert's GEMMs are listed apart; --experts makes them one call, and --ep N one GPU's share")
    elif options.whole_experts and not has_experts:
        yield Note("the model has no layer of experts for --experts or --ep to apply to")
    formats = [layer.format for layer in layers if layer.format and layer.format.quantised]
    spared = ", ".join(dict.fromkeys(layer.name for layer in layers if layer.is_head_or_router))
    if formats and types.weights in PLAIN_TYPES:
        yield Note(f"the checkpoint is {formats[0].title}: these kernels need its weights widened to {types.weights}")
    elif types.weights and (unknown := [stored_format.title for stored_format in formats if not stored_format.b_dtype]):
        yield Note(f"the checkpoint is {unknown[0]}, so it is not checked that these types can run its weights")
    elif not formats and types.weights not in (None, *PLAIN_TYPES) and spared:
        yield Note(f"{types.weights} also goes to {spared}, which most quantisers leave in 16 bits")


def _cut_groups(before: Named, after: Named, types: Types) -> Iterator[Note]:
    """A share that starts within a group or block has its scales at other places than a kernel expects."""
    if (before.n, before.k) == (after.n, after.k):
        return
    fields = types.of(after)
    along_k = after.n if after.role == "experts" else after.k if after.k != before.k else 0
    if str(fields.get("scale")).lower() == "block":
        size, length, what = SCALE_BLOCK, along_k or after.n, "block"
    else:
        size, length, what = whole(fields.get("group_size")), along_k, "group"
    if along_k and after.format and after.format.act_order and fields.get("act_order"):
        problem = f"{after.name} has act-order, which scatters every group along K, so any share of K cuts them"
        raise InvalidInput("tp", f"{problem}; use a checkpoint without act-order")
    if size and length % size and size != after.k:
        problem = f"a GPU's share of {after.name} is {length} wide, which cuts a {what} of {size} that shares a scale"
        if not (after.format and after.format.quantised):
            yield Note(f"{problem}; quantise each share by itself")
            return
        smaller = gcd(size, length)
        remedy = (
            f", or repeat the scales for --group-size {smaller}" if what == "group" and smaller in GROUP_SIZES else ""
        )
        raise InvalidInput("tp", f"{problem}; choose another --tp{remedy}")


def _distinct(layers: Iterable[Named]) -> Iterator[tuple[str, Named, int]]:
    """Each with its name and count. Where namesakes differ, all but the commonest are numbered, from 2."""
    counts = Counter(replace(layer, path="") for layer in sorted(layers, key=lambda layer: layer.rank))
    by_name: dict[str, Counter[Named]] = defaultdict(Counter)
    for layer, count in counts.items():
        twin = replace(layer, kind="")
        kept = twin if layer.kind == "cross_" and twin in counts else layer
        by_name[kept.name][kept] += count
    for name, kinds in by_name.items():
        numbered = (f"{name}_{number}" for number in itertools.count(2))
        names = itertools.chain([name], (candidate for candidate in numbered if candidate not in by_name))
        yield from ((unique_name, *kind) for unique_name, kind in zip(names, kinds.most_common(), strict=False))


def _row(name: str, layer: Named, count: int, types: Types) -> Row | LeftOut:
    calls = None if layer.kind == "expert_" or layer.tower else count  # these depend on the routing, or on the images
    fields: Fields = {"name": name} | layer.fields() | types.of(layer)
    what = f"{name} ({f'{layer.groups} experts, ' * (layer.role == 'experts')}n={layer.n}, k={layer.k})"
    if layer.role == "experts" and not layer.top_k:
        return LeftOut(1, f"{what}: no config.json says how many experts a token goes to; leave out --experts")
    if layer.activation == UNKNOWN_ACTIVATION:
        return LeftOut(1, f"{what} has an activation that this gemmsmith has no kernel for; leave out --experts")
    if layer.format and layer.format.quantised and not types.weights:
        refusal = f"{what} is {layer.format.title}, which this gemmsmith has no kernel for"
        refusal += " as one layer" * (layer.role == "experts") + f"; --dtype {types.sixteen_bits} gives it in 16 bits"
        return Row(1, fields, what, refusal, calls) if layer.format.b_dtype else LeftOut(1, refusal)
    return Row(1, fields, what, calls=calls)
