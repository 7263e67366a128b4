// Narrow weights become pairs of A's 16-bit type, in registers, by bit operations that every architecture has.

#pragma once

#include "types.cuh"

template <class T> constexpr u32 MANTISSA_OF = SAME<T, f16> ? 10 : 7;
template <class T> constexpr u32 EXPONENT_BIAS_OF = SAME<T, f16> ? 15 : 127;
constexpr u32 BOTH = 0x10001; // puts 16 bits in both halves

template <class T> DEVICE constexpr u32 power_of_two(int exponent) {
  return (EXPONENT_BIAS_OF<T> + exponent << MANTISSA_OF<T>)*BOTH;
}

template <class T> DEVICE u32 fma2(u32 a, u32 b, u32 c = 0x8000 * BOTH) {
  if constexpr (SAME<T, f16>)
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// Two nibbles less OFFSET, exactly: placed in the fraction of MAGIC, whose last bit is worth 1, they add to it.
template <class T, u32 OFFSET> DEVICE u32 widen_integers(u32 nibbles) {
  constexpr u32 MAGIC = power_of_two<T>(MANTISSA_OF<T>);
  asm("lop3.b32 %0, %0, 0x000f000f, %1, 0xea;" : "+r"(nibbles) : "r"(MAGIC)); // (a & b) | c
  return fma2<T>(nibbles, power_of_two<T>(0), MAGIC | (0x8000 | OFFSET) * BOTH);
}

// A small float whose exponent and fraction lie at the bottom of a wider one's is that value times a power of two,
// subnormals included. An FP8 NaN or infinity becomes a large number.
template <class T, u32 MANTISSA> DEVICE u32 widen_fp8(u32 two_bytes) {
  constexpr u32 SHIFT = MANTISSA_OF<T> - MANTISSA, BIAS = MANTISSA == 3 ? 7 : 15;
  asm("prmt.b32 %0, %0, 0, 0x9180;" : "+r"(two_bytes)); // each with its sign spread over the byte above
  return fma2<T>(two_bytes << SHIFT & (0x8000 | 0x7f << SHIFT) * BOTH, power_of_two<T>(EXPONENT_BIAS_OF<T> - BIAS));
}

// Half a word holds four e2m1 values. Three lie a shift away from their place in a bf16, and the last fills the gaps.
DEVICE u32 placed_e2m1(u32 nibble, u32 i) {
  const u32 sign = nibble >> 3, size = nibble & 7;
  return i < 3 ? (sign << 15 | size << 6) >> 3 * i : sign << 14 | (size & 4) << 11 | (size & 3) << 10;
}

// A bf16 is left at 2^-126 of its value, to save a multiply. Its scale makes up all of that but SUM_SHIFT, and the
// epilogue the rest.
template <class T> DEVICE u32 widen_e2m1(u32 word, u32 i) {
  const u32 pair = i < 3 ? word << 3 * i & 0x81c0 * BOTH
                         : (word << 1 & 0x8000 * BOTH) | (word >> 5 & 0x100 * BOTH) | (word >> 4 & 0xc0 * BOTH);
  return SAME<T, bf16> ? pair : fma2<T>(pair + (pair & 0x1c0 * BOTH) * 7, power_of_two<T>(14));
}

// The e4m3 pair in one half of a word, as bf16 at 2^-120 of its value. As with e2m1, its scale makes that up.
DEVICE u32 widen_mxfp8(u32 word, u32 half) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(half ? 0xb3a2 : 0x9180)); // each under copies of its sign
  return word << 4 & 0x87f0 * BOTH;
}

// An A fragment of 16 x 16, from a swizzled tile of FP8 weights as they lie.
template <class Operand> DEVICE void fetch_fp8(u32 *fragment, u32 tile, u32 top, u32 k) {
  using Format = typename Operand::Format;
  UNROLL for (u32 i = 0; i < 4; i++) {
    const u32 row = top + i % 2 * 8 + lane_id() / 4, byte = k % 128 + i / 2 * 8 + lane_id() % 4 * 2;
    const u32 two_bytes = shared_at<u16>(tile + k / 128 * Operand::LINES * 128 + swizzled<128>(row, byte));
    fragment[i] = widen_fp8<typename Format::Real, Format::MANTISSA>(two_bytes);
  }
}
