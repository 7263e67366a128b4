// Copies A into workspace with K in the order that `pack` gave to act-order weights, which is that of their groups.

#pragma once

#include "generated_constants.cuh"
#include "types.cuh"

extern "C" __global__ void __launch_bounds__(Prepare::THREADS) prepare(const __grid_constant__ Preparing job) {
  using P = Prepare;
  constexpr u32 IN_A_ROW = (u64(K) + P::SEGMENT - 1) / P::SEGMENT * P::TEAM, RUN = P::SEGMENT / P::TEAM;
  const u64 index = u64(blockIdx.x) * P::THREADS + threadIdx.x, row = index / IN_A_ROW;
  const u32 first = index % IN_A_ROW * RUN;
  wait_for_previous_kernel();
  if (row >= job.rows || first >= K) return;

  const u16 *from = reinterpret_cast<const u16 *>(job.source + row * P::PITCH);
  Vector<u16, RUN> values;
  UNROLL for (u32 i = 0; i < RUN; i++) values.at[i] = from[job.order[least(first + i, K - 1)]];
  *reinterpret_cast<Word<2 * RUN> *>(job.to + 2 * (row * P::LDD + first)) = reinterpret_cast<Word<2 * RUN> &>(values);
}
