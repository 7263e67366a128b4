// The formats of packed operands, which depend on no schedule and no architecture. docs/formats.md describes them.
//
// An operand is [group][block of 64 rows][unit along K], and a unit is the very image that a kernel wants in shared
// memory. A strip is the 16 rows of one warp's fragment.

#pragma once

#include "generated_constants.cuh"
#include "routing.cuh"
#include "types.cuh"
#include "widen.cuh"

constexpr u32 UNIT_ROWS = 64, STRIPS = UNIT_ROWS / 16;

// 128 dense bytes of each row: the kept half, swizzled, and then a word of metadata for each lane, strip and 64 cells.
// A cell is an element, or for 4-bit types a pair of them.
template <u32 BITS> struct SparseUnit {
  static constexpr u32 CELL_BYTES = BITS == 16 ? 2 : 1, CELLS = 128 / CELL_BYTES, VALUE_BYTES = UNIT_ROWS * 64;

  static DEVICE u32 value(u32 row, u32 byte) { return swizzled<64>(row, byte); }

  static DEVICE u32 word(u32 strip, u32 cell, u32 lane) {
    return VALUE_BYTES + ((strip * (CELLS / 64) + cell / 64) * 32 + lane) * 4;
  }

  // The metadata of an instruction of K_CELLS from `cell` on, placed in the lanes that sparsity selector 0 reads.
  template <u32 K_CELLS> static DEVICE u32 metadata(u32 unit, u32 strip, u32 cell) {
    return shared_at<u32>(unit + word(strip, cell, lane_id() / 4 * 4 + cell % 64 / 16 + lane_id() % (K_CELLS / 16)));
  }
};

// 128 of K in planes of 4 bits. A word holds one lane's A fragment of a 16 x 16 step; four steps make 16 bytes.
// MXFP8's two planes hold whole bytes instead, two registers each.
// Scales follow, and then zeros: a word for each group, strip and pair of rows that a lane holds.
template <class Q> struct QuantisedUnit {
  static constexpr u32 K = 128, PLANES = Q::BITS / 4, GROUPS = K / Q::GROUP, VALUE_BYTES = UNIT_ROWS * K * Q::BITS / 8;
  static constexpr bool MXFP8 = Q::MANTISSA == 3;
  using T = typename Q::Real;

  static DEVICE u32 word(u32 strip, u32 step, u32 plane, u32 lane) {
    return (((strip * 2 + step / 4) * PLANES + plane) * 32 + lane) * 16 + step % 4 * 4;
  }
  static DEVICE u32 scale(u32 strip, u32 group, u32 lane) {
    return VALUE_BYTES + ((group * STRIPS + strip) * 8 + lane / 4) * 4;
  }
  static DEVICE u32 zero(u32 strip, u32 group, u32 lane) { return scale(strip, GROUPS + group, lane); }

  // Writes the fragments of STEPS steps from `first` on: (q - zero) * scale, each operation rounded to A's type.
  template <u32 STEPS> static DEVICE void dequantise(u32 (*fragments)[4], u32 unit, u32 strip, u32 first) {
    Vector<u32, STEPS> planes[PLANES];
    UNROLL for (u32 plane = 0; plane < PLANES; plane++) {
      planes[plane] = shared_at<Vector<u32, STEPS>>(unit + word(strip, first, plane, lane_id()));
    }
    UNROLL for (u32 step = 0; step < STEPS; step++) {
      const u32 group = (first + step) * 16 / Q::GROUP;
      const u32 scales = shared_at<u32>(unit + scale(strip, group, lane_id()));
      const u32 zeros = Q::ZERO_POINT ? shared_at<u32>(unit + zero(strip, group, lane_id())) : 0;
      UNROLL for (u32 i = 0; i < 4; i++) {
        const u32 own_row = i % 2 ? 0x3232 : 0x1010;
        const u32 top = planes[PLANES - 1].at[step];
        u32 q = Q::MANTISSA ? widen_e2m1<T>(top, i) : widen_integers<T, Q::SIGNED ? 8 : 0>(top >> 4 * i);
        if constexpr (MXFP8)
          q = widen_mxfp8(planes[i / 2].at[step], i % 2);
        else if constexpr (PLANES == 2)
          q = fma2<T>(q, power_of_two<T>(4), widen_integers<T, 0>(planes[0].at[step] >> 4 * i));
        if constexpr (Q::ZERO_POINT) q = fma2<T>(__byte_perm(zeros, 0, own_row), power_of_two<T>(0) | 0x8000 * BOTH, q);
        fragments[step][i] = fma2<T>(q, __byte_perm(scales, 0, own_row));
      }
    }
  }
};

// A stage holds X as [block][unit].
template <class Operand> DEVICE u32 unit_in_stage(u32 row, u32 k) {
  return (row / UNIT_ROWS * (BLOCK_K / Operand::UNIT_K) + k / Operand::UNIT_K) * Operand::UNIT_BYTES;
}

// Where a stage's units of one block start in the packed operand. A block past the end repeats the last.
template <class Operand> DEVICE const char *packed_units(const Source &source, u32 group, u32 row, u32 rows, u32 step) {
  const char *data = source.data + (GROUPED ? group * source.batch_stride : 0);
  const u64 block = least(row, rows - 1) / UNIT_ROWS;
  return data + (block * Operand::UNITS + step * (BLOCK_K / Operand::UNIT_K)) * Operand::UNIT_BYTES;
}
