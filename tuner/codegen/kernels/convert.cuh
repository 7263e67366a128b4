// Conversions between the types that memory holds and those that arithmetic uses. All round to nearest even.

#pragma once

#include "types.cuh"

template <class T> DEVICE T widen(T value) { return value; }

DEVICE float widen(bf16 value) { return __uint_as_float(u32(value.bits) << 16); }

DEVICE float widen(f16 value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

DEVICE float widen(e5m2 value) { return widen(f16{u16(value.bits << 8)}); }

DEVICE float widen(e4m3 value) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16(value.bits)));
  return widen(f16{u16(pair)});
}

// Of those in a word of memory. A bf16 needs one instruction.
template <class T, class Piece> DEVICE auto widen_element(const Piece &piece, u32 index) {
  if constexpr (SAME<T, bf16> && sizeof piece >= 4)
    return __uint_as_float(index % 2 ? piece.at[index / 2] & 0xffff0000 : piece.at[index / 2] << 16);
  else
    return widen(same_bits<Vector<T, sizeof piece / sizeof(T)>>(piece).at[index]);
}

// Two FP8 values, from sm_89 on. They saturate.
template <class T> DEVICE u16 narrow_bytes(float low, float high) {
  u16 pair;
  if constexpr (SAME<T, e4m3>)
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  else
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

template <class T, class Wide> DEVICE T narrow(Wide value) {
  T out;
  if constexpr (sizeof(T) == 1) {
    out.bits = narrow_bytes<T>(value, 0);
  } else if constexpr (SAME<T, f16>) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(out.bits) : "f"(value));
  } else if constexpr (SAME<T, bf16> && __CUDA_ARCH__ >= 800) {
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(out.bits) : "f"(value));
  } else if constexpr (SAME<T, bf16>) {
    const u32 bits = __float_as_uint(value);
    out.bits = value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  } else {
    out = value;
  }
  return out;
}

// Two 16-bit values in one instruction, from sm_80 on.
template <class T, class Wide> DEVICE u32 narrow_pair(Wide low, Wide high) {
  u32 pair;
  if constexpr (SAME<T, f16>)
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

template <class T, u32 COUNT, class Wide> DEVICE Word<COUNT * sizeof(T)> narrow_all(const Wide *values) {
  if constexpr (COUNT > 1 && sizeof(T) <= 2 && __CUDA_ARCH__ >= 800) {
    Word<2 * sizeof(T)> pairs[COUNT / 2];
    UNROLL for (u32 i = 0; i < COUNT; i += 2) {
      if constexpr (sizeof(T) == 1)
        pairs[i / 2] = narrow_bytes<T>(values[i], values[i + 1]);
      else
        pairs[i / 2] = {narrow_pair<T>(values[i], values[i + 1])};
    }
    return same_bits<Word<COUNT * sizeof(T)>>(pairs);
  } else {
    T narrowed[COUNT];
    UNROLL for (u32 i = 0; i < COUNT; i++) narrowed[i] = narrow<T>(values[i]);
    return same_bits<Word<COUNT * sizeof(T)>>(narrowed);
  }
}

// The tensor cores ignore the low 13 bits of a tf32, which alone would bias every product toward zero.
DEVICE u32 round_to_tf32(u32 bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
}
