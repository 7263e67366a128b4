// Where block scales lie in global memory: one for each row of A, or each 128 columns of B, and each 128 of K.

#pragma once

#include "generated_constants.cuh"
#include "tiling.cuh"
#include "types.cuh"

constexpr bool BLOCK_SCALED = SCALE == Scale::block;
constexpr u32 K_BLOCKS = (u64(K) + 127) / 128, N_BLOCKS = (u64(B_COLUMNS) + 127) / 128;
constexpr u32 B_SCALE_STEP = B_SCALES_ALONG_K ? 1 : N_BLOCKS; // from one block of K to the next

// The first for a column of B, which is numbered as in a tile. One past the end gets the last's.
DEVICE const float *scales_of_b(const Call &call, const Tile &tile, u32 column) {
  const u32 across = least(within_operand<GATE_RUN>(column) / 128, N_BLOCKS - 1);
  return call.b_scale + u64(tile.batch) * K_BLOCKS * N_BLOCKS + across * (B_SCALES_ALONG_K ? K_BLOCKS : 1);
}
