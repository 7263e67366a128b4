"""A workload without its epilogue, as a baseline runs it before a second kernel. It needs no GPU."""

from dataclasses import replace

from gemmsmith.intrins.arch import Arch
from gemmsmith.intrins.catalogue import MULTIPLY
from gemmsmith.intrins.dtype import DTYPES
from gemmsmith.tuner.codegen.plan import Plan
from gemmsmith.tuner.codegen.warpgroup import Warpgroup
from gemmsmith.tuner.codegen.warpgroup_store import best_store
from gemmsmith.tuner.manifest.schedule import Schedule
from gemmsmith.tuner.workload.fields import Workload


def has_epilogue(w: Workload) -> bool:
    return (
        w.bias
        or w.add_c
        or w.applies_a_function
        or w.scale != bare(w).scale
        or w.out_dtype != bare(w).out_dtype
        or w.gate != "none"
    )


def bare(w: Workload) -> Workload:
    """The product alone, packed."""
    scaled = w.scale == "block" or w.a_from != "none"  # inside the GEMM, where no pass can take them over
    out = w.out_dtype if not DTYPES[w.a_dtype].integer or w.out_dtype == "u32" else "f32" if scaled else "s32"
    plain = {
        "bias": False,
        "add_c": False,
        "activation": "none",
        "scale": w.scale if scaled else "none",
        "gate": "none",
        "widths": None,
        "epilogue": None,
    }
    return w.replace(n=w.b_columns, out_dtype=out, ldd=None, stride_d=None, d_offset_factor=None, **plain)


def plain_twin(w: Workload, arch: Arch, schedule: Schedule) -> tuple[Workload, Schedule] | None:
    """The product alone, if there is an epilogue to leave out and the fused kernel's schedule also serves that.

    Without a gate there is twice as much of D to stage, for which the ring may have to give up a stage.
    """
    if w.groups > 1 or not has_epilogue(w):
        return None
    plain = bare(w)
    ours, theirs = w.operand("d"), plain.operand("d")
    if ours.dtype != theirs.dtype or ours.aligned_bytes > theirs.aligned_bytes:
        return None
    if w.epilogue_graph.by_rows and Warpgroup.runs(MULTIPLY[schedule.intrinsic]):  # which dictated how it stores
        schedule = replace(schedule, store="direct" if schedule.split_k * schedule.slices_k > 1 else best_store(plain))
    schedules = schedule, replace(schedule, stages=schedule.stages - 1)
    return next(((plain, schedule) for schedule in schedules if not Plan(plain, arch, schedule).fault()), None)
