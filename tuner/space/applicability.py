"""Which multiplies can serve a workload, and why each of the others cannot."""

from functools import lru_cache

from gemmsmith.intrins.arch import Arch
from gemmsmith.intrins.catalogue import MULTIPLIES
from gemmsmith.intrins.dtype import DTYPES, FP8_TYPES, Type
from gemmsmith.intrins.intrinsic import Intrinsic, Multiply
from gemmsmith.tuner.codegen.plan import template_for
from gemmsmith.tuner.workload.fields import Workload

FP8_ARCH = 89
_WIDENED: dict[Type, Type] = {"s4": "s8", "u4": "u8"}


def swaps(multiply: Multiply, workload: Workload) -> list[bool]:
    """The sides on which `multiply` can take the operands: False for A first, True for B first."""
    a, b = workload.a_dtype, workload.a_dtype if workload.widens_b else workload.b_dtype
    if multiply.bits == 8 and not multiply.sparse:
        a, b = _WIDENED.get(a, a), _WIDENED.get(b, b)
    if workload.packed_operand or workload.weights_only:
        allowed = [workload.packed_operand != "a"]  # only the instruction's A side is sparse, or comes from registers
    else:
        allowed = [False, True] if multiply.family in ("mma", "wgmma") else [False]
    return [swap for swap in allowed if (multiply.a, multiply.b) == ((b, a) if swap else (a, b))]


def why_absent(intrinsic: Intrinsic, arch: Arch) -> str | None:
    if intrinsic.exists_on(arch):
        return None
    later = "" if intrinsic.family.startswith("wgmma") else " or later"
    return f"{intrinsic.family} needs sm_{intrinsic.min_arch}{later} for this form, not {arch.name}"


def why_not(multiply: Multiply, workload: Workload, arch: Arch) -> str | None:
    """The reason that `multiply` cannot serve `workload`, or None if it can."""
    if reason := _obstacle(multiply, workload, arch):
        return reason
    if workload.sums_in_one_order and _order(multiply) != _order(usual := _usual(workload, arch)):
        return f"with batch_invariant, every kernel sums as {usual.family} does, {usual.shape.k} of K at a time"
    return None


def _order(multiply: Multiply) -> tuple[object, ...]:
    """Instructions that share this round a sum alike, whatever their M and N, and whichever operand comes first."""
    return multiply.family, multiply.shape.k, multiply.d


@lru_cache(64)
def _usual(workload: Workload, arch: Arch) -> Multiply:
    """One of the fastest kind. Nothing that decides it depends on M."""
    usable = (multiply for multiply in MULTIPLIES if not _obstacle(multiply, workload, arch))
    return max(
        usable,
        key=lambda multiply: (multiply.threads, multiply.family != "wmma", multiply.d != "f16", multiply.shape.k),
    )


def _obstacle(multiply: Multiply, workload: Workload, arch: Arch) -> str | None:
    w = workload
    if multiply.sparse != (w.sparse != "none"):
        return "it needs a sparse operand" if multiply.sparse else "a sparse operand needs mma_sp or wgmma_sp"
    if not swaps(multiply, w):
        return f"it multiplies {multiply.a} by {multiply.b}, not {w.a_dtype} by {w.b_dtype}"
    if reason := why_absent(multiply, arch):
        return reason
    if w.epilogue and arch.number < FP8_ARCH and _has_fp8_arrays(w):
        return f"an epilogue's FP8 arrays need sm_{FP8_ARCH} or later, not {arch.name}"
    if multiply.d == "f16" and (w.accumulate == "exact" or w.weights_only):
        return "f16 sums need accumulate=fast, and unquantised operands"
    if w.groups > 1 and (multiply.family not in ("mma", "wgmma") or multiply.d == "f16"):
        return "groups take mma or wgmma, with f32 sums"
    if w.weights_only and (multiply.family not in ("mma", "wgmma") or multiply.shape.k != 16):
        return "quantised weights are unpacked into the fragments of mma m16n8k16 or wgmma"
    if multiply.family == "wmma" and DTYPES[multiply.a].bits == 4 and (w.a_layout, w.b_layout) != ("row", "col"):
        return "4-bit wmma needs row-major A and column-major B"
    return template_for(multiply).why_not(w)


def _has_fp8_arrays(workload: Workload) -> bool:
    epilogue = workload.epilogue_graph
    return any(tensor.dtype in FP8_TYPES for tensor in (epilogue.d.tensor, *epilogue.tensor_slots))
