// Block scales for mma: one for each 128 of K, which multiplies a partial sum as it joins the total.
//
// A warp holds those of its own rows and columns, four blocks of K to a quad of lanes, and loads the next four while it
// uses these. Its part of the tile is STRIPS_X strips of 16 by WIDTH_Y.

#pragma once

#include "generated_constants.cuh"
#include "routing.cuh"
#include "scale_blocks.cuh"
#include "tiling.cuh"
#include "types.cuh"

template <u32 STRIPS_X, u32 WIDTH_Y> struct BlockScales {
  // A register for each eight rows of A, and a last one whose quads are B's segments: columns that share a scale.
  static constexpr u32 EIGHTS = BLOCK_SCALED && SCALES_A ? (SWAP ? WIDTH_Y : STRIPS_X * 16) / 8 : 0;
  static constexpr u32 SEGMENTS = BLOCK_SCALED ? (SWAP ? STRIPS_X * 16 : WIDTH_Y) / SCALE_SEGMENT : 1;

  const float *from[EIGHTS + 1];
  float held[EIGHTS + 1], coming[EIGHTS + 1];
  float a[EIGHTS * (SWAP ? 2 : 1) + 1], b[SEGMENTS]; // this thread's, for the present block
  u32 block;

  DEVICE BlockScales(const Call &call, const Tile &tile, u32 x, u32 y) : block(tile.first_step * (BLOCK_K / 128)) {
    if (BLOCK_SCALED) locate(call, tile, x, y);
  }

  DEVICE void locate(const Call &call, const Tile &tile, u32 x, u32 y) {
    auto along = [&](bool is_x, u32 i) { return (is_x ? x : y) + i; };
    UNROLL for (u32 i = 0; i < EIGHTS; i++) {
      const u32 row = least(along(!SWAP, i * 8 + lane_id() / 4), tile.end_row() - 1);
      from[i] = call.a_scale + u64(GATHERS ? token_of(call, row) : row) * SCALE_PITCH;
    }
    from[EIGHTS] = scales_of_b(call, tile, along(SWAP, lane_id() / 4 % SEGMENTS * SCALE_SEGMENT));
    load_four();
  }

  // Past the end of K the operands are zeros, and any of the row's own scales will do.
  DEVICE void load_four() {
    const u32 mine = least(block + lane_id() % 4, K_BLOCKS - 1);
    UNROLL for (u32 i = 0; i < EIGHTS; i++) coming[i] = from[i][mine];
    coming[EIGHTS] = from[EIGHTS][mine * B_SCALE_STEP];
    block += 4;
  }

  DEVICE void next_four() {
    UNROLL for (u32 i = 0; i < EIGHTS + BLOCK_SCALED; i++) held[i] = coming[i];
    if (BLOCK_SCALED) load_four();
  }

  // Moves on to one of the four.
  DEVICE void take(u32 turn) {
    UNROLL for (u32 i = 0; i < EIGHTS * (SWAP ? 2 : 1); i++) {
      const u32 row = SWAP ? lane_id() % 4 * 2 + i % 2 : lane_id() / 4;
      a[i] = __shfl_sync(~0u, held[SWAP ? i / 2 : i], row * 4 + turn);
    }
    UNROLL for (u32 i = 0; i < SEGMENTS * BLOCK_SCALED; i++) b[i] = __shfl_sync(~0u, held[EIGHTS], i * 4 + turn);
  }

  // For the thread's sum `i` of a strip, in the order of mma.
  template <class T> DEVICE T scaled(T part, u32 strip, u32 i) const {
    if constexpr (BLOCK_SCALED) {
      const u32 x = strip * 16 + i % 4 / 2 * 8, y = i / 4 * 8;
      const float of_a = !SCALES_A ? 1 : a[SWAP ? y / 4 + i % 2 : x / 8];
      return part * (of_a * b[(SWAP ? x : y) / SCALE_SEGMENT]);
    }
    return part;
  }
};
