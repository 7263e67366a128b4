// An example, for an editor. `epilogue/cuda.py` generates this header for each kernel, from the workload's epilogue.
// This one computes D = alpha * A B.

#pragma once

#include "activations.cuh"
#include "generated_constants.cuh"
#include "output_tile.cuh"
#include "types.cuh"

struct Expression {
  Real alpha;

  // At a tile's start: what is the same for all its outputs.
  DEVICE explicit Expression(const OutputTile &tile) : alpha(tile.alpha()) {}

  // For each output. Without a gate, only `gate` is used.
  DEVICE Real operator()(const OutputTile &tile, Accumulator gate, Accumulator up, Coordinate at) const {
    return alpha * to_real(gate);
  }

  // Asks L2 for the vectors' values for a row of A and a column of B.
  static DEVICE void prefetch(const OutputTile &tile, Coordinate at) {}
};
