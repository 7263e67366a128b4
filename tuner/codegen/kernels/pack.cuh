// Packs the operand X, once for all calls. A block writes one unit.

struct Packer {
  const char *source; // one element to a byte at least
  i64 row_stride, k_stride, rows;
  const u16 *scales, *zeros; // [group][row]
  char *packed;
  u64 *fault; // all ones on entry; the least row * K + k that cannot be packed
};

// Packing interleaves a gate's halves, so that kernels find each pair side by side.
DEVICE u32 source_row(u32 row) { return GATE == Gate::halves && SWAP ? row / 2 + row % 2 * N : row; }

// The bits of an element; zero outside the operand.
template <class P> DEVICE u32 element(const Packer &job, u32 row, u64 k) {
  if (row >= job.rows || k >= K) return 0;
  row = source_row(row);
  const u32 bits =
      reinterpret_cast<const Word<(P::BITS + 7) / 8> *>(job.source)[row * job.row_stride + k * job.k_stride];
  if constexpr (P::BITS == 4) {
    if (u8(bits + (P::SIGNED ? 8 : 0)) > 15) atomicMin(job.fault, u64(row) * K + k);
    return bits & 15;
  }
  return bits;
}

// Writes the two kept cells of a group of four, and returns their positions as four bits of metadata.
template <class P> DEVICE u32 pack_group(const Packer &job, char *unit, u32 top, u64 first_k, u32 row, u32 cell) {
  using Unit = SparseUnit<P::BITS>;
  constexpr u32 PER_CELL = P::BITS == 4 ? 2 : 1, MAGNITUDE = P::FLOATING ? (1u << P::BITS - 1) - 1 : ~0u;
  const u64 k = first_k + cell * PER_CELL;
  u64 cells = 0;
  u32 kept = 0;
  UNROLL for (u32 i = 0; i < 4; i++) {
    u32 bits = element<P>(job, top + row, k + i * PER_CELL);
    if constexpr (PER_CELL == 2) bits |= element<P>(job, top + row, k + i * PER_CELL + 1) << 4;
    cells |= u64(bits) << 16 * i;
    kept |= ((bits & MAGNITUDE) != 0) << i;
  }
  if (__popc(kept) > 2) atomicMin(job.fault, u64(source_row(top + row)) * K + k);
  while (__popc(kept) < 2) kept |= kept + 1; // keeps the first zeros as well
  const u32 low = __ffs(kept) - 1, high = 31 - __clz(kept);
  auto *values = reinterpret_cast<Word<Unit::CELL_BYTES> *>(unit + Unit::value(row, cell / 2 * Unit::CELL_BYTES));
  values[0] = cells >> 16 * low;
  values[1] = cells >> 16 * high;
  return low | high << 2;
}

template <class P> DEVICE void pack_sparse(const Packer &job, char *unit, u32 top, u64 first_k) {
  using Unit = SparseUnit<P::BITS>;
  const u32 strip = threadIdx.x / 32, lane = lane_id(), quad = lane % 4;
  for (u32 first = 0; first < Unit::CELLS; first += 64) {
    u32 metadata = 0;
    ROLLED for (u32 group = 0; group < 8; group++) {
      // For 16 bits a lane describes 16 cells of two rows; for fewer, 32 cells of one.
      const u32 half = P::BITS == 16 ? group / 4 : quad % 2;
      const u32 cell = first + (P::BITS == 16 ? quad * 16 + group % 4 * 4 : quad / 2 * 32 + group * 4);
      metadata |= pack_group<P>(job, unit, top, first_k, strip * 16 + half * 8 + lane / 4, cell) << 4 * group;
    }
    *reinterpret_cast<u32 *>(unit + Unit::word(strip, first, lane)) = metadata;
  }
}

template <class P> DEVICE void pack_quantised(const Packer &job, char *unit, u32 top, u64 first_k) {
  using Unit = QuantisedUnit<P>;
  const u32 strip = threadIdx.x / 32, lane = lane_id(), row = top + strip * 16 + lane / 4;
  ROLLED for (u32 step = 0; step < Unit::K / 16; step++) {
    u32 planes[Unit::PLANES] = {};
    ROLLED for (u32 nibble = 0; nibble < 8; nibble++) {
      // Register i of the fragment takes nibbles i and i + 4. Flipping the sign bit makes a value unsigned.
      const u64 k = first_k + step * 16 + nibble / 2 % 2 * 8 + lane % 4 * 2 + nibble / 4;
      const u32 q = element<P>(job, row + nibble % 2 * 8, k) ^ P::SIGNED << P::BITS - 1;
      UNROLL for (u32 plane = 0; plane < Unit::PLANES; plane++) planes[plane] |= (q >> 4 * plane & 15) << 4 * nibble;
    }
    UNROLL for (u32 plane = 0; plane < Unit::PLANES; plane++) {
      *reinterpret_cast<u32 *>(unit + Unit::word(strip, step, plane, lane)) = planes[plane];
    }
  }
  if (lane % 4 >= 2) return;
  for (u32 group = 0; group < Unit::GROUPS; group++) {
    const u64 k = first_k + group * P::GROUP, mine = row + lane % 2 * 8,
              at = k / P::GROUP_SIZE * job.rows + source_row(mine);
    const bool inside = k < K && mine < job.rows;
    reinterpret_cast<u16 *>(unit + Unit::scale(strip, group, lane))[lane % 2] = inside ? job.scales[at] : 0;
    if (P::ZERO_POINT)
      reinterpret_cast<u16 *>(unit + Unit::zero(strip, group, lane))[lane % 2] = inside ? job.zeros[at] : 0;
  }
}

template <class P> DEVICE void pack_unit(const Packer &job) {
  char *unit = job.packed + u64(blockIdx.x) * X::UNIT_BYTES;
  const u32 top = blockIdx.x / X::UNITS * UNIT_ROWS;
  const u64 first_k = u64(blockIdx.x % X::UNITS) * X::UNIT_K;
  if constexpr (P::PACKING == Packing::sparse)
    pack_sparse<P>(job, unit, top, first_k);
  else
    pack_quantised<P>(job, unit, top, first_k);
}

extern "C" __global__ void __launch_bounds__(STRIPS * 32) pack(const __grid_constant__ Packer job) {
  wait_for_previous_kernel();
  pack_unit<Packed>(job);
}
