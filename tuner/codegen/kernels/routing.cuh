// Which rows of A belong to which group. Each block works that out for itself, so the host never reads a routing.
//
// In a layer of experts, A has a row for each pair of a token and one of its experts. `sort` has put those in order of
// expert, unless there are so few that each pair may as well be a group of its own.

#pragma once

#include "generated_constants.cuh"
#include "types.cuh"

constexpr bool GROUPED = GROUPS > 1;
constexpr u32 STRIP_ROWS = SWAP ? Y::BLOCK * CLUSTER_Y : X::BLOCK * CLUSTER_X; // of A, in one cluster's tile

DEVICE bool unsorted(u32 pairs) { return TOP_K && pairs <= FEW_PAIRS; }

// GROUPS stands for any id that names no expert here.
DEVICE u32 expert_of(const void *ids, u64 types, u32 pair) {
  const bool wide = types & IDS_INT64;
  const u32 *words = static_cast<const u32 *>(ids) + (pair << wide);
  const u32 low = words[0], high = words[wide];
  return wide && high ? GROUPS : least(low, GROUPS);
}

DEVICE u32 token_of(const Call &call, u32 row) { return unsorted(call.m) ? row / max(TOP_K, 1) : call.tokens[row]; }

// A line of the table in shared memory. Both ends count from the first group's start.
struct Group {
  u32 end_row, end_strip, matrix;

  static DEVICE Group &at(u32 index) { return shared_at<Group>(ROUTING_OFFSET + index * sizeof(Group)); }
  static DEVICE Group before(u32 index) { return index ? at(index - 1) : Group{}; }
  static DEVICE u32 strips() { return at(GROUPS - 1).end_strip; }

  static DEVICE u32 holding(u32 strip) {
    u32 index = 0;
    UNROLL for (u32 step = 512; step; step /= 2) {
      if (step < GROUPS && index + step < GROUPS && at(index + step - 1).end_strip <= strip) index += step;
    }
    return index;
  }
};

// What the lanes before this one come to.
DEVICE u32 over_earlier_lanes(u32 value, auto &&combine) {
  UNROLL for (u32 distance = 1; distance < 32; distance *= 2) {
    const u32 other = __shfl_up_sync(~0u, value, distance);
    if (lane_id() >= distance) value = combine(value, other);
  }
  value = __shfl_up_sync(~0u, value, 1);
  return lane_id() ? value : 0;
}

// Fills the table, for all threads. An offset that falls makes an empty group, and one past M stops there.
DEVICE void route(const Call &call) {
  constexpr u32 PER_LANE = (GROUPS + 31) / 32;
  wait_for_previous_kernel();
  if (threadIdx.x < 32) {
    Group groups[PER_LANE];
    u32 row = 0, strips = 0;
    UNROLL for (u32 i = 0; i < PER_LANE; i++) {
      const u32 index = least(lane_id() * PER_LANE + i, GROUPS - 1);
      if (unsorted(call.m))
        groups[i] = {.end_row = index + 1, .matrix = expert_of(call.ids, call.types, least<u32>(index, call.m - 1))};
      else
        groups[i] = {.end_row = u32(max(call.offsets[index], 0)), .matrix = index};
      row = max(row, groups[i].end_row = least<u32>(groups[i].end_row, call.m));
    }
    row = over_earlier_lanes(row, [](u32 a, u32 b) { return max(a, b); });
    UNROLL for (Group &group : groups) {
      group.end_row = max(group.end_row, row);
      group.end_strip = strips += group.matrix < GROUPS ? ceil_div(group.end_row - row, STRIP_ROWS) : 0;
      row = group.end_row;
    }
    strips = over_earlier_lanes(strips, [](u32 a, u32 b) { return a + b; });
    UNROLL for (u32 i = 0; i < PER_LANE; i++) {
      groups[i].end_strip += strips;
      if (lane_id() * PER_LANE + i < GROUPS) Group::at(lane_id() * PER_LANE + i) = groups[i];
    }
  }
  __syncthreads();
}
