// cp.async, which sm_75 lacks.

#pragma once

#include "types.cuh"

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

// Reads all of WIDTH or, unless `wanted`, writes zeros. ptxas makes one instruction of this, and several of the above.
template <int WIDTH> DEVICE void copy_async_if(u32 to, const char *from, bool wanted) {
  if constexpr (WIDTH == 16)
    asm volatile("{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p;}" ::"r"(
                     shared_address(to)),
                 "l"(from), "r"(u32(wanted))
                 : "memory");
  else
    asm volatile(
        "{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], %3, p;}" ::"r"(shared_address(to)),
        "l"(from), "r"(u32(wanted)), "n"(WIDTH)
        : "memory");
}

// Reads 16 bytes or, unless `wanted`, does nothing. An `if` could become a branch, and part it from the multiplies.
DEVICE void copy_async_or_skip(u32 to, const char *from, bool wanted) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16;}" ::"r"(
                   shared_address(to)),
               "l"(from), "r"(u32(wanted))
               : "memory");
}

DEVICE void commit_copies() {
  if constexpr (ASYNC_COPIES) asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int PENDING> DEVICE void wait_for_own_copies() {
  if constexpr (ASYNC_COPIES) asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
