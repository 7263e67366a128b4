// Hopper's kernel. One thread feeds a ring of stages by TMA, and CONSUMERS warpgroups multiply them with wgmma.
//
// The groups divide each tile along X or, with PINGPONG, take whole tiles in turn, so that one's epilogue hides behind
// the other's main loop. Blocks never wait for any outside their cluster, so no other stream can starve them.

#pragma once

#include "async_copy.cuh"
#include "core_wgmma.cuh"
#include "gather_loader.cuh"
#include "generated_constants.cuh"
#include "generated_wgmma_store.cuh"
#include "hopper.cuh"
#include "routing.cuh"
#include "staged_scales.cuh"
#include "tiling.cuh"
#include "tma_loader.cuh"
#include "types.cuh"

constexpr u32 TEAM = PINGPONG ? 1 : CONSUMERS; // the groups that share a tile

struct Block {
  const Call &call;
  const TensorMap &scale_map;
  const u32 rank, first_tile = blockIdx.x / CLUSTER, tile_stride = gridDim.x / CLUSTER;
  const Tiling tiling{call};
  const Tile first = settled(tiling.tile(first_tile, rank));

  // Keeps the divisions where they cost nothing: before the waits, and not sunk below them.
  static DEVICE Tile settled(Tile tile) {
    asm volatile("" : "+r"(tile.x), "+r"(tile.y));
    return tile;
  }

  // Moves on to this block's next tile, if it has one.
  DEVICE bool next(u32 &index, Tile &tile) const {
    if (!PERSISTENT || (index += tile_stride) >= tiling.count()) return false;
    tile = tiling.tile(index, rank);
    return true;
  }

  // The tensor cores would stand idle while consumers worked out where a tile lies. So the producer, which is ahead,
  // leaves that beside the tile's first stage.
  static DEVICE Vector<u32, 4> &note(const Ring &ring) {
    return shared_at<Vector<u32, 4>>(NOTES_OFFSET + 16 * ring.index);
  }

  // As `next` does, for a consumer whose ring is at the start of that tile.
  DEVICE bool next_noted(u32 &index, Tile &tile, const Ring &ring) const {
    if ((index += tile_stride) >= tiling.count()) return false;
    ring.full().wait(ring.phase);
    const Vector<u32, 4> noted = note(ring);
    tile.x = noted.at[0], tile.y = noted.at[1];
    if (RAGGED) (SWAP ? tile.end_y : tile.end_x) = noted.at[2];
    if (GROUPED || BATCH > 1) tile.batch = noted.at[3];
    return true;
  }

  template <class Operand, u32 COPIES, u32 RANK_STRIDE>
  DEVICE auto loader(TensorMaps maps, const Source &source, u32 extent) const {
    if constexpr (Operand::GATHERED)
      return GatherLoader<Operand>{call, source};
    else
      return TmaLoader<Operand, COPIES, RANK_STRIDE>(maps, source, extent, rank);
  }

  // The leader alone runs this, unless a whole warpgroup gathers.
  DEVICE void produce(TensorMaps x_maps, TensorMaps y_maps, bool leader) const {
    auto x = loader<X, CLUSTER_Y, CLUSTER_X>(x_maps, call.x, tiling.extent_x);
    auto y = loader<Y, CLUSTER_X, 1>(y_maps, call.y, tiling.extent_y);
    ScaleLoader scales{call, scale_map};
    Ring ring;
    Tile tile = first;
    u32 index = first_tile;
    do {
      x.start(tile.x, tile.end_x);
      y.start(tile.y, tile.end_y);
      if constexpr (GATHERS && BLOCK_SCALED) scales.start(tile);
      ROLLED for (u32 step = tile.first_step; step < tile.first_step + tile.steps; step++, ring.advance()) {
        ring.empty().wait(ring.phase ^ 1);
        if (NOTES_TILES && leader && step == tile.first_step) note(ring) = {tile.x, tile.y, tile.end_row(), tile.batch};
        if (leader) ring.full().arrive_expecting(x.tile_bytes() + y.tile_bytes());
        x.load(ring.stage(), ring.full(), step, tile.batch, leader);
        y.load(ring.stage() + Y_OFFSET, ring.full(), step, tile.batch, leader);
        if (GATHERS && BLOCK_SCALED && scales.starts_window(tile, step)) scales.load_window(tile, step, ring.full());
        if constexpr (GATHERS) ring.full().arrive_after_copies();
      }
      if (leader) prefetch_down(call, tiling, index, tile);
    } while (next(index, tile));

    // No thread may leave while its copies are in flight, nor the block while others can still signal its barriers.
    if constexpr (GATHERS) commit_copies(), wait_for_own_copies<0>();
    ROLLED for (u32 stage = 0; SHARERS > 1 && stage < STAGES; stage++, ring.advance()) {
      ring.empty().wait(ring.phase ^ 1);
    }
  }

  // Where no warpgroup gathers, other warps than TMA's run this, so that TMA never waits for them.
  DEVICE void produce_scales() const {
    ScaleLoader scales{call, scale_map};
    Ring ring;
    Tile tile = first;
    u32 index = first_tile;
    do {
      scales.start(tile);
      ROLLED for (u32 step = tile.first_step; step < tile.first_step + tile.steps; step++, ring.advance()) {
        ring.empty().wait(ring.phase ^ 1);
        if (scales.starts_window(tile, step)) scales.load_window(tile, step, ring.full());
        ring.full().arrive_after_copies();
      }
    } while (next(index, tile));
    commit_copies(), wait_for_own_copies<0>();
  }

  DEVICE void consume(u32 warp, TensorMaps d_maps) const {
    const u32 group = warp / 4, top = PINGPONG ? 0 : group * WARP_X;
    Writer<STORE> writer{call, d_maps, warp, rank};
    Ring ring;
    ScaleRing scales;
    Accumulators sums;
    Tile tile = first;
    u32 index = first_tile, turn = 0;
    do {
      const Loop loop{tile.steps, top, rank, scales.first_slot(tile)};
      if (PINGPONG && turn++ % 2 != group) {
        ring.skip(tile.steps);
        continue;
      }
      writer.write(tile, top, sums, [&] {
        // Waiting for its turn also keeps a group from mistaking an older phase of a barrier for its own.
        if (PINGPONG && index != first_tile) named_sync(TURN_BARRIER + group, 256);
        auto pass_turn = [&] {
          if (PINGPONG && index + tile_stride < tiling.count()) named_arrive(TURN_BARRIER + (group ^ 1), 256);
        };
        const int rows = tile.end_row() - tile.first_row() - (SWAP ? 0 : top);
        multiply(Widths{}, rows, sums, ring, loop, pass_turn);
      });
    } while (NOTES_TILES ? next_noted(index, tile, ring) : next(index, tile));
    writer.drain();
  }
};

#define MAP const __grid_constant__ TensorMap

#if SEVERAL_PROJECTIONS
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    gemm(MAP x_map, MAP y_map, MAP d_map, MAP scale_map, MAP b1_map, MAP b2_map, MAP d1_map, MAP d2_map,
         const __grid_constant__ Call call) {
  const TensorMaps x_maps{&x_map, &b1_map, &b2_map}, y_maps{&y_map, &b1_map, &b2_map}, d_maps{&d_map, &d1_map, &d2_map};
#else
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    gemm(MAP x_map, MAP y_map, MAP d_map, MAP scale_map, const __grid_constant__ Call call) {
  const TensorMaps x_maps{&x_map}, y_maps{&y_map}, d_maps{&d_map};
#endif
  const u32 warp = warp_id(), rank = blockIdx.x % CLUSTER;
  if (warp == CONSUMERS * 4 && elected()) {
    if (X::PACKING == Packing::none && !X::GATHERED) x_maps.prefetch<X::SEPARATE>();
    if (!Y::GATHERED) y_maps.prefetch<Y::SEPARATE>();
    if (Scales::BY_TMA) prefetch_map(scale_map);
    if (STORE == Store::tma) d_maps.prefetch<Projections::SEPARATE_OUTPUTS>();
  }
  if (warp < CONSUMERS * 4 && elected()) {
    UNROLL for (u32 first = 0; first < STAGES; first += CONSUMERS * 4) {
      if (first + warp >= STAGES) break;
      Ring{first + warp}.full().init(1 + (GATHERS ? 128 : Scales::COPIERS));
      Ring{first + warp}.empty().init(TEAM * 4 * SHARERS);
    }
    Writer<STORE>::open(warp, rank);
  }
  Barrier::publish_inits();

  // Others' barriers must exist before they are signalled: at once for multicast, but only at the end for a split.
  if (CLUSTER > 1) cluster_arrive();
  if constexpr (GROUPED) route(call);
  const Block block{call, scale_map, rank};
  if (SHARERS > 1)
    cluster_wait();
  else
    __syncthreads();
  if (RAGGED && block.first_tile >= block.tiling.count()) return; // as does its whole cluster

  if (warp >= CONSUMERS * 4) {
    if constexpr (CONSUMER_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
    wait_for_previous_kernel();
    if constexpr (GATHERS)
      block.produce(x_maps, y_maps, warp == CONSUMERS * 4 && elected());
    else if (warp == CONSUMERS * 4 && elected())
      block.produce(x_maps, y_maps, true);
    else if (warp > CONSUMERS * 4 && warp <= CONSUMERS * 4 + Scales::COPIERS / 32)
      block.produce_scales();
  } else {
    if constexpr (CONSUMER_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
    wait_for_previous_kernel();
    block.consume(warp, d_maps);
  }
}
