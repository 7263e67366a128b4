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

template <class T, class Wide> DEVICE T narrow(Wide value) {
  T out;
  if constexpr (SAME<T, f16>) {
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

// The tensor cores ignore the low 13 bits of a tf32, which alone would bias every product toward zero.
DEVICE u32 round_to_tf32(u32 bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
}
