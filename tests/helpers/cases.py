"""Workloads that between them reach every part of every kernel. They are compiled everywhere, and run on a GPU."""

import random
from dataclasses import astuple, replace

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.tuner.codegen.compiler import compile_source
from gemmsmith.tuner.codegen.target import Target
from gemmsmith.tuner.space.legal import build_space
from gemmsmith.tuner.workload.fields import Workload

LAYOUTS = [f"a_layout={a} b_layout={b}" for a in ("row", "col") for b in ("row", "col")]
RAGGED = "131x203x275"
ONE_F64_FRAGMENT = "2x264x40 dtype=f64 a_layout=col ldb=48 b_offset_factor=2"  # for each warp of its draft

W4A8 = "a_dtype=e4m3 a_from=bf16 scale=row"
W4A8_WEIGHTS = ("b_dtype=s4 group_size=128", "b_dtype=u4 group_size=64 zero_point=true", "b_dtype=e2m1 group_size=32")
SCALES_BY_TMA = (("2300x4400x1536", 64), ("100x40x30720", 40), ("9000x9000x512", 128))
CASES = [
    # wgmma: tiles, clusters, swaps, splits and stores
    "2056x2312x520 dtype=bf16 pin=wgmma",
    "3000x3000x72 pin=wgmma out_dtype=f32",
    "5x1000x2056 dtype=bf16 pin=wgmma",
    "128x1024x4096 pin=wgmma",
    "200x8x40000 pin=wgmma",
    "1000x1003x136 pin=wgmma",
    "1000x1003x136 pin=wgmma ldd=1008",
    "1536x6144x1024 pin=wgmma_m64n192*",
    "1x2048x8192",
    "1000x1004x136 pin=wgmma ldd=1008 lda=144 d_offset_factor=2 a_offset_factor=1 b_offset_factor=4",
    *(f"1000x1048x328 pin=wgmma {layout}" for layout in LAYOUTS),
    *(f"{RAGGED} pin={family} {layout}" for family in ("wgmma", "mma", "wmma") for layout in LAYOUTS),
    "520x520x264 pin=mma dtype=bf16",
    "520x520x264 pin=mma a_layout=col b_layout=row",
    "260x260x132 pin=wmma dtype=bf16 a_layout=col b_layout=row",
    "35x845x4096 pin=mma b_layout=row",
    "81x64x64 a_layout=col lda=128",
    "1x1x1",
    "7x9x0 bias=true",
    *(f"136x200x264 pin={pin} accumulate=fast" for pin in ("mma_m16n8k*_f16", "wmma_m*_f16")),
    *(f"136x200x264 pin=ldmatrix_x{count}" for count in (1, 2, 4)),
    *(f"136x200x264 pin=ldmatrix_x{count}_trans b_layout=row" for count in (1, 2, 4)),
    *(f"520x520x264 pin=stmatrix_x{count}{way}" for count in (1, 2) for way in ("", "_trans")),
    # every type
    *(f"{RAGGED} dtype=tf32 pin={family}" for family in ("wgmma", "mma", "wmma")),
    "520x520x264 dtype=tf32 b_layout=row",
    f"{RAGGED} dtype=f32",
    "264x264x264 dtype=f32 a_layout=col b_layout=row",
    *(f"{RAGGED} dtype=f64 pin={family} a_layout=col" for family in ("mma", "fma")),
    *(f"{RAGGED} a_dtype={a}8 b_dtype={b}8 pin={pin}" for a in "su" for b in "su" for pin in ("dp4a", "mma", "wgmma")),
    *(f"{RAGGED} dtype={dtype} pin=wmma" for dtype in ("s8", "u8")),
    *(f"{RAGGED} dtype={dtype} pin=wmma_m8n8k32*" for dtype in ("s4", "u4")),
    *(
        f"{RAGGED} a_dtype=s4 b_dtype=u4 pin={pin} {layout}"
        for pin in ("mma*s4_u4*", "wgmma")
        for layout in LAYOUTS[1:3]
    ),
    "520x520x544 dtype=s4",
    "16x520x4096 dtype=s8",
    "8x8x140000 dtype=u8",
    "64x64x256 dtype=s4 batch=32 stride_b=0",
    ONE_F64_FRAGMENT,
    "70x70x70 dtype=f64 a_layout=col b_layout=row",
    "520x520x528 dtype=s8 b_layout=row out_dtype=f32",
    *(f"{RAGGED} a_dtype=e4m3 b_dtype=e5m2 pin={family}" for family in ("mma", "wgmma")),
    "1040x1040x1040 dtype=e4m3",
    "16x520x8192 dtype=e4m3 out_dtype=f32",
    "520x520x528 dtype=e5m2 accumulate=fast",
    # epilogues and batches
    *(f"520x520x136 bias=true add_c=true activation={activation} pin=wgmma" for activation in ("gelu", "gelu_tanh")),
    f"{RAGGED} bias=true add_c=true activation=silu pin=mma dtype=bf16",
    f"{RAGGED} bias=true add_c=true activation=relu dtype=s8",
    "67x67x67 bias=true activation=gelu dtype=f64",
    "16x520x4096 dtype=s8 scale=row bias=true",
    "520x520x272 dtype=e4m3 scale=row out_dtype=f16",
    f"{RAGGED} dtype=u8 scale=tensor out_dtype=f32 pin=mma",
    "200x136x64 batch=40 pin=wgmma",
    "67x35x9000 batch=3 add_c=true dtype=s8 scale=row",
    "72x64x136 batch=4 stride_b=0 ldd=256 stride_d=64 a_layout=col",
    "67x35x67 batch=3 stride_a=9001 stride_d=5001 pin=mma",
    # packed operands
    *(f"{RAGGED} sparse={side} pin={family}" for side in "ab" for family in ("mma_sp", "wgmma_sp")),
    *(f"{RAGGED} sparse=b dtype={dtype} pin={pin}" for dtype in ("s8", "e4m3") for pin in ("mma_sp", "wgmma_sp")),
    f"{RAGGED} sparse=a a_dtype=u4 b_dtype=s4",
    "1040x1040x1040 sparse=b dtype=bf16",
    "16x520x4096 sparse=b",
    *(
        f"{RAGGED} a_dtype={a} b_dtype={b} group_size={group} zero_point={zero} pin={family}"
        for a, b, group, zero in (("f16", "u4", 32, True), ("bf16", "s8", 64, False), ("bf16", "u8", 275, True))
        for family in ("mma", "wgmma")
    ),
    "3x1000x4096 a_dtype=bf16 b_dtype=s4 group_size=128",
    "1040x1040x1040 a_dtype=f16 b_dtype=s4 group_size=128 bias=true",
    # gates
    *(
        f"{shape} gate={gate} activation=silu bias=true b_layout={layout} pin={family}"
        for shape, family in (("300x1000x264", "wgmma"), ("5x1000x264", "wgmma"), (RAGGED, "mma"))
        for gate in ("halves", "interleaved")
        for layout in ("row", "col")
    ),
    "2056x2312x136 dtype=bf16 gate=halves activation=gelu_tanh",
    "70x200x272 dtype=e4m3 scale=row gate=halves activation=swiglu_oai batch=2",
    "16x256x256 dtype=e4m3 scale=row a_from=bf16 gate=halves activation=silu",  # its draft has one step of K
    "70x203x275 dtype=f32 gate=halves",
    *(f"{RAGGED} b_dtype=u4 group_size=64 zero_point=true gate=halves pin={family}" for family in ("mma", "wgmma")),
    f"{RAGGED} sparse=b gate=interleaved activation=gelu",
    # projections that share A
    *(
        f"{m}x{sum(widths)}x264 widths={','.join(map(str, widths))} bias=true pin={family}"
        for m in (5, 1000)
        for widths in ((1024, 256, 256), (320, 192, 64), (72, 136))
        for family in ("wgmma", "mma")
    ),
    "16x1536x8192 dtype=bf16 widths=1024,256,256",
    "131x48x275 dtype=f32 widths=16,8,24",
    "520x768x264 dtype=tf32 widths=512,128,128 activation=relu",
    *(
        f"{m}x1000x264 gate=halves activation=silu widths=1000,1000 bias=true pin={pin}"
        for m in (5, 300)
        for pin in ("wgmma", "mma")
    ),
    "70x24x275 gate=halves activation=gelu widths=24,24",
    "300x768x656 dtype=e4m3 scale=block a_from=bf16 widths=512,128,128",
    "70x264x512 b_dtype=u4 group_size=64 widths=200,32,32 bias=true",
    # groups, and layers of experts
    *(f"{m}x520x264 groups=37 bias=true pin={family}" for m in (9, 5000) for family in ("wgmma", "mma")),
    "3000x264x136 dtype=bf16 groups=4 b_layout=row out_dtype=f32 activation=relu",
    "700x264x136 groups=1024 gate=halves activation=silu",
    f"{RAGGED} groups=5",
    *(
        f"{m}x136x264 dtype=bf16 groups=32 top_k=4 gate=halves activation=silu pin={family}"
        for m in (1, 40, 1500)
        for family in ("wgmma", "mma")
    ),
    "300x200x136 groups=8 top_k=2 gate=interleaved activation=swiglu_oai bias=true b_layout=row",
    f"{RAGGED} groups=3 top_k=11 activation=relu bias=true ldd=277",
    # block scales, quantising calls, FP8 and FP4 weights, and act-order
    *(f"{shape} dtype=e4m3 scale=block pin={pin}" for shape in (RAGGED, "5x600x1424") for pin in ("mma", "wgmma")),
    "1100x1000x1424 dtype=e4m3 scale=block b_layout=row gate=interleaved activation=silu",
    *(f"2300x4400x{k} dtype=e4m3 scale=block pin=wgmma" for k in (100, 656)),
    *(f"{shape} dtype=e4m3 scale=block pin=wgmma_m64n{n}k*" for shape, n in SCALES_BY_TMA),
    "384x1536x8192 dtype=e4m3 scale=block a_from=bf16 epilogue=d[m,n]=acc+x[m,n];s[m]=row_sum(d*d)",
    "5x40000x1168 dtype=e4m3 scale=block pin=wgmma",
    "3000x520x656 dtype=e4m3 scale=block groups=9 pin=wgmma",
    "1500x384x656 dtype=e4m3 scale=block a_from=bf16 groups=8 top_k=2 gate=halves activation=silu pin=wgmma",
    "1100x448x656 dtype=e4m3 scale=block a_from=bf16 gate=halves activation=silu",
    *(f"{RAGGED} dtype={dtype} scale={scale} a_from=f16" for dtype in ("e5m2", "s8") for scale in ("tensor", "row")),
    "16x520x14336 dtype=e4m3 scale=row a_from=bf16",
    *(f"70x200x656 a_dtype=bf16 b_dtype=e4m3 scale=block pin={family}" for family in ("mma", "wgmma")),
    f"{RAGGED} a_dtype=f16 b_dtype=e5m2 scale=row gate=halves",
    *(f"16x256x256 a_dtype=bf16 b_dtype=e4m3 b_layout=row scale=block pin={family}" for family in ("mma", "wgmma")),
    "27x419x84 b_dtype=e5m2 b_layout=row gate=halves",
    *(f"70x203x274 a_dtype={a} b_dtype=e2m1 group_size={size}" for a in ("f16", "bf16") for size in (16, 32)),
    *(f"70x203x275 a_dtype=bf16 b_dtype=e4m3 scale_dtype=e8m0 pin={family}" for family in ("mma", "wgmma")),
    f"{RAGGED} b_dtype=u4 group_size=32 zero_point=true act_order=true",
    *(f"300x203x658 {W4A8} {weights} pin={family}" for weights in W4A8_WEIGHTS for family in ("mma", "wgmma")),
    "900x264x272 dtype=s8 scale=row groups=9",
    *(
        f"{m}x192x272 groups=16 top_k=2 gate=halves activation=silu bias=true {types}"
        for m in (1, 300)
        for types in (
            "dtype=e4m3 scale=block a_from=bf16",
            "a_dtype=bf16 b_dtype=e2m1 group_size=32",
            "a_dtype=bf16 b_dtype=e4m3 scale_dtype=e8m0",
            "b_dtype=e2m1 group_size=16 scale=tensor",
            "b_dtype=u4 group_size=64 zero_point=true",
            "a_dtype=bf16 b_dtype=e4m3 scale=row",
            f"{W4A8} {W4A8_WEIGHTS[0]}",
        )
    ),
]

# Each is run with elastic schedules alone.
ELASTIC_CASES = [
    f"1100x520x656 {W4A8} {W4A8_WEIGHTS[0]}",
    "700x4096x264 dtype=bf16",
    "300x776x136 bias=true add_c=true activation=gelu",
    "1000x17000x72 b_layout=row out_dtype=f32",
    "500x1003x275 ldd=1005",
    "400x9000x136 gate=halves activation=silu bias=true",
    "700x3072x136 widths=2048,512,512",
    "400x4096x136 gate=halves activation=silu widths=4096,4096",
    "400x1000x136 gate=interleaved activation=silu",
    "600x2000x272 dtype=s8 scale=row",
    "600x2000x400 dtype=e4m3 a_from=bf16 scale=row",
    "600x2048x512 a_dtype=bf16 b_dtype=e4m3 scale=block",
    "600x2000x656 dtype=e4m3 scale=block",
    "600x2000x264 dtype=tf32",
    "600x2000x264 sparse=b",
    "600x2000x400 b_dtype=u4 group_size=64 zero_point=true",
    "600x2000x400 a_dtype=bf16 b_dtype=e4m3 scale=row",
]

# Each is run with the schedules that stage a whole tile of D at once.
WHOLE_TILE_CASES = [
    "2300x4400x520 dtype=bf16 bias=true add_c=true",
    "2300x4400x520 gate=halves activation=silu out_dtype=f32",
    "2300x4352x520 widths=4096,128,128",
    "2300x4400x656 dtype=e4m3 scale=block",
    f"2300x4400x656 {W4A8} {W4A8_WEIGHTS[0]}",
    "9000x1000x520 groups=37",
]

# Each is run with the largest tiles of FP8, both tall and wide.
TWO_BATCH_CASES = [
    f"{case} dtype=e4m3"
    for case in (
        *(f"2300x4400x{k} scale={scale}" for k in (100, 656, 1024) for scale in ("none", "block")),
        "260x300x1536 scale=block b_layout=row out_dtype=f32",
        "2300x2304x656 scale=block a_from=bf16 gate=halves activation=silu bias=true",
        "2300x2200x400 scale=row gate=interleaved activation=gelu",
        "2300x4352x384 scale=block a_from=f16 widths=4096,128,128",
        "2300x4400x512 scale=block epilogue=d[m,n]=acc;s[m]=row_sum(d)",
        "9000x1000x512 scale=block groups=37",
        *(
            f"{m}x{n}x{k} scale={scale} a_from={given} groups=8 top_k=2 gate=halves activation=silu"
            for m, n, k, scale, given in (
                (3000, 768, 1024, "block", "bf16"),
                (700, 128, 400, "block", "f16"),
                (1500, 320, 656, "block", "bf16"),
                (1500, 384, 656, "row", "bf16"),
            )
        ),
    )
]

# Each is run with the schedules in which TMA feeds mma.
TMA_MMA_CASES = [
    f"{case} pin=mma"
    for case in (
        *(f"2056x2312x328 {layout}" for layout in LAYOUTS),
        f"{RAGGED} dtype=bf16 a_layout=col",
        "2100x2308x40 dtype=bf16 out_dtype=f32",
        "2100x2312x136 bias=true add_c=true activation=gelu",
        "2000x1003x136 ldd=1008",
        "70x136x9000",
        "200x136x72 batch=70 stride_b=0",
        "1100x1000x264 gate=interleaved activation=silu",
        "1100x2200x264 accumulate=fast",
        "1100x2200x132 dtype=tf32",
        "2100x2200x400 dtype=s8 scale=row bias=true",
        f"{RAGGED} a_dtype=u8 b_dtype=s8 b_layout=row",
        "1100x2200x400 a_dtype=e4m3 b_dtype=e5m2",
        "1100x2200x1424 dtype=e4m3 scale=block a_from=bf16",
    )
]


def parse(case):
    """The workload and the pinned intrinsics of "MxNxK field=value ... pin=GLOB"."""
    shape, *pairs = case.split()
    fields = dict(zip("mnk", shape.split("x"), strict=True)) | dict(pair.split("=", 1) for pair in pairs)
    pins = [fields.pop("pin")] if "pin" in fields else []
    return Workload.parse(fields), pins


def with_chained_f64_sums(kernel):
    """The kernel without its guard against ptxas's missing wait: right only while no two blocks share a processor."""
    source = kernel.source.replace("X::BITS == 64 && ALONG_X * ALONG_Y == 1", "false")
    return replace(kernel, cubin=compile_source(source, ARCHS[kernel.manifest.arch]).cubin)


def failing_in_company(kernel):
    """The portable kernel, except that a block which finds another on its multiprocessor writes nothing."""
    entry, start, end = 'extern "C" __global__', "  u32 filling = 0,", "  write_sums(core,"
    arrive = """u32 sm; asm("mov.u32 %0, %%smid;" : "=r"(sm));
    const bool crowded = __syncthreads_or(threadIdx.x == 0 && atomicAdd(residents + sm, 1));"""
    leave = "if (threadIdx.x == 0) atomicSub(residents + sm, 1); if (crowded) return;"
    source = kernel.source
    for mark, added in ((entry, "__device__ u32 residents[1024];"), (start, arrive), (end, leave)):
        assert mark in source
        source = source.replace(mark, added + mark, 1)
    return replace(kernel, cubin=compile_source(source, ARCHS[kernel.manifest.arch]).cubin)


def varied_schedules(case, count, arch="sm_90", only=lambda schedule: True):
    """The draft's schedule, and then each time the schedule with the most choices not yet seen."""
    workload, pins = parse(case)
    schedules = list(filter(only, build_space(workload, Target.typical(ARCHS[arch]), pins)))
    chosen, rest = schedules[:1], random.Random(case).sample(schedules, min(300, len(schedules)))
    while len(chosen) < min(count, len(schedules)):
        seen = {choice for schedule in chosen for choice in enumerate(astuple(schedule))}
        chosen.append(max(rest, key=lambda schedule: len(set(enumerate(astuple(schedule))) - seen)))
    return list(dict.fromkeys(chosen))
