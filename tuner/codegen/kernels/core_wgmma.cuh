// A warpgroup's main loop, for its ROWS blocks of 64 rows by the tile's whole width.

#pragma once

#include "core_fp8.cuh"
#include "generated_constants.cuh"
#include "hopper.cuh"
#include "packed.cuh"
#include "routing.cuh"
#include "staged_scales.cuh"
#include "tiling.cuh"
#include "tma_loader.cuh"
#include "types.cuh"
#include "w4a8.cuh"
#include "wgmma_operands.cuh"

constexpr u32 TURN_BARRIER = 1 + CONSUMERS; // after one named barrier for each group

// One batch of instructions stays in flight while the next is made ready and issued. ptxas sees which registers that
// batch still reads, and gives the next one others.
template <class Op, u32 COUNT>
DEVICE void multiply_overlapped(Accumulators &sums, Ring &ring, Loop loop, auto &&all_issued) {
  auto [steps, top, rank, slot] = loop;
  Ring previous;
  if constexpr (RAGGED) pin(sums); // or ptxas moves them between loops of different widths, and serialises
  ROLLED for (u32 step = 0; step < steps; step++) {
    ring.wait_until_full();
    UNROLL for (u32 k = 0; k < BLOCK_K; k += BATCH_K) {
      if constexpr (COUNT > 0)
        issue<Op, X, BATCH_K, COUNT>(sums, ring.stage(), Descriptors::of(ring.stage(), top), top, k, step || k);
      wgmma_wait<1>();
      if (step && k == 0) previous.release(rank);
    }
    previous = ring;
    ring.advance();
  }
  all_issued();
  wgmma_wait<0>();
  pin(sums);
  previous.release(rank);
}

// Waits for each batch: to add short sums into f32, or where there are no registers for two batches' operands. The
// tensor cores stay busy with the other warpgroups' batches.
template <class Op> DEVICE void multiply_in_turn(Accumulators &sums, Ring &ring, Loop loop, auto &&all_issued) {
  auto [steps, top, rank, slot] = loop;
  if constexpr (PROMOTE) clear(sums);
  typename Op::Accumulator part[1][Op::D_REGISTERS]; // any wider, and ptxas serialises a ragged tile's loops
  const Descriptors first = Descriptors::of(0, top).kept();
  bool seen_full = false;
  steps = hidden_if_few(steps);
  _Pragma("unroll UNROLLED_STEPS") for (u32 step = 0; step < steps; step++, ring.advance()) {
    const Descriptors tiles = first.in_stage(ring.stage());
    ring.wait_until_full(seen_full);
    UNROLL for (u32 k = 0; k < BLOCK_K; k += BATCH_K) {
      const ScaleSlot of_batch(slot + k / 128);
      UNROLL for (u32 r = 0; r < (PROMOTE ? ROWS : 1); r++) {
        float scales[Op::D_REGISTERS];
        auto read_scales = [&] {
          UNROLL for (u32 i = 0; i < Op::D_REGISTERS; i++) scales[i] = of_batch.of_sum(loop.top + r * 64, i);
        };
        if constexpr (PROMOTE)
          issue<Op, X, BATCH_K, 1>(part, ring.stage(), {moved<X>(tiles.x, r * 64, 0), tiles.y}, top + r * 64, k, false);
        else
          issue<Op, X, BATCH_K, ROWS>(sums, ring.stage(), tiles, top, k, step || k);
        if constexpr (BLOCK_SCALED && Scales::EARLY) read_scales();
        const bool last = k + BATCH_K == BLOCK_K && (!PROMOTE || r == ROWS - 1);
        if (last && PROMOTE) seen_full = ring.next_is_full(); // asking takes time even if it is, and here that is free
        wgmma_wait<0>();
        if (last) ring.release(rank);
        if constexpr (BLOCK_SCALED && !Scales::EARLY) read_scales();
        if constexpr (PROMOTE) {
          pin(part);
          UNROLL for (u32 i = 0; i < Op::D_REGISTERS; i++) sums[r][i] +=
              BLOCK_SCALED ? part[0][i] * scales[i] : part[0][i];
        }
      }
    }
    if ((slot += SLOTS_IN_A_STEP) == SLOTS) slot = 0;
  }
  all_issued();
  pin(sums);
}

// A batch is one group of weights, whose scale multiplies its sums. The next group is fetched while it runs.
template <class Op, class X> DEVICE void multiply_w4a8(Accumulators &sums, Ring &ring, Loop loop, auto &&all_issued) {
  auto [steps, top, rank, slot] = loop;
  constexpr u32 SLICES_HERE = BATCH_K / Op::K;
  auto fetch = [&](const Ring &from, u32 r, u32 k) {
    const u32 unit = from.stage() + unit_in_stage<X>(top + r * 64, k), strip = threadIdx.x / 32 % STRIPS;
    return W4a8Weights<typename X::Format, SLICES_HERE>(unit, strip, k % X::UNIT_K / Op::K);
  };
  clear(sums);
  typename Op::Accumulator part[Op::D_REGISTERS];
  const Descriptors first = Descriptors::of(0, top).kept();
  ring.wait_until_full();
  auto weights = fetch(ring, 0, 0);
  steps = hidden_if_few(steps);
  _Pragma("unroll UNROLLED_STEPS") for (u32 step = 0; step < steps; step++, ring.advance()) {
    const u64 y_tile = first.in_stage(ring.stage()).y;
    UNROLL for (u32 k = 0; k < BLOCK_K; k += BATCH_K) {
      UNROLL for (u32 r = 0; r < ROWS; r++) {
        u32 fragments[SLICES_HERE][4];
        UNROLL for (u32 s = 0; s < SLICES_HERE; s++) weights.widen(fragments[s], s);
        pin(fragments);
        wgmma_fence();
        UNROLL for (u32 s = 0; s < SLICES_HERE; s++) {
          Op::run(part, fragments[s], moved<Y>(y_tile, 0, k + s * Op::K), s > 0);
        }
        wgmma_commit();

        const u32 scales = weights.scales;
        const bool last = k + BATCH_K == BLOCK_K && r == ROWS - 1;
        Ring next = ring; // after a tile's last batch, the same stage is read again and not used
        if (last && step + 1 < steps) next.advance();
        if (last) next.wait_until_full();
        weights = fetch(next, (r + 1) % ROWS, (k + (r + 1) / ROWS * BATCH_K) % BLOCK_K);

        wgmma_wait<0>();
        if (last) ring.release(rank);
        pin(part);
        UNROLL for (u32 i = 0; i < Op::D_REGISTERS; i++) sums[r][i] += part[i] * scale_of_sum(scales, i);
      }
    }
  }
  all_issued();
  pin(sums);
}

template <class Op, u32 COUNT = ROWS> DEVICE void multiply_with(auto &&...arguments) {
  if constexpr (OVERLAPPED || COUNT == 0)
    multiply_overlapped<Op, COUNT>(arguments...);
  else if constexpr (W4A8)
    multiply_w4a8<Op, X>(arguments...);
  else if constexpr (TWO_BATCHES)
    multiply_two_batches<Op>(arguments...);
  else
    multiply_in_turn<Op>(arguments...);
}

// A ragged tile is seldom full. For its `rows` of A, a warpgroup takes the narrowest instruction, or fewer of them.
template <class Op, class... Wider> DEVICE void multiply(Choices<Op, Wider...>, int rows, auto &&...arguments) {
  if constexpr (sizeof...(Wider) > 0) {
    if (rows > Op::N) return multiply(Choices<Wider...>{}, rows, arguments...);
  } else if constexpr (GROUPED && !SWAP) {
    if (rows <= 0) return multiply_with<Op, 0>(arguments...);
    if (OVERLAPPED && ROWS > 1 && rows <= 64) return multiply_with<Op, 1>(arguments...);
  }
  multiply_with<Op>(arguments...);
}
