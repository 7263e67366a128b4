// Up to three linear layers may share A, as q, k and v do. Tiles number their columns as if they lay side by side, but
// each may have its own B and bias, and its own D.

#pragma once

#include "generated_constants.cuh"
#include "tiling.cuh"
#include "types.cuh"

struct Projection {
  u32 index, start, width; // its place among the others, and its columns

  // A column past the end belongs to the last.
  static DEVICE Projection holding(u32 column) {
    constexpr u32 SECOND = Projections::SECOND, THIRD = Projections::THIRD;
    if (Projections::COUNT > 2 && column >= THIRD) return {2, THIRD, B_COLUMNS - THIRD};
    if (Projections::COUNT > 1 && column >= SECOND) return {1, SECOND, THIRD - SECOND};
    return {0, 0, SECOND};
  }

  template <class T> DEVICE T *pick(T *first, T *second, T *third) const {
    return index == 0 ? first : index == 1 ? second : third;
  }
};
