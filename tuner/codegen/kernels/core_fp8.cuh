// A warpgroup's main loop for the largest tiles of FP8, where a step is 128 of K.
//
// There are registers for the tile's sums and for one batch's short sums. So a step is two batches, of 64 rows by 128
// columns each, and each is waited for and added while the other group's runs. Whatever else a thread does between two
// batches can leave the tensor cores idle, so this loop reads its scales ahead, and is unrolled.
// Taking X from registers, to spare shared memory's bandwidth, is about 10% slower.

#pragma once

#include "generated_constants.cuh"
#include "hopper.cuh"
#include "staged_scales.cuh"
#include "tma_loader.cuh"
#include "types.cuh"
#include "wgmma_operands.cuh"

// A thread's block scales for one step: those of its rows, and all of B's.
struct StepScales {
  float a[ROWS][2], b[ScaleSlot::SEGMENTS];

  // `own` is how far its first row's scale lies into a slot.
  DEVICE void read(u32 number, u32 own) {
    const ScaleSlot slot(number / WINDOW % Scales::WINDOWS, number % WINDOW);
    const float *of_a = &shared_at<float>(slot.offset + own), *of_b = &shared_at<float>(slot.of_segment(0));
    UNROLL for (u32 s = 0; s < ScaleSlot::SEGMENTS; s++) b[s] = of_b[s * ScaleSlot::STRIDE];
    UNROLL for (u32 i = 0; i < 2 * ROWS; i++) a[i / 2][i % 2] = of_a[(i / 2 * 64 + i % 2 * 8) * ScaleSlot::STRIDE];
  }

  DEVICE float of_sum(u32 r, u32 i) const { return a[r][i % 4 / 2] * b[i / 4 * 8 / SCALE_SEGMENT]; }
};

// The next step's scales are read while this one's last batch runs, unless they start a window that is yet to arrive.
template <class Op> DEVICE void multiply_two_batches(Accumulators &sums, Ring &ring, Loop loop, auto &&all_issued) {
  const u32 row = loop.top + threadIdx.x / 32 % 4 * 16 + lane_id() / 4;
  const u32 own = __shfl_sync(~0u, 4 * ScaleSlot::STRIDE * row, lane_id()); // or ptxas works it out in every step
  clear(sums);
  typename Op::Accumulator part[Op::D_REGISTERS];
  const Descriptors first = Descriptors::of(0, loop.top).kept();
  StepScales coming;
  const u32 steps = hidden_if_few(loop.steps);
  _Pragma("unroll UNROLLED_STEPS") for (u32 step = 0; step < steps; step++, ring.advance()) {
    const Descriptors tiles = first.in_stage(ring.stage());
    ring.wait_until_full();
    if (BLOCK_SCALED && step % WINDOW == 0) coming.read(loop.first_slot + step, own);
    const StepScales scales = coming;
    UNROLL for (u32 batch = 0; batch < ROWS * COLUMNS; batch++) {
      const u32 r = batch / COLUMNS, c = batch % COLUMNS;
      wgmma_fence();
      UNROLL for (u32 k = 0; k < BLOCK_K; k += Op::K) {
        Op::run(part, moved<X>(tiles.x, r * 64, k), moved<Y>(tiles.y, c * Op::N, k), k > 0);
      }
      wgmma_commit();

      const bool last = batch == ROWS * COLUMNS - 1;
      if (BLOCK_SCALED && last && (step + 1) % WINDOW) coming.read(loop.first_slot + step + 1, own);
      wgmma_wait<0>();
      if (last) ring.release(loop.rank);
      pin(part);
      UNROLL for (u32 i = 0, sum = c * Op::D_REGISTERS; i < Op::D_REGISTERS; i++, sum++) {
        sums[r][sum] += BLOCK_SCALED ? part[i] * scales.of_sum(r, sum) : part[i];
      }
    }
  }
  all_issued();
  pin(sums);
}
