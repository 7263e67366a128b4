// The arithmetic that quantises A. Whichever kernel does that, the bits are the same.

#pragma once

#include "convert.cuh"
#include "generated_constants.cuh"
#include "types.cuh"

// Magnitudes are compared as integers, where a NaN is the largest of all. It then reaches the scale, and so every
// output of its row.
template <u32 LANES> DEVICE u32 largest_among(u32 magnitude) {
  UNROLL for (u32 distance = LANES / 2; distance; distance /= 2) {
    magnitude = max(magnitude, __shfl_xor_sync(~0u, magnitude, distance));
  }
  return magnitude;
}

DEVICE float scale_for(u32 largest) {
  const float scale = widen(Prepare::Given{u16(largest)}) / Prepare::LARGEST;
  return scale < 0x1p-100f ? 0x1p-100f : scale; // so that zeros give zeros
}

struct Divider {
  const float scale, reciprocal = 1 / scale;

  // One correction makes the product with the reciprocal a correctly rounded quotient.
  DEVICE float quotient(float value) const {
    const float guess = value * reciprocal;
    const bool overflowed = SCALE == Scale::tensor && fabsf(guess) > 0x1p127f; // which correcting would make a NaN
    return overflowed ? guess : fmaf(fmaf(-guess, scale, value), reciprocal, guess);
  }
};

template <class P = Prepare> DEVICE u16 quantised(float low, float high) {
  if constexpr (P::MANTISSA == 0) {
    u16 bytes[2];
    asm("cvt.rni.sat.s8.f32 %0, %2; cvt.rni.sat.s8.f32 %1, %3;"
        : "=&h"(bytes[0]), "=h"(bytes[1])
        : "f"(low), "f"(high));
    return bytes[0] & 0xff | bytes[1] << 8;
  } else {
    return P::MANTISSA == 3 ? narrow_bytes<e4m3>(low, high) : narrow_bytes<e5m2>(low, high);
  }
}
