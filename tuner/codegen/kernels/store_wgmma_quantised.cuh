// A layer's first GEMM quantises its outputs for the second, where a warp holds 16 rows of a whole scaled block.
// The call's `d` is then the second's A, and its `row_parts` are that A's scales.

#pragma once

#include "convert.cuh"
#include "generated_constants.cuh"
#include "quantisation.cuh"
#include "staged_scales.cuh"
#include "store_wgmma.cuh"
#include "types.cuh"

template <> struct Writer<Store::quantised> {
  static constexpr u32 LINES = 16, LINE_BYTES = 128;
  static constexpr u32 DOWN_SCALE_PITCH = (N / 128 + WINDOW - 1) / WINDOW * WINDOW; // the second GEMM's SCALE_PITCH
  const Call &call;
  const TensorMaps maps;
  const u32 warp, rank;

  static DEVICE void open(u32, u32) {}
  DEVICE void drain() const {}

  DEVICE u32 staged(u32 line, u32 byte) const {
    return STAGING_OFFSET + warp * LINES * LINE_BYTES + swizzled<LINE_BYTES>(line, byte);
  }

  DEVICE void write(const Tile &tile, u32 top, const Accumulators &sums, auto &&multiply) const {
    prefetch_for_epilogue(call, tile);
    multiply();
    const Epilogue epilogue(call, tile);
    const Coordinate corner = corner_in_d(tile.x + top, tile.y);
    const u32 first_row = corner.row + warp % 4 * LINES;
    if (first_row >= epilogue.end_row) return;

    __syncwarp();
    UNROLL for (u32 half = 0; half < 2; half++) {
      const u32 line = half * 8 + lane_id() / 4, row = first_row + line;
      const float scale = stage_line(epilogue, sums, corner, half, line);
      if (lane_id() % 4 == 0 && row < epilogue.end_row)
        call.row_parts[u64(row) * DOWN_SCALE_PITCH + corner.column / 128] = scale;
    }
    __syncwarp();
    UNROLL for (u32 first = 0; first < LINES; first += 4) {
      const u32 line = first + lane_id() / 8, byte = lane_id() % 8 * 16, row = first_row + line;
      char *to = reinterpret_cast<char *>(call.d) + u64(row) * N + corner.column + byte;
      if (row < epilogue.end_row) *reinterpret_cast<Word<16> *>(to) = shared_at<Word<16>>(staged(line, byte));
    }
  }

  // A quad holds a line. Its outputs are rounded to D's type first, as they would be on their way through memory.
  DEVICE float stage_line(const Epilogue &epilogue, const Accumulators &sums, Coordinate corner, u32 half,
                          u32 line) const {
    auto output = [&](u32 i) { return epilogue.output(sums[0][i], ups_of(sums, 0)[i], coordinate_of(corner, 0, i)); };
    Word<4> pairs[LINE_BYTES / 8];
    u32 largest = 0;
    UNROLL for (u32 f = 0; f < LINE_BYTES / 8; f++) {
      pairs[f] = {narrow_pair<Out>(output(4 * f + 2 * half), output(4 * f + 2 * half + 1))};
      asm("max.u16x2 %0, %0, %1;" : "+r"(largest) : "r"(pairs[f].at[0] & 0x7fff7fff));
    }
    const Divider divider{scale_for(largest_among<4>(max(largest >> 16, largest & 0xffff)))};
    UNROLL for (u32 f = 0; f < LINE_BYTES / 8; f++) {
      const float low = widen_element<Out>(pairs[f], 0), high = widen_element<Out>(pairs[f], 1);
      shared_at<u16>(staged(line, 8 * f + lane_id() % 4 * 2)) =
          quantised(divider.quotient(low), divider.quotient(high));
    }
    return divider.scale;
  }
};
