// Where a tile's outputs go, and where its epilogue finds the call's numbers, vectors and matrices.

#pragma once

#include "generated_constants.cuh"
#include "projections.cuh"
#include "routing.cuh"
#include "tiling.cuh"
#include "types.cuh"

// Writes those of COUNT neighbours that lie in a row of D. They start at a multiple of COUNT.
template <int COUNT> DEVICE void store_run(Out *row, u32 column, const Vector<Out, COUNT> &values) {
  using Whole = Word<sizeof(values)>;
  if (column + COUNT - 1 < N) {
    *reinterpret_cast<Whole *>(row + column) = reinterpret_cast<const Whole &>(values);
  } else if constexpr (N % COUNT != 0) {
    UNROLL for (u32 i = 0; i < N % COUNT; i++) {
      if (column < N) row[column + i] = values.at[i];
    }
  }
}

// From a coordinate along X and Y to one in D.
DEVICE Coordinate coordinate_in_d(u32 x, u32 y) { return SWAP ? Coordinate{y, x} : Coordinate{x, y}; }

// Where the outputs start of a part of a tile that has both runs of a gate.
DEVICE Coordinate corner_in_d(u32 x, u32 y) {
  const Coordinate at = coordinate_in_d(x, y);
  return {at.row, GATED ? at.column / 2 : at.column};
}

// The column of B that gives a column of D its gate value, or its up value. One past the end repeats the last.
DEVICE u32 column_of_b(u32 column, bool up) {
  column = least(column, N - 1);
  return GATE == Gate::interleaved ? 2 * column + up : GATE == Gate::halves && up ? column + N : column;
}

DEVICE u32 column_of_d(u32 column_in_b) { return GATE == Gate::interleaved ? column_in_b / 2 : column_in_b % N; }

DEVICE void prefetch_into_l2(const void *address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// It lies in one batch member or group.
struct OutputTile {
  const Call &call;
  const u32 end_row, first_column, batch, slice;

  static DEVICE OutputTile of(const Call &call, const Tile &tile) {
    return {call, tile.end_row(), tile.first_column(), tile.batch, tile.slice};
  }

  DEVICE u32 member() const { return GROUPED ? 0 : batch; } // of A and D
  DEVICE i64 offset(Coordinate at) const { return member() * call.d_batch_stride + at.row * LDD + at.column; }
  DEVICE bool holds(Coordinate at) const { return at.row < end_row && at.column < N; }
  DEVICE Projection projection(u32 column) const {
    return Projection::holding(Projections::ONE_IN_A_TILE ? first_column : column);
  }

  // In a layer of experts, that is the token. One past the end repeats the last.
  DEVICE u32 row_of_call(u32 row) const {
    row = least(row, end_row - 1);
    return GATHERS ? token_of(call, row) : row;
  }
  DEVICE Accumulator *partial_sums(u32 row) const { // of this slice of K
    return call.partials + ((u64(slice) * BATCH + batch) * end_row + row) * N;
  }

  DEVICE Real alpha() const { return Real(TAKES_ALPHA ? call.alpha : 1) * Real(1ull << SUM_SHIFT); } // see widen_e2m1
  DEVICE Real beta() const { return call.beta; }

  // An array may be stacked, with a part for each member of the batch, or for each group.
  template <bool BY_MEMBER, bool BY_GROUP> DEVICE u64 part() const {
    return (GROUPED ? BY_GROUP : BY_MEMBER) ? batch : 0;
  }
  template <bool... STACKED, class T> DEVICE const T *of_matrix(const T *values) const {
    return values + part<STACKED...>();
  }
  template <bool... STACKED, class T> DEVICE const T *of_row(const T *values, u32 row) const {
    return values + (part<STACKED...>() * end_row + row_of_call(row));
  }
  template <bool... STACKED, class T> DEVICE const T *of_column(const T *values, u32 column) const {
    return values + (part<STACKED...>() * B_COLUMNS + column);
  }

  DEVICE const Out *bias(u32 column) const {
    if constexpr (Projections::SEPARATE_WEIGHTS) {
      const Projection own = projection(column);
      return own.pick(call.bias, call.bias1, call.bias2) + (column - own.start);
    }
    return of_column<false, true>(call.bias, column);
  }

  template <int COUNT> DEVICE void store(const Vector<Out, COUNT> &values, Coordinate at) const {
    if (at.row >= end_row) return;
    if constexpr (Projections::SEPARATE_OUTPUTS) {
      const Projection own = projection(at.column);
      store_run(own.pick(call.d, call.d1, call.d2) + (i64(at.row) * own.width - own.start), at.column, values);
    } else {
      store_run(call.d + offset({at.row, 0}), at.column, values);
    }
  }
};
