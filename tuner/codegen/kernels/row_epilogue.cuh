// From a tile's sums to its outputs, by the workload's `RowExpression`. A crew of Row::CREW threads shares Row::LINES
// of the tile's rows, and finds their sums in shared memory.

#pragma once

#include "generated_constants.cuh"
#include "generated_row_expression.cuh"
#include "output_tile.cuh"
#include "runs.cuh"
#include "tiling.cuh"
#include "types.cuh"

// A thread's place in its segment, in columns. Where a tile's width is no power of two, the last lanes have none.
DEVICE u32 along_segment() { return lane_id() % Row::LANES * Row::RUN; }
DEVICE u32 column_of_run(u32 first_column) { return along_segment() < Row::WIDTH ? first_column + along_segment() : N; }

// `Lines` says which row of D each of the crew's lines is, in rising order, and gives their sums.
template <class Lines> struct RowEpilogue {
  static constexpr u32 AT_ONCE = Row::CREW / Row::LANES, ROUND = AT_ONCE * Row::AHEAD; // lines
  const OutputTile tile;
  const Lines lines;
  const u32 first_line = threadIdx.x % Row::CREW / Row::LANES, column = column_of_run(first_of(tile));
  const RowExpression expression{tile, {0, column}};
  RowExpression::Inputs coming[Row::AHEAD];

  DEVICE RowEpilogue(const OutputTile &tile, const Lines &lines) : tile(tile), lines(lines) { fetch(0); }

  static DEVICE u32 first_of(const OutputTile &tile) { return tile.first_column / (GATED ? 2 : 1); }

  DEVICE u32 row_of(u32 line) const { return line < Row::LINES ? lines.row(line) : tile.end_row; }

  DEVICE void fetch(u32 start) {
    UNROLL for (u32 turn = 0; turn < Row::AHEAD; turn++) {
      coming[turn] = RowExpression::fetch(tile, {row_of(start + turn * AT_ONCE + first_line), column});
    }
  }

  // Asks L2 for the crew's inputs, which would otherwise come from DRAM when the main loop is over.
  static DEVICE void prefetch(const OutputTile &tile, const Lines &lines) {
    constexpr u32 STEP = 32, ACROSS = ceil_div(Row::WIDTH, STEP);
    ROLLED for (u32 index = threadIdx.x % Row::CREW; index < Row::LINES * ACROSS; index += Row::CREW) {
      const Coordinate at{lines.row(index / ACROSS), first_of(tile) + index % ACROSS * STEP};
      if (tile.holds(at)) RowExpression::prefetch(tile, at);
    }
  }

  // Each round's inputs are fetched during the round before. `stage` readies the sums from a line on.
  DEVICE void finish(auto &&stage) {
    ROLLED for (u32 start = 0; start < Row::LINES && lines.row(start) < tile.end_row; start += ROUND) {
      RowExpression::Inputs inputs[Row::AHEAD];
      UNROLL for (u32 turn = 0; turn < Row::AHEAD; turn++) inputs[turn] = coming[turn];
      if (start + ROUND < Row::LINES) fetch(start + ROUND);
      stage(start);
      UNROLL for (u32 turn = 0; turn < Row::AHEAD; turn++)
          finish_run(start + turn * AT_ONCE + first_line, inputs[turn]);
    }
  }

  // A run outside the tile is computed from whatever is there, and dropped.
  DEVICE void finish_run(u32 line, const RowExpression::Inputs &inputs) const {
    const Coordinate at{row_of(line), column};
    const u32 along = least(along_segment(), Row::WIDTH - Row::RUN);
    Accumulator gates[Row::RUN], ups[Row::RUN];
    lines.read(least(line, Row::LINES - 1), along, false, gates);
    if constexpr (GATED) lines.read(least(line, Row::LINES - 1), along, true, ups);
    if constexpr (SLICES > 1) { // `reduce` finishes them
      FOR_RUN(i) if (tile.holds({at.row, at.column + i})) tile.partial_sums(at.row)[at.column + i] = gates[i];
    } else {
      expression.finish(tile, inputs, gates, GATED ? ups : gates, at);
    }
  }
};
