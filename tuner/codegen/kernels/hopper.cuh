// Hopper's barriers, copy engine and warpgroup fences. Places in shared memory are offsets, as everywhere.

#pragma once

#include "types.cuh"

struct alignas(64) TensorMap {
  u64 opaque[16];
};

DEVICE u32 address_at_rank(u32 offset, u32 rank) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(offset)), "r"(rank));
  return address;
}

// Relaxed: it publishes only barriers, which have their own fence.
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

DEVICE void named_sync(u32 id, u32 threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
DEVICE void named_arrive(u32 id, u32 threads) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

struct Barrier {
  u32 offset;

  DEVICE u32 address() const { return shared_address(offset); }

  DEVICE void init(u32 arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }
  static DEVICE void publish_inits() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

  DEVICE void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory"); }
  DEVICE void arrive_at(u32 rank) const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_at_rank(offset, rank)) : "memory");
  }
  DEVICE void arrive_expecting(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }
  // Unlike the above, this is no arrival.
  DEVICE void expect(u32 bytes) const {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }
  // Once this thread's earlier cp.async have landed.
  DEVICE void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }
  DEVICE bool passed(u32 phase) const {
    u32 passed;
    asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                 : "=r"(passed)
                 : "r"(address()), "r"(phase)
                 : "memory");
    return passed;
  }
  DEVICE void wait(u32 phase) const {
    asm volatile(
        "{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again;}" ::"r"(address()),
        "r"(phase)
        : "memory");
  }
};

DEVICE void prefetch_map(const TensorMap &map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// An operand that is used once should leave L2 first, and spare those that are reused. Any createpolicy, even
// evict_normal, slows a tile that many blocks read at once: the true default is the constant that CUTLASS passes.
template <bool STREAMED> DEVICE u64 cache_policy() {
  u64 policy = 1ull << 60;
  if constexpr (STREAMED) asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// True in one lane of a converged warp. Knowing that, ptxas issues TMA without a loop over lanes around it.
DEVICE bool elected() {
  u32 chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen;
}

struct Corner {
  u32 inner, outer, batch;
};

// With MULTICAST, the box lands at the same offset in each block of `ranks`, and signals each one's barrier.
template <bool MULTICAST>
DEVICE void load_box(const TensorMap &map, Corner at, u32 to, Barrier full, u16 ranks, u64 policy) {
  if constexpr (MULTICAST)
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 ".L2::cache_hint [%0], [%1, {%3, %4, %5}], [%2], %6, %7;" ::"r"(shared_address(to)),
                 "l"(&map), "r"(full.address()), "r"(at.inner), "r"(at.outer), "r"(at.batch), "h"(ranks), "l"(policy)
                 : "memory");
  else // on sm_120, shared::cluster would compile to a call into the driver
    asm volatile("cp.async.bulk.tensor.3d.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1, {%3, %4, %5}], [%2], %6;" ::"r"(shared_address(to)),
                 "l"(&map), "r"(full.address()), "r"(at.inner), "r"(at.outer), "r"(at.batch), "l"(policy)
                 : "memory");
}

template <bool MULTICAST>
DEVICE void load_bytes(const char *from, u32 bytes, u32 to, Barrier full, u16 ranks, u64 policy) {
  if constexpr (MULTICAST)
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
                 " [%0], [%1], %2, [%3], %4, %5;" ::"r"(shared_address(to)),
                 "l"(from), "r"(bytes), "r"(full.address()), "h"(ranks), "l"(policy)
                 : "memory");
  else
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
                 "l"(from), "r"(bytes), "r"(full.address()), "l"(policy)
                 : "memory");
}

DEVICE void store_box(const TensorMap &map, Corner at, u32 from, u64 policy) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%2, %3, %4}], [%1], %5;"
               "cp.async.bulk.commit_group;" ::"l"(&map),
               "r"(shared_address(from)), "r"(at.inner), "r"(at.outer), "r"(at.batch), "l"(policy)
               : "memory");
}
DEVICE void wait_until_boxes_are_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// TMA and wgmma reach shared memory by another way than ordinary stores and cp.async do.
DEVICE void show_stores_to_async_units() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Writes 1, 2 or 4 words into the shared memory of a block of the cluster, and counts their bytes on its barrier.
template <u32 COUNT, class T> DEVICE void send(const T *words, u32 to, Barrier arrived, u32 rank) {
  const u32 *bits = reinterpret_cast<const u32 *>(words);
  const u32 address = address_at_rank(to, rank), barrier = address_at_rank(arrived.offset, rank);
#define SEND(FORM, ...)                                                                                                \
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes" FORM ", [%1];" ::"r"(address), "r"(barrier),    \
               __VA_ARGS__                                                                                             \
               : "memory")
  if constexpr (COUNT == 1) SEND(".b32 [%0], %2", "r"(bits[0]));
  if constexpr (COUNT == 2) SEND(".v2.b32 [%0], {%2, %3}", "r"(bits[0]), "r"(bits[1]));
  if constexpr (COUNT == 4)
    SEND(".v4.b32 [%0], {%2, %3, %4, %5}", "r"(bits[0]), "r"(bits[1]), "r"(bits[2]), "r"(bits[3]));
#undef SEND
}

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// The compiler does not know that wgmma uses registers after it is issued: this keeps their other uses on one side.
template <class T, int COUNT> DEVICE void pin(T (&registers)[COUNT]) {
  UNROLL for (T &value : registers) {
    if constexpr (SAME<T, float>)
      asm volatile("" : "+f"(value)::"memory");
    else if constexpr (SAME<T, u32>)
      asm volatile("" : "+r"(value)::"memory");
    else
      pin(value);
  }
}

// wgmma's descriptor of swizzled rows of WIDTH bytes. PANEL_BYTES separates panels when K is the outer dimension.
template <u32 WIDTH, u32 PANEL_BYTES = 16> DEVICE u64 describe(u32 offset) {
  constexpr u64 FIXED = u64(PANEL_BYTES / 16) << 16 | u64(8 * WIDTH / 16) << 32 | u64(WIDTH == 128 ? 1 : 2) << 62;
  return FIXED | (shared_address(offset) & 0x3ffff) / 16;
}

// A descriptor's address is in its low word, so moving it needs no carry.
DEVICE u64 with_address(u64 descriptor, u32 low_word) { return descriptor >> 32 << 32 | low_word; }
