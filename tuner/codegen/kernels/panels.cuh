// How a dense tile lies in shared memory, for the instructions that warps run.

#pragma once

#include "types.cuh"

// Where a byte of an operand's tile lies in its stage. A tile is LINES runs of LINE_BYTES, cut into panels. Panels
// are swizzled, or padded for the instructions that compute their own addresses.
template <class Operand> DEVICE u32 in_tile(u32 line, u32 byte) {
  const u32 panel = byte / Operand::PANEL * Operand::PANEL_STRIDE;
  if constexpr (Operand::SWIZZLED)
    return panel + swizzled<Operand::PANEL>(line, byte % Operand::PANEL);
  else
    return panel + line * Operand::LINE_STRIDE + byte % Operand::PANEL;
}

// Joins two places in swizzled panels of 128 bytes: a lane's own, and a constant one whose line is a multiple of 8.
// Their bytes within a line must share no bit. Written so, the lane's part stays out of the main loop.
DEVICE u32 moved(u32 own, u32 by) { return (own ^ by % 128) + by / 128 * 128; }
