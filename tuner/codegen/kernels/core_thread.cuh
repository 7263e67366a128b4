// The core for dp4a and fma: each thread multiplies 16 bytes of K at a time, for rows spread over the warp's tile.

#pragma once

#include "generated_constants.cuh"
#include "panels.cuh"
#include "types.cuh"

struct Core {
  using Inputs = Vector<Multiply::Input, 16 / sizeof(Multiply::Input)>;
  static constexpr u32 HEIGHT = 4, SLICE_K = 128 / X::BITS, ALONG_X = WARP_X / HEIGHT, ALONG_Y = WARP_Y / 8;

  struct Fragments {
    Inputs x[ALONG_X], y[ALONG_Y];
  };
  Multiply::Accumulator sums[ALONG_X][ALONG_Y] = {};

  // Lanes that differ in bit 0 share rows of X, and in bit 1 rows of Y: shared memory serves such a pair at once.
  const u32 row = lane_id() / 2 % 2 + lane_id() / 16 * 2, column = lane_id() % 2 + lane_id() / 4 % 4 * 2;

  DEVICE void fetch(Fragments &to, u32 x_tile, u32 y_tile, Coordinate warp, u32 k) const {
    UNROLL for (u32 i = 0; i < ALONG_X; i++) {
      to.x[i] = shared_at<Inputs>(x_tile + in_tile<X>(warp.row + i * HEIGHT + row, k * X::BITS / 8));
    }
    UNROLL for (u32 j = 0; j < ALONG_Y; j++) {
      to.y[j] = shared_at<Inputs>(y_tile + in_tile<Y>(warp.column + j * 8 + column, k * Y::BITS / 8));
    }
  }

  DEVICE void multiply(const Fragments &from, const auto &) {
    UNROLL for (u32 k = 0; k < SLICE_K / Multiply::K; k++) {
      UNROLL for (u32 i = 0; i < ALONG_X; i++) {
        UNROLL for (u32 j = 0; j < ALONG_Y; j++) Multiply::run(&sums[i][j], &from.x[i].at[k], &from.y[j].at[k]);
      }
    }
  }

  DEVICE void stage(u32 i, Staged *strip) const {
    UNROLL for (u32 j = 0; j < ALONG_Y; j++) strip[row * STRIP_STRIDE + j * 8 + column] = sums[i][j];
  }
};
