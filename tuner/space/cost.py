"""A model of a plan's time, which orders the space and chooses drafts. It is never reported as a timing.

The rates are an H100's. Other cards scale them roughly alike, and only the order matters.
"""

from gemmsmith.tuner.codegen.plan import Plan, Side, usable_multiprocessors
from gemmsmith.tuner.workload.operand import ceil_div

CYCLES_PER_US = 1800
POWERED_BITS_PER_US = 6.5e9  # multiplies times their width: the clock falls rather than let the tensor cores pass this
DRAM_BYTES_PER_US = 3.05e6
L2_BYTES_PER_US = 15e6  # with the merging of neighbours' requests for one tile
L2_BYTES = 30e6  # what stays there while tiles stream through
INGEST_BYTES_PER_CYCLE = 72  # from L2 into one multiprocessor
SHARED_BYTES_PER_CYCLE = 128
LATENCY_US = 1.0  # of a load from DRAM, under load
LAUNCH_US = 1.2


def estimate_us(plan: Plan, multiprocessors: int) -> float:
    s, w = plan.schedule, plan.workload
    usable = usable_multiprocessors(multiprocessors, plan.cluster)
    rounds = ceil_div(plan.tiles, usable)
    together = min(rounds, plan.resident)
    steps = ceil_div(plan.steps, s.split_k * s.slices_k)

    step_bytes = sum(side.tile_bytes * min(1, side.extent / side.block) for side in (plan.x, plan.y))
    step_cycles = _softmax(8, _multiply_cycles(plan, together), step_bytes / INGEST_BYTES_PER_CYCLE) + 12
    buffered = together * (s.stages - 1.5 if plan.warpgroup else s.stages - 1 if plan.asynchronous else 0.5)
    main_loop = rounds * steps * _softmax(6, step_cycles / CYCLES_PER_US, LATENCY_US / buffered)

    inputs = sum(_bytes(plan, side) for side in (plan.a, plan.b))
    outputs = w.m * w.n * w.batch * (plan.out_bytes * (1 + w.add_c) if s.slices_k == 1 else s.slices_k * plan.sum_bytes)
    l2 = (_bytes(plan, plan.x) * plan.y.clusters + _bytes(plan, plan.y) * plan.x.clusters + outputs) / L2_BYTES_PER_US
    missed = _bytes_missing_l2(plan, usable * together) if inputs > L2_BYTES else 0
    run_bytes = s.block_k * plan.multiply.bits / 8  # longer runs stay longer in one page of DRAM
    dram = (max(inputs, missed) * (1 + 6 / run_bytes) + outputs) / DRAM_BYTES_PER_US
    issued = plan.tiles * steps * s.block_m * s.block_n * s.block_k * min(32, plan.multiply.bits)
    power = issued / POWERED_BITS_PER_US / (1.6 if plan.multiply.sparse else 1)
    time = _softmax(10, main_loop, dram, l2, power) + 0.04 * (l2 + dram)  # moving bytes takes power too

    hidden = 0.95 if s.pingpong else 0.4
    time += _tile_end_us(plan) * (1 + (rounds - 1) * (1 - hidden)) + LAUNCH_US
    if plan.resident == 1 and 2 * plan.tiles > multiprocessors:
        time += 0.3  # the next launch finds no room to start early
    if s.slices_k > 1:
        time += 2 * LAUNCH_US + outputs / L2_BYTES_PER_US + 0.02 * s.slices_k
    if repacked := sum(_bytes(plan, side) for side in (plan.a, plan.b) if side.repacked):
        time += 2 * LAUNCH_US + 2 * repacked / DRAM_BYTES_PER_US
    return time


def _softmax(power: int, *terms: float) -> float:
    """Limits that are close hurt each other."""
    return float(sum(term**power for term in terms) ** (1 / power))


def _bytes(plan: Plan, side: Side) -> float:
    per_element = side.packing.unit_bytes / side.packing.unit_k / 64 if side.packing else side.bits / 8
    return side.extent * plan.workload.k * plan.workload.batch * per_element


def _bytes_missing_l2(plan: Plan, blocks: int) -> float:
    """Each band reads all of Y, and reads its part of X again for each wave unless that part stays in L2."""
    x, y = plan.x, plan.y
    height = min(plan.schedule.band, x.clusters)
    band_bytes = _bytes(plan, x) / plan.workload.batch * height / x.clusters
    waves = max(1, height * y.clusters * plan.cluster / blocks)
    bands = x.clusters / height if _bytes(plan, y) / plan.workload.batch > L2_BYTES / 2 else 1
    return _bytes(plan, x) * (waves if band_bytes > L2_BYTES / 2 else 1) + _bytes(plan, y) * bands


def _multiply_cycles(plan: Plan, together: int) -> float:
    """One step of one block, bound by the multipliers or by shared memory."""
    multiply, x, y, depth = plan.multiply, plan.x, plan.y, plan.schedule.block_k
    products = x.block * y.block * depth
    quantised = x.block * depth / 40 if plan.workload.group_size else 0
    if plan.warpgroup:
        arithmetic = products * multiply.bits / 32768 / (1.6 if multiply.sparse else 1)
        reads = (x.tile_bytes + x.block // 64 * y.block * depth * multiply.bits / 8) / SHARED_BYTES_PER_CYCLE
        busy, groups = _softmax(8, arithmetic, reads, quantised), plan.team * together
        if not plan.batch_k:
            return busy * (1.02 if groups == 1 else 1)
        stalls = (
            depth / plan.batch_k * (100 + (y.block * x.warp / 128 if plan.promote else 0)) + 2 * quantised / plan.team
        )
        return _softmax(4, busy, (busy / plan.team + stalls) / together)

    if multiply.threads == 1:
        rate = 110.0 if multiply.a == "f32" else 64 * multiply.shape.k
    elif multiply.bits == 64:
        rate = 128 if multiply.shape.m == 16 else 64
    elif multiply.bits == 4 and plan.arch.number >= 90:
        rate = 100
    else:
        full = min(1, multiply.shape.k * multiply.bits / (512 if multiply.sparse else 256) * multiply.shape.m / 16)
        rate = 21000 / multiply.bits * (1.5 if multiply.sparse else 1) * (1 + 2 * full) / 3
        rate *= 0.85 if multiply.family == "wmma" else 1
    reads = plan.team * (x.warp + y.warp) * depth * multiply.bits / 8 * (4 if multiply.threads == 1 else 1)
    reads = reads * (1 + 1 / plan.schedule.matrices) / 1.25 + x.tile_bytes + y.tile_bytes
    copies = sum(side.tile_bytes / side.width / 32 * (2 if side.width >= 4 else 3) for side in (x, y))
    idle = 1 + 1 / (plan.team * together) + 3 * (plan.team * together < 4)
    return _softmax(3, products / rate, reads / SHARED_BYTES_PER_CYCLE + copies, quantised) * idle + 40 / together


def _tile_end_us(plan: Plan) -> float:
    """From a tile's last multiply to the next tile's first."""
    s, w = plan.schedule, plan.workload
    outputs = min(s.block_m, w.m) * min(s.block_n, w.n)
    run = min(16, s.d_offset_factor * plan.out_bytes)
    per_cycle = {"tma": 40, "staged": min(32, 8 * run), "direct": 6 if s.swap else 12}[s.store]
    cycles = outputs * plan.out_bytes / per_cycle / s.split_k + outputs / 8 * (w.activation not in ("none", "relu"))
    if s.split_k > 1:
        cycles += 300 + 80 * s.split_k + s.block_m * s.block_n * 4 * (s.split_k - 1) / s.split_k / 24
    if s.store != "direct":
        cycles += 60 * plan.y.block // plan.chunk * ceil_div(plan.x.warp, 64)
    refill = 0 if plan.warpgroup or plan.resident > 1 else LATENCY_US
    return cycles / CYCLES_PER_US + refill + 0.4 * (plan.cluster > s.split_k)
