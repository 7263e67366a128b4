"""Without `--for`: a model's layers, joined and typed as the options say, for a program of the user's own."""

from collections.abc import Iterator
from dataclasses import replace
from math import gcd

from gemmsmith.models import sharding
from gemmsmith.models.description import Checkpoint, Description, describe, with_activations
from gemmsmith.models.formats import PLAIN_TYPES
from gemmsmith.models.names import Named
from gemmsmith.models.needs import Need, Needs
from gemmsmith.models.rows import Fields, Note, Options, whole
from gemmsmith.models.sources.config import Config
from gemmsmith.models.types import TYPE_FIELDS, Types, spelt
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.workload.fields import SCALE_BLOCK
from gemmsmith.tuner.workload.rules import GROUP_SIZES


def needs(checkpoint: Checkpoint, options: Options) -> Needs:
    model = describe(checkpoint)
    if options.whole_experts:
        model = with_activations(model, Config(checkpoint.config))
    yield from map(Note, model.notes)
    types = types_of(model, options)
    quantised = types.quantised
    typed = types.activations or (types.weights and not quantised and "dtype" in types.given)
    if not (model.stated_dtype or typed) and (quantised or checkpoint.tensors is None):
        option = "--a-dtype" if quantised else "--dtype"
        yield Note(f"the model names no type, so {model.dtype} is assumed; {option} sets it")
    yield from _notes(model.layers, types, options)

    layers, notes = on_one_gpu(model, options)
    yield from notes
    for layer in layers:
        yield from _calls(replace(layer, format=None) if types.weights else layer, layer.fields() | types.of(layer))


def _calls(layer: Named, fields: Fields) -> Needs:
    """GEMMs that lie side by side are one batch, unless they have scales or a bias, which a batch would share."""
    count = layer.side_by_side
    apart = fields | {"lda": count * layer.k, "ldd": count * layer.n}
    if count == 1:
        yield Need(layer, fields)
    elif spelt(fields.get("b_dtype") or fields.get("dtype")) in PLAIN_TYPES and not layer.bias:
        yield Need(layer, apart | {"batch": count, "stride_a": layer.k, "stride_d": layer.n})
    else:
        yield Note(f"{layer.name} is {count} GEMMs side by side; call it for each, on its own columns of A and D")
        yield from [Need(layer, apart)] * count


def types_of(model: Description, options: Options) -> Types:
    given = {name: value for name, value in options.fields.items() if name in TYPE_FIELDS}
    return Types(model.dtype, given, quantised=bool(model.formats))


def on_one_gpu(model: Description, options: Options) -> tuple[list[Named], list[Note]]:
    """The GEMMs that one GPU runs, by the options `tp`, `ep`, `fuse` and `experts`."""
    layers: list[Named] = []
    notes: list[Note] = []
    types, undivided = types_of(model, options), []
    for part in sharding.parts_of(model.layers):
        shares = {}
        for layer, known in sharding.share(part, model.heads, options):
            if options.engine and layer.side_by_side > 1:
                notes.append(Note(f"{layer.name} is several GEMMs side by side, which are left to the engine"))
                continue
            shares[layer.role] = layer
            undivided += [] if known else [layer.name]
            notes += _cut_groups(part[layer.role], layer, types)
        for layer in (sharding.join(shares) if options.fuse else shares).values():
            apart = layer.role == "experts" and not options.whole_experts
            layers += sharding.one_expert(layer, fuse=options.fuse) if apart else [layer]
    if names := ", ".join(dict.fromkeys(undivided)):
        notes.append(Note(f"engines differ in how they divide these, so --tp leaves them whole: {names}"))
    return layers, notes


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
