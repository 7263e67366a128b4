// The vocabulary of every kernel. No CUDA header is included: each would add to the time of every trial.

#pragma once

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};

struct e4m3 {
  u8 bits;
};
struct e5m2 {
  u8 bits;
};

// Of an element in a matrix.
struct Coordinate {
  u32 row, column;
};

// Where a kernel finds an operand.
struct Source {
  const char *data;
  i64 pitch, batch_stride; // in bytes
};

// Moves as one load or store, of up to 16 bytes.
template <class T, int COUNT> struct alignas(sizeof(T) * COUNT) Vector {
  T at[COUNT];
};

template <int BYTES> struct WordOf {
  using Type = Vector<u32, BYTES / 4>;
};
template <> struct WordOf<2> {
  using Type = u16;
};
template <> struct WordOf<1> {
  using Type = u8;
};
template <int BYTES> using Word = typename WordOf<BYTES>::Type;

template <class...> struct Choices {};

template <class A, class B> constexpr bool SAME = false;
template <class A> constexpr bool SAME<A, A> = true;

template <class T> DEVICE constexpr T least(T a, T b) { return a < b ? a : b; }
template <class T> DEVICE constexpr T ceil_div(T a, T b) { return (a + b - 1) / b; }
DEVICE constexpr u32 lowest_bit(u32 bits) { return bits & -bits; }

template <class To, class From> DEVICE To same_bits(const From &value) {
  To bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

enum class Packing { none, sparse, quantised };
enum class Scale { none, tensor, row, block };
enum class Gate { none, halves, interleaved };
enum class Store { direct, tma, staged, quantised };

DEVICE u32 lane_id() { return threadIdx.x % 32; }

// The shuffle tells the compiler that the result is uniform, so that what follows from it stays in uniform registers.
DEVICE u32 warp_id() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

extern __shared__ __align__(1024) char shared[];

// Kernels place things by their offset in `shared`. Instructions want the address.
DEVICE u32 shared_address(u32 offset) { return u32(__cvta_generic_to_shared(shared)) + offset; }
template <class T> DEVICE T &shared_at(u32 offset) { return *reinterpret_cast<T *>(shared + offset); }

// Where a byte lies among rows of WIDTH bytes under the swizzle of TMA and wgmma, which spreads any column of
// eight rows over all banks. There is none for 16 bytes, or for more than 128.
template <u32 WIDTH> DEVICE u32 swizzled(u32 row, u32 byte) {
  if constexpr (WIDTH > 128)
    return row * WIDTH + byte;
  else
    return row * WIDTH + (byte ^ row % 8 / (128 / WIDTH) * 16);
}

// Programmatic dependent launch. Every thread calls this once, before it touches global memory. No pointer is ever
// __restrict__, which would let the compiler lift a load above the wait.
DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Sooner than `wait_for_previous_kernel` would. The next kernel still waits for the end of this one.
DEVICE void start_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
