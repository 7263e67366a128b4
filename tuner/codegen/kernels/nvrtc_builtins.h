// What NVRTC declares by itself, for clangd alone: `.clangd` includes it. No kernel is compiled from this file.

#pragma once

#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __forceinline__ inline
#define __grid_constant__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(...) __attribute__((launch_bounds(__VA_ARGS__)))

extern const __device__ struct Index {
  unsigned x, y, z;
} threadIdx, blockIdx, blockDim, gridDim;

__device__ void __syncwarp();
__device__ unsigned __ballot_sync(unsigned mask, bool predicate);
template <class T> __device__ T __shfl_sync(unsigned mask, T value, int lane);
template <class T> __device__ T __shfl_up_sync(unsigned mask, T value, unsigned distance);
template <class T> __device__ T __shfl_xor_sync(unsigned mask, T value, int bits);
template <class T> __device__ T atomicAdd(T *address, auto value);
template <class T> __device__ T atomicMin(T *address, auto value);
__device__ unsigned long __cvta_generic_to_shared(const void *address);

template <class T> __device__ T max(T a, auto b);
__device__ unsigned __funnelshift_r(unsigned low, unsigned high, unsigned bits);
__device__ int __popc(unsigned), __ffs(unsigned), __clz(unsigned);
__device__ unsigned __byte_perm(unsigned low, unsigned high, unsigned selector), __float_as_uint(float);
__device__ float __uint_as_float(unsigned), __saturatef(float), fabsf(float), fmaxf(float, float);
__device__ float fmaf(float, float, float);
__device__ float __fadd_rn(float, float);
__device__ double __dadd_rn(double, double);
__device__ void *memcpy(void *to, const void *from, unsigned long bytes);
__device__ double fma(double, double, double), exp(double);
