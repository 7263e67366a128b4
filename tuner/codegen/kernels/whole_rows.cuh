// An epilogue that goes by rows, for sums that lie in global memory. A block finishes Row::OF_A_BLOCK whole rows.

#pragma once

#include "generated_constants.cuh"
#include "generated_row_expression.cuh"
#include "output_tile.cuh"
#include "row_epilogue.cuh"
#include "types.cuh"

// Rows are counted through the whole batch. One past the end gives a place that no tile holds.
struct RowOfBatch {
  const u32 member, row;

  DEVICE RowOfBatch(const Call &call, u64 index)
      : member(BATCH > 1 ? least<u64>(index / call.m, BATCH - 1) : 0),
        row(least<u64>(index - member * call.m, call.m)) {}
  DEVICE OutputTile tile(const Call &call, u32 column) const { return {call, u32(call.m), column, member, 0}; }
};

// `read` takes a row of the batch and a column, and fills in the run's gates and ups.
DEVICE void finish_whole_rows(const Call &call, auto &&read) {
  constexpr u32 SEGMENTS = Row::OF_A_BLOCK * Row::SEGMENTS;
  const u64 first = u64(blockIdx.x) * Row::OF_A_BLOCK, rows = call.m * BATCH;
  _Pragma("unroll 2") for (u32 start = 0; start < SEGMENTS; start += REDUCE_THREADS / Row::LANES) {
    const u32 segment = start + threadIdx.x / Row::LANES;
    const u64 index = segment < SEGMENTS ? first + segment / Row::SEGMENTS : rows;
    const RowOfBatch own(call, index);
    const RunAt at{{own.row, column_of_run(segment % Row::SEGMENTS * Row::WIDTH)}, 0, own.row < call.m};
    const OutputTile tile = own.tile(call, at.column);
    Accumulator gates[Row::RUN], ups[Row::RUN];
    read(least(index, rows - 1), at.column, gates, ups);
    Real totals[Row::REDUCTIONS + 1][1];
    RowExpression(tile, at).finish(tile, RowExpression::fetch(tile, at), gates, GATED ? ups : gates, at, *totals);
    write_all_parts(RowExpression::Reductions{}, tile, segment % Row::SEGMENTS, totals, [&](u32) { return at; });
  }
  if (!Row::HAS_OUTPUTS) return;
  __syncthreads();
  for (u64 index = first + threadIdx.x / 32; index < least(first + Row::OF_A_BLOCK, rows);
       index += REDUCE_THREADS / 32) {
    const RowOfBatch own(call, index);
    RowExpression::finish_row(own.tile(call, 0), {own.row, 0});
  }
}
