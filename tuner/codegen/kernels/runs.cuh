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

// Where a run starts. A thread's runs share all but `down`, and so most of the work of finding their addresses.
struct RunAt : Coordinate {
  u32 down;  // rows, from the first of those runs
  bool held; // its row is one of the tile's

  DEVICE bool holds(u32 along) const { return held && column + along < N; }
  template <class In> DEVICE auto *address(const OutputTile &tile, const void *data, u32 along) const {
    return In::below(tile, data, {row - down, column + along}, down);
  }
};

// Whole runs move under a predicate, since a branch would keep their addresses' common parts apart. A matrix that is
// too large to stay in L2 should leave it first.
#define MOVE_RUN(INSTRUCTION, OPERANDS, ...)                                                                           \
  asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0; @p " INSTRUCTION ".v4.u32 " OPERANDS ";}" : __VA_ARGS__ : "memory")
template <bool STREAMED, class Piece> DEVICE Piece load_if(bool wanted, const Piece *from) {
  Piece piece = {};
  if constexpr (sizeof piece == 16) {
    u32 *w = piece.at;
    if constexpr (STREAMED)
      MOVE_RUN("ld.global.cs", "{%0, %1, %2, %3}, [%4]", "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3]) : "l"(from),
               "r"(u32(wanted)));
    else
      MOVE_RUN("ld.global", "{%0, %1, %2, %3}, [%4]", "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3]) : "l"(from),
               "r"(u32(wanted)));
  } else if (wanted) {
    piece = *from;
  }
  return piece;
}
template <bool STREAMED, class Piece> DEVICE void store_if(bool wanted, Piece *to, const Piece &piece) {
  if constexpr (sizeof piece == 16) {
    const u32 *w = piece.at;
    if constexpr (STREAMED)
      MOVE_RUN("st.global.cs", "[%4], {%0, %1, %2, %3}", : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "l"(to),
               "r"(u32(wanted)));
    else
      MOVE_RUN("st.global", "[%4], {%0, %1, %2, %3}", : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "l"(to),
               "r"(u32(wanted)));
  } else if (wanted) {
    *to = piece;
  }
}
#undef MOVE_RUN

// A run as memory has it, or zeros outside the tile. Nothing waits for its loads until it is indexed.
template <class From> struct Fetched {
  using T = typename From::Element;
  static constexpr u32 PIECE = least(From::ALIGNED, Row::RUN);
  using Piece = Word<PIECE * sizeof(T)>;
  Piece pieces[Row::RUN / PIECE];

  static DEVICE Fetched at(const OutputTile &tile, const void *data, RunAt at) {
    Fetched run;
    UNROLL for (u32 along = 0; along < Row::RUN; along += PIECE) {
      const auto *from = reinterpret_cast<const Piece *>(at.address<From>(tile, data, along));
      run.pieces[along / PIECE] = load_if < Row::STREAMED && From::LIKE_D > (at.holds(along), from);
    }
    return run;
  }

  DEVICE Real operator[](u32 i) const { return widen_element<T>(pieces[i / PIECE], i % PIECE); }
};

template <class To> DEVICE void write_run(const OutputTile &tile, void *data, RunAt at, const Run &run) {
  using T = typename To::Element;
  constexpr u32 PIECE = least(To::ALIGNED, Row::RUN);
  constexpr u32 STEP = To::SHARED_BY > 1 ? lowest_bit(To::SHARED_BY | Row::RUN) : PIECE;
  UNROLL for (u32 along = 0; along < Row::RUN; along += STEP) {
    auto *to = reinterpret_cast<Word<PIECE * sizeof(T)> *>(at.address<To>(tile, data, along));
    const bool wanted = at.holds(along) && (at.column + along) % To::SHARED_BY == 0;
    store_if<Row::STREAMED && To::LIKE_D>(wanted, to, narrow_all<T, PIECE>(run.values + along));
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

template <class Reduce, u32 LANES, u32 JOINED = 1> DEVICE Real over_lanes(Real value) {
  UNROLL for (u32 distance = JOINED; distance < LANES; distance *= 2) {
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

template <class Reduce> DEVICE Real total_of_run(RunAt at, Run run) {
  if constexpr (N % Row::RUN) FOR_RUN(i) run[i] = at.column + i < N ? run[i] : Reduce::nothing();
  return at.column < N ? over_block<Reduce, Row::RUN>(run)[0] : Reduce::nothing();
}

// Takes a thread's totals of COUNT runs, in which JOINED lanes have their parts. While it has several,
// partners each finish half of them, and so save shuffles.
template <class Reduce, u32 JOINED = 1, u32 COUNT>
DEVICE void write_parts(const OutputTile &tile, u32 reduction, u32 segment, const Real (&totals)[COUNT],
                        auto &&run_at) {
  if constexpr (COUNT > 1 && JOINED < Row::LANES) {
    const bool upper = lane_id() & JOINED;
    Real halved[COUNT / 2];
    UNROLL for (u32 i = 0; i < COUNT / 2; i++) {
      const Real first = totals[2 * i], second = totals[2 * i + 1];
      halved[i] = Reduce::of(upper ? second : first, __shfl_xor_sync(~0u, upper ? first : second, JOINED));
    }
    write_parts<Reduce, 2 * JOINED>(tile, reduction, segment, halved, run_at);
  } else {
    UNROLL for (u32 i = 0; i < COUNT; i++) {
      const Real total = over_lanes<Reduce, Row::LANES, JOINED>(totals[i]);
      const RunAt at = run_at(i * JOINED + lane_id() % JOINED);
      if (lane_id() % Row::LANES < JOINED && at.held && segment < Row::SEGMENTS)
        parts_of_row(tile, reduction, at.row)[segment] = total;
    }
  }
}

// `totals` has a line for each reduction.
template <class... Reduce>
DEVICE void write_all_parts(Choices<Reduce...>, const OutputTile &tile, u32 segment, auto &totals, auto &&run_at) {
  u32 reduction = 0;
  ((write_parts<Reduce>(tile, reduction, segment, totals[reduction], run_at), reduction++), ...);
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
