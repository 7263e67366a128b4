// Brings tiles into shared memory with every thread's help: by cp.async where it can, else through registers.
//
// cp.async needs an alignment of 4 bytes. An operand with less is SHIFTED: see `ShiftedLoader`.

#pragma once

#include "async_copy.cuh"
#include "generated_constants.cuh"
#include "packed.cuh"
#include "panels.cuh"
#include "projections.cuh"
#include "routing.cuh"
#include "tiling.cuh"
#include "types.cuh"

// The same contract as copy_async, into registers.
template <int WIDTH, bool RAGGED> DEVICE Word<WIDTH> read_word(const char *from, u32 bytes) {
  Word<WIDTH> word{};
  if (bytes == WIDTH) {
    word = *reinterpret_cast<const Word<WIDTH> *>(from);
  } else if constexpr (RAGGED && WIDTH >= 4) {
    UNROLL for (u32 i = 0; i < WIDTH - 1; i++) word.at[i / 4] |= (i < bytes ? u32(u8(from[i])) : 0) << i % 4 * 8;
  } else if constexpr (RAGGED) {
    word = bytes ? u8(*from) : 0;
  }
  return word;
}

// The 16 bytes that start `shift` bytes into `low`, and go on in `high`.
DEVICE Word<16> funnel_shift(const Word<16> &low, const Word<16> &high, u32 shift) {
  u32 parts[8];
  UNROLL for (u32 i = 0; i < 4; i++) parts[i] = low.at[i], parts[i + 4] = high.at[i];
  UNROLL for (u32 i = 0; i < 6; i++) parts[i] = shift & 8 ? parts[i + 2] : parts[i];
  UNROLL for (u32 i = 0; i < 5; i++) parts[i] = shift & 4 ? parts[i + 1] : parts[i];
  Word<16> word;
  UNROLL for (u32 i = 0; i < 4; i++) word.at[i] = __funnelshift_r(parts[i], parts[i + 1], shift % 4 * 8);
  return word;
}

// As copy_async<16>, for a word that may pass the `begin` or `end` of its matrix. It touches nothing outside those.
DEVICE void copy_within(const char *begin, const char *end, u32 to, const char *from, u32 bytes) {
  if (from >= begin && from + 16 <= end) return copy_async<16>(to, from, bytes);
  shared_at<Word<16>>(to) = {};
  ROLLED for (u32 i = from < begin ? begin - from : 0; i < bytes; i++) shared_at<char>(to + i) = from[i];
}

DEVICE u32 &token_in_tile(u32 row) { return shared_at<u32>(TOKENS_OFFSET + 4 * row); }

// Notes the token of each row of a tile of A, for all threads.
DEVICE void find_tokens(const Call &call, const Tile &tile) {
  for (u32 row = threadIdx.x; row < STRIP_ROWS; row += THREADS) {
    token_in_tile(row) = token_of(call, least(tile.first_row() + row, tile.end_row() - 1));
  }
  __syncthreads();
}

// What only a `ShiftedLoader` has to do.
struct PlainLoader {
  static constexpr bool HAS_EDGES = false;
  DEVICE u32 load_if_edge(u32, bool) const { return K_STEPS; }
  DEVICE void finish(u32) const {}
};

template <class Operand> struct DenseLoader : PlainLoader {
  static constexpr u32 WIDTH = Operand::WIDTH, SPAN = Operand::LINE_BYTES / WIDTH;
  static constexpr u32 LINES_A_PASS = THREADS / SPAN, PASSES = (Operand::LINES + LINES_A_PASS - 1) / LINES_A_PASS;
  static constexpr u64 K_BYTES = (u64(K) * Operand::BITS + 7) / 8;
  // Whether a line can end inside a word.
  static constexpr bool RAGGED = Operand::K_MAJOR ? K_BYTES % WIDTH != 0 : WIDTH * 8 > Operand::BITS;
  // Whether lines lie evenly. They do not if each comes from its token, or from one of a gate's halves.
  static constexpr u32 RUN = Operand::GATE_RUN, LINE_RUN = Operand::K_MAJOR ? RUN : 0;
  static constexpr bool EVEN = !Operand::GATHERED && LINE_RUN <= 1;
  // Whether no tile passes the operand's end, which only B can know before the call.
  static constexpr bool WHOLE = SAME<Operand, X> == SWAP && GATE == Gate::none && N % Operand::BLOCK == 0;
  static_assert(THREADS % SPAN == 0);

  const u32 line = threadIdx.x % THREADS / SPAN, byte = threadIdx.x % SPAN * WIDTH;
  const char *next;
  const i64 pitch;
  i64 to_up = 0;         // from a row of a gate's weights to its up row, if those are separate arrays
  u32 rows_left, k_left; // from the tile's corner

  DEVICE DenseLoader(const Source &source, const Tile &tile, u32 first, u32 end)
      : pitch(Operand::PITCH ? Operand::PITCH : source.pitch),
        rows_left(least(RUN > 1 ? N - first / 2 : end - first, Operand::BLOCK)), k_left(K - tile.first_step * BLOCK_K) {
    const u64 k = tile.first_step * BLOCK_K;
    next = source.data + tile.batch * source.batch_stride;
    if constexpr (!Operand::K_MAJOR)
      next += (k + line) * pitch + u64(within_operand<RUN>(first + byte / 2)) * 2;
    else
      next += (EVEN ? u64(first) + line : Operand::GATHERED ? 0 : first / 2) * pitch + k * Operand::BITS / 8 + byte;
  }

  DEVICE const char *source(u32 pass) const {
    const u32 row = line + pass * LINES_A_PASS;
    if constexpr (EVEN) return next + pass * LINES_A_PASS * pitch;
    if constexpr (Operand::SEPARATE && RUN > 1) return next + within_half<RUN>(row) * pitch + row / RUN % 2 * to_up;
    return next + (Operand::GATHERED ? token_in_tile(row) : within_operand<RUN>(row)) * pitch;
  }

  DEVICE u32 place(u32 stage, u32 pass, u32 at) const {
    if constexpr (LINES_A_PASS % 8 == 0) // the swizzle's period
      return stage + in_tile<Operand>(line, at) + in_tile<Operand>(pass * LINES_A_PASS, 0);
    return stage + in_tile<Operand>(line + pass * LINES_A_PASS, at);
  }

  DEVICE bool has_lines() const { return Operand::LINES >= LINES_A_PASS || line < Operand::LINES; }

  // Starts one of PARTS of a step's copies. The last moves on to the next step.
  template <u32 PARTS> DEVICE void load(u32 stage, u32 part, bool wanted) {
    const u32 depth = K % BLOCK_K ? least(k_left, BLOCK_K) : BLOCK_K, rows = WHOLE ? Operand::BLOCK : rows_left;
    const u32 lines = Operand::K_MAJOR ? rows : depth;
    const u32 line_bytes = ceil_div<u32>((Operand::K_MAJOR ? depth : rows) * Operand::BITS, 8);
    const u32 from = Operand::K_MAJOR ? byte : within_half<RUN>(byte / 2) * 2;
    const u32 bytes = RAGGED ? least(line_bytes - from, WIDTH) : WIDTH;
    const int below = wanted && from < line_bytes ? lines - (EVEN ? line : 0) : 0;
    auto inside = [&](u32 pass) {
      if (EVEN && (Operand::K_MAJOR ? WHOLE : K % BLOCK_K == 0)) return below > 0;
      return int(within_half<LINE_RUN>((EVEN ? 0 : line) + pass * LINES_A_PASS)) < below;
    };
    auto size = [&](u32 pass) { return inside(pass) ? bytes : 0; };

    if (has_lines()) {
      if constexpr (ASYNC_COPIES && WIDTH >= 4) {
        UNROLL for (u32 i = 0; i < PASSES; i++) {
          if (i * PARTS / PASSES != part) continue;
          if constexpr (RAGGED)
            copy_async<WIDTH>(place(stage, i, byte), source(i), size(i));
          else
            copy_async_if<WIDTH>(place(stage, i, byte), source(i), inside(i));
        }
      } else if (part == 0 && wanted) {
        constexpr u32 IN_FLIGHT = least(PASSES, WIDTH == 16 ? 4u : 32u);
        ROLLED for (u32 first = 0; first < PASSES; first += IN_FLIGHT) {
          Word<WIDTH> held[IN_FLIGHT];
          UNROLL for (u32 i = 0; i < IN_FLIGHT; i++) {
            held[i] = read_word<WIDTH, RAGGED>(source(first + i), size(first + i));
          }
          UNROLL for (u32 i = 0; i < IN_FLIGHT; i++) shared_at<Word<WIDTH>>(place(stage, first + i, byte)) = held[i];
        }
      }
    }
    if (part == PARTS - 1) advance();
  }

  DEVICE void advance() { next += Operand::K_MAJOR ? Operand::LINE_BYTES : BLOCK_K * pitch, k_left -= BLOCK_K; }
};

// Copies each line as the aligned words of 16 bytes that hold it, which takes one word more. Once those have arrived,
// it shifts them to the line's true start. Rows past the operand's end keep whatever was there: they reach only outputs
// that are dropped.
//
// A word may hold bytes from between two lines, but must not pass either end of the matrix. A step in which one could,
// or in which K ends, is an edge. `load` leaves those to `load_if_edge`, so that the main loop needs no branch.
template <class Operand> struct ShiftedLoader : DenseLoader<Operand> {
  using Dense = DenseLoader<Operand>;
  using Dense::line, Dense::byte, Dense::next, Dense::k_left, Dense::source, Dense::place, Dense::has_lines;
  using Dense::SPAN, Dense::PASSES, Dense::LINES_A_PASS, Dense::RUN, Dense::EVEN, Dense::WHOLE;
  static constexpr bool HAS_EDGES = true;
  static constexpr u32 MARGIN = 128 / Operand::BITS; // a word reaches no further, in rows or along K
  static_assert(Dense::WIDTH == 16 && SPAN <= 32 && BLOCK_K >= MARGIN);

  const u32 misalignment = u64(next) % 16; // taken off `next`, which every step moves on by whole words
  const char *const begin, *const end;     // of the matrix
  const bool near_begin, near_end;         // whether the tile's rows are
  bool edge;                               // whether the present step is one

  // The tile starts at row `first` of a matrix that has so many `rows`.
  DEVICE ShiftedLoader(const Dense &dense, const char *matrix, u32 rows, u32 first)
      : Dense(dense), begin(matrix), end(matrix + bytes_of_matrix(rows, dense.pitch)),
        near_begin(!EVEN || first < MARGIN), near_end(!EVEN || first + Operand::BLOCK + MARGIN > rows) {
    next -= misalignment;
  }

  static DEVICE i64 bytes_of_matrix(i64 rows, i64 pitch) {
    return Operand::K_MAJOR ? (rows - 1) * pitch + Dense::K_BYTES : (i64(K) - 1) * pitch + rows * 2;
  }

  DEVICE u32 shift(u32 pass) const { return (misalignment + u32(source(pass) - next) % 16) % 16; }

  // The extra words of its lines end its tile.
  DEVICE u32 place_of_extra(u32 stage, u32 pass) const {
    return stage + Operand::TILE_BYTES - 16 * Operand::LINES + 16 * (line + pass * LINES_A_PASS);
  }

  struct Copy {
    bool own; // or else this thread has no such word
    u32 line, to;
    const char *from;
    bool inside; // whether the operand has that line
    int left;    // bytes from here to the line's end
  };

  // Visits this thread's words in one of PARTS of a step that has that `depth` along K.
  template <u32 PARTS> DEVICE void for_each_copy(u32 stage, u32 part, u32 depth, auto visit) const {
    const u32 rows = WHOLE ? Operand::BLOCK : this->rows_left, lines = Operand::K_MAJOR ? rows : depth;
    const u32 line_bytes = ceil_div<u32>((Operand::K_MAJOR ? depth : rows) * Operand::BITS, 8);
    const bool all_lines = Operand::K_MAJOR ? WHOLE : depth == BLOCK_K;
    auto copy = [&](bool own, u32 pass, u32 at, u32 to) {
      const u32 index = line + pass * LINES_A_PASS;
      const char *from = source(pass) + int(at - byte + misalignment - shift(pass));
      const bool inside = all_lines || within_half<Dense::LINE_RUN>(index) < lines;
      return Copy{own, index, to, from, inside, int(line_bytes + shift(pass) - at)};
    };
    if (!has_lines()) return;
    UNROLL for (u32 i = 0; i < PASSES; i++) {
      if (i * PARTS / PASSES == part) visit(copy(true, i, byte, place(stage, i, byte)));
    }
    UNROLL for (u32 first = 0; first < PASSES && part == 0; first += SPAN) { // a line's threads take a pass each
      const u32 turn = first + byte / 16, pass = turn % PASSES;
      visit(copy(turn < PASSES, pass, Operand::LINE_BYTES, place_of_extra(stage, pass)));
    }
  }

  // Comes before `load`, and says for how many steps that may go on without it.
  DEVICE u32 load_if_edge(u32 stage, bool wanted) {
    const u32 least_left = BLOCK_K + near_end * MARGIN;
    edge = k_left < least_left || (near_begin && k_left == K);
    if (!wanted) return K_STEPS;
    if (!edge) return (k_left - least_left) / BLOCK_K + 1;
    for_each_copy<1>(stage, 0, least(k_left, BLOCK_K), [&](const Copy &copy) {
      const i64 apart = Operand::SEPARATE && RUN > 1 ? copy.line / max(RUN, 1u) % 2 * this->to_up : 0;
      const u32 bytes = copy.inside && copy.left > 0 ? least(copy.left, 16) : 0;
      if (copy.own) copy_within(begin + apart, end + apart, copy.to, copy.from, bytes);
    });
    return 1;
  }

  template <u32 PARTS> DEVICE void load(u32 stage, u32 part, bool wanted) {
    for_each_copy<PARTS>(stage, part, BLOCK_K, [&](const Copy &copy) {
      copy_async_or_skip(copy.to, copy.from, wanted && !edge && copy.own && copy.inside && copy.left > 0);
    });
    if (part == PARTS - 1) this->advance();
  }

  // Finishes a stage whose copies by this thread have arrived. All the words of a line come from one warp.
  DEVICE void finish(u32 stage) const {
    constexpr u32 TOGETHER = least(PASSES, 4u);
    const u32 following = byte + 16;
    __syncwarp();
    UNROLL for (u32 first = 0; first < PASSES; first += TOGETHER) {
      Word<16> words[TOGETHER];
      UNROLL for (u32 pass = first; pass < first + TOGETHER && has_lines(); pass++) {
        const u32 low = place(stage, pass, byte);
        const u32 high = following < Operand::LINE_BYTES ? place(stage, pass, following) : place_of_extra(stage, pass);
        words[pass - first] = funnel_shift(shared_at<Word<16>>(low), shared_at<Word<16>>(high), shift(pass));
      }
      __syncwarp();
      UNROLL for (u32 pass = first; pass < first + TOGETHER && has_lines(); pass++) {
        shared_at<Word<16>>(place(stage, pass, byte)) = words[pass - first];
      }
    }
  }
};

template <class Operand> struct PackedLoader : PlainLoader {
  static constexpr u32 BLOCKS = Operand::BLOCK / UNIT_ROWS, BYTES = Operand::TILE_BYTES / BLOCKS;
  const char *next[BLOCKS];

  DEVICE PackedLoader(const Source &source, const Tile &tile, u32 first, u32 extent) {
    UNROLL for (u32 i = 0; i < BLOCKS; i++) {
      next[i] =
          packed_units<Operand>(source, tile.batch, first + i * UNIT_ROWS, extent, tile.first_step) + threadIdx.x * 16;
    }
  }

  template <u32 PARTS> DEVICE void load(u32 stage, u32 part, bool wanted) {
    if (part > 0) return;
    UNROLL for (u32 i = 0; i < BLOCKS; i++) {
      UNROLL for (u32 byte = 0; byte < BYTES; byte += THREADS * 16) {
        const u32 mine = byte + threadIdx.x % THREADS * 16;
        if (mine < BYTES) copy_async_if<16>(stage + i * BYTES + mine, next[i] + byte, wanted);
      }
      next[i] += BYTES;
    }
  }
};

template <class Operand>
DEVICE auto make_loader(const Call &call, const Source &source, const Tile &tile, u32 first, u32 extent) {
  if constexpr (Operand::PACKING != Packing::none) {
    return PackedLoader<Operand>(source, tile, first, extent);
  } else {
    DenseLoader<Operand> loader(source, tile, first, extent);
    const char *matrix = source.data + tile.batch * source.batch_stride;
    u32 rows = SAME<Operand, X> == SWAP ? B_COLUMNS : u32(call.m) / (Operand::GATHERED ? TOP_K : 1);
    if constexpr (Operand::SEPARATE && GATED) {
      loader.to_up = call.b1 - source.data, rows = N;
    } else if constexpr (Operand::SEPARATE) { // the whole tile lies in one projection
      const Projection own = Projection::holding(first);
      const i64 apart = own.pick(source.data, call.b1, call.b2) - source.data;
      loader.next += apart - own.start * loader.pitch;
      matrix += apart, rows = own.width, first -= own.start;
    }
    if constexpr (Operand::SHIFTED)
      return ShiftedLoader<Operand>(loader, matrix, rows, first);
    else
      return loader;
  }
}
