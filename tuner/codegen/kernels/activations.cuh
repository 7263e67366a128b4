// The arithmetic behind an epilogue's functions, which `epilogue/functions.py` and `arithmetic.py` list.

#pragma once

#include "generated_constants.cuh"
#include "types.cuh"

DEVICE Real to_real(Accumulator sum) { return SIGNED_SUM ? Real(int(sum)) : Real(sum); } // integers are summed as u32

// An integer D is computed in u32, which wraps. A NaN is not negative.
DEVICE bool is_negative(Real value) { return SAME<Out, int> ? int(value) < 0 : value < 0; }

DEVICE float fused_multiply_add(float x, float y, float z) { return fmaf(x, y, z); }
DEVICE double fused_multiply_add(double x, double y, double z) { return fma(x, y, z); }
DEVICE u32 fused_multiply_add(u32 x, u32 y, u32 z) { return x * y + z; }

// The compiler may join an addition to either product beside it. With EXACT_ADDITIONS it has no such choice, which
// could differ from one kernel of a function to the next.
DEVICE float sum_of(float x, float y) { return EXACT_ADDITIONS ? __fadd_rn(x, y) : x + y; }
DEVICE double sum_of(double x, double y) { return EXACT_ADDITIONS ? __dadd_rn(x, y) : x + y; }
DEVICE u32 sum_of(u32 x, u32 y) { return x + y; }

// Good to two units in the last place, with no branch.
DEVICE float quotient(float x, float y) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}
DEVICE double quotient(double x, double y) { return x / y; }

// Either operand's NaN is the result, as in PyTorch.
template <class T> DEVICE T larger(T x, T y) {
  if constexpr (SAME<T, float> && __CUDA_ARCH__ >= 800) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
    return x;
  }
  return x > y || x != x ? x : y;
}
template <class T> DEVICE T smaller(T x, T y) { return -larger(-x, -y); }

// Flushing subnormals spares the range checks around both approximations, which are good to two units in the last
// place.
DEVICE float times_sigmoid(float value, float of) {
  float sigmoid;
  asm("ex2.approx.ftz.f32 %0, %1; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;"
      : "=f"(sigmoid)
      : "f"(of * -1.44269504f));
  return value * sigmoid;
}
DEVICE double times_sigmoid(double value, double of) { return value / (1 + exp(-of)); }

// For a 16-bit D, in nine instructions: max(x, 0) - |x| P(-|x|), with a minimax fit of log2 P. The normal distribution
// P is then within 2^-21, and within 2^-12 of itself up to |x| = 6, past which 1 + erf is 0 in f32. Saturating costs
// nothing, and drops the highest terms where they would turn the fit upward.
DEVICE float gelu_for_16_bits(float value) {
  const float x = fabsf(value);
  const float highest =
      __saturatef(((-2.941874300e-5f * x + 7.183834678e-4f) * x - 7.852707058e-3f) * x + 0.0529886447f);
  float tail = ((-highest * x - 0.4591081738f) * x - 1.151098728f) * x - 1.000001192f;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(tail));
  return fmaxf(value, 0) - x * tail;
}
