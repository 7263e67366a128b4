// Brings each row of A from its token, which TMA cannot. A warpgroup copies 16 rows at a time, in TMA's own swizzle.

#pragma once

#include "async_copy.cuh"
#include "generated_constants.cuh"
#include "hopper.cuh"
#include "routing.cuh"
#include "types.cuh"

template <class Operand> struct GatherLoader {
  static constexpr u32 PASSES = (Operand::BLOCK + 15) / 16, PANELS = BLOCK_K * Operand::BITS / 1024;
  static constexpr u32 K_BYTES = K * Operand::BITS / 8;

  const Call &call;
  const Source &source;
  const u32 line = threadIdx.x % 128 / 8, byte = threadIdx.x % 8 * 16;
  u32 rows, tokens[PASSES];

  DEVICE void start(u32 first, u32 end) {
    rows = least(end - first, Operand::BLOCK);
    UNROLL for (u32 i = 0; i < PASSES; i++) tokens[i] = token_of(call, first + least(line + 16 * i, rows - 1));
  }

  DEVICE u32 tile_bytes() const { return 0; } // its threads arrive, and announce no bytes

  // Rows past the group's end keep whatever was there: they reach only outputs that are dropped.
  DEVICE void load(u32 tile, Barrier, u32 step, u32, bool) const {
    UNROLL for (u32 panel = 0; panel < PANELS; panel++) {
      const u32 from = (step * PANELS + panel) * 128 + byte, to = tile + panel * Operand::LINES * 128;
      const u32 bytes = K % BLOCK_K ? least(K_BYTES - least(from, K_BYTES), 16u) : 16;
      UNROLL for (u32 i = 0; i < PASSES; i++) {
        const char *row = source.data + tokens[i] * Operand::PITCH;
        if (line + 16 * i < rows) copy_async<16>(to + swizzled<128>(line + 16 * i, byte), row + from, bytes);
      }
    }
  }
};
