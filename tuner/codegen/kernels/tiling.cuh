// How a call divides into tiles.
//
// Kernels multiply X by Y transposed, where X feeds the instruction's A side. X is A and Y is B, unless SWAP.

constexpr u32 K_STEPS = (u64(K) + BLOCK_K - 1) / BLOCK_K;

struct Tile {
  u32 x, y; // the first row of each operand
  u32 batch, slice;
  u32 first_step, steps;
};

// Numbers the work of whole clusters. Tiles go in bands of BAND along X, so that those in flight share operands in L2.
// Every other band runs backward along Y, and so starts on what the last left there.
struct Tiling {
  u32 extent_x, extent_y, along_x, along_y;

  DEVICE explicit Tiling(const Call &call)
      : extent_x(SWAP ? N : u32(call.m)), extent_y(SWAP ? u32(call.m) : N),
        along_x(ceil_div(extent_x, X::BLOCK * CLUSTER_X)), along_y(ceil_div(extent_y, Y::BLOCK * CLUSTER_Y)) {}

  DEVICE u32 count() const { return along_x * along_y * BATCH * SLICES; }

  // A cluster's ranks run along X, then Y, then K.
  DEVICE Tile tile(u32 index, u32 rank = 0) const {
    const u32 layer = BATCH * SLICES > 1 ? index / (along_x * along_y) : 0;
    index -= layer * along_x * along_y;
    const u32 full = least(BAND, SWAP ? along_x : ~0u / along_y); // a constant, for which the product cannot wrap
    const u32 band = index / (full * along_y), inside = index % (full * along_y);
    const u32 height = least(full, along_x - band * full);

    constexpr u32 PARTS = SLICES * SPLIT;
    const u32 part = layer % SLICES * SPLIT + rank / (CLUSTER_X * CLUSTER_Y) % SPLIT;
    const u32 first = u64(part) * K_STEPS / PARTS, last = u64(part + 1) * K_STEPS / PARTS;
    const u32 x = band * full + inside % height, y = band % 2 ? along_y - 1 - inside / height : inside / height;
    return {.x = start<X>(x * CLUSTER_X + rank % CLUSTER_X, extent_x),
            .y = start<Y>(y * CLUSTER_Y + rank / CLUSTER_X % CLUSTER_Y, extent_y),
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
