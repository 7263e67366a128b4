// The core for mma and mma.sp. Each register of a fragment is an 8 x 16-byte matrix, which ldmatrix can fetch.

#pragma once

#include "convert.cuh"
#include "generated_constants.cuh"
#include "packed.cuh"
#include "panels.cuh"
#include "types.cuh"
#include "w4a8.cuh"
#include "widen.cuh"

template <class Op, class X> struct MmaCore {
  static constexpr u32 HEIGHT = Op::M, SLICE_K = Op::K, ALONG_X = WARP_X / Op::M, ALONG_Y = WARP_Y / Op::N;

  // When a loop's last f64 mma feeds its first, ptxas 13.0 puts no wait and too few cycles between them, and sums go
  // wrong once blocks share a multiprocessor. So a warp with one fragment adds each product itself, as exact FP8 does.
  static constexpr bool ADDS_SEPARATELY = PROMOTE || (X::BITS == 64 && ALONG_X * ALONG_Y == 1);

  struct Fragments {
    typename Op::Input x[ALONG_X * Op::A_REGISTERS], y[ALONG_Y * Op::B_REGISTERS];
    u32 metadata[ALONG_X]; // of sparse values, or W4A8's scales
  };
  typename Op::Accumulator sums[ALONG_X][ALONG_Y][Op::D_REGISTERS];

  DEVICE MmaCore() {
    UNROLL for (auto &row : sums) { UNROLL for (auto &fragment : row) Fill::run(fragment, 0); }
  }

  // Loads all of a warp's fragments of one operand: ROWS by REGISTERS matrices each, from row `top` and depth `k`.
  template <class Operand, class Load, u32 ROWS, u32 REGISTERS, class Input, u32 COUNT>
  static DEVICE void load(Input (&to)[COUNT], u32 tile, u32 top, u32 k) {
    auto row_of = [](u32 index) { return index / REGISTERS * ROWS + index % (ROWS / 8) * 8; };
    auto chunk_of = [](u32 index) { return index % REGISTERS / (ROWS / 8); };

    if constexpr (Operand::BITS == 64) { // too wide for ldmatrix
      UNROLL for (u32 i = 0; i < COUNT; i++) {
        const u32 depth = k + chunk_of(i) * 4 + lane_id() % 4;
        to[i] = shared_at<Input>(tile + in_tile<Operand>(top + row_of(i) + lane_id() / 4, depth * 8));
      }
    } else {
      const u32 matrix = lane_id() / 8 % Load::COUNT, line = lane_id() % 8;
      UNROLL for (u32 i = 0; i < COUNT; i += Load::COUNT) {
        const u32 row = top + row_of(matrix) + row_of(i), chunk = chunk_of(matrix) + chunk_of(i);
        u32 at;
        if constexpr (Operand::PACKING == Packing::sparse) {
          const u32 byte = k % Operand::UNIT_K * Operand::BITS / 16 + chunk * 16;
          at = unit_in_stage<Operand>(top, k) +
               SparseUnit<Operand::BITS>::value(top % UNIT_ROWS + row - top + line, byte);
        } else if constexpr (TMA_PRODUCER && Operand::K_MAJOR) { // the same places as below, with fewer instructions
          at = moved(in_tile<Operand>(top + row_of(matrix) + line, chunk_of(matrix) * 16),
                     in_tile<Operand>(row_of(i), k * Operand::BITS / 8 + chunk_of(i) * 16));
        } else if constexpr (TMA_PRODUCER) {
          at = moved(in_tile<Operand>(chunk_of(matrix) * 8 + line, (top + row_of(matrix)) * 2),
                     in_tile<Operand>(k + chunk_of(i) * 8, row_of(i) * 2));
        } else if constexpr (Operand::K_MAJOR) {
          at = in_tile<Operand>(row + line, k * Operand::BITS / 8 + chunk * 16);
        } else {
          at = in_tile<Operand>(k + chunk * 8 + line, row * 2);
        }
        Load::run(to + i, shared_address(tile + at));
      }
      UNROLL for (u32 i = 0; i < COUNT * TF32; i++) to[i] = round_to_tf32(to[i]);
    }
  }

  DEVICE void fetch(Fragments &to, u32 x_tile, u32 y_tile, Coordinate warp, u32 k) const {
    if constexpr (X::PACKING != Packing::none) {
      const u32 unit = x_tile + unit_in_stage<X>(warp.row, k), inside = k % X::UNIT_K;
      UNROLL for (u32 i = 0; i < ALONG_X; i++) {
        const u32 strip = warp.row % UNIT_ROWS / 16 + i;
        if constexpr (X::PACKING == Packing::sparse) {
          constexpr u32 PER_CELL = X::BITS == 4 ? 2 : 1;
          to.metadata[i] = SparseUnit<X::BITS>::template metadata<Op::K / PER_CELL>(unit, strip, inside / PER_CELL);
        } else if constexpr (W4A8) {
          const W4a8Weights<typename X::Format, 1> weights(unit, strip, inside / Op::K);
          weights.widen(to.x + i * 4, 0);
          to.metadata[i] = weights.scales;
        } else {
          auto *fragment = reinterpret_cast<u32(*)[4]>(to.x + i * 4);
          QuantisedUnit<typename X::Format>::template dequantise<1>(fragment, unit, strip, inside / 16);
        }
      }
    }
    if constexpr (X::WIDENED) {
      UNROLL for (u32 i = 0; i < ALONG_X; i++) fetch_fp8<X>(to.x + i * 4, x_tile, warp.row + i * 16, k);
    } else if constexpr (X::PACKING != Packing::quantised) {
      load<X, LoadX, Op::M, Op::A_REGISTERS>(to.x, x_tile, warp.row, k);
    }
    load<Y, LoadY, Op::N, Op::B_REGISTERS>(to.y, y_tile, warp.column, k);
  }

  DEVICE void multiply(const Fragments &from, const auto &scales) {
    UNROLL for (u32 i = 0; i < ALONG_X; i++) {
      UNROLL for (u32 turn = 0; turn < ALONG_Y; turn++) {
        const u32 j = i % 2 ? ALONG_Y - 1 - turn : turn; // back and forth, so that one operand always repeats
        typename Op::Accumulator part[Op::D_REGISTERS] = {}, *into = ADDS_SEPARATELY ? part : sums[i][j];
        const auto *x = from.x + i * Op::A_REGISTERS, *y = from.y + j * Op::B_REGISTERS;
        if constexpr (X::PACKING == Packing::sparse)
          Op::run(into, x, y, from.metadata[i]);
        else
          Op::run(into, x, y);
        UNROLL for (u32 e = 0; e < Op::D_REGISTERS * ADDS_SEPARATELY; e++) {
          if constexpr (W4A8)
            sums[i][j][e] += part[e] * scale_of_sum(from.metadata[i], e);
          else
            sums[i][j][e] += scales.scaled(part[e], i, j * 4 + e);
        }
      }
    }
  }

  DEVICE void stage(u32 i, Staged *strip) const {
    UNROLL for (u32 j = 0; j < ALONG_Y; j++) StoreAccumulators::run(sums[i][j], strip + j * Op::N, STRIP_STRIDE);
  }
};

using Core = MmaCore<Multiply, X>;
