// mma from sm_90 on. One thread feeds a ring of stages by TMA, and each multiplying warp follows it at its own pace.

#pragma once

#include "block_scales.cuh"
#include "epilogue.cuh"
#include "generated_constants.cuh"
#include "generated_core.cuh"
#include "hopper.cuh"
#include "store_warp.cuh"
#include "store_warp_tma.cuh"
#include "tiling.cuh"
#include "tma_loader.cuh"
#include "types.cuh"

constexpr u32 WARPS_X = X::BLOCK / WARP_X, WARPS = WARPS_X * (Y::BLOCK / WARP_Y); // that multiply

DEVICE void for_each_tile(const Tiling &tiling, auto &&work) {
  u32 index = blockIdx.x;
  do work(tiling.tile(index));
  while (PERSISTENT && (index += gridDim.x) < tiling.count());
}

DEVICE void produce(const Call &call, const Tiling &tiling, const TensorMap &x_map, const TensorMap &y_map) {
  TmaLoader<X, 1, 1> x({&x_map}, call.x, tiling.extent_x, 0);
  TmaLoader<Y, 1, 1> y({&y_map}, call.y, tiling.extent_y, 0);
  Ring ring;
  for_each_tile(tiling, [&](const Tile &tile) {
    x.start(tile.x, tile.end_x);
    y.start(tile.y, tile.end_y);
    ROLLED for (u32 step = tile.first_step; step < tile.first_step + tile.steps; step++, ring.advance()) {
      ring.empty().wait(ring.phase ^ 1);
      show_stores_to_async_units(); // which also orders the warps' reads of this stage before TMA's writes
      ring.full().arrive_expecting(x.tile_bytes() + y.tile_bytes());
      x.load(ring.stage(), ring.full(), step, tile.batch, true);
      y.load(ring.stage() + Y_OFFSET, ring.full(), step, tile.batch, true);
    }
  });
}

// Fragments are fetched one slice ahead, from one stage into the next too. So a turn of the loop starts with the last
// slice of the step before, and has no branch but at its wait.
DEVICE void multiply(Core &core, Ring &ring, const Call &call, const Tile &tile, Coordinate warp) {
  BlockScales<WARP_X / 16, WARP_Y> scales(call, tile, tile.x + warp.row, tile.y + warp.column);
  Core::Fragments current, next;
  bool seen_full = false;

  auto fetch = [&](Core::Fragments &to, u32 k) { core.fetch(to, ring.stage(), ring.stage() + Y_OFFSET, warp, k); };
  auto take_scales = [&](u32 step, u32 k) {
    const u32 turn = (step * (BLOCK_K / 128) + k / 128) % 4;
    if (k % 128 == 0 && turn == 0) scales.next_four();
    if (k % 128 == 0) scales.take(turn);
  };
  auto all_but_last_slice = [&](u32 step) {
    UNROLL for (u32 k = 0; k < BLOCK_K - Core::SLICE_K; k += Core::SLICE_K) {
      if (k + 2 * Core::SLICE_K == BLOCK_K) seen_full = ring.next_is_full(); // the answer comes behind the multiplies
      fetch(next, k + Core::SLICE_K);
      take_scales(step, k);
      core.multiply(current, scales);
      current = next;
    }
  };
  auto last_slice = [&](Ring spent) {
    core.multiply(current, scales);
    __syncwarp();
    spent.release(0);
  };

  ring.wait_until_full();
  fetch(current, 0);
  all_but_last_slice(0);
  ROLLED for (u32 step = 1; step < tile.steps; step++) {
    const Ring spent = ring;
    ring.advance();
    ring.wait_until_full(seen_full);
    fetch(next, 0);
    last_slice(spent);
    current = next;
    all_but_last_slice(step);
  }
  last_slice(ring);
  ring.advance();
}

DEVICE void consume(const Call &call, const Tiling &tiling, const TensorMap &d_map) {
  const Coordinate warp{warp_id() % WARPS_X * WARP_X, warp_id() / WARPS_X * WARP_Y};
  Ring ring;
  for_each_tile(tiling, [&](const Tile &tile) {
    Core core;
    prefetch_for_epilogue(call, tile);
    multiply(core, ring, call, tile, warp);
    if (!PERSISTENT) named_sync(1, WARPS * 32); // the sums go out over the ring
    if constexpr (STORE == Store::tma)
      write_boxes(core, d_map, call, tile, warp);
    else
      write_sums(core, call, tile, warp);
  });
  if (STORE == Store::tma) wait_until_boxes_are_read();
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    gemm(const __grid_constant__ TensorMap x_map, const __grid_constant__ TensorMap y_map,
         const __grid_constant__ TensorMap d_map, const __grid_constant__ Call call) {
  const u32 warp = warp_id();
  if (warp == WARPS && elected()) {
    prefetch_map(x_map), prefetch_map(y_map);
    if (STORE == Store::tma) prefetch_map(d_map);
  }
  if (threadIdx.x < STAGES) Ring{threadIdx.x}.full().init(1), Ring{threadIdx.x}.empty().init(WARPS);
  Barrier::publish_inits();
  const Tiling tiling(call);
  __syncthreads();

  if (warp >= WARPS) {
    if constexpr (CONSUMER_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
    wait_for_previous_kernel();
    if (warp == WARPS && elected()) produce(call, tiling, x_map, y_map);
  } else {
    if constexpr (CONSUMER_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
    wait_for_previous_kernel();
    consume(call, tiling, d_map);
  }
}
