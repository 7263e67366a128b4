// Block scales for the warpgroup kernel. Producers bring them into shared memory beside the ring, so that the groups
// that multiply spend next to no registers or time on them.
//
// A slot has the scales for 128 of K: one for each of a tile's rows of A, and then one for each segment of B, whose
// columns share a scale. A row's scales lie along K, so a window of four slots is filled at once. It arrives with the
// stage of its first step.

#pragma once

#include "async_copy.cuh"
#include "generated_constants.cuh"
#include "hopper.cuh"
#include "routing.cuh"
#include "scale_blocks.cuh"
#include "tiling.cuh"
#include "types.cuh"

constexpr u32 WINDOW = 4, SLOTS = WINDOW * Scales::WINDOWS;
static_assert(Scales::OFFSET % 128 == 0 && Scales::WINDOW_BYTES % 128 == 0); // for TMA
constexpr u32 SLOTS_IN_A_STEP = BLOCK_SCALED ? BLOCK_K / 128 : 1;

// Gives out the slots to a block's tiles. Each tile starts a new window, and each window holds the same four blocks of
// K for every tile, so a part of a divided K may begin inside one.
struct ScaleRing {
  u32 window = 0;

  DEVICE u32 first_slot(const Tile &tile) {
    const u32 first = window * WINDOW + tile.first_step * SLOTS_IN_A_STEP % WINDOW;
    window = ceil_div(first + tile.steps * SLOTS_IN_A_STEP, WINDOW) % Scales::WINDOWS;
    return first;
  }
};

// Swapped, a thread needs the scales of neighbouring rows, so each slot lies by itself. Otherwise a window's slots are
// interleaved, as TMA writes them.
struct ScaleSlot {
  static constexpr u32 ROWS = SCALES_A ? (SWAP ? Y::BLOCK : X::BLOCK) : 0;
  static constexpr u32 SEGMENTS = (SWAP ? X::BLOCK : Y::BLOCK) / SCALE_SEGMENT;
  static constexpr u32 STRIDE = SWAP ? 1 : WINDOW; // from one row's scale to the next row's
  const u32 offset;

  DEVICE ScaleSlot(u32 window, u32 inside)
      : offset(Scales::OFFSET + window * Scales::WINDOW_BYTES + inside * (SWAP ? Scales::WINDOW_BYTES / WINDOW : 4)) {}
  // By its number among all SLOTS. Swapped, they follow each other across windows too.
  DEVICE explicit ScaleSlot(u32 number)
      : ScaleSlot(SWAP ? ScaleSlot(0, number) : ScaleSlot(number / WINDOW, number % WINDOW)) {}

  DEVICE u32 of_row(u32 row) const { return offset + 4 * STRIDE * row; }
  DEVICE u32 of_segment(u32 segment) const { return of_row(ROWS + segment); }

  // What multiplies the thread's sum `i`, in the block of 64 rows along X that starts at `top`.
  DEVICE float of_sum(u32 top, u32 i) const {
    const u32 x = top + threadIdx.x / 32 % 4 * 16 + i % 4 / 2 * 8, y = i / 4 * 8;
    const float of_b = shared_at<float>(of_segment((SWAP ? x : y) / SCALE_SEGMENT));
    if constexpr (!SCALES_A) return of_b;
    if constexpr (SWAP) return shared_at<Vector<float, 2>>(of_row(y + lane_id() % 4 * 2)).at[i % 2] * of_b;
    return shared_at<float>(of_row(x + lane_id() / 4)) * of_b;
  }
};

// TMA brings A's scales where it can, since copies by threads slow the consumers' own use of shared memory. Otherwise,
// and for B's, each quad of lanes copies a row's window.
struct ScaleLoader {
  static constexpr u32 QUADS = BLOCK_SCALED ? Scales::COPIERS / 4 : 1, PASSES = (ScaleSlot::ROWS + QUADS - 1) / QUADS;

  const Call &call;
  const TensorMap &map;
  const u32 quad = threadIdx.x % (4 * QUADS) / 4;
  ScaleRing slots;
  u32 window, tokens[GATHERS && PASSES ? PASSES : 1];

  DEVICE void start(const Tile &tile) {
    window = slots.first_slot(tile) / WINDOW;
    UNROLL for (u32 i = 0; GATHERS && i < PASSES; i++) {
      tokens[i] = token_of(call, least(tile.first_row() + quad + i * QUADS, tile.end_row() - 1));
    }
  }

  static DEVICE bool starts_window(const Tile &tile, u32 step) {
    return step * SLOTS_IN_A_STEP % WINDOW == 0 || step == tile.first_step;
  }

  // Past the end of K the operands are zeros, so any finite scale will do.
  DEVICE void load_window(const Tile &tile, u32 step, Barrier full) {
    const u32 first_block = step * SLOTS_IN_A_STEP / WINDOW * WINDOW;
    const u32 block = least(first_block + lane_id() % WINDOW, K_BLOCKS - 1);
    const ScaleSlot slot(window, lane_id() % WINDOW);
    if constexpr (!Scales::BY_TMA) {
      copy_rows(tile, slot, block);
    } else if (elected()) {
      full.expect(least<u32>(call.m, ScaleSlot::ROWS) * WINDOW * 4);
      load_box<false>(map, {first_block, tile.first_row()}, ScaleSlot(window, 0).offset, full, 0,
                      cache_policy<false>());
    }
    UNROLL for (u32 first = 0; first < ScaleSlot::SEGMENTS; first += QUADS) {
      const u32 segment = first + quad;
      const float *from = scales_of_b(call, tile, tile.first_column() + segment * SCALE_SEGMENT) + block * B_SCALE_STEP;
      if (segment < ScaleSlot::SEGMENTS) copy_float(slot.of_segment(segment), from);
    }
    if (++window == Scales::WINDOWS) window = 0;
  }

  // Rows past the end keep whatever was there: they reach only outputs that are dropped.
  DEVICE void copy_rows(const Tile &tile, ScaleSlot slot, u32 block) const {
    const u32 rows = least(tile.end_row() - least(tile.first_row(), tile.end_row()), ScaleSlot::ROWS);
    const float *a_scale = call.a_scale + block + (GATHERS ? 0 : u64(tile.first_row() + quad) * SCALE_PITCH);
    UNROLL for (u32 i = 0; i < PASSES; i++) {
      const float *from = a_scale + u64(GATHERS ? tokens[i] : i * QUADS) * SCALE_PITCH;
      if (quad + i * QUADS < rows) copy_float(slot.of_row(quad + i * QUADS), from);
    }
  }

  static DEVICE void copy_float(u32 to, const float *from) {
    copy_async_if<4>(to, reinterpret_cast<const char *>(from), true);
  }
};
