// A warpgroup's main loop, for its ROWS blocks of 64 rows by the tile's whole width.

#pragma once

#include "block_scales.cuh"
#include "generated_constants.cuh"
#include "hopper.cuh"
#include "packed.cuh"
#include "routing.cuh"
#include "tiling.cuh"
#include "tma_loader.cuh"
#include "types.cuh"
#include "w4a8.cuh"
#include "widen.cuh"

constexpr u32 ROWS = WARP_X / 64;
constexpr u32 TURN_BARRIER = 1 + CONSUMERS; // after one named barrier for each group
using Accumulators = Multiply::Accumulator[ROWS][Multiply::D_REGISTERS];
constexpr bool FROM_REGISTERS = X::WIDENED || X::PACKING == Packing::quantised;
using Scales = BlockScales<ROWS, 64, Y::BLOCK>;

// The descriptor of an operand's tile, and what to add to it to reach `row` and `k`.
template <class Operand> DEVICE u64 describe_tile(u32 tile, u32 top) {
  if constexpr (Operand::PACKING == Packing::sparse)
    return describe<64>(tile + unit_in_stage<Operand>(top, 0));
  else if constexpr (Operand::K_MAJOR)
    return describe<128>(tile + top * 128);
  else
    return describe<128, BLOCK_K * 128>(tile + top * BLOCK_K * 2);
}

template <class Operand> DEVICE u32 descriptor_step(u32 row, u32 k) {
  const u32 byte = k * Operand::BITS / 8;
  if constexpr (Operand::PACKING == Packing::sparse)
    return (unit_in_stage<Operand>(row, k) + byte % 128 / 2) / 16;
  else if constexpr (Operand::K_MAJOR)
    return ((byte / 128 * Operand::LINES + row) * 128 + byte % 128) / 16;
  else
    return (row * BLOCK_K * 2 + k * 128) / 16;
}

// What threads give a batch of instructions from their own registers: fragments of weights, or sparse metadata.
template <u32 COUNT, u32 SLICES> struct Fed {
  u32 fragments[COUNT][SLICES][4], metadata[COUNT][SLICES];

  template <class Op, class X> DEVICE void fetch(u32 stage, u32 top, u32 first_k) {
    const u32 strip = threadIdx.x / 32 % STRIPS;
    UNROLL for (u32 r = 0; r < COUNT; r++) {
      UNROLL for (u32 s = 0; s < SLICES; s++) {
        const u32 row = top + r * 64, k = first_k + s * Op::K;
        if constexpr (X::WIDENED) {
          fetch_fp8<X>(fragments[r][s], stage, row + strip * 16, k);
        } else if constexpr (X::PACKING == Packing::sparse) {
          const u32 unit = stage + unit_in_stage<X>(row, k);
          metadata[r][s] = SparseUnit<X::BITS>::template metadata<Op::K>(unit, strip, k % X::UNIT_K);
        } else if constexpr (X::PACKING == Packing::quantised) {
          using Unit = QuantisedUnit<typename X::Format>;
          if (s % 4 == 0)
            Unit::template dequantise<4>(fragments[r] + s, stage + unit_in_stage<X>(row, k), strip, k % X::UNIT_K / 16);
        }
      }
    }
    if constexpr (X::PACKING == Packing::sparse) pin(metadata);
    if constexpr (FROM_REGISTERS) pin(fragments);
  }
};

// Issues the instructions for DEPTH of K from `first_k`, for COUNT row blocks from `top`.
template <class Op, class X, u32 DEPTH, u32 COUNT>
DEVICE void issue(auto *sums, u32 stage, u32 top, u32 first_k, bool add) {
  constexpr u32 SLICES_HERE = DEPTH / Op::K;
  Fed<COUNT, SLICES_HERE> fed;
  fed.template fetch<Op, X>(stage, top, first_k);

  const u64 x_tile = describe_tile<X>(stage, top), y_tile = describe_tile<Y>(stage + Y_OFFSET, 0);
  wgmma_fence();
  UNROLL for (u32 s = 0; s < SLICES_HERE; s++) {
    UNROLL for (u32 r = 0; r < COUNT; r++) {
      const u32 k = first_k + s * Op::K;
      const u64 x = x_tile + descriptor_step<X>(r * 64, k), y = y_tile + descriptor_step<Y>(0, k);
      if constexpr (FROM_REGISTERS)
        Op::run(sums[r], fed.fragments[r][s], y, add || s);
      else if constexpr (X::PACKING == Packing::sparse)
        Op::run(sums[r], x, y, add || s, fed.metadata[r][s]);
      else
        Op::run(sums[r], x, y, add || s);
    }
  }
  wgmma_commit();
}

// One batch of instructions stays in flight while the next is made ready and issued. ptxas sees which registers that
// batch still reads, and gives the next one others.
template <class Op, u32 COUNT>
DEVICE void multiply_overlapped(Accumulators &sums, Scales &, Ring &ring, u32 steps, u32 top, u32 rank,
                                auto &&all_issued) {
  Ring previous;
  if constexpr (RAGGED) pin(sums); // or ptxas moves them between loops of different widths, and serialises
  ROLLED for (u32 step = 0; step < steps; step++) {
    ring.wait_until_full();
    UNROLL for (u32 k = 0; k < BLOCK_K; k += BATCH_K) {
      if constexpr (COUNT > 0) issue<Op, X, BATCH_K, COUNT>(sums, ring.stage(), top, k, step || k);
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
template <class Op>
DEVICE void multiply_in_turn(Accumulators &sums, Scales &scales, Ring &ring, u32 steps, u32 top, u32 rank,
                             auto &&all_issued) {
  if constexpr (PROMOTE) {
    UNROLL for (auto &block : sums) { UNROLL for (auto &sum : block) sum = 0; }
  }
  typename Op::Accumulator part[1][Op::D_REGISTERS]; // any wider, and ptxas serialises a ragged tile's loops
  bool seen_full = false;
  // Scales come in a loop of their own. Under a branch, ptxas would wait for them as soon as they were asked for.
  ROLLED for (u32 step = 0; step < steps;) {
    scales.next_four();
    ROLLED for (u32 turn = 0; (turn < 4 || !Scales::USED) && step < steps; step++, ring.advance()) {
      UNROLL for (u32 k = 0; k < BLOCK_K; k += BATCH_K) {
        scales.take(turn++);
        if (k == 0) ring.wait_until_full(seen_full);
        UNROLL for (u32 r = 0; r < (PROMOTE ? ROWS : 1); r++) {
          if constexpr (PROMOTE)
            issue<Op, X, BATCH_K, 1>(part, ring.stage(), top + r * 64, k, false);
          else
            issue<Op, X, BATCH_K, ROWS>(sums, ring.stage(), top, k, step || k);
          const bool last = k + BATCH_K == BLOCK_K && (!PROMOTE || r == ROWS - 1);
          if (last && PROMOTE)
            seen_full = ring.next_is_full(); // asking takes time even if it is, and here that is free
          wgmma_wait<0>();
          if (last) ring.release(rank);
          if constexpr (PROMOTE) {
            pin(part);
            UNROLL for (u32 i = 0; i < Op::D_REGISTERS; i++) sums[r][i] += scales.scaled(part[0][i], r, i);
          }
        }
      }
    }
  }
  all_issued();
  pin(sums);
}

// A batch is one group of weights, whose scale multiplies its sums. Each fragment is made while the instruction before
// it runs.
template <class Op, class X>
DEVICE void multiply_w4a8(Accumulators &sums, Scales &, Ring &ring, u32 steps, u32 top, u32 rank, auto &&all_issued) {
  constexpr u32 SLICES_HERE = BATCH_K / Op::K;
  UNROLL for (auto &block : sums) { UNROLL for (auto &sum : block) sum = 0; }
  typename Op::Accumulator part[Op::D_REGISTERS];
  bool seen_full = false;
  ROLLED for (u32 step = 0; step < steps; step++, ring.advance()) {
    ring.wait_until_full(seen_full);
    const u64 y_tile = describe_tile<Y>(ring.stage() + Y_OFFSET, 0);
    UNROLL for (u32 k = 0; k < BLOCK_K; k += BATCH_K) {
      UNROLL for (u32 r = 0; r < ROWS; r++) {
        const u32 unit = ring.stage() + unit_in_stage<X>(top + r * 64, k), strip = threadIdx.x / 32 % STRIPS;
        const W4a8Weights<typename X::Format, SLICES_HERE> weights(unit, strip, k % X::UNIT_K / Op::K);
        u32 fragments[SLICES_HERE][4];
        UNROLL for (u32 s = 0; s < SLICES_HERE; s++) {
          weights.widen(fragments[s], s);
          pin(fragments[s]);
          wgmma_fence();
          Op::run(part, fragments[s], y_tile + descriptor_step<Y>(0, k + s * Op::K), s > 0);
        }
        wgmma_commit();
        const bool last = k + BATCH_K == BLOCK_K && r == ROWS - 1;
        if (last) seen_full = ring.next_is_full();
        wgmma_wait<0>();
        if (last) ring.release(rank);
        pin(part);
        UNROLL for (u32 i = 0; i < Op::D_REGISTERS; i++) sums[r][i] += part[i] * scale_of_sum(weights.scales, i);
      }
    }
  }
  all_issued();
  pin(sums);
}

template <class Op, u32 COUNT = ROWS> DEVICE void multiply_with(auto &&...arguments) {
  if constexpr (W4A8)
    multiply_w4a8<Op, X>(arguments...);
  else if constexpr (OVERLAPPED)
    multiply_overlapped<Op, COUNT>(arguments...);
  else
    multiply_in_turn<Op>(arguments...);
}

// A ragged tile is seldom full. For its `rows` of A, a warpgroup takes the narrowest instruction, or fewer of them.
template <class Op, class... Wider> DEVICE void multiply(Choices<Op, Wider...>, int rows, auto &&...arguments) {
  if constexpr (sizeof...(Wider) > 0) {
    if (rows > Op::N) return multiply(Choices<Wider...>{}, rows, arguments...);
  } else if constexpr (GROUPED && !SWAP && OVERLAPPED) {
    if (rows <= 0) return multiply_with<Op, 0>(arguments...);
    if (ROWS > 1 && rows <= 64) return multiply_with<Op, 1>(arguments...);
  }
  multiply_with<Op>(arguments...);
}
