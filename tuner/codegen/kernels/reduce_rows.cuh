// Adds the slices of K in index order, so that the bits repeat, and applies an epilogue that goes by rows.

#pragma once

#include "generated_constants.cuh"
#include "runs.cuh"
#include "types.cuh"
#include "whole_rows.cuh"

extern "C" __global__ void __launch_bounds__(REDUCE_THREADS) reduce(const __grid_constant__ Call call) {
  wait_for_previous_kernel();
  finish_whole_rows(call, [&](u64 row, u32 column, Accumulator *sums, Accumulator *) {
    FOR_RUN(i) sums[i] = 0;
    _Pragma("unroll 4") for (u32 slice = 0; slice < SLICES; slice++) {
      FOR_RUN(i) sums[i] += call.partials[(slice * call.m * BATCH + row) * N + least(column + i, N - 1)];
    }
  });
}
