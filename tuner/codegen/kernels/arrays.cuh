// Where the elements lie of the arrays that an epilogue names.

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
  static constexpr bool LIKE_D = SAME<Rows, Unfolded> && SAME<Columns, Unfolded>;
  static constexpr u32 SHARED_BY = Columns::DIVISOR; // neighbouring columns that have one element
  // So many neighbours lie together, and are aligned, wherever they start at a multiple of that.
  static constexpr u32 ALIGNED = SHARED_BY > 1 ? 1 : lowest_bit(D_RUN | N | Columns::MODULUS | 16 / sizeof(T));

  // A place past the end stands for the last one.
  static DEVICE T *address(const OutputTile &tile, const void *data, Coordinate at) {
    return below(tile, data, {least(at.row, tile.end_row - 1), least(at.column, N - 1)}, 0);
  }

  // So many rows `down` from a place. Where that is a constant, so is its distance in memory.
  static DEVICE T *below(const OutputTile &tile, const void *data, Coordinate at, u32 down) {
    constexpr bool EVENLY_SPACED = SAME<Rows, Unfolded> && !GATHERS;
    T *first = static_cast<T *>(const_cast<void *>(data));
    if constexpr (LIKE_D && !GATHERS) return first + tile.offset(at) + down * LDD;
    const u32 row = EVENLY_SPACED ? at.row : Rows::index(tile.row_of_call(at.row + down));
    const u64 line = SAME<Rows, NoAxis> ? 0 : u64(tile.member()) * Rows::extent(tile.call.m) + row;
    return first + (line * Columns::extent(N) + Columns::index(at.column)) +
           u64(down) * EVENLY_SPACED * Columns::extent(N);
  }
};

// D itself, which may be an array for each projection.
template <class T> struct ArrayD : Array<T, Unfolded, Unfolded> {
  static DEVICE T *below(const OutputTile &tile, const void *, Coordinate at, u32 down) {
    const Call &call = tile.call;
    if constexpr (Projections::SEPARATE_OUTPUTS) {
      const Projection own = tile.projection(at.column);
      T *first = reinterpret_cast<T *>(own.pick(call.d, call.d1, call.d2));
      return first + (i64(at.row) * own.width + at.column - own.start) + u64(down) * own.width;
    }
    return reinterpret_cast<T *>(call.d) + tile.offset(at) + down * LDD;
  }
};
