// The core for wmma, whose fragments are opaque: only its own loads and stores know where the elements go.

#pragma once

#include "convert.cuh"
#include "generated_constants.cuh"
#include "panels.cuh"
#include "types.cuh"

struct Core {
  static constexpr u32 HEIGHT = Multiply::M, SLICE_K = Multiply::K;
  static constexpr u32 ALONG_X = WARP_X / Multiply::M, ALONG_Y = WARP_Y / Multiply::N;

  struct Fragments {
    u32 x[ALONG_X][Multiply::A_REGISTERS], y[ALONG_Y][Multiply::B_REGISTERS];
  };
  Multiply::Accumulator sums[ALONG_X][ALONG_Y][Multiply::D_REGISTERS];

  DEVICE Core() {
    UNROLL for (auto &row : sums) { UNROLL for (auto &fragment : row) Fill::run(fragment, 0); }
  }

  template <class Operand, class Load, u32 REGISTERS>
  static DEVICE void load(u32 (&to)[REGISTERS], u32 tile, u32 row, u32 k) {
    const u32 at = Operand::K_MAJOR ? in_tile<Operand>(row, k * Operand::BITS / 8) : in_tile<Operand>(k, row * 2);
    Load::run(to, shared_address(tile + at), Operand::LINE_STRIDE * 8 / Operand::BITS);
    UNROLL for (u32 i = 0; i < REGISTERS * TF32; i++) to[i] = round_to_tf32(to[i]);
  }

  DEVICE void fetch(Fragments &to, u32 x_tile, u32 y_tile, Coordinate warp, u32 k) const {
    UNROLL for (u32 i = 0; i < ALONG_X; i++) load<X, LoadX>(to.x[i], x_tile, warp.row + i * Multiply::M, k);
    UNROLL for (u32 j = 0; j < ALONG_Y; j++) load<Y, LoadY>(to.y[j], y_tile, warp.column + j * Multiply::N, k);
  }

  DEVICE void multiply(const Fragments &from, const auto &) {
    UNROLL for (u32 i = 0; i < ALONG_X; i++) {
      UNROLL for (u32 j = 0; j < ALONG_Y; j++) Multiply::run(sums[i][j], from.x[i], from.y[j]);
    }
  }

  DEVICE void stage(u32 i, Staged *strip) const {
    UNROLL for (u32 j = 0; j < ALONG_Y; j++) {
      StoreAccumulators::run(sums[i][j], __cvta_generic_to_shared(strip + j * Multiply::N), STRIP_STRIDE);
    }
  }
};
