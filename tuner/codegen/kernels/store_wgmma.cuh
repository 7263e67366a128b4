// The ways from a warpgroup's sums to D. Four registers make a fragment of 8 columns: two pairs, 8 rows apart.

#pragma once

#include "convert.cuh"
#include "core_wgmma.cuh"
#include "epilogue.cuh"
#include "generated_constants.cuh"
#include "hopper.cuh"
#include "output_tile.cuh"
#include "projections.cuh"
#include "tiling.cuh"
#include "tma_loader.cuh"
#include "types.cuh"

constexpr u32 FRAGMENTS = WARP_Y / 8;

// A gate's long runs put each up sum in the same thread as its gate: in the next block of rows, or half a tile along.
constexpr u32 OUT_ROWS = GATE_RUN > 1 && SWAP ? 1 : ROWS, OUT_Y = GATE_RUN > 1 && !SWAP ? Y::BLOCK / 2 : Y::BLOCK;

DEVICE const Accumulator *ups_of(const Accumulators &sums, u32 r) {
  return sums[r + ROWS - OUT_ROWS] + (Y::BLOCK - OUT_Y) / 2;
}

// Where a thread's output lies, in the block of rows `r` of a warpgroup whose part of D starts at `corner`.
DEVICE Coordinate coordinate_of(Coordinate corner, u32 r, u32 element) {
  const Coordinate held = coordinate_of_sum(element), at = coordinate_in_d(r * 64 + held.row, held.column);
  return {corner.row + at.row, corner.column + (GATE_RUN == 1 ? at.column / 2 : at.column)};
}

DEVICE void write_fragment(const Epilogue &epilogue, const Accumulator *four, const Accumulator *ups, Coordinate corner,
                           u32 r, u32 f) {
  constexpr u32 RUN = SWAP ? 1 : least(D_RUN, 2u);
  UNROLL for (u32 i = 0; i < 4; i += GATE_RUN == 1 ? 2 : RUN) {
    const Coordinate at = coordinate_of(corner, r, f * 4 + i);
    if constexpr (GATE_RUN != 1) {
      epilogue.write<RUN>(four + i, ups + i, at);
    } else if constexpr (!SWAP) {
      epilogue.write<1>(four + i, four + i + 1, at);
    } else { // gate and up lie four lanes apart, for two rows of D: the lanes swap one sum, and finish a row each
      const bool has_ups = lane_id() & 4;
      const Accumulator other = __shfl_xor_sync(~0u, has_ups ? four[i] : four[i + 1], 4);
      const Accumulator gate = has_ups ? other : four[i], up = has_ups ? four[i + 1] : other;
      epilogue.write<1>(&gate, &up, {at.row + has_ups, at.column});
    }
  }
}

DEVICE void store_direct(const Accumulators &sums, const Epilogue &epilogue, Coordinate corner) {
  UNROLL for (u32 r = 0; r < OUT_ROWS; r++) {
    UNROLL for (u32 f = 0; f < OUT_Y / 8; f++) {
      write_fragment(epilogue, sums[r] + f * 4, ups_of(sums, r) + f * 4, corner, r, f);
    }
  }
}

// K split over a cluster. Fragments are dealt out among the blocks; each warp sends the others theirs, and sums its
// own in the order of K. A block has one tile, so its buffer is used once.
struct SplitKBuffer {
  static constexpr u32 TOTAL = ROWS * FRAGMENTS, OWNED = (TOTAL + SPLIT - 1) / SPLIT, FRAGMENT_BYTES = 32 * 16;
  const u32 warp, part;

  DEVICE Barrier arrived() const { return {BARRIERS_OFFSET + 8 * (2 * STAGES + warp)}; }
  DEVICE u32 owner(u32 fragment) const { return (fragment + warp) % SPLIT; }

  DEVICE u32 slot(u32 fragment, u32 sender) const {
    const u32 among_others = sender - (sender > owner(fragment));
    return STAGING_OFFSET + ((warp * OWNED + fragment / SPLIT) * (SPLIT - 1) + among_others) * FRAGMENT_BYTES +
           lane_id() * 16;
  }

  DEVICE void open() const {
    const u32 first = (part + SPLIT - warp % SPLIT) % SPLIT;
    arrived().init(1);
    arrived().arrive_expecting((TOTAL + SPLIT - 1 - first) / SPLIT * (SPLIT - 1) * FRAGMENT_BYTES);
  }

  DEVICE void sum_and_store(const Accumulators &sums, const Epilogue &epilogue, Coordinate corner, u32 rank) const {
    UNROLL for (u32 f = 0; f < TOTAL; f++) {
      const Accumulator *four = sums[f / FRAGMENTS] + f % FRAGMENTS * 4;
      if (owner(f) != part) send<4>(four, slot(f, part), arrived(), owner(f) * SHARERS + rank % SHARERS);
    }
    arrived().wait(0);
    const u32 first = (part + SPLIT - warp % SPLIT) % SPLIT;
    UNROLL for (u32 round = 0; round < TOTAL; round += SPLIT) {
      const u32 f = round + first;
      if (f >= TOTAL) break;
      Vector<Accumulator, 4> own = {}, total = {};
      UNROLL for (u32 held = round; held < least(round + SPLIT, TOTAL); held++) { // registers have no run-time index
        UNROLL for (u32 i = 0; i < 4; i++) own.at[i] =
            held == f ? sums[held / FRAGMENTS][held % FRAGMENTS * 4 + i] : own.at[i];
      }
      UNROLL for (u32 sender = 0; sender < SPLIT; sender++) {
        Vector<Accumulator, 4> term = own;
        if (sender != part) term = shared_at<Vector<Accumulator, 4>>(slot(f, sender));
        UNROLL for (u32 i = 0; i < 4; i++) total.at[i] += term.at[i];
      }
      write_fragment(epilogue, total.at, total.at, corner, f / FRAGMENTS, f % FRAGMENTS);
    }
  }
};

// Through shared memory, in chunks of 64 along X by CHUNK along Y that lie as they will in D.
// A persistent block alternates two buffers or, with room to STAGE_WHOLE_TILE, starts on its next tile while TMA stores
// this one. Any other block has finished with its ring, and lays the whole tile over that.
template <class Value, class StoreMatrices> struct Staging {
  static constexpr u32 LINES = SWAP ? CHUNK : 64, LENGTH = SWAP ? 64 : CHUNK, WIDTH = LENGTH * sizeof(Value);
  static constexpr u32 BUFFERS = PERSISTENT && !STAGE_WHOLE_TILE ? 2 : OUT_ROWS * OUT_Y / CHUNK;
  const TensorMaps maps;
  const u32 group;
  u32 turn = 0;

  static DEVICE u32 in_chunk(Coordinate at) { return swizzled<WIDTH>(at.row, at.column * sizeof(Value)); }

  static DEVICE void put(const Real *values, u32 chunk) {
    if constexpr (sizeof(Value) == 2) {
      constexpr u32 COUNT = StoreMatrices::COUNT;
      UNROLL for (u32 first = 0; first < CHUNK / 4; first += COUNT) {
        u32 matrices[COUNT];
        UNROLL for (u32 i = 0; i < COUNT; i++) {
          matrices[i] = narrow_pair<Value>(values[2 * (first + i)], values[2 * (first + i) + 1]);
        }
        const u32 matrix = first + lane_id() / 8 % COUNT;
        const Coordinate corner = coordinate_in_d(threadIdx.x / 32 % 4 * 16 + matrix % 2 * 8, matrix / 2 * 8);
        StoreMatrices::run(matrices, shared_address(chunk + in_chunk({corner.row + lane_id() % 8, corner.column})));
      }
    } else {
      constexpr u32 RUN = SWAP ? 1 : 2;
      UNROLL for (u32 i = 0; i < CHUNK / 2; i += RUN) {
        const Coordinate at = coordinate_of_sum(i);
        Vector<Real, RUN> run;
        UNROLL for (u32 e = 0; e < RUN; e++) run.at[e] = values[i + e];
        shared_at<Vector<Real, RUN>>(chunk + in_chunk(coordinate_in_d(at.row, at.column))) = run;
      }
    }
  }

  // For a D that TMA cannot address, or a chunk that passes a ragged tile's end: as wide as D's offset factor allows.
  static DEVICE void copy_out(const Epilogue &epilogue, u32 chunk, Coordinate corner) {
    constexpr u32 SPAN = LENGTH / D_RUN;
    const u32 thread = threadIdx.x % 128, column = thread % SPAN * D_RUN;
    _Pragma("unroll 8") for (u32 first = 0; first < LINES; first += 128 / SPAN) {
      const u32 row = first + thread / SPAN;
      if (row >= LINES) break;
      const auto values = shared_at<Vector<Value, D_RUN>>(chunk + in_chunk({row, column}));
      epilogue.store(values, {corner.row + row, corner.column + column});
    }
  }

  // Calls `visit` with each chunk's block of rows, its first column along Y, and its corner in D.
  static DEVICE void for_each_chunk(const Epilogue &epilogue, Coordinate corner, auto &&visit) {
    UNROLL for (u32 r = 0; r < OUT_ROWS; r++) {
      UNROLL for (u32 column = 0; column < OUT_Y; column += CHUNK) {
        const Coordinate inside = coordinate_in_d(r * 64, column),
                         at{corner.row + inside.row, corner.column + inside.column};
        if (!RAGGED || at.row < epilogue.end_row) visit(r, column, at);
      }
    }
  }

  static DEVICE bool is_leader() { return STORE == Store::tma && threadIdx.x % 128 == 0; }
  DEVICE u32 buffer(u32 index) const { return STAGING_OFFSET + (group * BUFFERS + index) * LINES * WIDTH; }

  DEVICE void send(const Epilogue &epilogue, u32 chunk, Coordinate at) const {
    if (STORE == Store::staged || (RAGGED && at.row + LINES > epilogue.end_row)) {
      copy_out(epilogue, chunk, at);
    } else if (is_leader()) {
      const Projection own = Projections::SEPARATE_OUTPUTS ? epilogue.projection(at.column) : Projection{};
      store_box(maps.of(own), {at.column - own.start, at.row, epilogue.member()}, chunk, cache_policy<STREAM_D>());
    }
  }

  DEVICE void store(Accumulators &sums, const Epilogue &epilogue, Coordinate corner) {
    if (ALPHA_ONLY && epilogue.alpha() != 1) { // it seldom is, and the tensor cores wait for these
      UNROLL for (auto &block : sums) { UNROLL for (auto &sum : block) sum *= epilogue.alpha(); }
    }
    auto stage = [&](u32 r, u32 column, u32 chunk) {
      Real values[CHUNK / 2];
      UNROLL for (u32 i = column / 2; i < (column + CHUNK) / 2; i++) {
        values[i - column / 2] =
            ALPHA_ONLY ? sums[r][i] : epilogue.output(sums[r][i], ups_of(sums, r)[i], coordinate_of(corner, r, i));
      }
      put(values, chunk);
    };
    if constexpr (STAGE_WHOLE_TILE) {
      auto own_buffer = [&](u32 r, u32 column) { return buffer((r * OUT_Y + column) / CHUNK); };
      drain();
      named_sync(1 + group, 128);
      for_each_chunk(epilogue, corner, [&](u32 r, u32 column, Coordinate) { stage(r, column, own_buffer(r, column)); });
      show_stores_to_async_units();
      named_sync(1 + group, 128);
      for_each_chunk(epilogue, corner,
                     [&](u32 r, u32 column, Coordinate at) { send(epilogue, own_buffer(r, column), at); });
    } else {
      if (!PERSISTENT) named_sync(TURN_BARRIER, CONSUMERS * 128);
      for_each_chunk(epilogue, corner, [&](u32 r, u32 column, Coordinate at) {
        const u32 chunk = buffer(turn);
        turn = (turn + 1) % BUFFERS;
        stage(r, column, chunk);
        if (STORE == Store::tma) show_stores_to_async_units();
        if (PERSISTENT) drain(); // so the barrier also frees the other buffer
        named_sync(1 + group, 128);
        send(epilogue, chunk, at);
      });
    }
  }

  DEVICE void drain() const {
    if (is_leader()) wait_until_boxes_are_read();
  }
};

// What a multiplying warp does for each of its tiles.
template <Store HOW> struct Writer {
  const Call &call;
  const TensorMaps maps;
  const u32 warp, rank;
  Staging<Out, StoreMatrices> staging{maps, warp / 4};

  // By one thread of the warp, before the block's barriers are published.
  static DEVICE void open(u32 warp, u32 rank) {
    if (SPLIT > 1) SplitKBuffer{warp, rank / SHARERS}.open();
  }

  // `multiply` runs the main loop, which fills `sums`.
  DEVICE void write(const Tile &tile, u32 top, Accumulators &sums, auto &&multiply) {
    prefetch_for_epilogue(call, tile);
    multiply();
    const Epilogue epilogue(call, tile);
    const Coordinate corner = corner_in_d(tile.x + top, tile.y);
    if constexpr (SPLIT > 1) {
      if (SHARERS == 1) cluster_wait();
      SplitKBuffer{warp, rank / SHARERS}.sum_and_store(sums, epilogue, corner, rank);
    } else if constexpr (HOW == Store::direct) {
      store_direct(sums, epilogue, corner);
    } else {
      staging.store(sums, epilogue, corner);
    }
  }

  DEVICE void drain() const { staging.drain(); }
};
