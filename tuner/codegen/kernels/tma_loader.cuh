// A ring of stages with barriers, and the thread that fills it by TMA.

#pragma once

#include "generated_constants.cuh"
#include "hopper.cuh"
#include "packed.cuh"
#include "projections.cuh"
#include "tiling.cuh"
#include "types.cuh"

constexpr u32 SHARERS = CLUSTER_X * CLUSTER_Y, CLUSTER = SHARERS * SPLIT;

struct Ring {
  u32 index = 0, phase = 0;

  DEVICE u32 stage() const { return index * STAGE_BYTES; }
  DEVICE Barrier full() const { return {BARRIERS_OFFSET + 8 * index}; }
  DEVICE Barrier empty() const { return {BARRIERS_OFFSET + 8 * (STAGES + index)}; }

  DEVICE void wait_until_full(bool seen_full = false) const {
    if (!seen_full) full().wait(phase);
    if (GATHERS) show_stores_to_async_units();
  }
  DEVICE bool next_is_full() const {
    Ring next = *this;
    next.advance();
    return next.full().passed(next.phase);
  }

  DEVICE void advance() {
    if (++index == STAGES) index = 0, phase ^= 1;
  }
  DEVICE void skip(u32 steps) {
    phase ^= (index + steps) / STAGES % 2;
    index = (index + steps) % STAGES;
  }

  // Each consumer warp tells every block that multicasts with its own.
  DEVICE void release(u32 rank) const {
    if constexpr (SHARERS > 1) {
      if (lane_id() < SHARERS) empty().arrive_at(rank / SHARERS * SHARERS + lane_id());
    } else {
      if (lane_id() == 0) empty().arrive();
    }
  }
};

// An operand's map, or that of each projection.
struct TensorMaps {
  const TensorMap *first, *second = nullptr, *third = nullptr;

  DEVICE const TensorMap &of(Projection own) const { return *own.pick(first, second, third); }

  template <bool SEPARATE> DEVICE void prefetch() const {
    prefetch_map(*first);
    if (SEPARATE) prefetch_map(*second);
    if (SEPARATE && Projections::COUNT > 2) prefetch_map(*third);
  }
};

// A dense tile is panels of LINES by 128 bytes. COPIES blocks need it, RANK_STRIDE apart; each loads a part for all.
// A part is several boxes if it spans a gate's runs or projections, or to leave out those past a ragged tile's end.
template <class Operand, u32 COPIES, u32 RANK_STRIDE> struct TmaLoader {
  static constexpr bool DENSE = Operand::PACKING == Packing::none;
  static constexpr u32 PIECES = DENSE ? Operand::TILE_BYTES / (Operand::LINES * 128) : Operand::BLOCK / UNIT_ROWS;
  static constexpr u32 PART_BYTES = Operand::TILE_BYTES / PIECES / COPIES, PART_LINES = PART_BYTES / 128;
  static constexpr u32 BOX_LINES = PART_LINES / Operand::BOXES;

  const TensorMaps maps;
  const Source &source;
  const u32 extent, part;
  const u64 policy = cache_policy<Operand::STREAMED>();
  u16 ranks = 0;
  u32 first, boxes;

  DEVICE TmaLoader(TensorMaps maps, const Source &source, u32 extent, u32 rank)
      : maps(maps), source(source), extent(extent), part(rank / RANK_STRIDE % COPIES) {
    UNROLL for (u32 i = 0; i < COPIES; i++) ranks |= 1 << rank + (i - part) * RANK_STRIDE;
  }

  DEVICE void start(u32 first_row, u32 end) {
    first = first_row;
    boxes = Operand::TRIMMED ? least(ceil_div(end - least(first, end), BOX_LINES), Operand::BOXES) : Operand::BOXES;
  }

  // TMA is slow to fill rows past the end, so the box of a short matrix stops with it. Whatever shared memory holds
  // below it reaches only outputs that are dropped.
  DEVICE u32 tile_bytes() const {
    return DENSE && Operand::K_MAJOR ? least(extent, BOX_LINES) * 128 * boxes * COPIES * PIECES : Operand::TILE_BYTES;
  }

  DEVICE void load(u32 tile, Barrier full, u32 step, u32 batch, bool leader) const {
    if (!leader) return;
    UNROLL for (u32 piece = 0; piece < PIECES; piece++) {
      const u32 to = tile + (piece * COPIES + part) * PART_BYTES;
      if constexpr (DENSE) {
        UNROLL for (u32 box = 0; box < Operand::BOXES && box < boxes; box++) {
          const u32 across = piece * (1024 / Operand::BITS), down = part * PART_LINES + box * BOX_LINES;
          const u32 k = step * BLOCK_K + (Operand::K_MAJOR ? across : down);
          const u32 among_all = within_operand<Operand::GATE_RUN>(first + (Operand::K_MAJOR ? down : across));
          const Projection own = Projection::holding(Operand::SEPARATE ? among_all : 0);
          const u32 row = among_all - own.start;
          const Corner at{Operand::K_MAJOR ? k : row, Operand::K_MAJOR ? row : k, Operand::BATCHED ? batch : 0};
          load_box<(COPIES > 1)>(maps.of(own), at, to + box * BOX_LINES * 128, full, ranks, policy);
        }
      } else {
        const char *units = packed_units<Operand>(source, batch, first + piece * UNIT_ROWS, extent, step);
        load_bytes<(COPIES > 1)>(units + part * PART_BYTES, PART_BYTES, to, full, ranks, policy);
      }
    }
  }
};
