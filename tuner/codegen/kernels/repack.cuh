// Copies operands into aligned workspace, transposing them or widening 4 bits to 8 on the way.
//
// An operand is `lines` runs of `length` contiguous elements. Whatever lies between runs is never used.

#pragma once

#include "generated_constants.cuh"
#include "types.cuh"

struct Repacking {
  Source from;
  char *to;
  i64 to_pitch, to_batch_stride, lines, length;
};

// The low four nibbles become four bytes.
template <bool SIGNED> DEVICE u32 widen_nibbles(u32 nibbles) {
  const u32 spread = __byte_perm(nibbles, nibbles >> 4, 0x5140) & 0x0f0f0f0f;
  return SIGNED ? spread | (spread & 0x08080808) * 0x1e : spread;
}

template <class R> DEVICE auto converted(const Word<R::WIDTH> &word) {
  if constexpr (R::TO_BITS == R::BITS) {
    return word;
  } else if constexpr (R::WIDTH == 1) {
    return u16(widen_nibbles<R::SIGNED>(word));
  } else {
    Word<2 * R::WIDTH> wide;
    UNROLL for (int i = 0; i < R::WIDTH / 2; i++) wide.at[i] = widen_nibbles<R::SIGNED>(word.at[i / 2] >> i % 2 * 16);
    return wide;
  }
}

// Keeps the layout, with several loads in flight for each thread. R::WIDTH divides the bytes of a run.
template <class R> DEVICE void copy_tile(const Repacking &job, const char *from, char *to, Coordinate corner) {
  constexpr u32 SPAN = R::TILE_LENGTH * R::BITS / 8 / R::WIDTH, LINES_A_PASS = REPACK_THREADS / SPAN;
  constexpr u32 PASSES = R::TILE_LINES / LINES_A_PASS;
  const u32 word = corner.column / R::TILE_LENGTH * SPAN + threadIdx.x % SPAN, first = corner.row + threadIdx.x / SPAN;
  if (i64(word) * R::WIDTH * 8 >= job.length * R::BITS) return;

  Word<R::WIDTH> held[PASSES];
  UNROLL for (u32 i = 0; i < PASSES; i++) {
    const u32 line = least<u32>(first + i * LINES_A_PASS, job.lines - 1);
    held[i] = reinterpret_cast<const Word<R::WIDTH> *>(from + line * job.from.pitch)[word];
    // An odd run of nibbles ends in half a byte of padding.
    if constexpr (R::BITS == 4 && R::WIDTH == 1) held[i] &= word == job.length / 2 ? 0x0f : 0xff;
  }
  UNROLL for (u32 i = 0; i < PASSES; i++) {
    const u32 line = first + i * LINES_A_PASS;
    auto value = converted<R>(held[i]);
    if (line < job.lines) reinterpret_cast<decltype(value) *>(to + line * job.to_pitch)[word] = value;
  }
}

template <class R> DEVICE void transpose_tile(const Repacking &job, const char *from, char *to, Coordinate corner) {
  using Element = Word<(R::BITS + 7) / 8>;
  constexpr u32 SIDE = R::TILE_LINES, PER_STORE = R::TO_BITS == 4 ? 2 : 1;
  __shared__ Element tile[SIDE][SIDE + 1];

  UNROLL for (u32 i = 0; i < SIDE * SIDE; i += REPACK_THREADS) {
    const u32 row = (i + threadIdx.x) / SIDE, column = threadIdx.x % SIDE;
    const u32 line = corner.row + row, index = corner.column + column;
    Element value{};
    if (line < job.lines && index < job.length) {
      value = reinterpret_cast<const Element *>(from + line * job.from.pitch)[R::BITS == 4 ? index / 2 : index];
      if constexpr (R::BITS == 4) value = widen_nibbles < R::SIGNED && R::TO_BITS == 8 > (value >> index % 2 * 4);
    }
    tile[row][column] = value;
  }
  __syncthreads();
  UNROLL for (u32 i = 0; i < SIDE * SIDE; i += REPACK_THREADS * PER_STORE) {
    const u32 column = (i + threadIdx.x * PER_STORE) / SIDE, row = threadIdx.x * PER_STORE % SIDE;
    const u32 line = corner.row + row, index = corner.column + column;
    Element value = tile[row][column];
    if constexpr (PER_STORE == 2) value |= tile[row + 1][column] << 4;
    if (line < job.lines && index < job.length)
      reinterpret_cast<Element *>(to + index * job.to_pitch)[line / PER_STORE] = value;
  }
}

// Does this block's tile and returns true, or takes the operand's tiles off `block`. A job of no lines has none.
template <class R> DEVICE bool repack_operand(const Repacking &job, u32 &block) {
  if constexpr (R::WIDTH == 0) {
    return false;
  } else {
    const u32 across = ceil_div<u32>(job.length, R::TILE_LENGTH);
    const u32 tiles = across * ceil_div<u32>(job.lines, R::TILE_LINES);
    if (block >= tiles * R::BATCH) {
      block -= tiles * R::BATCH;
      return false;
    }
    const u32 batch = R::BATCH > 1 ? block / tiles : 0, tile = block - batch * tiles;
    const Coordinate corner{tile / across * R::TILE_LINES, tile % across * R::TILE_LENGTH};
    const char *from = job.from.data + batch * job.from.batch_stride;
    if constexpr (R::TRANSPOSE)
      transpose_tile<R>(job, from, job.to + batch * job.to_batch_stride, corner);
    else
      copy_tile<R>(job, from, job.to + batch * job.to_batch_stride, corner);
    return true;
  }
}

struct Repackings {
  Repacking a, b;
};

extern "C" __global__ void __launch_bounds__(REPACK_THREADS) repack(const __grid_constant__ Repackings jobs) {
  wait_for_previous_kernel();
  u32 block = blockIdx.x;
  if (!repack_operand<RepackA>(jobs.a, block)) repack_operand<RepackB>(jobs.b, block);
}
