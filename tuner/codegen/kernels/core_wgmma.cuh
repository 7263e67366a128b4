// A warpgroup's main loop, for its ROWS blocks of 64 rows by the tile's whole width.

constexpr u32 ROWS = WARP_X / 64;
using Sums = Multiply::Accumulator[ROWS][Multiply::D_REGISTERS];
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

// Issues the instructions for DEPTH of K from `first_k`, for COUNT row blocks from `top`.
template <class Op, class X, u32 DEPTH, u32 COUNT>
DEVICE void issue(Multiply::Accumulator (*sums)[Multiply::D_REGISTERS], u32 stage, u32 top, u32 first_k, bool add) {
  constexpr u32 SLICES_HERE = DEPTH / Op::K;
  const u32 strip = threadIdx.x / 32 % STRIPS;
  u32 fragments[COUNT][SLICES_HERE][4], metadata[COUNT][SLICES_HERE];

  if constexpr (X::WIDENED) {
    UNROLL for (u32 r = 0; r < COUNT; r++) {
      UNROLL for (u32 s = 0; s < SLICES_HERE; s++) {
        fetch_fp8<X>(fragments[r][s], stage, top + r * 64 + strip * 16, first_k + s * Op::K);
      }
    }
    pin(fragments);
  } else if constexpr (X::PACKING != Packing::none) {
    UNROLL for (u32 r = 0; r < COUNT; r++) {
      UNROLL for (u32 s = 0; s < SLICES_HERE; s++) {
        const u32 k = first_k + s * Op::K, unit = stage + unit_in_stage<X>(top + r * 64, k);
        if constexpr (X::PACKING == Packing::sparse)
          metadata[r][s] = SparseUnit<X::BITS>::template metadata<Op::K>(unit, strip, k % X::UNIT_K);
        else if (s % 4 == 0)
          QuantisedUnit<typename X::Format>::template dequantise<4>(fragments[r] + s, unit, strip, k % X::UNIT_K / 16);
      }
    }
    if constexpr (X::PACKING == Packing::sparse)
      pin(metadata);
    else
      pin(fragments);
  }

  const u64 x_tile = describe_tile<X>(stage, top), y_tile = describe_tile<Y>(stage + Y_OFFSET, 0);
  wgmma_fence();
  UNROLL for (u32 s = 0; s < SLICES_HERE; s++) {
    UNROLL for (u32 r = 0; r < COUNT; r++) {
      const u32 k = first_k + s * Op::K;
      const u64 x = x_tile + descriptor_step<X>(r * 64, k), y = y_tile + descriptor_step<Y>(0, k);
      if constexpr (X::WIDENED || X::PACKING == Packing::quantised)
        Op::run(sums[r], fragments[r][s], y, add || s);
      else if constexpr (X::PACKING == Packing::sparse)
        Op::run(sums[r], x, y, add || s, metadata[r][s]);
      else
        Op::run(sums[r], x, y, add || s);
    }
  }
  wgmma_commit();
}

// One stage's instructions stay in flight while the next are issued.
template <class Op, u32 COUNT>
DEVICE void multiply_overlapped(Sums &sums, Scales &, Ring &ring, u32 steps, u32 top, u32 rank, auto &&all_issued) {
  Ring previous;
  ROLLED for (u32 step = 0; step < steps; step++) {
    ring.wait_until_full();
    if constexpr (COUNT > 0) issue<Op, X, BLOCK_K, COUNT>(sums, ring.stage(), top, 0, step);
    wgmma_wait<1>();
    if (step) previous.release(rank);
    previous = ring;
    ring.advance();
  }
  all_issued();
  wgmma_wait<0>();
  pin(sums);
  previous.release(rank);
}

// For instructions whose registers must be touched between batches: fragments, metadata, or short sums, which are
// scaled and added into f32 every BATCH_K. The tensor cores stay busy with the other warpgroups' batches.
template <class Op>
DEVICE void multiply_in_batches(Sums &sums, Scales &scales, Ring &ring, u32 steps, u32 top, u32 rank,
                                auto &&all_issued) {
  if constexpr (PROMOTE) {
    UNROLL for (auto &block : sums) { UNROLL for (auto &sum : block) sum = 0; }
  }
  Multiply::Accumulator part[1][Multiply::D_REGISTERS];
  ROLLED for (u32 step = 0; step < steps; step++) {
    ring.wait_until_full();
    UNROLL for (u32 k = 0; k < BLOCK_K; k += BATCH_K) {
      UNROLL for (u32 r = 0; r < (PROMOTE ? ROWS : 1); r++) {
        if constexpr (PROMOTE)
          issue<Op, X, BATCH_K, 1>(part, ring.stage(), top + r * 64, k, false);
        else
          issue<Op, X, BATCH_K, ROWS>(sums, ring.stage(), top, k, step || k);
        if (r == 0) scales.next_block();
        wgmma_wait<0>();
        if (k + BATCH_K == BLOCK_K && (!PROMOTE || r == ROWS - 1)) ring.release(rank);
        if constexpr (PROMOTE) {
          pin(part);
          UNROLL for (u32 i = 0; i < Op::D_REGISTERS; i++) sums[r][i] += scales.scaled(part[0][i], r, i);
        }
      }
    }
    ring.advance();
  }
  all_issued();
  pin(sums);
}

template <class Op, u32 COUNT = ROWS> DEVICE void multiply_with(auto &&...arguments) {
  if constexpr (BATCH_K)
    multiply_in_batches<Op>(arguments...);
  else
    multiply_overlapped<Op, COUNT>(arguments...);
}

// A group's last tile is often nearly empty. With `rows` of A left, a warpgroup takes a narrower instruction or fewer.
DEVICE void multiply(int rows, auto &&...arguments) {
  if constexpr (GROUPED && SWAP) {
    if (Quarter::N < Half::N && rows <= Quarter::N) return multiply_with<Quarter>(arguments...);
    if (Half::N < ThreeQuarters::N && rows <= Half::N) return multiply_with<Half>(arguments...);
    if (ThreeQuarters::N < Multiply::N && rows <= ThreeQuarters::N) return multiply_with<ThreeQuarters>(arguments...);
  } else if constexpr (GROUPED && !BATCH_K) {
    if (rows <= 0) return multiply_with<Multiply, 0>(arguments...);
    if (ROWS > 1 && rows <= 64) return multiply_with<Multiply, 1>(arguments...);
  }
  multiply_with<Multiply>(arguments...);
}
