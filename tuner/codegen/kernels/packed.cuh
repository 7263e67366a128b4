// The formats of packed operands, which depend on no schedule and no architecture. docs/formats.md describes them.
//
// An operand is [block of 64 rows][unit along K], and a unit is the very image that a kernel wants in shared memory.
// A strip is the 16 rows of one warp's fragment.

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
// Scales follow, and then zeros: a word for each group, strip and pair of rows that a lane holds.
template <class Q> struct QuantisedUnit {
  static constexpr u32 K = 128, PLANES = Q::BITS / 4, GROUPS = K / Q::GROUP, VALUE_BYTES = UNIT_ROWS * K * Q::BITS / 8;
  static constexpr bool HALF = SAME<typename Q::Real, f16>;

  static DEVICE u32 word(u32 strip, u32 step, u32 plane, u32 lane) {
    return (((strip * 2 + step / 4) * PLANES + plane) * 32 + lane) * 16 + step % 4 * 4;
  }
  static DEVICE u32 scale(u32 strip, u32 group, u32 lane) {
    return VALUE_BYTES + ((group * STRIPS + strip) * 8 + lane / 4) * 4;
  }
  static DEVICE u32 zero(u32 strip, u32 group, u32 lane) { return scale(strip, GROUPS + group, lane); }

  static DEVICE u32 fma2(u32 a, u32 b, u32 c) {
    if constexpr (HALF)
      asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    else
      asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
  }

  // Two nibbles less OFFSET, exactly: placed in the fraction of MAGIC, whose last bit is worth 1, they add to it.
  template <u32 OFFSET> static DEVICE u32 to_reals(u32 nibbles) {
    constexpr u32 MAGIC = HALF ? 0x6400 : 0x4300, ONE = HALF ? 0x3c00 : 0x3f80, BOTH = 0x10001;
    asm("lop3.b32 %0, %0, 0x000f000f, %1, 0xea;" : "+r"(nibbles) : "r"(MAGIC * BOTH)); // (a & b) | c
    return fma2(nibbles, ONE * BOTH, (0x8000 | MAGIC | OFFSET) * BOTH);
  }

  // Writes the fragments of STEPS steps from `first` on: (q - zero) * scale, each operation rounded to A's type.
  template <u32 STEPS> static DEVICE void dequantise(u32 (*fragments)[4], u32 unit, u32 strip, u32 first) {
    constexpr u32 SIXTEEN = HALF ? 0x4c004c00 : 0x41804180, MINUS_ONE = HALF ? 0xbc00bc00 : 0xbf80bf80;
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
        u32 q = to_reals<Q::SIGNED ? 8 : 0>(planes[PLANES - 1].at[step] >> 4 * i);
        if constexpr (PLANES == 2) q = fma2(q, SIXTEEN, to_reals<0>(planes[0].at[step] >> 4 * i));
        if constexpr (Q::ZERO_POINT) q = fma2(__byte_perm(zeros, 0, own_row), MINUS_ONE, q);
        fragments[step][i] = fma2(q, __byte_perm(scales, 0, own_row), 0x80008000);
      }
    }
  }
};

// A stage holds X as [block][unit].
template <class Operand> DEVICE u32 unit_in_stage(u32 row, u32 k) {
  return (row / UNIT_ROWS * (BLOCK_K / Operand::UNIT_K) + k / Operand::UNIT_K) * Operand::UNIT_BYTES;
}

// Where a stage's units of one block start in the packed operand. A block past the end repeats the last.
template <class Operand> DEVICE const char *packed_units(const char *data, u32 row, u32 rows, u32 step) {
  const u64 block = least(row, rows - 1) / UNIT_ROWS;
  return data + (block * Operand::UNITS + step * (BLOCK_K / Operand::UNIT_K)) * Operand::UNIT_BYTES;
}
