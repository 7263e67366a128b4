"""A plan's CUDA source: the files in `kernels/` that it needs, with the headers that are generated for it."""

from gemmsmith.intrins.dtype import DTYPES, Type
from gemmsmith.intrins.ptx import wrapper
from gemmsmith.tuner.codegen.amalgamation import amalgamate
from gemmsmith.tuner.codegen.constants import Constants, declare, declare_struct
from gemmsmith.tuner.codegen.elastic import MOST_PIECES
from gemmsmith.tuner.codegen.parameters import LAYER, PACKER, PREPARING, call_of
from gemmsmith.tuner.codegen.plan import Plan
from gemmsmith.tuner.codegen.preparing import Preparing
from gemmsmith.tuner.codegen.repacking import REPACK_THREADS, repacking_of
from gemmsmith.tuner.codegen.rows import REDUCE_THREADS
from gemmsmith.tuner.codegen.side import Side
from gemmsmith.tuner.codegen.template import KernelTemplate
from gemmsmith.tuner.epilogue.cuda import expression_source
from gemmsmith.tuner.epilogue.cuda_rows import row_expression_source
from gemmsmith.tuner.workload.arguments import EXTRAS

SORT_THREADS = 1024
COMBINE_THREADS = 128
SUM_SHIFT = 32  # part of the format of packed e2m1 and MXFP8 weights: see widen_e2m1

_OUTSIDE_NAMESPACES = ("types.cuh", "convert.cuh")  # which depend on no constant
_C_TYPES: dict[Type, str] = {"f64": "double", "f32": "float", "f16": "f16", "bf16": "bf16", "s32": "int", "u32": "u32"}


def generate(plan: Plan) -> str:
    """The whole translation unit. It does not depend on M, so one compilation serves every M that chooses the plan."""
    if not plan.workload.top_k:
        return amalgamate(_files(plan.main, plan.preparings[0]), _generated(plan.main, plan.preparings[0]))
    return _layer(plan)


def epilogue_alone(gemm: KernelTemplate) -> str:
    """What another kernel needs to apply this one's epilogue. With no main loop, it compiles in a moment."""
    return amalgamate(["whole_rows.cuh" if gemm.rows else "epilogue.cuh"], _generated(gemm, None))


def _layer(plan: Plan) -> str:
    """A layer of experts has the kernel template twice, in two namespaces, each with its own constants."""
    (up, down), (before_up, before_down), d = plan.gemms, plan.preparings, plan.workload.operand("d")
    around = (
        declare({"SORT_THREADS": SORT_THREADS, "COMBINE_THREADS": COMBINE_THREADS}),
        declare_struct("Combined", {"LDD": d.ld, "RUN": plan.schedule.d_offset_factor}),
        LAYER.declaration,
    )
    parts = [
        amalgamate(_OUTSIDE_NAMESPACES, {}),
        "namespace up {\n",
        amalgamate(_files(up, before_up), _generated(up, before_up), _OUTSIDE_NAMESPACES),
        "} // namespace up\n",
        "".join(f"#define {kernel} {kernel}_down\n" for kernel in ("prepare", "gemm", "pack")),
        "namespace down {\n",
        amalgamate(
            [*_files(down, before_down), "experts.cuh"], _generated(down, before_down, *around), _OUTSIDE_NAMESPACES
        ),
        "} // namespace down\n",
    ]
    return "\n".join(parts)


def _files(gemm: KernelTemplate, preparing: Preparing | None) -> list[str]:
    """One for each of the GEMM's `__global__` functions."""
    passes = {
        "repack.cuh": repacking_of(gemm.a) or repacking_of(gemm.b),
        "reduce_rows.cuh" if gemm.rows else "reduce.cuh": gemm.schedule.slices_k > 1,
        "join_rows.cuh": gemm.joins_rows,
        "pack.cuh": gemm.x.packing,
    }
    return [gemm.FILE, *filter(passes.get, passes), *([preparing.file] if preparing else [])]


def _generated(gemm: KernelTemplate, preparing: Preparing | None, *further: str) -> dict[str, str]:
    """The text of each generated header. The files of those names in `kernels/` are examples, for an editor."""
    flags: Constants = {extra.alternative.flag: extra.alternative.bit for extra in EXTRAS if extra.alternative}
    declarations = [
        '#include "types.cuh"\n',
        "// The workload and the schedule.\n",
        declare(flags | _problem(gemm) | _schedule(gemm) | gemm.constants()),
        f"#define SEVERAL_PROJECTIONS {int(bool(gemm.workload.widths))}\n",
        *(declare_struct(name, constants) for name, constants in _structs(gemm).items()),
        *dict.fromkeys(wrapper(intrinsic, gemm.form) for intrinsic in gemm.intrinsics.values()),
        declare(gemm.aliases),
        call_of(gemm.workload).declaration,
        *[PACKER.declaration] * bool(gemm.x.packing),
        *([declare_struct("Prepare", preparing.constants()), PREPARING.declaration] if preparing else []),
        *further,
    ]
    name, source = ("row_expression", row_expression_source) if gemm.rows else ("expression", expression_source)
    return {
        "generated_constants.cuh": "\n".join(declarations),
        f"generated_{name}.cuh": source(gemm.epilogue),
        **gemm.generated_files,
    }


def _problem(gemm: KernelTemplate) -> Constants:
    w, role = gemm.workload, gemm.role
    a, b = DTYPES[w.a_dtype], DTYPES[w.b_dtype]
    total = "u32" if a.integer else "double" if a.bits == 64 else "float"
    return {
        "N": w.n,
        "K": w.k,
        "BATCH": w.batch,
        "LDD": w.operand("d").ld,
        "Out": _C_TYPES[w.out_dtype],
        "Accumulator": total,
        "Real": "float" if a.integer and not DTYPES[w.out_dtype].integer else total,
        "SIGNED_SUM": a.integer and (a.signed or b.signed),
        "TF32": w.a_dtype == "tf32",
        "EXACT_ADDITIONS": w.batch_invariant and bool(w.epilogue),
        "PROMOTE": gemm.promote,
        "SCALE": f"Scale::{w.scale}",
        "SCALES_A": w.scales_a,
        "SCALE_PITCH": gemm.scale_pitch,
        "B_SCALES_ALONG_K": w.b_layout == "col",
        "SUM_SHIFT": SUM_SHIFT if w.scale_dtype and w.a_dtype == "bf16" else 0,
        "GATE": f"Gate::{w.gate}",
        "GROUPS": w.groups,
        "TOP_K": role.top_k,
        "FEW_PAIRS": role.few_tokens * role.top_k,
        "GATHERS": role.gathers,
        "DOWN_BYTES": role.down_bytes,
        "TAKES_ALPHA": role.gathers or not role.top_k,
    }


def _schedule(gemm: KernelTemplate) -> Constants:
    s = gemm.schedule
    return {
        "SWAP": s.swap,
        "BLOCK_K": s.block_k,
        "WARP_X": gemm.x.warp,
        "WARP_Y": gemm.y.warp,
        "CLUSTER_X": gemm.x.cluster,
        "CLUSTER_Y": gemm.y.cluster,
        "SPLIT": s.split_k,
        "SLICES": s.slices_k,
        "BAND": s.band,
        "ELASTIC": s.elastic,
        "MOST_PIECES": MOST_PIECES,
        "D_RUN": s.d_offset_factor,
        "THREADS": gemm.threads,
        "RESIDENT": gemm.resident,
        "STAGES": s.stages,
        "STAGE_BYTES": gemm.stage_bytes,
        "Y_OFFSET": gemm.y_offset,
        "ROUTING_OFFSET": gemm.own_shared_bytes(s.stages),
        "GATE_RUN": gemm.b.gate_run,
        "SCALE_SEGMENT": gemm.scale_segment,
        "REPACK_THREADS": REPACK_THREADS,
        "REDUCE_THREADS": REDUCE_THREADS,
    }


def _structs(gemm: KernelTemplate) -> dict[str, Constants]:
    structs: dict[str, Constants] = {"Projections": _projections(gemm), **gemm.structs()}
    structs |= {"Row": gemm.rows.constants()} if gemm.rows else {}
    structs |= {"Packed": _packed(gemm)} if gemm.x.packing or gemm.x.widened else {}
    structs |= {name: _side(side) | gemm.side_constants(side) for name, side in (("X", gemm.x), ("Y", gemm.y))}
    if repacking_of(gemm.a) or repacking_of(gemm.b):
        structs |= {"RepackA": _repack(gemm.a), "RepackB": _repack(gemm.b)}
    return structs


def _projections(gemm: KernelTemplate) -> Constants:
    w = gemm.workload
    starts = [columns.start for columns in w.projections] + [w.b_columns] * 2
    return {
        "COUNT": len(w.projections),
        "SECOND": starts[1],
        "THIRD": starts[2],
        "SEPARATE_WEIGHTS": w.separate_weights,
        "SEPARATE_OUTPUTS": w.separate_outputs,
        "ONE_IN_A_TILE": gemm.tiles_in_one_projection,
    }


def _side(side: Side) -> Constants:
    constants: Constants = {
        "BITS": side.bits,
        "K_MAJOR": side.k_major,
        "BLOCK": side.block,
        "TILE_BYTES": side.tile_bytes,
        "PACKING": f"Packing::{side.packing.kind if side.packing else 'none'}",
        "LINES": side.lines,
        "WIDENED": side.widened,
        "GATHERED": side.gathered,
        "SEPARATE": side.separate,
        "GATE_RUN": side.gate_run,
    }
    if packing := side.packing:
        constants |= {"UNIT_K": packing.unit_k, "UNIT_BYTES": packing.unit_bytes, "UNITS": packing.units}
    return constants | ({"Format": "Packed"} if side.quantised else {})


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


def _packed(gemm: KernelTemplate) -> Constants:
    w, packing, dtype = gemm.workload, gemm.x.packing, DTYPES[gemm.x.operand.dtype]
    constants: Constants = {
        "PACKING": f"Packing::{packing.kind if packing else 'none'}",
        "BITS": dtype.bits,
        "SIGNED": dtype.signed,
        "MANTISSA": dtype.mantissa,
        "ORDERED": w.act_order,
    }
    if w.widens_b:
        constants["Real"] = _C_TYPES[w.with_16_bit_a.a_dtype]
    if packing and w.group_size:
        constants |= {"GROUP": packing.group, "GROUP_SIZE": w.group_size, "ZERO_POINT": w.zero_point}
    return constants
