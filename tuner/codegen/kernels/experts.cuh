// The two passes around a layer's GEMMs. `sort` gives each pair of a token and an expert its row, in order of expert.
// `combine` weights each token's rows and sums them, in the order of its ids.

#pragma once

#include "convert.cuh"
#include "generated_constants.cuh"
#include "output_tile.cuh"
#include "routing.cuh"
#include "types.cuh"

// Many loads are in flight before any is used.
template <class Id> DEVICE void for_each_pair(const Layer &layer, auto &&visit) {
  ROLLED for (u32 first = threadIdx.x; first < layer.pairs; first += 16 * SORT_THREADS) {
    Id ids[16];
    UNROLL for (u32 i = 0, pair = first; i < 16; i++, pair += SORT_THREADS) {
      ids[i] = pair < u32(layer.pairs) ? static_cast<const Id *>(layer.ids)[pair] : GROUPS;
    }
    UNROLL for (u32 i = 0; i < 16; i++) visit(first + i * SORT_THREADS, ids[i]);
  }
}

// A block for each expert counts the pairs that go before its own, so that none waits for another. Their order within
// an expert may vary, and changes no bit: a row's sums do not depend on where it lies. Ids are read as unsigned.
template <class Id> DEVICE void sort_by(const Layer &layer) {
  constexpr u32 ROOM = 4096;
  __shared__ u32 first_row, count, own[ROOM];
  if (threadIdx.x == 0) first_row = count = 0;
  __syncthreads();
  wait_for_previous_kernel();

  u32 earlier = 0;
  for_each_pair<Id>(layer, [&](u32 pair, Id id) {
    earlier += id < blockIdx.x;
    if (id == blockIdx.x) own[least(atomicAdd(&count, 1), ROOM - 1)] = pair;
  });
  UNROLL for (u32 distance = 16; distance; distance /= 2) earlier += __shfl_xor_sync(~0u, earlier, distance);
  if (lane_id() == 0) atomicAdd(&first_row, earlier);
  __syncthreads();

  const u32 first = first_row;
  auto place = [&](u32 pair, u32 row) { layer.tokens[row] = pair / TOP_K, layer.rows[pair] = row; };
  if (threadIdx.x == 0) layer.offsets[blockIdx.x] = first + count;
  if (count <= ROOM) {
    for (u32 i = threadIdx.x; i < count; i += SORT_THREADS) place(own[i], first + i);
  } else { // too many to remember, so they are found again
    __syncthreads();
    for_each_pair<Id>(layer, [&](u32 pair, Id id) {
      if (id == blockIdx.x) place(pair, atomicAdd(&first_row, 1));
    });
  }
}

extern "C" __global__ void __launch_bounds__(SORT_THREADS, 1) sort(const __grid_constant__ Layer layer) {
  if (layer.types & IDS_INT64)
    sort_by<u64>(layer);
  else
    sort_by<u32>(layer);
}

extern "C" __global__ void __launch_bounds__(COMBINE_THREADS, 8) combine(const __grid_constant__ Layer layer) {
  constexpr u32 RUN = Combined::RUN, BLOCKS = (N + RUN * COMBINE_THREADS - 1) / (RUN * COMBINE_THREADS);
  const u32 token = blockIdx.x / BLOCKS, column = (blockIdx.x % BLOCKS * COMBINE_THREADS + threadIdx.x) * RUN;
  wait_for_previous_kernel();

  float sums[RUN] = {};
  constexpr u32 IN_FLIGHT = least(TOP_K, 8u);
  ROLLED for (u32 first = 0; first < TOP_K; first += IN_FLIGHT) {
    // Each lane looks up one pair. One that counts for nothing has no row: it reads any, so no load waits for the ids.
    const u32 slot = first + lane_id() % IN_FLIGHT, pair = token * TOP_K + least(slot, TOP_K - 1);
    const u32 expert = expert_of(layer.ids, layer.types, pair);
    const float weight = layer.types & WEIGHTS_LIKE_A ? widen(static_cast<const Out *>(layer.weights)[pair])
                                                      : static_cast<const float *>(layer.weights)[pair];
    const u32 row = unsorted(layer.pairs) ? pair : least<u32>(layer.rows[pair], layer.pairs - 1);

    Word<RUN * sizeof(Out)> results[IN_FLIGHT];
    UNROLL for (u32 i = 0; i < IN_FLIGHT; i++) {
      const Out *from = layer.results + __shfl_sync(~0u, row, i) * LDD + (column < N ? column : 0);
      results[i] = *reinterpret_cast<const Word<RUN * sizeof(Out)> *>(from);
    }
    const u32 counts = __ballot_sync(~0u, slot < TOP_K && expert < GROUPS);
    UNROLL for (u32 i = 0; i < IN_FLIGHT; i++) {
      const auto &result = reinterpret_cast<const Vector<Out, RUN> &>(results[i]);
      const float times = __shfl_sync(~0u, weight, i);
      UNROLL for (u32 e = 0; e < RUN; e++) sums[e] = counts >> i & 1 ? sums[e] + times * widen(result.at[e]) : sums[e];
    }
  }
  Vector<Out, RUN> values;
  UNROLL for (u32 e = 0; e < RUN; e++) values.at[e] = narrow<Out>(sums[e]);
  store_run(layer.d + token * Combined::LDD, column, values);
}
