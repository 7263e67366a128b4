// Adds the slices of K in index order, so that the bits repeat, and applies the epilogue.

#pragma once

#include "convert.cuh"
#include "epilogue.cuh"
#include "generated_constants.cuh"
#include "output_tile.cuh"
#include "types.cuh"

extern "C" __global__ void __launch_bounds__(REDUCE_THREADS) reduce(const __grid_constant__ Call call) {
  wait_for_previous_kernel();
  const u64 outputs = call.m * N * BATCH, index = u64(blockIdx.x) * REDUCE_THREADS + threadIdx.x;
  if (index >= outputs) return;
  Accumulator sum = 0;
  _Pragma("unroll 16") for (u32 slice = 0; slice < SLICES; slice++) sum += call.partials[slice * outputs + index];

  const u64 row = index / N;
  const Coordinate at{u32(BATCH > 1 ? row % call.m : row), u32(index % N)};
  const Epilogue epilogue(OutputTile{call, u32(call.m), at.column, u32(BATCH > 1 ? row / call.m : 0), 0});
  epilogue.store<1>({narrow<Out>(epilogue.output(sum, sum, at))}, at);
}
