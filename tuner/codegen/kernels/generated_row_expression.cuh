// An example, for an editor. `epilogue/cuda_rows.py` generates this header for an epilogue that goes by rows.
// This one is d[m, n] = acc + residual[m, n]; squares[m] = row_sum(d * d).

#pragma once

#include "activations.cuh"
#include "arrays.cuh"
#include "generated_constants.cuh"
#include "output_tile.cuh"
#include "runs.cuh"
#include "types.cuh"

using Residual = Array<Out, Unfolded, Unfolded>;
using Squares = Array<float, Unfolded, NoAxis>;

struct RowExpression {
  using Reductions = Choices<Sum>; // over whole rows
  Real alpha;

  // At a tile's start: what is the same in every row of a thread's columns.
  DEVICE RowExpression(const OutputTile &tile, RunAt at) : alpha(tile.alpha()) {}

  // What a run needs from memory, which is asked for some runs ahead.
  struct Inputs {
    Fetched<Residual> residual;
  };
  static DEVICE Inputs fetch(const OutputTile &tile, RunAt at) {
    return {Fetched<Residual>::at(tile, tile.call.tensor0, at)};
  }

  // For each run. Without a gate, only `gates` are used. All lanes of a warp call it together.
  DEVICE void finish(const OutputTile &tile, const Inputs &inputs, const Accumulator *gates, const Accumulator *ups,
                     RunAt at, Real *totals) const {
    Run d, squares;
    FOR_RUN(i) d[i] = alpha * to_real(gates[i]) + inputs.residual[i];
    FOR_RUN(i) squares[i] = d[i] * d[i];
    write_run<ArrayD<Out>>(tile, tile.call.d, at, d);
    totals[0] = total_of_run<Sum>(at, squares);
  }

  // For each row, by a whole warp, once all its runs are finished.
  static DEVICE void finish_row(const OutputTile &tile, Coordinate at) {
    const Real total = join_parts<Sum>(tile, 0, at.row);
    if (lane_id() == 0) *Squares::address(tile, tile.call.tensor1, at) = total;
  }

  static DEVICE void prefetch(const OutputTile &tile, Coordinate at) {
    prefetch_into_l2(Residual::address(tile, tile.call.tensor0, at));
  }
};
