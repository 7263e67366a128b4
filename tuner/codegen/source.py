"""A plan's CUDA source: constants and instruction wrappers, then the skeleton's files as they stand."""

from functools import cache
from importlib.resources import files

from gemmsmith.intrins.dtype import DTYPES, Type
from gemmsmith.intrins.ptx import Form, wrapper
from gemmsmith.tuner.codegen.plan import Plan, Side
from gemmsmith.tuner.codegen.repacking import REPACK_THREADS, repacking_of

REDUCE_THREADS = 256
Constants = dict[str, int | bool | str]  # a string is an enumerator, or a type if its name is not all capitals

_C_TYPES: dict[Type, str] = {"f64": "double", "f32": "float", "f16": "f16", "bf16": "bf16", "s32": "int", "u32": "u32"}


@cache
def kernel_file(name: str) -> str:
    return files("gemmsmith.tuner.codegen").joinpath("kernels", name).read_text(encoding="utf-8")


def generate(plan: Plan) -> str:
    """The whole translation unit. It does not depend on M, so one compilation serves every M that chooses the plan."""
    quantised = bool(plan.workload.group_size)
    form = Form(plan.x.k_major, plan.y.k_major, a_in_registers=quantised and plan.warpgroup)
    used = plan.intrinsics
    aliases = dict.fromkeys(("LoadX", "LoadY", "StoreMatrices"), "void") | {k: each.name for k, each in used.items()}
    parts = [
        kernel_file("types.cuh"),
        "// The workload and the schedule.\n\n" + _declare(_problem(plan) | _schedule(plan)),
        *(_struct(name, constants) for name, constants in _structs(plan).items()),
        *dict.fromkeys(wrapper(intrinsic, form) for intrinsic in used.values()),
        _declare(dict(aliases)),
        *(kernel_file(f"{name}.cuh") for name in _skeleton(plan)),
    ]
    return "\n".join(parts)


def _skeleton(plan: Plan) -> list[str]:
    names = ["convert", "tiling", "epilogue", "packed"]
    if plan.warpgroup:
        names += ["hopper", "tma_loader", "core_wgmma", "store_wgmma", "gemm_warpgroup"]
    else:
        core = "thread" if plan.multiply.threads == 1 else plan.multiply.family.removesuffix("_sp")
        names += ["copy_loader", f"core_{core}", "gemm_warp"]
    extras = {
        "repack": repacking_of(plan.a) or repacking_of(plan.b),
        "reduce": plan.schedule.slices_k > 1,
        "pack": plan.x.packing,
    }
    return names + [name for name, needed in extras.items() if needed]


def _problem(plan: Plan) -> Constants:
    w = plan.workload
    a, b = DTYPES[w.a_dtype], DTYPES[w.b_dtype]
    total = "u32" if a.integer else "double" if a.bits == 64 else "float"
    return {
        "N": w.n,
        "K": w.k,
        "BATCH": w.batch,
        "LDD": w.operand("d").ld,
        "Out": _C_TYPES[w.out_dtype],
        "Sum": total,
        "Real": "float" if a.integer and not DTYPES[w.out_dtype].integer else total,
        "SIGNED_SUM": a.integer and (a.signed or b.signed),
        "TF32": w.a_dtype == "tf32",
        "PROMOTE": plan.promote,
        "SCALE": f"Scale::{w.scale}",
        "BIAS": w.bias,
        "ADD_C": w.add_c,
        "ACTIVATION": f"Activation::{w.activation}",
    }


def _schedule(plan: Plan) -> Constants:
    s = plan.schedule
    common: Constants = {
        "SWAP": s.swap,
        "BLOCK_K": s.block_k,
        "WARP_X": plan.x.warp,
        "WARP_Y": plan.y.warp,
        "CLUSTER_X": plan.x.cluster,
        "CLUSTER_Y": plan.y.cluster,
        "SPLIT": s.split_k,
        "SLICES": s.slices_k,
        "BAND": s.band,
        "D_RUN": s.d_offset_factor,
        "THREADS": plan.threads,
        "RESIDENT": plan.resident,
        "STAGES": s.stages,
        "STAGE_BYTES": plan.stage_bytes,
        "Y_OFFSET": plan.y_offset,
        "REPACK_THREADS": REPACK_THREADS,
        "REDUCE_THREADS": REDUCE_THREADS,
    }
    if not plan.warpgroup:
        return common | {"Staged": "f16" if plan.multiply.d == "f16" else "Sum", "STRIP_STRIDE": plan.strip_stride}
    return common | {
        "GROUPS": plan.groups,
        "PINGPONG": s.pingpong,
        "PRODUCER_REGISTERS": plan.rebalanced[0],
        "CONSUMER_REGISTERS": plan.rebalanced[1],
        "BATCH_K": plan.batch_k,
        "STORE": f"Store::{s.store}",
        "CHUNK": plan.chunk,
        "PERSISTENT": s.blocks > 0,
        "STREAM_D": s.stream_d,
        "STAGING_OFFSET": 0 if plan.stages_over_ring else s.stages * plan.stage_bytes,
        "BARRIERS_OFFSET": plan.buffer_bytes(s.stages),
    }


def _structs(plan: Plan) -> dict[str, Constants]:
    structs = {"Packed": _packed(plan)} if plan.x.packing else {}
    structs |= {"X": _side(plan, plan.x), "Y": _side(plan, plan.y)}
    if repacking_of(plan.a) or repacking_of(plan.b):
        structs |= {"RepackA": _repack(plan.a), "RepackB": _repack(plan.b)}
    return structs


def _side(plan: Plan, side: Side) -> Constants:
    operand = side.operand
    constants: Constants = {
        "BITS": side.bits,
        "K_MAJOR": side.k_major,
        "BLOCK": side.block,
        "TILE_BYTES": side.tile_bytes,
        "PACKING": f"Packing::{side.packing.kind if side.packing else 'none'}",
        "LINES": side.lines,
        "STREAMED": plan.schedule.stream_b and operand.name == "b",
        "BATCHED": operand.distinct > 1,
        "SLIDES": plan.slides(side),
    }
    if packing := side.packing:
        units: Constants = {"UNIT_K": packing.unit_k, "UNIT_BYTES": packing.unit_bytes, "UNITS": packing.units}
        return constants | units | {"Format": "Packed"}
    if plan.warpgroup:
        return constants
    fixed_pitch = not side.repacked and not operand.ld_follows_m
    return constants | {
        "WIDTH": side.width,
        "PITCH": operand.ld * operand.bits // 8 if fixed_pitch else 0,  # 0: given at run time
        "LINE_BYTES": side.line_bytes,
        "SWIZZLED": not plan.schedule.padding,
        "PANEL": side.panel,
        "LINE_STRIDE": side.line_stride,
        "PANEL_STRIDE": side.panel_stride,
    }


def _repack(side: Side) -> Constants:
    if not (repacking := repacking_of(side)):
        return {"WIDTH": 0}
    return {
        "BITS": side.operand.bits,
        "TO_BITS": side.bits,
        "SIGNED": DTYPES[side.operand.dtype].signed,
        "TRANSPOSE": repacking.transpose,
        "WIDTH": repacking.width,
        "TILE_LINES": repacking.tile_lines,
        "TILE_LENGTH": repacking.tile_length,
        "BATCH": side.operand.distinct,
    }


def _packed(plan: Plan) -> Constants:
    w, packing, dtype = plan.workload, plan.x.packing, DTYPES[plan.x.operand.dtype]
    assert packing
    constants: Constants = {"PACKING": f"Packing::{packing.kind}", "BITS": dtype.bits, "SIGNED": dtype.signed}
    if not w.group_size:
        return constants | {"FLOATING": not dtype.integer}
    return constants | {
        "Real": _C_TYPES[w.a_dtype],
        "GROUP": packing.group,
        "GROUP_SIZE": w.group_size,
        "ZERO_POINT": w.zero_point,
    }


def _declare(constants: Constants, prefix: str = "") -> str:
    def line(name: str, value: int | bool | str) -> str:
        if not name.isupper():
            return f"{prefix.removesuffix('static ')}using {name} = {value};\n"
        if isinstance(value, bool | str):
            return f"{prefix}constexpr auto {name} = {str(value).lower() if isinstance(value, bool) else value};\n"
        return f"{prefix}constexpr {'i64' if name in ('LDD', 'PITCH') else 'u32'} {name} = {value};\n"

    return "".join(line(name, value) for name, value in constants.items())


def _struct(name: str, constants: Constants) -> str:
    return f"struct {name} {{\n{_declare(constants, '  static ')}}};\n"
