// A warpgroup's main loop, for its ROWS blocks of 64 rows by the tile's whole width.

#pragma once

#include "generated_constants.cuh"
#include "hopper.cuh"
#include "packed.cuh"
#include "routing.cuh"
#include "staged_scales.cuh"
#include "tiling.cuh"
#include "tma_loader.cuh"
#include "types.cuh"
#include "w4a8.cuh"
#include "widen.cuh"

constexpr u32 ROWS = WARP_X / 64;
constexpr u32 TURN_BARRIER = 1 + CONSUMERS; // after one named barrier for each group
using Accumulators = Multiply::Accumulator[ROWS][Multiply::D_REGISTERS];
constexpr bool FROM_REGISTERS = X::WIDENED || X::PACKING == Packing::quantised;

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

template <class Operand> DEVICE u64 moved(u64 descriptor, u32 row, u32 k) {
  return with_address(descriptor, u32(descriptor) + descriptor_step<Operand>(row, k));
}

// Those of a stage's two tiles, from row `top` of X.
struct Descriptors {
  u64 x, y;

  static DEVICE Descriptors of(u32 stage, u32 top) {
    return {describe_tile<X>(stage, top), describe_tile<Y>(stage + Y_OFFSET, 0)};
  }

  // Without the shuffles, the compiler works them out anew in every step, and the tensor cores wait for that.
  DEVICE Descriptors kept() const {
    return {with_address(x, __shfl_sync(~0u, u32(x), 0)), with_address(y, __shfl_sync(~0u, u32(y), 0))};
  }
  DEVICE Descriptors in_stage(u32 stage) const {
    return {with_address(x, u32(x) + stage / 16), with_address(y, u32(y) + stage / 16)};
  }
};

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
DEVICE void issue(auto *sums, u32 stage, Descriptors tiles, u32 top, u32 first_k, bool add) {
  constexpr u32 SLICES_HERE = DEPTH / Op::K;
  Fed<COUNT, SLICES_HERE> fed;
  fed.template fetch<Op, X>(stage, top, first_k);

  wgmma_fence();
  UNROLL for (u32 s = 0; s < SLICES_HERE; s++) {
    UNROLL for (u32 r = 0; r < COUNT; r++) {
      const u32 k = first_k + s * Op::K;
      const u64 x = moved<X>(tiles.x, r * 64, k), y = moved<Y>(tiles.y, 0, k);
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
DEVICE void multiply_overlapped(Accumulators &sums, Ring &ring, u32 steps, u32 top, u32 rank, auto &&all_issued) {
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

// Where ptxas can do away with a main loop, it sees that all sums start from zero. It then takes `0 + part` for the
// same value in every batch, and drops the earlier batch. So a short loop's length is hidden behind the grid's height
// of 1.
DEVICE u32 hidden_if_few(u32 steps) {
  return PROMOTE && K_STEPS < 2 * UNROLLED_STEPS * SLICES * SPLIT ? steps * gridDim.y : steps;
}

// Waits for each batch: to add short sums into f32, or where there are no registers for two batches' operands. The
// tensor cores stay busy with the other warpgroups' batches.
template <class Op>
DEVICE void multiply_in_turn(Accumulators &sums, Ring &ring, u32 steps, u32 top, u32 rank, auto &&all_issued) {
  if constexpr (PROMOTE) {
    UNROLL for (auto &block : sums) { UNROLL for (auto &sum : block) sum = 0; }
  }
  typename Op::Accumulator part[1][Op::D_REGISTERS]; // any wider, and ptxas serialises a ragged tile's loops
  const Descriptors first = Descriptors::of(0, top).kept();
  bool seen_full = false;
  steps = hidden_if_few(steps);
  _Pragma("unroll UNROLLED_STEPS") for (u32 step = 0; step < steps; step++, ring.advance()) {
    const Descriptors tiles = first.in_stage(ring.stage());
    ring.wait_until_full(seen_full);
    UNROLL for (u32 k = 0; k < BLOCK_K; k += BATCH_K) {
      UNROLL for (u32 r = 0; r < (PROMOTE ? ROWS : 1); r++) {
        float scales[Op::D_REGISTERS];
        auto read_scales = [&] {
          UNROLL for (u32 i = 0; i < Op::D_REGISTERS; i++) scales[i] = ScaleSlot(ring, k / 128).of_sum(top + r * 64, i);
        };
        if constexpr (PROMOTE)
          issue<Op, X, BATCH_K, 1>(part, ring.stage(), {moved<X>(tiles.x, r * 64, 0), tiles.y}, top + r * 64, k, false);
        else
          issue<Op, X, BATCH_K, ROWS>(sums, ring.stage(), tiles, top, k, step || k);
        if constexpr (BLOCK_SCALED && EARLY_SCALES) read_scales();
        const bool last = k + BATCH_K == BLOCK_K && (!PROMOTE || r == ROWS - 1);
        if (last && PROMOTE) seen_full = ring.next_is_full(); // asking takes time even if it is, and here that is free
        wgmma_wait<0>();
        if (last) ring.release(rank);
        if constexpr (BLOCK_SCALED && !EARLY_SCALES) read_scales();
        if constexpr (PROMOTE) {
          pin(part);
          UNROLL for (u32 i = 0; i < Op::D_REGISTERS; i++) sums[r][i] +=
              BLOCK_SCALED ? part[0][i] * scales[i] : part[0][i];
        }
      }
    }
  }
  all_issued();
  pin(sums);
}

// A batch is one group of weights, whose scale multiplies its sums. The next group is fetched while it runs.
template <class Op, class X>
DEVICE void multiply_w4a8(Accumulators &sums, Ring &ring, u32 steps, u32 top, u32 rank, auto &&all_issued) {
  constexpr u32 SLICES_HERE = BATCH_K / Op::K;
  auto fetch = [&](const Ring &from, u32 r, u32 k) {
    const u32 unit = from.stage() + unit_in_stage<X>(top + r * 64, k), strip = threadIdx.x / 32 % STRIPS;
    return W4a8Weights<typename X::Format, SLICES_HERE>(unit, strip, k % X::UNIT_K / Op::K);
  };
  UNROLL for (auto &block : sums) { UNROLL for (auto &sum : block) sum = 0; }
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
