// Block scales for the warpgroup kernel. Producers copy them into shared memory beside the ring, so that the groups
// that multiply spend next to no registers or time on them.
//
// A slot has the scales for 128 of K: one for each of a tile's rows of A, and then one for each segment of B, whose
// columns share a scale. There are slots for two turns of the ring, so a copy may be for a step that has no stage yet.

#pragma once

#include "async_copy.cuh"
#include "generated_constants.cuh"
#include "routing.cuh"
#include "tiling.cuh"
#include "tma_loader.cuh"
#include "types.cuh"

constexpr bool BLOCK_SCALED = SCALE == Scale::block;

// The threads that copy them: the group that gathers A, or else each producer warp but TMA's.
constexpr u32 SCALE_COPIERS = !BLOCK_SCALED ? 0 : GATHERS ? 128 : THREADS - CONSUMERS * 128 - 32;

struct ScaleSlot {
  static constexpr u32 ROWS = SCALES_A ? (SWAP ? Y::BLOCK : X::BLOCK) : 0;
  static constexpr u32 SEGMENTS = (SWAP ? X::BLOCK : Y::BLOCK) / SCALE_SEGMENT;
  static constexpr u32 IN_A_STEP = BLOCK_SCALED ? BLOCK_K / 128 : 1;
  const u32 offset;

  DEVICE ScaleSlot(const Ring &ring, u32 block)
      : offset(SCALES_OFFSET + ((ring.phase * STAGES + ring.index) * IN_A_STEP + block) * SCALE_SLOT_BYTES) {}

  DEVICE u32 of_row(u32 row) const { return offset + 4 * row; }
  DEVICE u32 of_segment(u32 segment) const { return offset + 4 * (ROWS + segment); }

  // What multiplies the thread's sum `i`, in the block of 64 rows along X that starts at `top`.
  DEVICE float of_sum(u32 top, u32 i) const {
    const u32 x = top + threadIdx.x / 32 % 4 * 16 + i % 4 / 2 * 8, y = i / 4 * 8;
    const float of_b = shared_at<float>(of_segment((SWAP ? x : y) / SCALE_SEGMENT));
    if constexpr (!SCALES_A) return of_b;
    if constexpr (SWAP) return shared_at<Vector<float, 2>>(of_row(y + lane_id() % 4 * 2)).at[i % 2] * of_b;
    return shared_at<float>(of_row(x + lane_id() / 4)) * of_b;
  }
};

// A row's scales lie along K, so a quad of lanes copies those of several steps at once.
struct ScaleLoader {
  static constexpr u32 K_BLOCKS = (u64(K) + 127) / 128, N_BLOCKS = (u64(B_COLUMNS) + 127) / 128;
  static constexpr u32 STEPS = least(4 / ScaleSlot::IN_A_STEP, STAGES), QUADS = BLOCK_SCALED ? SCALE_COPIERS / 4 : 1;
  static constexpr u32 PASSES = (ScaleSlot::ROWS + QUADS - 1) / QUADS;

  const Call &call;
  const u32 quad = threadIdx.x % (4 * QUADS) / 4;
  u32 tokens[GATHERS && PASSES ? PASSES : 1];

  DEVICE void start(const Tile &tile) {
    UNROLL for (u32 i = 0; GATHERS && i < PASSES; i++) {
      tokens[i] = token_of(call, least(tile.first_row() + quad + i * QUADS, tile.end_row() - 1));
    }
  }

  // Rows past the end keep whatever was there: they reach only outputs that are dropped. Past the end of K the
  // operands are zeros, and any of the row's own scales will do.
  DEVICE void load(const Tile &tile, Ring ring, u32 step) const {
    const u32 done = step - tile.first_step, ahead = lane_id() % 4 / ScaleSlot::IN_A_STEP;
    if (done % STEPS || ahead >= least(STEPS, tile.steps - done)) return;
    ring.skip(ahead);
    const ScaleSlot slot(ring, lane_id() % ScaleSlot::IN_A_STEP);
    const u32 block = least(step * ScaleSlot::IN_A_STEP + lane_id() % 4, K_BLOCKS - 1);

    const u32 rows = least(tile.end_row() - least(tile.first_row(), tile.end_row()), ScaleSlot::ROWS);
    const float *a_scale = call.a_scale + block + (GATHERS ? 0 : u64(tile.first_row() + quad) * K_BLOCKS);
    UNROLL for (u32 i = 0; i < PASSES; i++) {
      const float *from = a_scale + u64(GATHERS ? tokens[i] : i * QUADS) * K_BLOCKS;
      if (quad + i * QUADS < rows) copy_float(slot.of_row(quad + i * QUADS), from);
    }

    const float *b_scale = call.b_scale + u64(tile.batch) * K_BLOCKS * N_BLOCKS;
    UNROLL for (u32 first = 0; first < ScaleSlot::SEGMENTS; first += QUADS) {
      const u32 segment = first + quad,
                column = within_operand<GATE_RUN>(tile.first_column() + segment * SCALE_SEGMENT);
      const u32 across = least(column / 128, N_BLOCKS - 1);
      const float *from = b_scale + (B_SCALES_ALONG_K ? across * K_BLOCKS + block : block * N_BLOCKS + across);
      if (segment < ScaleSlot::SEGMENTS) copy_float(slot.of_segment(segment), from);
    }
  }

  static DEVICE void copy_float(u32 to, const float *from) {
    copy_async_if<4>(to, reinterpret_cast<const char *>(from), true);
  }
};
