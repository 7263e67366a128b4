// Takes a warp's sums out through shared memory, a strip at a time, so that lanes write neighbours in D.

#pragma once

#include "convert.cuh"
#include "epilogue.cuh"
#include "generated_constants.cuh"
#include "generated_core.cuh"
#include "output_tile.cuh"
#include "tiling.cuh"
#include "types.cuh"

DEVICE void write_sums(const Core &core, const Call &call, const Tile &tile, Coordinate warp) {
  const Epilogue epilogue(call, tile);
  Staged *strip = &shared_at<Staged>(STAGING_OFFSET) + warp_id() * Core::HEIGHT * STRIP_STRIDE;
  constexpr u32 LINES = SWAP ? WARP_Y : Core::HEIGHT, LENGTH = (SWAP ? Core::HEIGHT : WARP_Y) / (GATED ? 2 : 1);
  constexpr u32 RUN = least(D_RUN, LENGTH);
  auto sum_at = [&](u32 line, u32 along) -> Accumulator {
    return widen(strip[SWAP ? along * STRIP_STRIDE + line : line * STRIP_STRIDE + along]);
  };

  UNROLL for (u32 i = 0; i < Core::ALONG_X; i++) {
    const Coordinate corner = corner_in_d(tile.x + warp.row + i * Core::HEIGHT, tile.y + warp.column);
    core.stage(i, strip);
    __syncwarp();
    ROLLED for (u32 index = lane_id() * RUN; index < LINES * LENGTH; index += 32 * RUN) {
      const u32 line = index / LENGTH, along = index % LENGTH;
      Accumulator sums[RUN], ups[RUN];
      UNROLL for (u32 e = 0; e < RUN; e++) {
        const u32 at = (along + e) * (GATE_RUN == 1 ? 2 : 1);
        sums[e] = sum_at(line, at), ups[e] = sum_at(line, at + GATE_RUN);
      }
      epilogue.write<RUN>(sums, ups, {corner.row + line, corner.column + along});
    }
    __syncwarp();
  }
}
