// Quantises A into workspace. A team of threads takes one segment of a row: all of it, or 128 of K.

#pragma once

#include "convert.cuh"
#include "generated_constants.cuh"
#include "quantisation.cuh"
#include "types.cuh"

template <u32 TEAM> DEVICE u32 largest_in_team(u32 value) {
  value = largest_among<least(TEAM, 32u)>(value);
  if constexpr (TEAM > 32) {
    __shared__ u32 of_warps[TEAM / 32];
    if (lane_id() == 0) of_warps[threadIdx.x / 32] = value;
    __syncthreads();
    value = largest_among<32>(of_warps[lane_id() % (TEAM / 32)]);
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
    u32 largest = 0;
    _Pragma("unroll 4") for (u32 k = 0; k < P::SEGMENT; k += P::TEAM * P::RUN) {
      UNROLL for (const P::Given value : read(first + k).at) largest = max(largest, value.bits & 0x7fffu);
    }
    scale = scale_for(largest_in_team<P::TEAM>(largest));
    if (team == segment && threadIdx.x % P::TEAM == 0) job.scales[row * SCALE_PITCH + segment % IN_A_ROW] = scale;
  }

  const Divider divider{scale};
  _Pragma("unroll 4") for (u32 k = 0; k < P::SEGMENT; k += P::TEAM * P::RUN) {
    const Given values = read(first + k);
    auto quotient = [&](u32 i) { return divider.quotient(widen(values.at[i % P::RUN])); };
    Vector<u16, (P::RUN + 1) / 2> bytes;
    UNROLL for (u32 i = 0; i < P::RUN; i += 2) bytes.at[i / 2] = quantised(quotient(i), quotient(i + 1));
    if (team == segment && first + k < K)
      *reinterpret_cast<Word<P::RUN> *>(job.to + row * P::LDD + first + k) = reinterpret_cast<Word<P::RUN> &>(bytes);
  }
}
