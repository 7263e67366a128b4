// Quantises A into workspace. A team of threads takes one segment of a row: all of it, or 128 of K.

#pragma once

#include "convert.cuh"
#include "generated_constants.cuh"
#include "types.cuh"

template <class P> DEVICE u8 quantised(float value) {
  u16 bits;
  if constexpr (P::MANTISSA == 0)
    asm("cvt.rni.sat.s8.f32 %0, %1;" : "=h"(bits) : "f"(value));
  else if constexpr (P::MANTISSA == 3)
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, 0f00000000, %1;" : "=h"(bits) : "f"(value));
  else
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, 0f00000000, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

template <u32 TEAM> DEVICE u32 largest_in_team(u32 value) {
  UNROLL for (u32 distance = least(TEAM, 32u) / 2; distance; distance /= 2) {
    value = max(value, __shfl_xor_sync(~0u, value, distance));
  }
  if constexpr (TEAM > 32) {
    __shared__ u32 of_warps[TEAM / 32];
    if (lane_id() == 0) of_warps[threadIdx.x / 32] = value;
    __syncthreads();
    value = largest_in_team<32>(of_warps[lane_id() % (TEAM / 32)]);
  }
  return value;
}

extern "C" __global__ void __launch_bounds__(Prepare::THREADS) prepare(const __grid_constant__ Preparing job) {
  using P = Prepare;
  using Given = Vector<P::Given, P::RUN>;
  constexpr u32 IN_A_ROW = (u64(K) + P::SEGMENT - 1) / P::SEGMENT;
  const u64 team = (u64(blockIdx.x) * P::THREADS + threadIdx.x) / P::TEAM;
  const u64 segment = least(team, job.rows * IN_A_ROW - 1), row = segment / IN_A_ROW;
  const u32 first = segment % IN_A_ROW * P::SEGMENT + threadIdx.x % P::TEAM * P::RUN;
  auto read = [&](u32 k) {
    const auto word =
        *reinterpret_cast<const Word<sizeof(Given)> *>(job.source + row * P::PITCH + 2 * least(k, K - P::RUN));
    return reinterpret_cast<const Given &>(word);
  };
  wait_for_previous_kernel();

  float scale;
  if constexpr (SCALE == Scale::tensor) {
    scale = *job.scales;
  } else {
    // As integers, a NaN is the largest of all. It then reaches the scale, and so every output of its row.
    u32 largest = 0;
    _Pragma("unroll 4") for (u32 k = 0; k < P::SEGMENT; k += P::TEAM * P::RUN) {
      UNROLL for (const P::Given value : read(first + k).at) largest = max(largest, value.bits & 0x7fffu);
    }
    scale = widen(P::Given{u16(largest_in_team<P::TEAM>(largest))}) / P::LARGEST;
    scale = scale < 0x1p-100f ? 0x1p-100f : scale; // so that zeros give zeros
    if (team == segment && threadIdx.x % P::TEAM == 0) job.scales[segment] = scale;
  }

  // One correction makes the product with the reciprocal a correctly rounded quotient.
  const float reciprocal = 1 / scale;
  _Pragma("unroll 4") for (u32 k = 0; k < P::SEGMENT; k += P::TEAM * P::RUN) {
    const Given values = read(first + k);
    Vector<u8, P::RUN> bytes;
    UNROLL for (u32 i = 0; i < P::RUN; i++) {
      const float value = widen(values.at[i]), guess = value * reciprocal;
      const bool overflowed = SCALE == Scale::tensor && fabsf(guess) > 0x1p127f; // which correcting would make a NaN
      bytes.at[i] = quantised<P>(overflowed ? guess : fmaf(fmaf(-guess, scale, value), reciprocal, guess));
    }
    if (team == segment && first + k < K)
      *reinterpret_cast<Word<P::RUN> *>(job.to + row * P::LDD + first + k) = reinterpret_cast<Word<P::RUN> &>(bytes);
  }
}
