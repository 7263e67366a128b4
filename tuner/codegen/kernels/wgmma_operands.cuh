// What a warpgroup's main loops share: its sums, and how its instructions reach their operands.

#pragma once

#include "generated_constants.cuh"
#include "hopper.cuh"
#include "packed.cuh"
#include "tiling.cuh"
#include "types.cuh"
#include "widen.cuh"

// Its part of a tile is so many instructions high and wide.
constexpr u32 ROWS = WARP_X / 64, COLUMNS = WARP_Y / Multiply::N;
using Accumulators = Multiply::Accumulator[ROWS][WARP_Y / 2];
constexpr bool FROM_REGISTERS = X::WIDENED || X::PACKING == Packing::quantised;

// Where a thread's sum lies in its block of 64 rows.
DEVICE Coordinate coordinate_of_sum(u32 i) {
  const Coordinate at = Multiply::d_coordinate(threadIdx.x, i % Multiply::D_REGISTERS);
  return {at.row, at.column + i / Multiply::D_REGISTERS * Multiply::N};
}

DEVICE void clear(Accumulators &sums) {
  UNROLL for (auto &block : sums) { UNROLL for (auto &sum : block) sum = 0; }
}

// A main loop's place: the group's first row in the tile, its block's rank in the cluster, and its first slot of
// scales.
struct Loop {
  u32 steps, top, rank, first_slot;
};

// Where ptxas can do away with a main loop, it sees that all sums start from zero. It then takes `0 + part` for the
// same value in every batch, and drops the earlier batch. So a short loop's length is hidden behind the grid's height
// of 1.
DEVICE u32 hidden_if_few(u32 steps) {
  return PROMOTE && K_STEPS < 2 * UNROLLED_STEPS * SLICES * SPLIT ? steps * gridDim.y : steps;
}

// The descriptor of an operand's tile, and what to add to it to reach `row` and `k`.
template <class Operand> DEVICE u64 describe_tile(u32 tile, u32 top) {
  if constexpr (Operand::PACKING == Packing::sparse)
    return describe<64>(tile + unit_in_stage<Operand>(top, 0));
  else if constexpr (Operand::K_MAJOR)
    return describe<128>(tile + top * 128);
  else
    return describe<128, BLOCK_K * 128>(tile + top * BLOCK_K * 2);
}

template <class Operand> DEVICE u32 descriptor_step(u32 row, u32 k) {
  const u32 byte = k * Operand::BITS / 8;
  if constexpr (Operand::PACKING == Packing::sparse)
    return (unit_in_stage<Operand>(row, k) + byte % 128 / 2) / 16;
  else if constexpr (Operand::K_MAJOR)
    return ((byte / 128 * Operand::LINES + row) * 128 + byte % 128) / 16;
  else
    return (row * BLOCK_K * 2 + k * 128) / 16;
}

template <class Operand> DEVICE u64 moved(u64 descriptor, u32 row, u32 k) {
  return with_address(descriptor, u32(descriptor) + descriptor_step<Operand>(row, k));
}

// Those of a stage's two tiles, from row `top` of X.
struct Descriptors {
  u64 x, y;

  static DEVICE Descriptors of(u32 stage, u32 top) {
    return {describe_tile<X>(stage, top), describe_tile<Y>(stage + Y_OFFSET, 0)};
  }

  // Without the shuffles, the compiler works them out anew in every step, and the tensor cores wait for that.
  DEVICE Descriptors kept() const {
    return {with_address(x, __shfl_sync(~0u, u32(x), 0)), with_address(y, __shfl_sync(~0u, u32(y), 0))};
  }
  DEVICE Descriptors in_stage(u32 stage) const {
    return {with_address(x, u32(x) + stage / 16), with_address(y, u32(y) + stage / 16)};
  }
};

// What threads give a batch of instructions from their own registers: fragments of weights, or sparse metadata.
template <u32 COUNT, u32 SLICES> struct Fed {
  u32 fragments[COUNT][SLICES][4], metadata[COUNT][SLICES];

  template <class Op, class X> DEVICE void fetch(u32 stage, u32 top, u32 first_k) {
    const u32 strip = threadIdx.x / 32 % STRIPS;
    UNROLL for (u32 r = 0; r < COUNT; r++) {
      UNROLL for (u32 s = 0; s < SLICES; s++) {
        const u32 row = top + r * 64, k = first_k + s * Op::K;
        if constexpr (X::WIDENED) {
          fetch_fp8<X>(fragments[r][s], stage, row + strip * 16, k);
        } else if constexpr (X::PACKING == Packing::sparse) {
          const u32 unit = stage + unit_in_stage<X>(row, k);
          metadata[r][s] = SparseUnit<X::BITS>::template metadata<Op::K>(unit, strip, k % X::UNIT_K);
        } else if constexpr (X::PACKING == Packing::quantised) {
          using Unit = QuantisedUnit<typename X::Format>;
          if (s % 4 == 0)
            Unit::template dequantise<4>(fragments[r] + s, stage + unit_in_stage<X>(row, k), strip, k % X::UNIT_K / 16);
        }
      }
    }
    if constexpr (X::PACKING == Packing::sparse) pin(metadata);
    if constexpr (FROM_REGISTERS) pin(fragments);
  }
};

// Issues the instructions for DEPTH of K from `first_k`, for COUNT row blocks from `top`.
template <class Op, class X, u32 DEPTH, u32 COUNT>
DEVICE void issue(auto *sums, u32 stage, Descriptors tiles, u32 top, u32 first_k, bool add) {
  constexpr u32 SLICES_HERE = DEPTH / Op::K;
  Fed<COUNT, SLICES_HERE> fed;
  fed.template fetch<Op, X>(stage, top, first_k);

  wgmma_fence();
  UNROLL for (u32 s = 0; s < SLICES_HERE; s++) {
    UNROLL for (u32 r = 0; r < COUNT; r++) {
      const u32 k = first_k + s * Op::K;
      const u64 x = moved<X>(tiles.x, r * 64, k), y = moved<Y>(tiles.y, 0, k);
      if constexpr (FROM_REGISTERS)
        Op::run(sums[r], fed.fragments[r][s], y, add || s);
      else if constexpr (X::PACKING == Packing::sparse)
        Op::run(sums[r], x, y, add || s, fed.metadata[r][s]);
      else
        Op::run(sums[r], x, y, add || s);
    }
  }
  wgmma_commit();
}
