// The two passes around a layer's GEMMs. `sort` gives each pair of a token and an expert its row, in order of expert.
// `combine` weights each token's rows and sums them, in the order of its ids.

// Many loads are in flight before any is used.
DEVICE void for_each_pair(const Layer &layer, auto &&visit) {
  ROLLED for (u32 first = threadIdx.x; first < layer.pairs; first += 8 * SORT_THREADS) {
    u32 experts[8];
    UNROLL for (u32 i = 0; i < 8; i++) {
      experts[i] = expert_of(layer.ids, layer.types, least<u32>(first + i * SORT_THREADS, layer.pairs - 1));
    }
    UNROLL for (u32 i = 0, pair = first; i < 8; i++, pair += SORT_THREADS) {
      visit(pair, pair < layer.pairs ? experts[i] : GROUPS);
    }
  }
}

// A block for each expert counts the pairs that go before its own, so that none waits for another. Their order within
// an expert may vary, and changes no bit: a row's sums do not depend on where it lies.
extern "C" __global__ void __launch_bounds__(SORT_THREADS, 1) sort(const __grid_constant__ Layer layer) {
  __shared__ u32 next_row;
  if (threadIdx.x == 0) next_row = 0;
  __syncthreads();
  wait_for_previous_kernel();

  u32 earlier = 0;
  for_each_pair(layer, [&](u32, u32 expert) { earlier += expert < blockIdx.x; });
  UNROLL for (u32 distance = 16; distance; distance /= 2) earlier += __shfl_xor_sync(~0u, earlier, distance);
  if (lane_id() == 0) atomicAdd(&next_row, earlier);
  __syncthreads();

  for_each_pair(layer, [&](u32 pair, u32 expert) {
    if (expert != blockIdx.x) return;
    const u32 row = atomicAdd(&next_row, 1);
    layer.tokens[row] = pair / TOP_K;
    layer.rows[pair] = row;
  });
  __syncthreads();
  if (threadIdx.x == 0) layer.offsets[blockIdx.x] = next_row;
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
