// Enough of CUDA for a CPU to run pack.cuh, the code that makes fragments of its units, and copy_loader.cuh.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#define __device__
#define __global__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes)
#define __CUDA_ARCH__ 750 // which has no instruction to round to bf16

unsigned max(unsigned a, unsigned b) { return std::max(a, b); }
thread_local struct {
  unsigned x;
} threadIdx, blockIdx, gridDim;
alignas(16) char shared[1 << 18];

float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
unsigned __float2uint_rn(float value) { return std::rint(value); }
unsigned __funnelshift_l(unsigned word, unsigned, int bits) { return std::rotl(word, bits); }
unsigned __funnelshift_r(unsigned low, unsigned long high, int bits) { return (high << 32 | low) >> bits % 32; }
void atomicMin(unsigned long long *least, unsigned long long value) { *least = std::min(*least, value); }
unsigned __shfl_sync(...), __ballot_sync(...), __popc(...), __ffs(...), __clz(...), __cvta_generic_to_shared(...);
unsigned __shfl_up_sync(...), __syncthreads();
void __syncwarp();

unsigned prmt(unsigned low, unsigned high, unsigned selectors) {
  unsigned result = 0;
  for (int i = 0; i < 4; i++) {
    const unsigned selector = selectors >> 4 * i, byte = (selector & 4 ? high : low) >> selector % 4 * 8 & 255;
    result |= (selector & 8 ? byte / 128 * 255 : byte) << 8 * i;
  }
  return result;
}
unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) { return prmt(low, high, selectors & 0x7777); }

// It truncates, so it is for products that are exact.
unsigned multiply_bf16_pairs(unsigned a, unsigned b) {
  auto upper = [](unsigned a, unsigned b) {
    return __float_as_uint(__uint_as_float(a & 0xffff0000) * __uint_as_float(b & 0xffff0000)) & 0xffff0000;
  };
  return upper(a, b) | upper(a << 16, b << 16) >> 16;
}
