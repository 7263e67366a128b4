"""From a config or a checkpoint to rows: one for each function that the model needs."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from gemmsmith.models import for_any, for_torch, for_vllm
from gemmsmith.models.description import Checkpoint
from gemmsmith.models.layers import UNKNOWN_ACTIVATION
from gemmsmith.models.names import Named
from gemmsmith.models.needs import Engine, Need
from gemmsmith.models.rows import DEFAULT_M, Item, LeftOut, Options, Row
from gemmsmith.tuner.errors import InvalidInput

ENGINES: dict[str, Engine] = {"torch": for_torch.needs, "vllm": for_vllm.needs}  # the values of --for

_Kind = tuple[Named, tuple[tuple[str, object], ...]]  # a need, whichever block it is in


def read(checkpoint: Checkpoint, options: Options) -> Iterator[Item]:
    """The rows have the options' types already, since those go to some layers only."""
    if options.engine not in (None, *ENGINES):
        raise InvalidInput("for", f"should be {' or '.join(ENGINES)}, not {options.engine!r:.50}")
    if "m" not in options.fields and not options.engine:
        raise InvalidInput("m", "a model has no number of tokens; give some, such as --m 1,16,512 or --m 1..4096")
    for name in ("fuse", "experts"):
        if options.engine and getattr(options, name):
            raise InvalidInput(name, f"does not go with --for {options.engine}, which decides that itself")
    needs = []
    for item in (ENGINES[options.engine] if options.engine else for_any.needs)(checkpoint, options):
        if isinstance(item, Need):
            needs.append(item)
        else:
            yield item
    for name, (layer, fields), count in _distinct(needs):
        yield _row(name, Need(layer, dict(fields)), count, options)


def _distinct(needs: Iterable[Need]) -> Iterator[tuple[str, _Kind, int]]:
    """Each with its name and count. Where namesakes differ, all but the commonest are numbered, from 2."""
    ordered = sorted(needs, key=lambda need: need.layer.rank)
    counts = Counter((replace(need.layer, path=""), tuple(need.fields.items())) for need in ordered)
    by_name: dict[str, Counter[_Kind]] = defaultdict(Counter)
    for (layer, fields), count in counts.items():
        twin = replace(layer, kind="")
        kept = twin if layer.kind == "cross_" and (twin, fields) in counts else layer
        by_name[kept.name][kept, fields] += count
    for name, kinds in by_name.items():
        numbered = (f"{name}_{number}" for number in itertools.count(2))
        names = itertools.chain([name], (candidate for candidate in numbered if candidate not in by_name))
        yield from ((unique_name, *kind) for unique_name, kind in zip(names, kinds.most_common(), strict=False))


def _row(name: str, need: Need, count: int, options: Options) -> Row | LeftOut:
    layer, fields = need.layer, {"name": name} | need.fields | ({} if "m" in options.fields else {"m": DEFAULT_M})
    # Some calls depend on the routing, on an adapter, on a race or on the images.
    calls = None if layer.kind in ("expert_", "spare_", "fused_") or layer.tower else count
    what = f"{name} ({f'{layer.groups} experts, ' * (layer.role == 'experts')}n={layer.n}, k={layer.k})"
    remedy = "" if options.engine else "; leave out --experts"
    if layer.role == "experts" and not layer.top_k:
        return LeftOut(1, f"{what}: no config.json says how many experts a token goes to{remedy}")
    if layer.activation == UNKNOWN_ACTIVATION:
        return LeftOut(1, f"{what} has an activation that this gemmsmith has no kernel for{remedy}")
    if layer.format and layer.format.quantised:
        refusal = f"{what} is {layer.format.title}, which this gemmsmith has no kernel for"
        refusal += " as one layer" * (layer.role == "experts")
        if not options.engine:
            refusal += f"; --dtype {fields.get('a_from') or fields['a_dtype']} gives it in 16 bits"
        return Row(1, fields, what, refusal, calls) if layer.format.b_dtype else LeftOut(1, refusal)
    return Row(1, fields, what, calls=calls)
