// From the warps' sums to an epilogue that goes by rows. The whole tile is laid over the ring, and the block is the
// crew.

#pragma once

#include "convert.cuh"
#include "generated_constants.cuh"
#include "generated_core.cuh"
#include "output_tile.cuh"
#include "row_epilogue.cuh"
#include "tiling.cuh"
#include "types.cuh"

struct StagedTile {
  const u32 first_row, end_row;

  static DEVICE u32 rows_in(u32 lines) { return lines; }
  DEVICE u32 row(u32 line) const { return first_row + line; }

  DEVICE void read(u32 line, u32 further, u32 along, bool up, Accumulator *run) const {
    constexpr u32 RUN = GATED ? GATE_RUN : 1;
    FOR_RUN(i) {
      const u32 column = GATED ? (along + i) / RUN * 2 * RUN + (along + i) % RUN + up * RUN : along + i;
      const u32 x = SWAP ? column : line + further, y = SWAP ? line + further : column;
      run[i] = widen((&shared_at<Staged>(0))[(y / WARP_Y * X::BLOCK + x) * STRIP_STRIDE + y % WARP_Y]);
    }
  }
};

DEVICE void prefetch_for_epilogue(const Call &call, const Tile &tile) {
  RowEpilogue<StagedTile>::prefetch(OutputTile::of(call, tile), {tile.first_row(), tile.end_row()});
}

DEVICE void write_sums(const Core &core, const Call &call, const Tile &tile, Coordinate) {
  RowEpilogue<StagedTile> epilogue(OutputTile::of(call, tile), {tile.first_row(), tile.end_row()});
  UNROLL for (u32 i = 0; i < Core::ALONG_X; i++) {
    core.stage(i, &shared_at<Staged>(0) + (warp_id() * WARP_X + i * Core::HEIGHT) * STRIP_STRIDE);
  }
  __syncthreads();
  epilogue.finish([](u32) {});
}
