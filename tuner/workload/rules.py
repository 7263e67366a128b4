"""Which fields of a workload go together. Each refusal names the field to change."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gemmsmith.intrins.dtype import DTYPES, FP8_TYPES, Type
from gemmsmith.tuner.epilogue.functions import ACTIVATIONS
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.workload.operand import MAX_SIZE

if TYPE_CHECKING:
    from gemmsmith.tuner.workload.fields import Workload

GROUP_SIZES = (32, 64, 128)
FP4_GROUP_SIZES = {"e8m0": 32, "e4m3": 16}  # of MXFP4 and NVFP4, by the type of their scales
BYTE_SCALES = {"e2m1": FP4_GROUP_SIZES, "e4m3": {"e8m0": 32}}  # likewise for each type of weights: e4m3's is MXFP8
WIDTH_MULTIPLE = 8  # the fewest rows in a box of TMA, and 16 bytes of a 16-bit D
INTEGER_ACTIVATIONS = [name for name, activation in ACTIVATIONS.items() if activation.serves_integers]
_KINDS: tuple[tuple[Type, ...], ...] = (FP8_TYPES, ("s8", "u8"), ("s4", "u4"))  # whose members multiply


def check(w: Workload) -> None:
    for rule in (_types, _epilogue, _w4a8, _scales, _quantised_weights, _packing, _gate, _groups, _layer, _widths):
        rule(w)


def _types(w: Workload) -> None:
    a, b, out = w.a_dtype, w.b_dtype, w.out_dtype
    for field, dtype in (("a_dtype", a), ("b_dtype", b)):
        if dtype in ("s32", "u32"):
            raise InvalidInput(field, f"{dtype} is an output type only; integer inputs are s8, u8, s4 or u4")
    if a == "e2m1":
        raise InvalidInput("a_dtype", "e2m1 is for weights alone; give it as b_dtype, with f16, bf16 or e4m3 A")
    grouped = w.widens_b and b not in FP8_TYPES
    if w.weights_only and b == "e4m3" and w.group_size:
        if a != "bf16":
            raise InvalidInput("a_dtype", f"must be bf16 with MXFP8, whose weights {a} cannot hold")
    elif grouped != bool(w.group_size):
        problem = f"is needed for {a} times {b}" if grouped else f"does not apply to {a} times {b}"
        pairs = "f16 or bf16 A and e2m1, e4m3 or integer B, or with e4m3 A and 4-bit B"
        raise InvalidInput("group_size", f"{problem}: it goes with {pairs}")
    partners = next((kind for kind in _KINDS if a in kind), (a,))
    if b not in partners and not w.widens_b:
        raise InvalidInput("b_dtype", f"{a} cannot multiply {b}; use {' or '.join(partners)}")
    outputs: tuple[Type, ...] = ("f64",) if a == "f64" else ("f16", "bf16", "f32")
    if DTYPES[a].integer and w.scale == "none":
        outputs = (*dict.fromkeys((w.default_out_dtype, "s32")), *outputs)
    if out not in outputs:
        raise InvalidInput("out_dtype", f"{out} is not supported here; use {', '.join(outputs)}")
    if DTYPES[out].integer and w.activation not in INTEGER_ACTIVATIONS:
        choices = " or ".join(INTEGER_ACTIVATIONS)
        raise InvalidInput("activation", f"{w.activation} needs a float out_dtype; {out} takes {choices}")


def _epilogue(w: Workload) -> None:
    if not w.epilogue:
        return
    if w.activation != "none":
        raise InvalidInput("activation", f"cannot go with an epilogue; apply {w.activation} in the epilogue instead")
    if w.add_c:
        raise InvalidInput("add_c", "cannot go with an epilogue; add c[m, n] in the epilogue instead")
    if DTYPES[w.out_dtype].integer:
        raise InvalidInput("out_dtype", f"must be f16, bf16 or f32 with an epilogue, not {w.out_dtype}")


def _w4a8(w: Workload) -> None:
    if not w.w4a8:
        return
    for field, needed in (("a_from", "bf16"), ("scale", "row")):
        if getattr(w, field) != needed:
            raise InvalidInput(field, f"must be {needed} with e4m3 A and 4-bit B")
    if w.scale_dtype == "e4m3":
        raise InvalidInput("a_dtype", "must be f16 or bf16 with NVFP4, whose scaled values FP8 cannot hold")
    _leave_out(w, "e4m3 A and 4-bit B", "accumulate", "act_order", "sparse")


def _scales(w: Workload) -> None:
    if w.b_dtype == "e2m1" and not w.w4a8:
        if w.scale not in ("none", "tensor"):
            raise InvalidInput("scale", "can only be tensor with e2m1, for NVFP4's global scale of each expert")
    elif w.scale != "none" and (DTYPES[w.b_dtype].bits > 8 or w.group_size) and not w.w4a8:
        raise InvalidInput("scale", f"applies to FP8 and integer inputs, not {w.a_dtype}; use alpha")
    if w.scale == "block":
        if w.b_dtype not in FP8_TYPES:
            raise InvalidInput("scale", f"block applies to FP8, not {w.b_dtype}; use row or tensor")
        _leave_out(w, "scale=block", "batch", "sparse", "accumulate")
        _needs_k(w, "scale=block")
        if w.gate == "halves" and w.n % 64:
            raise InvalidInput("n", "must be a multiple of 64 with scale=block and gate=halves")
    if w.a_from != "none":
        if w.a_dtype not in (*FP8_TYPES, "s8"):
            raise InvalidInput("a_from", f"quantises A to FP8 or s8, but a_dtype is {w.a_dtype}")
        if w.scale == "none":
            raise InvalidInput("scale", "is needed with a_from: tensor, row or block")
        if w.sparse == "a":
            raise InvalidInput("sparse", "cannot be a with a_from, since a sparse A is packed in advance")
        _leave_out(w, "a_from", "a_layout", "batch")
        _needs_k(w, "a_from")


def _quantised_weights(w: Workload) -> None:
    if w.b_dtype == "e2m1":
        if FP4_GROUP_SIZES.get(w.scale_dtype or "") != w.group_size:
            raise InvalidInput("group_size", "should be 32 with scale_dtype e8m0 (MXFP4), or 16 with e4m3 (NVFP4)")
        if w.k % 2 or (w.top_k and w.n % 2):
            raise InvalidInput("k" if w.k % 2 else "n", "must be even with e2m1, which has two values to a byte")
        _leave_out(w, "e2m1", "zero_point", "act_order")
    elif w.b_dtype == "e4m3" and (w.group_size or w.scale_dtype):
        if BYTE_SCALES["e4m3"].get(w.scale_dtype or "", 0) != w.group_size:
            raise InvalidInput("group_size", "should be 32 with scale_dtype e8m0 (MXFP8), or both be left out")
        _leave_out(w, "MXFP8", "zero_point", "act_order")
    elif w.scale_dtype:
        raise InvalidInput("scale_dtype", f"applies to b_dtype e2m1 or e4m3, not {w.b_dtype}")
    elif w.group_size and w.group_size not in (*GROUP_SIZES, *([] if w.top_k else [w.k])):
        raise InvalidInput("group_size", "should be 32, 64" + (" or 128" if w.top_k else f", 128 or all of K ({w.k})"))
    for field in ("zero_point", "act_order"):
        if getattr(w, field) and not w.group_size:
            raise InvalidInput(field, "applies to quantised weights; set group_size too")
    if w.act_order:
        _leave_out(w, "act_order", "a_layout", "groups")


def _packing(w: Workload) -> None:
    if w.sparse != "none" and (w.weights_only or DTYPES[w.a_dtype].bits > 16):
        raise InvalidInput("sparse", "is supported for f16, bf16, FP8 and integer inputs of one width")
    if packed := w.packed_operand:
        if w.batch > 1:
            raise InvalidInput("batch", "must be 1 with sparse or group_size; dense operands can be batched")
        _needs_k(w, "sparse or group_size")
        for field in (f"ld{packed}", f"{packed}_offset_factor"):
            if getattr(w, field) is not None:
                raise InvalidInput(field, "does not apply to a packed operand, as pack takes any strides")


def _gate(w: Workload) -> None:
    if w.gate == "none":
        if ACTIVATIONS[w.activation].needs_gate:
            raise InvalidInput("activation", f"{w.activation} needs a gate: halves or interleaved")
        return
    if DTYPES[w.out_dtype].integer:
        raise InvalidInput("gate", f"needs a float out_dtype, not {w.out_dtype}")
    if w.b_columns > MAX_SIZE:
        raise InvalidInput("n", f"should be at most {MAX_SIZE // 2} with a gate, which doubles B's columns")
    _leave_out(w, "a gate", "add_c")


def _groups(w: Workload) -> None:
    if w.groups == 1:
        return
    if DTYPES[w.a_dtype].bits not in (8, 16) or DTYPES[w.out_dtype].integer:
        raise InvalidInput("groups", f"needs an A of 8 or 16 bits and a float D, not {w.a_dtype} and {w.out_dtype}")
    if DTYPES[w.b_dtype].bits == 8 and not w.group_size:
        _leave_out(w, "groups of 8-bit weights", "b_layout")
    _leave_out(w, "groups", "a_layout", "batch", "stride_b", "add_c", "sparse")
    _needs_k(w, "groups")


def _layer(w: Workload) -> None:
    if not w.top_k:
        return
    if w.groups == 1:
        raise InvalidInput("top_k", "needs groups: the number of experts, at least 2")
    if DTYPES[w.a_dtype].integer:
        raise InvalidInput("a_dtype", f"{w.a_dtype} is not supported with top_k; use FP8, f16 or bf16")
    if w.a_dtype in FP8_TYPES and w.a_from == "none":
        raise InvalidInput("a_from", "is needed for FP8 with top_k, since the layer quantises between its GEMMs too")
    if w.a_from != "none" and w.scale == "tensor":
        raise InvalidInput("scale", "must be row or block with a_from and top_k")
    if w.out_dtype != w.given_a_dtype:
        raise InvalidInput("out_dtype", f"must be A's type, {w.given_a_dtype}, with top_k")
    if w.m > w.max_m:
        raise InvalidInput("m", f"times top_k should be at most {MAX_SIZE}")
    _leave_out(w, "top_k", "ldb")


def _widths(w: Workload) -> None:
    if not w.widths:
        return
    widths = [len(columns) for columns in w.projections]
    if w.gate != "none" and (w.gate != "halves" or widths != [w.n, w.n]):
        raise InvalidInput("widths", f"can only be {w.n},{w.n} with a gate, which must be halves")
    if sum(widths) != w.b_columns:
        raise InvalidInput("widths", f"add up to {sum(widths)}, but n is {w.n}")
    if any(width == 0 or width % WIDTH_MULTIPLE for width in widths):
        raise InvalidInput("widths", f"must be positive multiples of {WIDTH_MULTIPLE}")
    strides = ("ldb", "ldd", "b_offset_factor", "d_offset_factor")
    _leave_out(w, "widths", "b_layout", *strides, "batch", "groups", "add_c", "sparse")
    _needs_k(w, "widths")


def _leave_out(w: Workload, feature: str, *fields: str) -> None:
    for field in fields:
        if getattr(w, field) != type(w).model_fields[field].default:
            raise InvalidInput(field, f"{getattr(w, field)} is not supported with {feature}; leave it out")


def _needs_k(w: Workload, feature: str) -> None:
    if w.k == 0:
        raise InvalidInput("k", f"must be at least 1 with {feature}")
