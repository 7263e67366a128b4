// An example, for an editor. Each kernel includes the one way from its sums to memory that its epilogue takes.

#pragma once

#include "store_warp.cuh"
