// Where the elements lie of the arrays that an epilogue names. A place past the end stands for the last one.

#pragma once

#include "generated_constants.cuh"
#include "output_tile.cuh"
#include "projections.cuh"
#include "routing.cuh"
#include "types.cuh"

// From a row or column to an index: i / DIVISOR, or i % MODULUS.
template <u32 GIVEN_DIVISOR, u32 GIVEN_MODULUS> struct Fold {
  static constexpr u32 DIVISOR = GIVEN_DIVISOR, MODULUS = GIVEN_MODULUS;

  static DEVICE u32 index(u32 i) { return MODULUS ? i % (MODULUS + !MODULUS) : i / DIVISOR; }
  static DEVICE u32 extent(u32 count) { return MODULUS ? MODULUS : ceil_div(count, DIVISOR); }
};
using Unfolded = Fold<1, 0>;
using NoAxis = Fold<1, 1>;

template <class T, class Rows, class Columns> struct Array {
  using Element = T;
  static constexpr u32 SHARED_BY = Columns::DIVISOR; // neighbouring columns that have one element
  // So many neighbours lie together, and are aligned, wherever they start at a multiple of that.
  static constexpr u32 ALIGNED = SHARED_BY > 1 ? 1 : lowest_bit(D_RUN | N | Columns::MODULUS | 16 / sizeof(T));

  template <u32 COUNT = 1> static DEVICE T *address(const OutputTile &tile, const void *data, Coordinate at) {
    T *first = static_cast<T *>(const_cast<void *>(data));
    const u32 row = tile.row_of_call(at.row), column = least(at.column, N - COUNT);
    if constexpr (SAME<Rows, Unfolded> && SAME<Columns, Unfolded> && !GATHERS)
      return first + tile.offset({row, column});
    const u64 line = SAME<Rows, NoAxis> ? 0 : u64(tile.member()) * Rows::extent(tile.call.m) + Rows::index(row);
    return first + (line * Columns::extent(N) + Columns::index(column));
  }
};

// D itself, which may be an array for each projection. It takes only places that the tile holds.
template <class T> struct ArrayD : Array<T, Unfolded, Unfolded> {
  template <u32 COUNT = 1> static DEVICE T *address(const OutputTile &tile, const void *, Coordinate at) {
    const Call &call = tile.call;
    if constexpr (Projections::SEPARATE_OUTPUTS) {
      const Projection own = tile.projection(at.column);
      return reinterpret_cast<T *>(own.pick(call.d, call.d1, call.d2)) +
             (i64(at.row) * own.width + at.column - own.start);
    }
    return reinterpret_cast<T *>(call.d) + tile.offset(at);
  }
};
