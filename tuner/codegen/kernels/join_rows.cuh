// Writes an epilogue's outputs [m], from the parts that each tile has left. A warp takes a row.

#pragma once

#include "generated_constants.cuh"
#include "generated_row_expression.cuh"
#include "routing.cuh"
#include "types.cuh"
#include "whole_rows.cuh"

// Rows after the last group's end belong to none, and are left as they are.
DEVICE u32 rows_in_groups(const Call &call) {
  int end = 0;
  for (u32 group = lane_id(); group < GROUPS; group += 32) end = max(end, call.offsets[group]);
  UNROLL for (u32 distance = 1; distance < 32; distance *= 2) end = max(end, __shfl_xor_sync(~0u, end, distance));
  return end;
}

extern "C" __global__ void __launch_bounds__(REDUCE_THREADS) join_rows(const __grid_constant__ Call call) {
  start_next_kernel(); // this one is over before that is ready, so it should get ready beside the GEMM
  const RowOfBatch own(call, u64(blockIdx.x) * (REDUCE_THREADS / 32) + threadIdx.x / 32);
  wait_for_previous_kernel();
  if (own.row >= call.m || (GROUPED && own.row >= rows_in_groups(call))) return;
  RowExpression::finish_row(own.tile(call, 0), {own.row, 0});
}
