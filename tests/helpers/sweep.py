"""Seeded random workloads over every field, and random schedules from their whole legal space."""

import random
from contextlib import suppress

from gemmsmith.intrins.catalogue import MULTIPLIES
from gemmsmith.intrins.dtype import DTYPES, FP8_TYPES
from gemmsmith.tuner.codegen.plan import KERNEL_TEMPLATES
from gemmsmith.tuner.codegen.target import Target
from gemmsmith.tuner.epilogue.functions import ACTIVATIONS
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.space.applicability import swaps, why_not
from gemmsmith.tuner.space.candidates import Candidates
from gemmsmith.tuner.workload.fields import Workload

PAIRS = [(dtype, dtype) for dtype in ("f16", "f16", "bf16", "bf16", "bf16", "tf32", "f32", "f64", "f64")]
PAIRS += [(a, b) for kind in (("s8", "u8"), ("s4", "u4"), ("e4m3", "e5m2")) for a in kind for b in kind]
PAIRS += [("f16", "u4"), ("bf16", "s4"), ("f16", "s8"), ("bf16", "u8")]
PAIRS += [(a, b) for a in ("f16", "bf16") for b in ("e2m1", "e4m3", "e5m2")] + [("e4m3", "e4m3")] * 3
PAIRS += [("bf16", "e4m3")] * 2  # for MXFP8 too
PAIRS += [("e4m3", b) for b in ("s4", "u4", "e2m1")]
# FP8 exact, block FP8 and W4A8, whose loops add each batch of multiplies to sums of their own.
PROMOTED = [("e4m3", "e4m3", "row"), ("e5m2", "e4m3", None), *[("e4m3", "e4m3", "block")] * 2]
PROMOTED += [("e4m3", b, "row") for b in ("s4", "u4", "e2m1")]
SHORT_K = 256  # two steps of an FP8 loop


def random_workload(seed):
    """Draws until the fields go together."""
    draw = random.Random(seed)
    if seed % 5 == 4:
        return _short_loop(draw)
    a, b = draw.choice(PAIRS)
    if experts := draw.random() < 0.25:
        a, b = draw.choice([(a, b) for a, b in PAIRS if DTYPES[a].bits == 16 or a in FP8_TYPES or a == b == "s8"])
    while True:
        try:
            workload = Workload.parse(_fields(draw, a, b, experts))
        except InvalidInput:
            continue
        return _in_projections(workload, draw) if draw.random() < 0.2 and not experts else workload


def _short_loop(draw):
    """One or two steps of K, where ptxas may do away with the loop; and an M and N that admit large tiles."""
    a, b, scale = draw.choice(PROMOTED) if draw.random() < 0.8 else (*draw.choice(PAIRS), None)
    step = 1024 // DTYPES[a].bits
    sizes = {
        "m": draw.randint(256, 1500),
        "n": 64 * draw.randint(4, 24),
        "k": step * draw.choice([2, 3, 4, 4, 4, 6, 8]) // 4,
    }
    kept = (
        "a_dtype",
        "b_dtype",
        "out_dtype",
        "bias",
        "activation",
        "a_from",
        "scale_dtype",
        "group_size",
        "zero_point",
    )
    while True:
        fields = _fields(draw, a, b, experts=False)
        with suppress(InvalidInput):
            return Workload.parse({name: fields[name] for name in kept} | sizes | {"scale": scale or fields["scale"]})


def _in_projections(w, draw):
    """Without the fields that `widths` refuses."""
    unit = draw.choice([8, 64, 128])
    widths = [unit * draw.randint(1, max(2, w.n // unit // 2)) for _ in range(draw.choice([2, 3]))]
    gated = w.gate == "halves"
    refused = ("b_layout", "ldb", "ldd", "b_offset_factor", "d_offset_factor", "batch", "add_c", "sparse")
    changes = {"n": widths[0] if gated else sum(widths), "widths": widths[:1] * 2 if gated else widths}
    try:
        return Workload.parse(w.fields() | dict.fromkeys(refused) | changes)
    except InvalidInput:
        return w


def random_schedule(workload, arch, seed):
    """Any legal one, however slow the cost model thinks it. A short loop gets the largest warp tile of three."""
    draw, short = random.Random(seed), workload.k <= SHORT_K <= min(workload.m, workload.n)
    drawn = [_any_schedule(workload, arch, draw) for _ in range(3 if short else 1)]
    return max(drawn, key=lambda schedule: schedule.warp_m * schedule.warp_n)


def _any_schedule(workload, arch, draw):
    """First a kernel template, and then one of its families."""
    usable = [multiply for multiply in MULTIPLIES if not why_not(multiply, workload, arch)]
    while True:
        template = draw.choice(KERNEL_TEMPLATES)
        if not (run := list(filter(template.runs, usable))):
            continue
        family = draw.choice(sorted({intrinsic.family for intrinsic in run}))
        multiply = draw.choice([intrinsic for intrinsic in run if intrinsic.family == family])
        ways = swaps(multiply, workload)
        for swap in draw.sample(ways, len(ways)):
            candidates = Candidates(workload, Target.typical(arch), multiply, swap)
            outlines = [outline for outline in candidates.outlines() if type(outline.main) is template]
            if outlines and (variants := list(candidates.variants(draw.choice(outlines)))):
                return draw.choice(variants).schedule


def _fields(draw, a, b, experts):
    def sometimes(chance, *values):
        return draw.choice(values) if draw.random() < chance else None

    def size(most):
        value = int(most ** draw.uniform(0.2, 1))
        return draw.choice([value, -(-value // 8) * 8, -(-value // 64) * 64])

    m, n, k = int(3000 ** draw.random()), size(3000), 0 if draw.random() < 0.01 else size(5000)
    quantised = (DTYPES[a].bits == 16 or a == "e4m3") and DTYPES[b].integer
    mxfp8 = (a, b) == ("bf16", "e4m3")
    fields = {
        "m": m,
        "n": n,
        "k": k,
        "a_dtype": a,
        "b_dtype": b,
        "out_dtype": sometimes(0.3, "f16", "bf16", "f32", "s32"),
        "accumulate": sometimes(0.2, "fast"),
        "a_layout": sometimes(0.3, "col"),
        "b_layout": sometimes(0.3, "row"),
        "batch": sometimes(0.2, 2, 3, 7),
        "bias": sometimes(0.4, True),
        "add_c": sometimes(0.25, True),
        "activation": sometimes(0.4, *(name for name in ACTIVATIONS if name != "none")),
        "scale": sometimes(0.5, "tensor", "row", "block"),
        "a_from": sometimes(0.4, "f16", "bf16"),
        "scale_dtype": draw.choice(["e8m0", "e4m3"]) if b == "e2m1" else sometimes(0.6, "e8m0") if mxfp8 else None,
        "act_order": sometimes(0.3, True) if quantised else None,
        "group_size": draw.choice([32, 64, 128, k]) if quantised else None,
        "zero_point": sometimes(0.5, True) if quantised else None,
        "sparse": sometimes(0.2, "a", "b"),
        "gate": sometimes(0.25, "halves", "interleaved"),
    }
    if a == "e4m3" and DTYPES[b].bits == 4:
        fields |= {"a_from": "bf16", "scale": "row"}
    if experts:
        top_k = sometimes(0.7, 1, 2, 3, 8)
        fields |= dict.fromkeys(("a_layout", "batch", "add_c", "sparse"))
        fields |= {"groups": draw.choice([2, 5, 8, 33, 128]), "top_k": top_k, "n": n % 1024 or n, "k": k % 1024 or k}
        fields["gate"] = sometimes(0.8 if top_k else 0.3, "halves", "interleaved")
    n, k = fields["n"], fields["k"]
    columns = 2 * n if fields["gate"] else n
    shapes = {
        "a": (k, m) if fields["a_layout"] else (m, k),
        "b": (k, columns) if fields["b_layout"] else (columns, k),
        "d": (m, k if fields.get("top_k") else n),
    }
    for name, (lines, length) in shapes.items():
        ld = fields[f"ld{name}"] = sometimes(0.25, length + 1, length + 2, length + 8, length // 64 * 64 + 512)
        fields[f"{name}_offset_factor"] = sometimes(0.25, 1, 2, 4)
        fields[f"stride_{name}"] = sometimes(0.4, 0, lines * (ld or length) + 6, 8 * lines * (ld or length))
    return fields | {"batch_invariant": sometimes(0.15, True)}
