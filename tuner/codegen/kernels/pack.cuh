// Packs the operand X, once for all calls. A block writes one unit.

#pragma once

#include "convert.cuh"
#include "generated_constants.cuh"
#include "packed.cuh"
#include "types.cuh"
#include "w4a8.cuh"
#include "widen.cuh"

// Packing interleaves a gate's halves, so that kernels find each pair side by side.
DEVICE u32 source_row(u32 row) { return GATE == Gate::halves && SWAP ? row / 2 + row % 2 * N : row; }

// Each group's matrix follows the last, in every array.
DEVICE u64 rows_before(const Packer &job) { return blockIdx.x / (gridDim.x / GROUPS) * job.rows; }

// `fault` is all ones on entry, and ends as the first place that cannot be packed.
DEVICE void refuse(const Packer &job, u32 row, u64 k) {
  atomicMin(job.fault, (rows_before(job) + source_row(row)) * K + k);
}

// The bits of an element; zero outside the operand. Only e2m1 comes two to a byte.
template <class P> DEVICE u32 element(const Packer &job, u32 row, u64 k) {
  constexpr u32 PER_WORD = P::BITS == 4 && P::MANTISSA ? 2 : 1;
  if (row >= job.rows || k >= K) return 0;
  if constexpr (P::ORDERED) {
    if (job.order[k] >= K) return refuse(job, row, k), 0;
    k = job.order[k];
  }
  const u64 at = rows_before(job) * (K / PER_WORD) + source_row(row) * job.row_stride + k / PER_WORD * job.k_stride;
  const u32 bits = reinterpret_cast<const Word<(P::BITS + 7) / 8> *>(job.source)[at];
  if (P::BITS == 4 && !P::MANTISSA && u8(bits + (P::SIGNED ? 8 : 0)) > 15) refuse(job, row, k);
  if (P::PACKING == Packing::quantised && P::MANTISSA == 3 && (bits & 127) == 127) refuse(job, row, k); // a NaN
  return P::BITS == 4 ? bits >> k % PER_WORD * 4 & 15 : bits;
}

DEVICE float from_e8m0(u32 bits) { return __uint_as_float(max(bits << 23, 1u << 22)); }

// Of a value's scale or zero. Those of floats are bytes, laid out like the values.
template <class P> DEVICE u64 scale_index(const Packer &job, u32 row, u64 k) {
  constexpr u64 IN_A_ROW = (u64(K) + P::GROUP_SIZE - 1) / P::GROUP_SIZE;
  const u64 group = k / P::GROUP_SIZE, first = rows_before(job) * IN_A_ROW;
  const bool along_k = P::MANTISSA && job.k_stride == 1;
  return first + (along_k ? source_row(row) * IN_A_ROW + group : group * job.rows + source_row(row));
}

// A scale or a zero, as a QuantisedUnit keeps it.
template <class P> DEVICE u16 scale_of(const Packer &job, const char *scales, u32 row, u64 k) {
  if (row >= job.rows || k >= K) return 0;
  const u64 at = scale_index<P>(job, row, k);
  if constexpr (P::MANTISSA == 0) return reinterpret_cast<const u16 *>(scales)[at];

  const u32 bits = u8(scales[at]);
  const bool e8m0 = P::GROUP_SIZE == 32, half = SAME<typename P::Real, f16>;
  const float scale = e8m0 ? from_e8m0(bits) : __uint_as_float(bits >> 7 << 31 | (bits & 127) << 20) * 0x1p120f;
  if ((!e8m0 && (bits & 127) == 127) || scale >= (half ? 0x1p14f : 0x1p33f)) refuse(job, row, k);
  constexpr u32 SHORTFALL = P::BITS == 4 ? 126 : 120; // the power of two that a widened bf16 lacks
  return narrow<typename P::Real>(half ? scale : scale * __uint_as_float(127 + SHORTFALL - SUM_SHIFT << 23)).bits;
}

// Writes the two kept cells of a group of four, and returns their positions as four bits of metadata.
template <class P> DEVICE u32 pack_group(const Packer &job, char *unit, u32 top, u64 first_k, u32 row, u32 cell) {
  using Unit = SparseUnit<P::BITS>;
  constexpr u32 PER_CELL = P::BITS == 4 ? 2 : 1, MAGNITUDE = P::MANTISSA ? (1u << P::BITS - 1) - 1 : ~0u;
  const u64 k = first_k + cell * PER_CELL;
  u64 cells = 0;
  u32 kept = 0;
  UNROLL for (u32 i = 0; i < 4; i++) {
    u32 bits = element<P>(job, top + row, k + i * PER_CELL);
    if constexpr (PER_CELL == 2) bits |= element<P>(job, top + row, k + i * PER_CELL + 1) << 4;
    cells |= u64(bits) << 16 * i;
    kept |= ((bits & MAGNITUDE) != 0) << i;
  }
  if (__popc(kept) > 2) refuse(job, top + row, k);
  while (__popc(kept) < 2) kept |= kept + 1; // keeps the first zeros as well
  const u32 low = __ffs(kept) - 1, high = 31 - __clz(kept);
  auto *values = reinterpret_cast<Word<Unit::CELL_BYTES> *>(unit + Unit::value(row, cell / 2 * Unit::CELL_BYTES));
  values[0] = cells >> 16 * low;
  values[1] = cells >> 16 * high;
  return low | high << 2;
}

template <class P> DEVICE void pack_sparse(const Packer &job, char *unit, u32 top, u64 first_k) {
  using Unit = SparseUnit<P::BITS>;
  const u32 strip = threadIdx.x / 32, lane = lane_id(), quad = lane % 4;
  for (u32 first = 0; first < Unit::CELLS; first += 64) {
    u32 metadata = 0;
    ROLLED for (u32 group = 0; group < 8; group++) {
      // For 16 bits a lane describes 16 cells of two rows; for fewer, 32 cells of one.
      const u32 half = P::BITS == 16 ? group / 4 : quad % 2;
      const u32 cell = first + (P::BITS == 16 ? quad * 16 + group % 4 * 4 : quad / 2 * 32 + group * 4);
      metadata |= pack_group<P>(job, unit, top, first_k, strip * 16 + half * 8 + lane / 4, cell) << 4 * group;
    }
    *reinterpret_cast<u32 *>(unit + Unit::word(strip, first, lane)) = metadata;
  }
}

template <class P> DEVICE void pack_quantised(const Packer &job, char *unit, u32 top, u64 first_k) {
  using Unit = QuantisedUnit<P>;
  const u32 strip = threadIdx.x / 32, lane = lane_id(), row = top + strip * 16 + lane / 4;
  ROLLED for (u32 step = 0; step < Unit::K / 16; step++) {
    u32 planes[Unit::PLANES] = {};
    ROLLED for (u32 nibble = 0; nibble < 8; nibble++) {
      // Register i of the fragment takes nibbles i and i + 4. Flipping the sign bit makes a value unsigned.
      const u64 k = first_k + step * 16 + nibble / 2 % 2 * 8 + lane % 4 * 2 + nibble / 4;
      const u32 bits = element<P>(job, row + nibble % 2 * 8, k), q = bits ^ P::SIGNED << P::BITS - 1;
      UNROLL for (u32 plane = 0; plane < Unit::PLANES; plane++) {
        if constexpr (Unit::MXFP8)
          planes[plane] |= nibble / 2 % 2 == plane ? bits << nibble % 2 * 16 + nibble / 4 * 8 : 0;
        else
          planes[plane] |=
              P::MANTISSA ? placed_e2m1(bits, nibble % 4) << nibble / 4 * 16 : (q >> 4 * plane & 15) << 4 * nibble;
      }
    }
    UNROLL for (u32 plane = 0; plane < Unit::PLANES; plane++) {
      *reinterpret_cast<u32 *>(unit + Unit::word(strip, step, plane, lane)) = planes[plane];
    }
  }
  if (lane % 4 >= 2) return;
  for (u32 group = 0; group < Unit::GROUPS; group++) {
    const u64 k = first_k + group * P::GROUP;
    auto keep = [&](u32 offset, const char *scales) {
      reinterpret_cast<u16 *>(unit + offset)[lane % 2] = scale_of<P>(job, scales, row + lane % 2 * 8, k);
    };
    keep(Unit::scale(strip, group, lane), job.scales);
    if (P::ZERO_POINT) keep(Unit::zero(strip, group, lane), job.zeros);
  }
}

// The e8m0 scales of a row's four groups in a unit. Integers have none, and so no shifts.
template <class P> struct Exponents {
  u32 of_step[4], largest = 0;

  DEVICE Exponents(const Packer &job, u32 row, u64 first_k) {
    UNROLL for (u32 step = 0; step < 4; step++) {
      const u64 k = first_k + step * 32;
      of_step[step] = P::MANTISSA && row < job.rows && k < K ? u8(job.scales[scale_index<P>(job, row, k)]) : 0;
      if (of_step[step] >= 127 + 33) refuse(job, row, k);
      largest = max(largest, of_step[step]);
    }
  }

  DEVICE u32 shift(u32 step) const { return least(largest - of_step[step], MOST_SHIFT); }

  // Where a shift falls short, the values make up the rest: each becomes the nearest e2m1.
  DEVICE u32 rescaled(u32 nibble, u32 step) const {
    const u32 rest = least(largest - of_step[step] - shift(step), 5u);
    const float halves = float(0xc8643210 >> 4 * (nibble & 7) & 15) / (1 << rest);
    return rest ? nibble & 8 | least(__float2uint_rn(halves), 5u) : nibble;
  }
};

// An integer's zero point, as a W4a8Unit keeps it.
template <class P> DEVICE u8 whole_zero(const Packer &job, u32 row, u64 k) {
  const float given = widen(bf16{scale_of<P>(job, job.zeros, row, k)}), zero = given + P::SIGNED * 8;
  if (!(zero >= 0 && zero <= 15 && given == truncf(given))) refuse(job, row, k);
  return 0x80 | u32(zero);
}

// A lane packs its words of the upper or the `lower` of its two rows.
template <class P> DEVICE void pack_w4a8(const Packer &job, char *unit, u32 top, u64 first_k, u32 lower) {
  using Unit = W4a8Unit<P>;
  const u32 strip = threadIdx.x / 32, lane = lane_id(), row = top + strip * 16 + lower * 8 + lane / 4;
  const Exponents<P> exponents(job, row, first_k);
  UNROLL for (u32 step = 0; step < 4; step++) {
    u32 word = 0;
    ROLLED for (u32 i = 0; i < 8; i++) {
      const u32 nibble = element<P>(job, row, first_k + step * 32 + i / 4 * 16 + lane % 4 * 4 + i % 4);
      word |= Unit::placed(exponents.rescaled(nibble, step), i / 4, i % 4);
    }
    *reinterpret_cast<u32 *>(unit + Unit::word(strip, 2 * step + lower, 0, lane)) = word;
    if (P::MANTISSA && lane % 4 == 0) unit[Unit::shifts(strip, lane) + 4 * lower + step] = exponents.shift(step);
  }
  if (lane % 4) return;
  for (u32 group = 0; group < Unit::GROUPS; group++) {
    const u64 k = first_k + group * P::GROUP;
    auto keep = [&](u32 offset, u16 bits) { reinterpret_cast<u16 *>(unit + offset)[lower] = bits; };
    const float scale = P::MANTISSA ? from_e8m0(exponents.largest) : widen(bf16{scale_of<P>(job, job.scales, row, k)});
    keep(Unit::scale(strip, group, lane), narrow<bf16>(scale * from_e8m0(127 - Unit::EXCESS)).bits);
    if (P::ZERO_POINT) keep(Unit::zero(strip, group, lane), whole_zero<P>(job, row, k));
  }
}

template <class P> DEVICE void pack_unit(const Packer &job) {
  char *unit = job.packed + u64(blockIdx.x) * X::UNIT_BYTES;
  const u32 top = blockIdx.x % (gridDim.x / GROUPS) / X::UNITS * UNIT_ROWS;
  const u64 first_k = u64(blockIdx.x % X::UNITS) * X::UNIT_K;
  if (const u64 k = first_k + threadIdx.x; P::ORDERED && top == 0 && k < K) // the order follows the last unit
    reinterpret_cast<u32 *>(job.packed + u64(gridDim.x) * X::UNIT_BYTES)[k] = job.order[k];
  if constexpr (P::PACKING == Packing::sparse)
    pack_sparse<P>(job, unit, top, first_k);
  else if constexpr (W4A8)
    ROLLED for (u32 lower = 0; lower < 2; lower++) pack_w4a8<P>(job, unit, top, first_k, lower);
  else
    pack_quantised<P>(job, unit, top, first_k);
}

extern "C" __global__ void __launch_bounds__(STRIPS * 32) pack(const __grid_constant__ Packer job) {
  wait_for_previous_kernel();
  pack_unit<Packed>(job);
}
