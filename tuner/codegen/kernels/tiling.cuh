// How a call divides into tiles.
//
// Kernels multiply X by Y transposed, where X feeds the instruction's A side. X is A and Y is B, unless SWAP.

#pragma once

#include "generated_constants.cuh"
#include "routing.cuh"
#include "types.cuh"

constexpr u32 K_STEPS = (u64(K) + BLOCK_K - 1) / BLOCK_K;

// With a gate, B has two columns for each of D's. In a tile, a run of gate columns is followed by their up columns, so
// that a pair meets in one warp. A run of 1 is B as it lies; a longer one is cut from B's two halves.
constexpr bool GATED = GATE != Gate::none;
constexpr u32 B_COLUMNS = GATED ? 2 * N : N;

template <u32 RUN> DEVICE u32 within_half(u32 index) {
  if constexpr (RUN > 1) return index / (2 * RUN) * RUN + index % RUN;
  return index;
}
template <u32 RUN> DEVICE u32 within_operand(u32 index) {
  if constexpr (RUN > 1) return within_half<RUN>(index) + index / RUN % 2 * N;
  return index;
}

struct Tile {
  u32 x, y;         // the first row of each operand
  u32 end_x, end_y; // where each operand, or its group, ends
  u32 batch, slice; // with groups, `batch` picks the matrix of B alone
  u32 first_step, steps;

  DEVICE u32 first_row() const { return SWAP ? y : x; } // of A and D
  DEVICE u32 end_row() const { return SWAP ? end_y : end_x; }
  DEVICE u32 first_column() const { return SWAP ? x : y; } // of B
};

// Whether a tile may end early, where another's rows begin.
constexpr bool RAGGED = GROUPED || ELASTIC;

// A run of A's rows, counted in steps of ROW_STEP.
struct Steps {
  u32 first, count;

  // One of `parts` that are as equal as can be, the longer ones first.
  DEVICE Steps part(u32 index, u32 parts) const {
    const u32 share = count / parts, longer = count % parts;
    return {first + index * share + least(index, longer), share + (index < longer)};
  }
};

// Numbers the work of whole clusters, a layer after another: a member of the batch, a slice of K, or a group.
struct Tiling {
  u32 extent_x, extent_y, along_x, along_y;
  u32 whole = 0, pieces = 1; // if ELASTIC, each tile after the `whole` ones is cut into pieces

  DEVICE explicit Tiling(const Call &call)
      : extent_x(SWAP ? B_COLUMNS : u32(call.m)), extent_y(SWAP ? u32(call.m) : B_COLUMNS),
        along_x(ceil_div(extent_x, X::BLOCK * CLUSTER_X)), along_y(ceil_div(extent_y, Y::BLOCK * CLUSTER_Y)) {
    if constexpr (ELASTIC) fill_waves(gridDim.x / (CLUSTER_X * CLUSTER_Y));
  }

  // Shorter tiles take the places that would stand idle. M is cut into as many strips as fit in the waves that it needs
  // anyway, and if the last wave is still half empty, its tiles are cut again. `elastic.py` models this.
  DEVICE void fill_waves(u32 wave) {
    const u32 most = ceil_div(extent_y, ROW_STEP * CLUSTER_Y);
    whole = (along_x * along_y - 1) / wave * wave;
    along_y = least((whole + wave) / along_x, most);
    pieces = least(least(wave / (along_x * along_y - whole), most / along_y), MOST_PIECES);
  }

  DEVICE u32 along_n() const { return SWAP ? along_x : along_y; }
  DEVICE u32 count() const {
    if constexpr (ELASTIC) return whole + (along_x * along_y - whole) * pieces;
    return GROUPED ? Group::strips() * along_n() : along_x * along_y * BATCH * SLICES;
  }

  DEVICE Tile tile(u32 index, u32 rank = 0) const {
    if constexpr (GROUPED) {
      const u32 line = Group::holding(index / along_n());
      const Group before = Group::before(line), group = Group::at(line);
      Tiling part = *this;
      (SWAP ? part.along_y : part.along_x) = group.end_strip - before.end_strip;
      (SWAP ? part.extent_y : part.extent_x) = group.end_row;
      Tile tile = part.in_layer(group.matrix, index - before.end_strip * along_n(), rank);
      if constexpr (ROW_STEP > 0) { // a group's tiles share its rows evenly, so that none is nearly empty
        const u32 height = ceil_div(group.end_row - before.end_row, part.along_y * ROW_STEP) * ROW_STEP;
        const u32 rows = least(height, Y::BLOCK);
        tile.y = tile.y / Y::BLOCK * rows;
        tile.end_y = least(group.end_row, before.end_row + tile.y + rows);
      }
      (SWAP ? tile.y : tile.x) += before.end_row;
      return tile;
    } else if constexpr (ELASTIC) {
      const u32 parts = index < whole ? 1 : pieces, rest = index - least(index, whole);
      Tile tile = in_layer(0, index - rest + rest / parts, rank);
      const Steps all{0, ceil_div(extent_y, ROW_STEP)};
      const Steps own = all.part(tile.y / Y::BLOCK, along_y * CLUSTER_Y).part(rest % parts, parts);
      tile.y = own.first * ROW_STEP;
      tile.end_y = least(extent_y, tile.y + own.count * ROW_STEP);
      return tile;
    } else {
      const u32 layer = BATCH * SLICES > 1 ? index / (along_x * along_y) : 0;
      return in_layer(layer, index - layer * along_x * along_y, rank);
    }
  }

  // Tiles go in bands of BAND along X, so that those in flight share operands in L2. Every other band runs backward
  // along Y, and so starts on what the last left there. A cluster's ranks run along X, then Y, then K.
  DEVICE Tile in_layer(u32 layer, u32 index, u32 rank) const {
    const u32 full = least(BAND, SWAP ? along_x : ~0u / along_y); // a constant, for which the product cannot wrap
    const u32 band = index / (full * along_y), inside = index % (full * along_y);
    const u32 height = least(full, along_x - band * full);

    constexpr u32 PARTS = SLICES * SPLIT;
    const u32 part = layer % SLICES * SPLIT + rank / (CLUSTER_X * CLUSTER_Y) % SPLIT;
    const u32 first = u64(part) * K_STEPS / PARTS, last = u64(part + 1) * K_STEPS / PARTS;
    const u32 x = band * full + inside % height, y = band % 2 ? along_y - 1 - inside / height : inside / height;
    return {.x = start<X>(x * CLUSTER_X + rank % CLUSTER_X, extent_x),
            .y = start<Y>(y * CLUSTER_Y + rank / CLUSTER_X % CLUSTER_Y, extent_y),
            .end_x = extent_x,
            .end_y = extent_y,
            .batch = layer / SLICES,
            .slice = layer % SLICES,
            .first_step = first,
            .steps = last - first};
  }

  // TMA is slow to fill rows past the end. Where it may, a last tile slides back and repeats some outputs instead.
  template <class Operand> static DEVICE u32 start(u32 index, u32 extent) {
    return Operand::SLIDES ? least(index * Operand::BLOCK, extent - least(extent, Operand::BLOCK))
                           : index * Operand::BLOCK;
  }
};

// DRAM idles while a layer's first GEMM drains and its second starts. So the last TOP_K strips of the first ask L2 for
// part of what as many strips of the second will start on: in all, about what DRAM can deliver meanwhile.
DEVICE void prefetch_down(const Call &call, const Tiling &tiling, u32 index, const Tile &tile) {
#if __CUDA_ARCH__ >= 900
  constexpr u32 BRIDGE_BYTES = 8 << 20, WIDTH = SWAP ? X::BLOCK : Y::BLOCK;
  constexpr u32 FOR_A_COLUMN = least(DOWN_BYTES, BRIDGE_BYTES / (TOP_K + !TOP_K)) / B_COLUMNS / 16 * 16;
  if constexpr (FOR_A_COLUMN > 0) {
    const u32 strip = Group::strips() - 1 - index / tiling.along_n(), column = SWAP ? tile.x : tile.y;
    if (strip >= TOP_K || column >= B_COLUMNS) return;
    const char *down = static_cast<const char *>(call.down) + u64(Group::at(Group::holding(strip)).matrix) * DOWN_BYTES;
    const u32 bytes = least(WIDTH, B_COLUMNS - column) * FOR_A_COLUMN;
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(down + column * FOR_A_COLUMN), "r"(bytes));
  }
#endif
}
