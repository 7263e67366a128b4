// From a tile's sums to D, by the workload's `Expression`, which `epilogue/cuda.py` writes from its graph.

#pragma once

#include "convert.cuh"
#include "generated_constants.cuh"
#include "generated_expression.cuh"
#include "output_tile.cuh"
#include "tiling.cuh"
#include "types.cuh"

// It is made at a tile's start. An output outside the tile's batch member or group is computed and then dropped.
struct Epilogue : OutputTile {
  const Expression expression;

  DEVICE explicit Epilogue(const OutputTile &tile) : OutputTile(tile), expression(tile) {}
  DEVICE Epilogue(const Call &call, const Tile &tile) : Epilogue(OutputTile::of(call, tile)) {}

  // Without a gate, `up` is not used.
  DEVICE Real output(Accumulator sum, Accumulator up, Coordinate at) const { return expression(*this, sum, up, at); }

  // Writes COUNT neighbours of a row, which start at a multiple of COUNT. With K in slices, `reduce` finishes them.
  template <int COUNT> DEVICE void write(const Accumulator *sums, const Accumulator *ups, Coordinate at) const {
    if constexpr (SLICES > 1) {
      Accumulator *row = partial_sums(at.row);
      UNROLL for (u32 i = 0; i < COUNT; i++) {
        if (holds({at.row, at.column + i})) row[at.column + i] = sums[i];
      }
    } else {
      Vector<Out, COUNT> values;
      UNROLL for (u32 i = 0; i < COUNT; i++) {
        values.at[i] = narrow<Out>(output(sums[i], ups[i], {at.row, at.column + i}));
      }
      store(values, at);
    }
  }
};

// Asks L2 for a tile's bias and scales. A short kernel would otherwise end by waiting for them to come from DRAM.
DEVICE void prefetch_for_epilogue(const Call &call, const Tile &tile) {
  constexpr u32 WIDTH = SWAP ? X::BLOCK : Y::BLOCK;
  constexpr bool INTERLEAVED_BY_PACK = GATE == Gate::halves && GATE_RUN == 1;
  if (threadIdx.x % 128 >= 32) return;
  const u32 index = tile.first_column() + lane_id() * WIDTH / 32;
  const u32 column =
      least(INTERLEAVED_BY_PACK ? index / 2 + lane_id() % 2 * N : within_operand<GATE_RUN>(index), B_COLUMNS - 1);
  Expression::prefetch(OutputTile::of(call, tile), {tile.first_row() + lane_id() * 8, column});
}
