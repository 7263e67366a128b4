// Brings tiles into shared memory with every thread's help: by cp.async where the width allows, else through registers.

#pragma once

#include "async_copy.cuh"
#include "generated_constants.cuh"
#include "packed.cuh"
#include "panels.cuh"
#include "projections.cuh"
#include "routing.cuh"
#include "tiling.cuh"
#include "types.cuh"

template <int PENDING> DEVICE void wait_for_copies() {
  wait_for_own_copies<PENDING>();
  __syncthreads();
}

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

DEVICE u32 &token_in_tile(u32 row) { return shared_at<u32>(TOKENS_OFFSET + 4 * row); }

// Notes the token of each row of a tile of A, for all threads.
DEVICE void find_tokens(const Call &call, const Tile &tile) {
  for (u32 row = threadIdx.x; row < STRIP_ROWS; row += THREADS) {
    token_in_tile(row) = token_of(call, least(tile.first_row() + row, tile.end_row() - 1));
  }
  __syncthreads();
}

template <class Operand> struct DenseLoader {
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
    auto place = [&](u32 pass) {
      if constexpr (LINES_A_PASS % 8 == 0) // the swizzle's period
        return stage + in_tile<Operand>(line, byte) + in_tile<Operand>(pass * LINES_A_PASS, 0);
      return stage + in_tile<Operand>(line + pass * LINES_A_PASS, byte);
    };

    if (Operand::LINES >= LINES_A_PASS || line < Operand::LINES) {
      if constexpr (ASYNC_COPIES && WIDTH >= 4) {
        UNROLL for (u32 i = 0; i < PASSES; i++) {
          if (i * PARTS / PASSES != part) continue;
          if constexpr (RAGGED)
            copy_async<WIDTH>(place(i), source(i), size(i));
          else
            copy_async_if<WIDTH>(place(i), source(i), inside(i));
        }
      } else if (part == 0 && wanted) {
        constexpr u32 IN_FLIGHT = least(PASSES, WIDTH == 16 ? 4u : 32u);
        ROLLED for (u32 first = 0; first < PASSES; first += IN_FLIGHT) {
          Word<WIDTH> held[IN_FLIGHT];
          UNROLL for (u32 i = 0; i < IN_FLIGHT; i++) {
            held[i] = read_word<WIDTH, RAGGED>(source(first + i), size(first + i));
          }
          UNROLL for (u32 i = 0; i < IN_FLIGHT; i++) shared_at<Word<WIDTH>>(place(first + i)) = held[i];
        }
      }
    }
    if (part == PARTS - 1) next += Operand::K_MAJOR ? Operand::LINE_BYTES : BLOCK_K * pitch, k_left -= BLOCK_K;
  }
};

template <class Operand> struct PackedLoader {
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
    if constexpr (Operand::SEPARATE && GATED) {
      loader.to_up = call.b1 - source.data;
    } else if constexpr (Operand::SEPARATE) { // the whole tile lies in one projection
      const Projection own = Projection::holding(first);
      loader.next += own.pick(source.data, call.b1, call.b2) - source.data - own.start * loader.pitch;
    }
    return loader;
  }
}
