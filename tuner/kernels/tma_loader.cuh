// The ring of stages in the warpgroup kernel, and the one thread that fills it.

constexpr u32 SHARERS = CLUSTER_X * CLUSTER_Y, CLUSTER = SHARERS * SPLIT;

struct Ring {
  u32 index = 0, phase = 0;

  DEVICE u32 stage() const { return index * STAGE_BYTES; }
  DEVICE Barrier full() const { return {BARRIERS_OFFSET + 8 * index}; }
  DEVICE Barrier empty() const { return {BARRIERS_OFFSET + 8 * (STAGES + index)}; }

  DEVICE void advance() {
    if (++index == STAGES) index = 0, phase ^= 1;
  }
  DEVICE void skip(u32 steps) {
    phase ^= (index + steps) / STAGES % 2;
    index = (index + steps) % STAGES;
  }

  // Each consumer warp tells every block that multicasts with its own.
  DEVICE void release(u32 rank) const {
    if constexpr (SHARERS > 1) {
      if (lane_id() < SHARERS) empty().arrive_at(rank / SHARERS * SHARERS + lane_id());
    } else {
      if (lane_id() == 0) empty().arrive();
    }
  }
};

// A dense tile is panels of LINES by 128 bytes. COPIES blocks need it, RANK_STRIDE apart, and each loads a part for
// all.
template <class Operand, u32 COPIES, u32 RANK_STRIDE> struct TmaLoader {
  const TensorMap &map;
  const Source &source;
  const u32 extent, part;
  const u64 policy = cache_policy<Operand::STREAMED>();
  u16 ranks = 0;

  DEVICE TmaLoader(const TensorMap &map, const Source &source, u32 extent, u32 rank)
      : map(map), source(source), extent(extent), part(rank / RANK_STRIDE % COPIES) {
    UNROLL for (u32 i = 0; i < COPIES; i++) ranks |= 1 << rank + (i - part) * RANK_STRIDE;
  }

  DEVICE void load(u32 to, Barrier full, u32 first, u32 step, u32 batch) const {
    if constexpr (Operand::PACKING == Packing::none) {
      constexpr u32 LINES = Operand::LINES / COPIES, PANEL_BYTES = Operand::LINES * 128;
      const u32 k = step * BLOCK_K, inner = Operand::K_MAJOR ? k : first, outer = Operand::K_MAJOR ? first : k;
      UNROLL for (u32 panel = 0; panel < Operand::TILE_BYTES / PANEL_BYTES; panel++) {
        load_box<(COPIES > 1)>(map, to + panel * PANEL_BYTES + part * LINES * 128, full,
                               inner + panel * (1024 / Operand::BITS), outer + part * LINES,
                               Operand::BATCHED ? batch : 0, ranks, policy);
      }
    } else {
      constexpr u32 BLOCKS = Operand::BLOCK / UNIT_ROWS, BYTES = Operand::TILE_BYTES / BLOCKS / COPIES;
      UNROLL for (u32 i = 0; i < BLOCKS; i++) {
        const char *from = packed_units<Operand>(source.data, first + i * UNIT_ROWS, extent, step);
        load_bytes<(COPIES > 1)>(from + part * BYTES, to + (i * COPIES + part) * BYTES, full, BYTES, ranks, policy);
      }
    }
  }
};
