// An epilogue that goes by rows gives each thread a run of neighbours in a row, and Row::LANES neighbouring threads a
// segment: a tile's width of that row. So loads and stores are wide, and other columns are a shuffle away.
//
// Every reduction is one binary tree over the columns, so its bits do not depend on a tile's width, if that is a
// power of two.

#pragma once

#include "activations.cuh"
#include "arrays.cuh"
#include "convert.cuh"
#include "generated_constants.cuh"
#include "output_tile.cuh"
#include "types.cuh"

#define FOR_RUN(i) UNROLL for (u32 i = 0; i < Row::RUN; i++)

struct Run {
  Real values[Row::RUN];

  DEVICE Real &operator[](u32 i) { return values[i]; }
  DEVICE Real operator[](u32 i) const { return values[i]; }

  static DEVICE Run of(const Run &run) { return run; }
  static DEVICE Run of(Real value) {
    Run run;
    FOR_RUN(i) run[i] = value;
    return run;
  }
};

// A run as memory has it. Nothing waits for its loads until it is indexed.
template <class From> struct Fetched {
  using T = typename From::Element;
  static constexpr u32 PIECE = least(From::ALIGNED, Row::RUN);
  using Piece = Word<PIECE * sizeof(T)>;
  Piece pieces[Row::RUN / PIECE];

  static DEVICE Fetched at(const OutputTile &tile, const void *data, Coordinate at) {
    Fetched run;
    UNROLL for (u32 first = 0; first < Row::RUN; first += PIECE) {
      const T *address = From::template address<PIECE>(tile, data, {at.row, at.column + first});
      run.pieces[first / PIECE] = *reinterpret_cast<const Piece *>(address);
    }
    return run;
  }

  DEVICE Real operator[](u32 i) const { return widen(same_bits<Vector<T, PIECE>>(pieces[i / PIECE]).at[i % PIECE]); }
};

template <class To> DEVICE void write_run(const OutputTile &tile, void *data, Coordinate at, const Run &run) {
  using T = typename To::Element;
  constexpr u32 PIECE = least(To::ALIGNED, Row::RUN),
                STEP = To::SHARED_BY > 1 ? lowest_bit(To::SHARED_BY | Row::RUN) : PIECE;
  UNROLL for (u32 first = 0; first < Row::RUN; first += STEP) {
    const Coordinate place{at.row, at.column + first};
    const auto piece = narrow_all<T, PIECE>(run.values + first);
    if (tile.holds(place) && place.column % To::SHARED_BY == 0)
      *reinterpret_cast<Word<PIECE * sizeof(T)> *>(To::template address<PIECE>(tile, data, place)) = piece;
  }
}

struct Sum {
  static DEVICE Real nothing() { return 0; }
  static DEVICE Real of(Real x, Real y) { return sum_of(x, y); }
};
struct Max {
  static DEVICE Real nothing() { return __uint_as_float(0xff800000); }
  static DEVICE Real of(Real x, Real y) { return larger(x, y); }
};

template <class Reduce, u32 LANES> DEVICE Real over_lanes(Real value) {
  UNROLL for (u32 distance = 1; distance < LANES; distance *= 2) {
    value = Reduce::of(value, __shfl_xor_sync(~0u, value, distance));
  }
  return value;
}

// Gives each column the total of its block.
template <class Reduce, u32 WIDTH> DEVICE Run over_block(Run run) {
  UNROLL for (u32 distance = 1; distance < least(WIDTH, Row::RUN); distance *= 2) {
    FOR_RUN(i) run[i] = i & distance ? run[i - distance] : Reduce::of(run[i], run[i | distance]);
  }
  return WIDTH > Row::RUN ? Run::of(over_lanes<Reduce, WIDTH / Row::RUN>(run[0])) : run;
}

template <u32 WIDTH> DEVICE Run rotate_half(const Run &run) {
  constexpr u32 HALF = WIDTH / 2, LANES = HALF / Row::RUN;
  Run rotated;
  FOR_RUN(i) {
    const Real partner = LANES ? __shfl_xor_sync(~0u, run[i], LANES) : run[(i ^ HALF) % Row::RUN];
    rotated[i] = (LANES ? lane_id() & LANES : i & HALF) ? partner : -partner;
  }
  return rotated;
}

// A whole row's reduction takes two steps. Each segment leaves its part in workspace, and then a warp joins them.
DEVICE Real *parts_of_row(const OutputTile &tile, u32 reduction, u32 row) {
  return tile.call.row_parts + ((tile.member() * tile.call.m + row) * Row::REDUCTIONS + reduction) * Row::SEGMENTS;
}

template <class Reduce> DEVICE void write_part(const OutputTile &tile, u32 reduction, Coordinate at, Run run) {
  FOR_RUN(i) run[i] = at.column + (N % Row::RUN ? i : 0) < N ? run[i] : Reduce::nothing();
  const Real part = over_block<Reduce, Row::RUN * Row::LANES>(run)[0];
  if (lane_id() % Row::LANES == 0 && tile.holds(at))
    parts_of_row(tile, reduction, at.row)[at.column / Row::WIDTH] = part;
}

// The warp takes 32 parts at a time. As in counting, lane l keeps a finished subtree of 2^l such chunks.
template <class Reduce> DEVICE Real join_parts(const OutputTile &tile, u32 reduction, u32 row) {
  constexpr u32 CHUNKS = ceil_div(Row::SEGMENTS, 32u);
  const Real *parts = parts_of_row(tile, reduction, row);
  Real kept = Reduce::nothing(), total = Reduce::nothing();
  _Pragma("unroll 4") for (u32 chunk = 0; chunk < CHUNKS; chunk++) {
    const u32 index = chunk * 32 + lane_id();
    const Real part = parts[least(index, Row::SEGMENTS - 1)];
    Real subtree = over_lanes<Reduce, 32>(index < Row::SEGMENTS ? part : Reduce::nothing());
    u32 level = 0;
    for (; chunk >> level & 1; level++) subtree = Reduce::of(__shfl_sync(~0u, kept, level), subtree);
    if (lane_id() == level) kept = subtree;
  }
  UNROLL for (u32 level = 0; CHUNKS >> level; level++) {
    if (CHUNKS >> level & 1) total = Reduce::of(__shfl_sync(~0u, kept, level), total);
  }
  return total + 0; // the sign of a zero would depend on the padding
}
