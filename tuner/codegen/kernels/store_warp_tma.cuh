// Takes a warp's sums out by TMA, which writes them while the warp goes on to its next tile. A box is one instruction
// high and CHUNK wide, and each warp has room for STAGED_BOXES of its own.

#pragma once

#include "convert.cuh"
#include "epilogue.cuh"
#include "generated_constants.cuh"
#include "hopper.cuh"
#include "tiling.cuh"
#include "types.cuh"

DEVICE void write_boxes(const auto &core, const TensorMap &map, const Call &call, const Tile &tile, Coordinate warp) {
  constexpr u32 WIDTH = CHUNK * sizeof(Out), ACROSS = WARP_Y / CHUNK, BOXES = WARP_X / Multiply::M * ACROSS;
  const Epilogue epilogue(call, tile);

  UNROLL for (u32 box = 0; box < BOXES; box++) {
    const u32 top = box / ACROSS * Multiply::M, left = box % ACROSS * CHUNK;
    const Coordinate corner{tile.x + warp.row + top, tile.y + warp.column + left};
    const u32 buffer = STAGING_OFFSET + (warp_id() * STAGED_BOXES + box % STAGED_BOXES) * Multiply::M * WIDTH;
    if (box % STAGED_BOXES == 0) wait_until_boxes_are_read(), __syncwarp();

    UNROLL for (u32 column = 0; column < CHUNK; column += Multiply::N) {
      const auto &sums = core.sums[top / Multiply::M][(left + column) / Multiply::N];
      UNROLL for (u32 first = 0; first < Multiply::D_REGISTERS; first += 2) {
        const Coordinate at = Multiply::d_coordinate(threadIdx.x, first);
        Real pair[2];
        UNROLL for (u32 i = 0; i < 2; i++) {
          pair[i] = epilogue.output(sums[first + i], 0, {corner.row + at.row, corner.column + column + at.column + i});
        }
        const u32 place = buffer + swizzled<WIDTH>(at.row, (column + at.column) * sizeof(Out));
        shared_at<Word<2 * sizeof(Out)>>(place) = narrow_all<Out, 2>(pair);
      }
    }
    show_stores_to_async_units();
    __syncwarp();
    if (lane_id() == 0) store_box(map, {corner.column, corner.row, tile.batch}, buffer, cache_policy<STREAM_D>());
  }
}
