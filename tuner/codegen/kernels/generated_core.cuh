// An example, for an editor. `warp.py` generates this header for each kernel: it includes core_mma.cuh, core_wmma.cuh
// or core_thread.cuh, whichever runs the schedule's intrinsic.

#pragma once

#include "core_mma.cuh"
