// From a warpgroup's sums to an epilogue that goes by rows, through shared memory.
//
// A warp holds whole rows of its tile, and so is a crew by itself, unless the operands are swapped or K is split. Then
// the crew is all who share the tile. The buffer holds Row::STAGED of its lines at a time.

#pragma once

#include "core_wgmma.cuh"
#include "generated_constants.cuh"
#include "hopper.cuh"
#include "output_tile.cuh"
#include "row_epilogue.cuh"
#include "tiling.cuh"
#include "tma_loader.cuh"
#include "types.cuh"

constexpr u32 TILE_ROWS = SWAP ? Y::BLOCK : X::BLOCK, TILE_COLUMNS = SWAP ? X::BLOCK : Y::BLOCK;
constexpr u32 NEIGHBOURS = SWAP || GATE_RUN == 1 ? 1 : 2; // of a thread's sums that lie together in a line

struct StagedLines {
  const u32 first_row, end_row, top, part; // `part` is this block's, of a split K

  // So many lines span these rows. With K split, rows are dealt out among the blocks.
  static DEVICE u32 rows_in(u32 lines) {
    return SPLIT > 1 ? lines * SPLIT : SWAP ? lines : lines / 16 * 64 + lines % 16;
  }
  DEVICE u32 row(u32 line) const {
    return first_row + (SPLIT > 1 ? part : SWAP ? 0 : top + threadIdx.x / 32 % 4 * 16) + rows_in(line);
  }

  // A line has its gates and then its ups. Every other run has its halves swapped, against bank conflicts.
  static DEVICE u32 offset(u32 sender, u32 line, u32 place) {
    const u32 buffer = SPLIT > 1 ? sender : threadIdx.x / Row::CREW;
    return STAGING_OFFSET + ((buffer * Row::STAGED + line) * Row::STRIDE + (place ^ place >> 3 & 4)) * 4;
  }
  static DEVICE u32 place_of(u32 column) {
    constexpr u32 RUN = GATED ? GATE_RUN : TILE_COLUMNS;
    return GATED ? column / (2 * RUN) * RUN + column % RUN + column / RUN % 2 * Row::WIDTH : column;
  }

  // From a line of the buffer, or one so much `further` on. The parts of a split K are added in order.
  DEVICE void read(u32 line, u32 further, u32 along, bool up, Accumulator *run) const {
    using Four = Vector<Accumulator, 4>;
    UNROLL for (u32 sender = 0; sender < SPLIT; sender++) {
      UNROLL for (u32 first = 0; first < Row::RUN; first += 4) {
        const Four *own = &shared_at<Four>(offset(0, line, up * Row::WIDTH + along + first));
        const Four four = own[(sender * Row::STAGED + further) * Row::STRIDE / 4];
        UNROLL for (u32 i = 0; i < 4; i++) run[first + i] = sender ? run[first + i] + four.at[i] : four.at[i];
      }
    }
  }

  DEVICE Coordinate in_tile(u32 r, u32 element) const {
    const Coordinate held = coordinate_of_sum(element);
    return coordinate_in_d(top + r * 64 + held.row, held.column);
  }

  // Registers have no run-time index, so each pass has code of its own.
  DEVICE void stage(const Accumulators &sums, u32 start) const {
    UNROLL for (u32 first = 0; first < Row::LINES; first += Row::STAGED) {
      if (first != start) continue;
      UNROLL for (u32 eight = first / 8; eight < ceil_div(least(first + Row::STAGED, Row::LINES), 8u); eight++) {
        if (Row::STAGED >= 8 || lane_id() / 4 / Row::STAGED == first % 8 / Row::STAGED) stage_eight(sums, eight, first);
      }
    }
  }

  // Each address is one of a thread's few, plus a constant.
  DEVICE void stage_eight(const Accumulators &sums, u32 eight, u32 first_line) const {
    UNROLL for (u32 index = 0; index < (SWAP ? ROWS * 4 : Y::BLOCK / 4); index += NEIGHBOURS) {
      const u32 r = SWAP ? index / 4 : eight / 2, fragment = SWAP ? eight : index / 2;
      const u32 inside = SWAP ? index % 4 : eight % 2 * 2 + index % 2;
      const Coordinate at = in_tile(r, inside); // in the first fragment
      const u32 line = SWAP ? at.row : lane_id() / 4 % Row::STAGED, lines_on = eight * 8 - least(first_line, eight * 8);
      u32 place = place_of(SWAP ? at.column : fragment * 8 + at.column), places_on = 0;
      if constexpr (NEIGHBOURS > 1) { // of the fragment's place, only the bit of 32 bears on the swizzle
        place = (place_of(fragment * 8) & 32) + at.column;
        places_on = place_of(fragment * 8) & ~32;
      }
      Accumulator *to = &shared_at<Accumulator>(offset(0, line, place)) + (lines_on * Row::STRIDE + places_on);
      Vector<Accumulator, NEIGHBOURS> values;
      UNROLL for (u32 i = 0; i < NEIGHBOURS; i++) values.at[i] = sums[r][fragment * 4 + inside + i];
      *reinterpret_cast<decltype(values) *>(to) = values;
    }
  }

  static DEVICE Barrier arrived() { return {BARRIERS_OFFSET + 8 * 2 * STAGES}; }

  // Sends each of the tile's rows to the block that finishes it, which may be this one. A block has one tile.
  DEVICE void deal(const Accumulators &sums, u32 rank) const {
    const u32 rows = end_row - least(first_row, end_row);
    if (threadIdx.x == 0) arrived().arrive_expecting((rows + SPLIT - 1 - part) / SPLIT * SPLIT * TILE_COLUMNS * 4);
    UNROLL for (u32 r = 0; r < ROWS; r++) {
      UNROLL for (u32 element = 0; element < WARP_Y / 2; element += NEIGHBOURS) {
        const Coordinate at = in_tile(r, element);
        const u32 owner = at.row % SPLIT * SHARERS + rank % SHARERS;
        if (at.row < rows)
          send<NEIGHBOURS>(sums[r] + element, offset(part, at.row / SPLIT, at.column), arrived(), owner);
      }
    }
    arrived().wait(0);
  }
};

template <Store> struct Writer {
  using Epilogue = RowEpilogue<StagedLines>;
  const Call &call;
  const TensorMaps maps;
  const u32 warp, rank;

  static DEVICE void open(u32 warp, u32 rank) {
    if (SPLIT > 1 && warp == 0) StagedLines::arrived().init(1);
  }

  DEVICE void sync_crew() const {
    if constexpr (Row::CREW == 32)
      __syncwarp();
    else
      named_sync(1 + (PINGPONG ? warp / 4 : 0), Row::CREW);
  }

  DEVICE StagedLines lines_of(const Tile &tile, u32 top) const {
    return {tile.first_row(), least(tile.end_row(), tile.first_row() + TILE_ROWS), top, rank / SHARERS};
  }

  // Where registers allow, the first inputs are fetched before the main loop. Asking L2 for the others as
  // well, at any point of that loop, costs more than it saves.
  DEVICE void write(const Tile &tile, u32 top, const Accumulators &sums, auto &&multiply) {
    const OutputTile output = OutputTile::of(call, tile);
    const StagedLines lines = lines_of(tile, top);
    if constexpr (!Row::EARLY) Epilogue::prefetch(output, lines), multiply();
    Epilogue epilogue(output, lines);
    if constexpr (Row::EARLY) multiply();

    if constexpr (SPLIT > 1) {
      if (SHARERS == 1) cluster_wait();
      lines.deal(sums, rank);
    } else if constexpr (!PERSISTENT) {
      named_sync(TURN_BARRIER, CONSUMERS * 128); // the buffer lies over the ring
    }
    epilogue.finish([&](u32 start) {
      if (SPLIT > 1 || start % Row::STAGED) return;
      if (PERSISTENT || start) sync_crew();
      lines.stage(sums, start);
      sync_crew();
    });
  }

  DEVICE void drain() const {}
};
