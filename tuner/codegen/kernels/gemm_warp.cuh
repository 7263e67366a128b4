// The portable kernel: a block for each tile, a ring of stages that all threads fill, and a Core for each warp.

#pragma once

#include "async_copy.cuh"
#include "block_scales.cuh"
#include "copy_loader.cuh"
#include "generated_constants.cuh"
#include "generated_core.cuh"
#include "generated_warp_store.cuh"
#include "routing.cuh"
#include "tiling.cuh"
#include "types.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) gemm(const __grid_constant__ Call call) {
  constexpr u32 WARPS_X = X::BLOCK / WARP_X, RING_BYTES = STAGES * STAGE_BYTES;
  const Tiling tiling(call);
  if constexpr (GROUPED) {
    route(call);
    if (blockIdx.x >= tiling.count()) return; // the grid suffices for any routing
  }
  const Tile tile = tiling.tile(blockIdx.x);
  if constexpr (GATHERS) find_tokens(call, tile);
  const Coordinate warp{warp_id() % WARPS_X * WARP_X, warp_id() / WARPS_X * WARP_Y};
  auto x = make_loader<X>(call, call.x, tile, tile.x, tile.end_x);
  auto y = make_loader<Y>(call, call.y, tile, tile.y, tile.end_y);
  Core core;
  wait_for_previous_kernel();

  u32 filling = 0, reading = 0;
  auto advance = [](u32 &stage) { stage = stage + STAGE_BYTES == RING_BYTES ? 0 : stage + STAGE_BYTES; };
  auto load = [&](u32 step, u32 part) {
    x.template load<COPY_PARTS>(filling, part, step < tile.steps);
    y.template load<COPY_PARTS>(filling + Y_OFFSET, part, step < tile.steps);
    if (part == COPY_PARTS - 1) commit_copies(), advance(filling);
  };
  auto load_if_edge = [&](u32 step) {
    return least(x.load_if_edge(filling, step < tile.steps), y.load_if_edge(filling + Y_OFFSET, step < tile.steps));
  };
  auto wait_until_full = [&](u32 stage) {
    wait_for_own_copies<STAGES - 2>();
    x.finish(stage), y.finish(stage + Y_OFFSET);
    __syncthreads();
  };
  ROLLED for (u32 step = 0; step < STAGES - 1; step++) {
    load_if_edge(step);
    UNROLL for (u32 part = 0; part < COPY_PARTS; part++) load(step, part);
  }
  prefetch_for_epilogue(call, tile);
  BlockScales<WARP_X / 16, WARP_Y> scales(call, tile, tile.x + warp.row, tile.y + warp.column);
  wait_until_full(0);

  // Fragments are fetched one slice ahead, across the barrier too. The last fetch reads a stale stage, unused.
  // Copies follow a slice's fetch, which would otherwise queue behind them, but must all be committed before the wait.
  // Those that pass through registers go first, while only one slice's fragments hold any.
  constexpr bool COPIES_FIRST = BLOCK_K == Core::SLICE_K || !ASYNCHRONOUS;
  static_assert(!COPIES_FIRST || COPY_PARTS == 1);
  Core::Fragments current, next;
  core.fetch(current, 0, Y_OFFSET, warp, 0);
  auto run_step = [&](u32 step) {
    UNROLL for (u32 k = 0; k < BLOCK_K; k += Core::SLICE_K) {
      if (COPIES_FIRST && k == 0) load(step + STAGES - 1, 0);
      if (k + Core::SLICE_K == BLOCK_K) {
        advance(reading);
        wait_until_full(reading);
      }
      core.fetch(next, reading, reading + Y_OFFSET, warp, (k + Core::SLICE_K) % BLOCK_K);
      if (!COPIES_FIRST && k / Core::SLICE_K < COPY_PARTS) load(step + STAGES - 1, k / Core::SLICE_K);
      if (k % 128 == 0) {
        const u32 turn = (step * (BLOCK_K / 128) + k / 128) % 4;
        if (turn == 0) scales.next_four();
        scales.take(turn);
      }
      core.multiply(current, scales);
      current = next;
    }
  };
  if constexpr (decltype(x)::HAS_EDGES || decltype(y)::HAS_EDGES) { // the inner loop runs from one edge to the next
    ROLLED for (u32 step = 0; step < tile.steps;) {
      const u32 stop = least(step + load_if_edge(step + STAGES - 1), tile.steps);
      ROLLED for (; step < stop; step++) run_step(step);
    }
  } else {
    ROLLED for (u32 step = 0; step < tile.steps; step++) run_step(step);
  }
  if (threadIdx.x == 0) prefetch_down(call, tiling, blockIdx.x, tile);
  wait_for_own_copies<0>();
  __syncthreads();
  write_sums(core, call, tile, warp);
}
