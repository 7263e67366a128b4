"""The GPU's random sweep leaves no field out."""

from collections import Counter
from typing import get_args

from random_epilogues import random_epilogue_workload
from sweep import SHORT_K, random_workload

from gemmsmith.tuner.workload.fields import Workload


def test_the_sweep_varies_every_field_and_takes_every_choice():
    workloads = [random_workload(seed) for seed in range(400)] + list(map(random_epilogue_workload, range(5)))
    for name, field in Workload.model_fields.items():
        seen = {getattr(workload, name) for workload in workloads}
        choices = {argument for argument in get_args(field.annotation) if isinstance(argument, str)}
        outputs_only, inputs_only = {"s32", "u32"}, {"tf32", "e4m3", "e5m2", "s8", "u8", "s4", "u4", "e2m1"}
        assert len(seen) > 1, name
        never = {"out_dtype": inputs_only, "a_dtype": outputs_only | {"e2m1"}}.get(name, outputs_only)
        assert choices - never <= seen, name


def test_each_fp8_loop_is_often_short_where_large_tiles_fit():
    short = [w for w in map(random_workload, range(400)) if 0 < w.k <= SHORT_K <= min(w.m, w.n)]
    promoted = [w for w in short if w.a_dtype in ("e4m3", "e5m2") and w.accumulate != "fast"]
    kinds = Counter("w4a8" if w.w4a8 else "block" if w.scale == "block" else "exact" for w in promoted)
    assert min(kinds[kind] for kind in ("w4a8", "block", "exact")) >= 12, kinds
