"""A model of a plan's time, which orders the space and chooses drafts. It is never reported as a timing.

The GPU's own rates are in `codegen.rates`. The constants here were fitted to the order of timed schedules.
"""

from gemmsmith.tuner.codegen import rates
from gemmsmith.tuner.codegen.plan import Plan
from gemmsmith.tuner.codegen.rates import bound_by
from gemmsmith.tuner.codegen.side import Side
from gemmsmith.tuner.codegen.target import usable_multiprocessors
from gemmsmith.tuner.codegen.template import KernelTemplate
from gemmsmith.tuner.workload.operand import ceil_div
from gemmsmith.tuner.workload.packing import UNIT_ROWS
from gemmsmith.tuner.workload.roofline import other_matrices_bytes
from gemmsmith.tuner.workload.routing import groups_touched

STEP_CYCLES = 12  # of barriers and loop, in each step of K
PAGE_MISS_BYTES = 6  # what starting a run costs DRAM, so that longer runs are cheaper
TRAFFIC_POWER = 0.04  # the share of the time for moving bytes that slows the clock as well
HIDDEN, HIDDEN_BY_PINGPONG = 0.4, 0.95  # the share of a tile's end that the next tile hides
CROWDED_US = 0.3  # when the next launch finds no room to start early
EXTRA_LAUNCH_US = 2 * rates.LAUNCH_US  # a second kernel drains the GPU, and fills it again
SLICE_US = 0.02  # for `reduce` to add one more

# The end of a tile.
TMA_STORE_BYTES_PER_CYCLE = 40
STAGED_STORES_PER_CYCLE, STAGED_BYTES_PER_CYCLE = 8, 32
DIRECT_BYTES_PER_CYCLE, TRANSPOSED_BYTES_PER_CYCLE = 12, 6
ACTIVATIONS_PER_CYCLE = 8
SPLIT_CYCLES, SPLIT_CYCLES_EACH, SPLIT_BYTES_PER_CYCLE = 300, 80, 24  # to sum over a cluster
MULTICAST_US = 0.4  # for the blocks of a cluster to meet


def estimate_us(plan: Plan, multiprocessors: int) -> float:
    return sum(_gemm_us(gemm, multiprocessors) for gemm in plan.gemms)


def _gemm_us(gemm: KernelTemplate, multiprocessors: int) -> float:
    s, w = gemm.schedule, gemm.workload
    usable = usable_multiprocessors(multiprocessors, gemm.cluster)
    rounds = ceil_div(gemm.tiles, usable)
    together = min(rounds, gemm.resident)
    steps = ceil_div(gemm.steps, s.split_k * s.slices_k)
    main_loop = rounds * steps * _step_us(gemm, together)

    outputs = w.m * w.n * w.batch * (gemm.out_bytes if s.slices_k == 1 else s.slices_k * gemm.sum_bytes)
    outputs += other_matrices_bytes(w) * (s.slices_k == 1)
    through_l2 = _bytes(gemm, gemm.a) * gemm.b.clusters + _bytes(gemm, gemm.b) * gemm.a.clusters + outputs
    l2 = through_l2 / rates.L2_BYTES_PER_US
    dram = (_dram_bytes(gemm, usable * together) + outputs) / rates.DRAM_BYTES_PER_US
    issued = gemm.fill * gemm.tiles * steps * s.block_m * s.block_n * s.block_k * min(32, gemm.multiply.bits)
    power = issued / rates.POWERED_BITS_PER_US / (rates.WGMMA_SPARSE_GAIN if gemm.multiply.sparse else 1)
    time = rates.LAUNCH_US + bound_by(main_loop, dram, l2, power, sharpness=10) + TRAFFIC_POWER * (l2 + dram)

    time += _tile_end_us(gemm) * (1 + (rounds - 1) * (1 - (HIDDEN_BY_PINGPONG if s.pingpong else HIDDEN)))
    if gemm.resident == 1 and 2 * gemm.tiles > multiprocessors:
        time += CROWDED_US
    if s.slices_k > 1:
        time += EXTRA_LAUNCH_US + outputs / rates.L2_BYTES_PER_US + SLICE_US * s.slices_k
    if repacked := sum(_bytes(gemm, side) for side in (gemm.a, gemm.b) if side.repacked):
        time += EXTRA_LAUNCH_US + 2 * repacked / rates.DRAM_BYTES_PER_US
    return time


def _step_us(gemm: KernelTemplate, together: int) -> float:
    """One step of K on one multiprocessor: its arithmetic, its loads, or their latency."""
    a, b = gemm.a, gemm.b
    loaded = a.tile_bytes * min(gemm.fill, a.extent / a.block) + b.tile_bytes * min(1, b.extent / b.block)
    cycles = bound_by(gemm.step_cycles(together), loaded / rates.INGEST_BYTES_PER_CYCLE, sharpness=8) + STEP_CYCLES
    return bound_by(cycles / rates.CYCLES_PER_US, rates.LATENCY_US / (together * gemm.stages_in_flight), sharpness=6)


def _bytes(gemm: KernelTemplate, side: Side) -> float:
    """For B with groups, of one."""
    per_element = side.packing.unit_bytes / side.packing.unit_k / UNIT_ROWS if side.packing else side.bits / 8
    return side.operand.rows * side.operand.columns * gemm.workload.batch * per_element


def _dram_bytes(gemm: KernelTemplate, blocks: int) -> float:
    w = gemm.workload
    read = _bytes(gemm, gemm.a) + _bytes(gemm, gemm.b) * groups_touched(w)
    if read > rates.L2_BYTES and not gemm.grouped:
        read = max(read, _bytes_missing_l2(gemm, blocks))
    return read * (1 + PAGE_MISS_BYTES / (gemm.schedule.block_k * gemm.multiply.bits / 8))


def _bytes_missing_l2(gemm: KernelTemplate, blocks: int) -> float:
    """Each band reads all of Y, and reads its part of X again for each wave unless that part stays in L2."""
    x, y, room = gemm.x, gemm.y, rates.L2_BYTES / 2
    height = min(gemm.schedule.band, x.clusters)
    band_bytes = _bytes(gemm, x) / gemm.workload.batch * height / x.clusters
    waves = max(1, height * y.clusters * gemm.cluster / blocks)
    bands = x.clusters / height if _bytes(gemm, y) / gemm.workload.batch > room else 1
    return _bytes(gemm, x) * (waves if band_bytes > room else 1) + _bytes(gemm, y) * bands


def _tile_end_us(gemm: KernelTemplate) -> float:
    """From a tile's last multiply to the next tile's first."""
    s, w = gemm.schedule, gemm.workload
    outputs = min(s.block_m * gemm.fill, gemm.a.extent) * min(s.block_n, w.b_columns) * w.n / w.b_columns
    bytes_per_cycle = {
        "tma": TMA_STORE_BYTES_PER_CYCLE,
        "staged": min(STAGED_BYTES_PER_CYCLE, STAGED_STORES_PER_CYCLE * s.d_offset_factor * gemm.out_bytes),
        "direct": TRANSPOSED_BYTES_PER_CYCLE if s.swap else DIRECT_BYTES_PER_CYCLE,
    }[s.store]
    cycles = gemm.handover_cycles + outputs * gemm.out_bytes / bytes_per_cycle / s.split_k
    if w.epilogue or w.activation not in ("none", "relu"):
        cycles += outputs / ACTIVATIONS_PER_CYCLE
    if s.split_k > 1:
        sent = s.block_m * s.block_n * gemm.sum_bytes * (s.split_k - 1) / s.split_k
        cycles += SPLIT_CYCLES + SPLIT_CYCLES_EACH * s.split_k + sent / SPLIT_BYTES_PER_CYCLE
    return cycles / rates.CYCLES_PER_US + MULTICAST_US * (gemm.cluster > s.split_k)
