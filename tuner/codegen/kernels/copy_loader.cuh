// Brings tiles into shared memory with every thread's help: by cp.async where the width allows, else through registers.

// Where a byte of an operand's tile lies in its stage. A tile is LINES runs of LINE_BYTES, cut into panels. Panels
// are swizzled, or padded for the instructions that compute their own addresses.
template <class Operand> DEVICE u32 in_tile(u32 line, u32 byte) {
  const u32 panel = byte / Operand::PANEL * Operand::PANEL_STRIDE;
  if constexpr (Operand::SWIZZLED)
    return panel + swizzled<Operand::PANEL>(line, byte % Operand::PANEL);
  else
    return panel + line * Operand::LINE_STRIDE + byte % Operand::PANEL;
}

constexpr bool ASYNC_COPIES = __CUDA_ARCH__ >= 800;

// Reads `bytes` and fills the rest of WIDTH with zeros.
template <int WIDTH> DEVICE void copy_async(u32 to, const char *from, u32 bytes) {
  if constexpr (WIDTH == 16)
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(bytes)
                 : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(shared_address(to)), "l"(from), "r"(bytes),
                 "n"(WIDTH)
                 : "memory");
}

DEVICE void commit_copies() {
  if constexpr (ASYNC_COPIES) asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int PENDING> DEVICE void wait_for_copies() {
  if constexpr (ASYNC_COPIES) asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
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

template <class Operand> struct DenseLoader {
  static constexpr u32 WIDTH = Operand::WIDTH, SPAN = Operand::LINE_BYTES / WIDTH;
  static constexpr u32 LINES_A_PASS = THREADS / SPAN, PASSES = (Operand::LINES + LINES_A_PASS - 1) / LINES_A_PASS;
  static constexpr u64 K_BYTES = (u64(K) * Operand::BITS + 7) / 8;
  // Whether a line can end inside a word.
  static constexpr bool RAGGED = Operand::K_MAJOR ? K_BYTES % WIDTH != 0 : WIDTH * 8 > Operand::BITS;
  static_assert(THREADS % SPAN == 0);

  const u32 line = threadIdx.x % THREADS / SPAN, byte = threadIdx.x % SPAN * WIDTH;
  const char *next;
  const i64 pitch;
  u32 rows_left, k_left; // from the tile's corner

  DEVICE DenseLoader(const Source &source, const Tile &tile, u32 first, u32 extent)
      : pitch(Operand::PITCH ? Operand::PITCH : source.pitch), rows_left(least(extent - first, Operand::BLOCK)),
        k_left(K - tile.first_step * BLOCK_K) {
    const u64 k = tile.first_step * BLOCK_K, outer = Operand::K_MAJOR ? first : k, inner = Operand::K_MAJOR ? k : first;
    next = source.data + tile.batch * source.batch_stride + (outer + line) * pitch + inner * Operand::BITS / 8 + byte;
  }

  DEVICE void load_next(u32 stage) {
    const u32 depth = K % BLOCK_K ? least(k_left, BLOCK_K) : BLOCK_K;
    const u32 lines = Operand::K_MAJOR ? rows_left : depth;
    const u32 line_bytes = ceil_div<u32>((Operand::K_MAJOR ? depth : rows_left) * Operand::BITS, 8);
    const u32 bytes = byte >= line_bytes ? 0 : RAGGED ? least(line_bytes - byte, WIDTH) : WIDTH;
    auto size = [&](u32 pass) { return line + pass * LINES_A_PASS < lines ? bytes : 0; };
    auto place = [&](u32 pass) { return stage + in_tile<Operand>(line + pass * LINES_A_PASS, byte); };

    if (Operand::LINES >= LINES_A_PASS || line < Operand::LINES) {
      if constexpr (ASYNC_COPIES && WIDTH >= 4) {
        UNROLL for (u32 i = 0; i < PASSES; i++) copy_async<WIDTH>(place(i), next + i * LINES_A_PASS * pitch, size(i));
      } else {
        constexpr u32 IN_FLIGHT = least(PASSES, WIDTH == 16 ? 4u : 32u);
        ROLLED for (u32 first = 0; first < PASSES; first += IN_FLIGHT) {
          Word<WIDTH> held[IN_FLIGHT];
          UNROLL for (u32 i = 0; i < IN_FLIGHT; i++) {
            held[i] = read_word<WIDTH, RAGGED>(next + (first + i) * LINES_A_PASS * pitch, size(first + i));
          }
          UNROLL for (u32 i = 0; i < IN_FLIGHT; i++) shared_at<Word<WIDTH>>(place(first + i)) = held[i];
        }
      }
    }
    next += Operand::K_MAJOR ? Operand::LINE_BYTES : BLOCK_K * pitch;
    k_left -= BLOCK_K;
  }
};

template <class Operand> struct PackedLoader {
  static constexpr u32 BLOCKS = Operand::BLOCK / UNIT_ROWS, BYTES = Operand::TILE_BYTES / BLOCKS;
  const char *next[BLOCKS];

  DEVICE PackedLoader(const Source &source, const Tile &tile, u32 first, u32 extent) {
    UNROLL for (u32 i = 0; i < BLOCKS; i++) {
      next[i] = packed_units<Operand>(source.data, first + i * UNIT_ROWS, extent, tile.first_step) + threadIdx.x * 16;
    }
  }

  DEVICE void load_next(u32 stage) {
    UNROLL for (u32 i = 0; i < BLOCKS; i++) {
      UNROLL for (u32 byte = 0; byte < BYTES; byte += THREADS * 16) {
        const u32 mine = byte + threadIdx.x % THREADS * 16;
        if (mine < BYTES) copy_async<16>(stage + i * BYTES + mine, next[i] + byte, 16);
      }
      next[i] += BYTES;
    }
  }
};

template <class Operand> DEVICE auto make_loader(const Source &source, const Tile &tile, u32 first, u32 extent) {
  if constexpr (Operand::PACKING == Packing::none)
    return DenseLoader<Operand>(source, tile, first, extent);
  else
    return PackedLoader<Operand>(source, tile, first, extent);
}
