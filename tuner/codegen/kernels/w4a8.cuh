// 4-bit weights for the FP8 tensor cores: their packed unit, and the bit operations that make e4m3 fragments of it.
//
// The e4m3 codes 0..15 are those numbers times 2^-9, so an integer less its zero point needs only a sign and a size.
// Its group's scale multiplies a short sum as that joins the total. MXFP4's groups are too short for that to be fast:
// four share the largest of their scales, and each lowers its values' exponents by a shift of its own.

#pragma once

#include "generated_constants.cuh"
#include "packed.cuh"
#include "types.cuh"

constexpr bool W4A8 = X::PACKING == Packing::quantised && X::BITS == 8;
constexpr u32 EVERY_BYTE = 0x01010101, SIGNS = 0x80 * EVERY_BYTE;
constexpr u32 MOST_SHIFT = 11; // past which 0.5 would be no normal e4m3

// Unlike __byte_perm, it spreads a byte's sign where a selector has its top bit.
DEVICE u32 permute_bytes(u32 low, u32 high, u32 selectors) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selectors));
  return low;
}

// A word has the eight values that a lane holds of one row of a 16 x 32 step: four for each `half` of its K. Words,
// scales and zeros lie where a QuantisedUnit's do, with a row of a step here for each step there.
template <class Q> struct W4a8Unit : QuantisedUnit<Q> {
  using Base = QuantisedUnit<Q>;
  static constexpr bool SIGN_AND_SIZE = Q::MANTISSA == 0 && Q::SIGNED && !Q::ZERO_POINT;
  static constexpr int EXCESS = Q::MANTISSA ? 6 : -9; // the power of two that fragments have, and scales undo

  // Of e2m1, after the scales: a word for each row, with a byte for each step.
  static DEVICE u32 shifts(u32 strip, u32 lane) { return Base::scale(0, 1, 0) + (strip * 8 + lane / 4) * 8; }

  // A value's bits within its word.
  static DEVICE u32 placed(u32 nibble, u32 half, u32 byte) {
    if constexpr (Q::MANTISSA) return (nibble & 7) << 16 * half + 4 * byte | nibble >> 3 << 8 * byte + 7 - 4 * half;
    if constexpr (!SIGN_AND_SIZE) return (nibble ^ Q::SIGNED * 8) << 8 * byte + 4 * half;
    const u32 bits = (nibble < 8 ? nibble : 0x80 | 15 - nibble) << 8 * byte; // a negative one's size, less 1
    return __funnelshift_l(bits, bits, 4 * half);
  }

  static DEVICE u32 integers(u32 word, u32 half, u32 zeros) {
    if constexpr (SIGN_AND_SIZE) {
      const u32 own = __funnelshift_r(word, word, 4 * half);
      return (own & 0x87 * EVERY_BYTE) + ((own & SIGNS) >> 7);
    }
    const u32 q = word >> 4 * half & 15 * EVERY_BYTE;
    if constexpr (!Q::ZERO_POINT) return q;
    const u32 below = zeros - q, above = q + (2 * SIGNS - zeros); // `zeros` has SIGNS too, so no byte borrows
    const u32 is_below = permute_bytes(below, 0, 0xba98);
    return below & is_below | (above ^ SIGNS) & ~is_below;
  }

  // From a table of the eight sizes, times 64.
  static DEVICE u32 floats(u32 word, u32 half, u32 shift) {
    const u32 low = 0x6c686000 - shift * 0x08080800, high = 0x7c787470 - shift * 0x08080808;
    return permute_bytes(low, high, (word & 0x77777777) >> 16 * half) | word << 4 * half & SIGNS;
  }
};

// What a lane holds of STEPS steps of a strip, which share their scales.
template <class Q, u32 STEPS> struct W4a8Weights {
  using Unit = W4a8Unit<Q>;
  static constexpr u32 LOADED = STEPS > 1 ? 4 : 2; // words at a time

  u32 first;
  u32 scales, zeros = 0;
  Vector<u32, 2> shifts{};
  Vector<u32, LOADED> words[2 * STEPS / LOADED];

  DEVICE W4a8Weights(u32 unit, u32 strip, u32 first) : first(first) {
    const u32 group = first * 32 / Q::GROUP;
    scales = shared_at<u32>(unit + Unit::scale(strip, group, lane_id()));
    if constexpr (Q::ZERO_POINT) zeros = shared_at<u32>(unit + Unit::zero(strip, group, lane_id()));
    if constexpr (Q::MANTISSA) shifts = shared_at<Vector<u32, 2>>(unit + Unit::shifts(strip, lane_id()));
    UNROLL for (u32 i = 0; i < 2 * STEPS; i += LOADED) {
      words[i / LOADED] = shared_at<Vector<u32, LOADED>>(unit + Unit::word(strip, 2 * first + i, 0, lane_id()));
    }
  }

  DEVICE void widen(u32 *fragment, u32 step) const {
    UNROLL for (u32 i = 0; i < 4; i++) {
      const u32 row = i % 2, index = 2 * step + row, word = words[index / LOADED].at[index % LOADED];
      fragment[i] = Q::MANTISSA ? Unit::floats(word, i / 2, __byte_perm(shifts.at[row], 0, 0x4440 + first + step))
                                : Unit::integers(word, i / 2, __byte_perm(zeros, 0, row * 0x2222));
    }
  }
};

// Of a thread's sum `i`, in the order of mma and wgmma, from its two rows' scales in bf16.
DEVICE float scale_of_sum(u32 scales, u32 i) { return __uint_as_float(i % 4 / 2 ? scales & 0xffff0000 : scales << 16); }
