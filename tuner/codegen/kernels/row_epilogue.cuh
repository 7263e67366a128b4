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
// In a round, a thread finishes Row::AHEAD runs, each AT_ONCE lines below the one before.
template <class Lines> struct RowEpilogue {
  static constexpr u32 AT_ONCE = Row::CREW / Row::LANES, ROUND = AT_ONCE * Row::AHEAD;
  static constexpr bool WHOLE_ROUNDS = Row::LINES % ROUND == 0;
  const OutputTile tile;
  const Lines lines;
  const u32 first_line = threadIdx.x % Row::CREW / Row::LANES, column = column_of_run(first_of(tile));
  const RowExpression expression{tile, {{0, column}, 0, true}};
  RowExpression::Inputs coming[Row::AHEAD];

  DEVICE RowEpilogue(const OutputTile &tile, const Lines &lines) : tile(tile), lines(lines) { fetch(0); }

  static DEVICE u32 first_of(const OutputTile &tile) { return tile.first_column / (GATED ? 2 : 1); }

  DEVICE RunAt run_at(u32 start, u32 turn) const {
    const u32 line = start + first_line, down = Lines::rows_in(turn * AT_ONCE), row = lines.row(line) + down;
    return {{row, column}, down, row < lines.end_row && (WHOLE_ROUNDS || line + turn * AT_ONCE < Row::LINES)};
  }

  DEVICE void fetch(u32 start) {
    UNROLL for (u32 turn = 0; turn < Row::AHEAD; turn++) coming[turn] = RowExpression::fetch(tile, run_at(start, turn));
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
    ROLLED for (u32 start = 0; start < Row::LINES && lines.row(start) < lines.end_row; start += ROUND) {
      RowExpression::Inputs inputs[Row::AHEAD];
      UNROLL for (u32 turn = 0; turn < Row::AHEAD; turn++) inputs[turn] = coming[turn];
      if (start + ROUND < Row::LINES) fetch(start + ROUND);
      stage(start);

      Real totals[Row::REDUCTIONS + 1][Row::AHEAD];
      UNROLL for (u32 turn = 0; turn < Row::AHEAD; turn++) finish_run(start, turn, inputs[turn], totals);
      auto in_round = [&](u32 turn) { return run_at(start, turn); };
      if constexpr (SLICES == 1)
        write_all_parts(RowExpression::Reductions{}, tile, first_of(tile) / Row::WIDTH, totals, in_round);
    }
  }

  // A run outside the tile is computed from whatever is there, and dropped.
  DEVICE void finish_run(u32 start, u32 turn, const RowExpression::Inputs &inputs, auto &totals) const {
    const RunAt at = run_at(start, turn);
    const u32 along = least(along_segment(), Row::WIDTH - Row::RUN), first = start % Row::STAGED + first_line;
    const u32 line = WHOLE_ROUNDS ? first : least(first + turn * AT_ONCE, Row::STAGED - 1),
              further = WHOLE_ROUNDS * turn * AT_ONCE;
    Accumulator gates[Row::RUN], ups[Row::RUN];
    lines.read(line, further, along, false, gates);
    if constexpr (GATED) lines.read(line, further, along, true, ups);
    if constexpr (SLICES > 1) { // `reduce` finishes them
      FOR_RUN(i) if (at.holds(i)) tile.partial_sums(at.row)[at.column + i] = gates[i];
    } else {
      Real own[Row::REDUCTIONS + 1];
      expression.finish(tile, inputs, gates, GATED ? ups : gates, at, own);
      UNROLL for (u32 i = 0; i < Row::REDUCTIONS; i++) totals[i][turn] = own[i];
    }
  }
};
