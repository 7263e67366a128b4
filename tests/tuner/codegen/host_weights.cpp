// Follows a kernel's pack.cuh.

extern "C" u64 pack_on_host(const char *values, const char *scales, const char *zeros, char *packed, u32 units) {
  u64 fault = ~0ull;
  const i64 row_stride = Packed::BITS == 4 && Packed::MANTISSA ? K / 2 : K;
  const Packer job{values, row_stride, 1, N, scales, zeros, nullptr, packed, &fault};
  for (gridDim.x = units, blockIdx.x = 0; blockIdx.x < units; blockIdx.x++) {
    for (threadIdx.x = 0; threadIdx.x < 128; threadIdx.x++) pack(job);
  }
  return fault;
}

// Gives each thread's A fragments of a unit, as [thread][step][register], and the scale of each one's sums.
template <class P, u32 STEPS> void make_fragments(u32 (*fragments)[4], float (*scales)[4]) {
  for (threadIdx.x = 0; threadIdx.x < 128; threadIdx.x++) {
    for (u32 first = 0; first < 128 / Multiply::K; first += STEPS, fragments += STEPS, scales += STEPS) {
      if constexpr (P::BITS == 4) {
        const W4a8Weights<P, STEPS> weights(0, threadIdx.x / 32, first);
        for (u32 step = 0; step < STEPS; step++) {
          weights.widen(fragments[step], step);
          for (u32 i = 0; i < 4; i++) scales[step][i] = scale_of_sum(weights.scales, i);
        }
      } else {
        QuantisedUnit<P>::template dequantise<STEPS>(fragments, 0, threadIdx.x / 32, first);
        std::fill_n(*scales, 4 * STEPS, float(1ull << SUM_SHIFT));
      }
    }
  }
}

extern "C" void fragments_on_host(const char *unit, u32 (*fragments)[4], float (*scales)[4], bool as_wgmma) {
  memcpy(shared, unit, X::UNIT_BYTES);
  if (as_wgmma)
    make_fragments<Packed, Packed::BITS == 4 ? Packed::GROUP / 32 : 4>(fragments, scales);
  else
    make_fragments<Packed, 1>(fragments, scales);
}
