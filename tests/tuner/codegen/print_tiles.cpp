// print_tiles BLOCKS M...: a line of JSON for each M, with the tiles that the `Tiling` in kernel.h makes.

#include <cstdio>
#include <cstdlib>

// Enough of CUDA for the header to parse on a CPU. `Tiling` itself reads only gridDim.
#define __device__
#define __shared__
#define __forceinline__ inline
#define __align__(bytes)
#define asm
#define volatile(...)
struct {
  unsigned x;
} threadIdx, gridDim;
unsigned __shfl_sync(...), __shfl_up_sync(...), __cvta_generic_to_shared(...), __syncthreads(), max(...);

#include "kernel.h"

int main(int count, char **arguments) {
  constexpr u32 CLUSTER = CLUSTER_X * CLUSTER_Y;
  gridDim.x = atoi(arguments[1]);
  for (int i = 2; i < count; i++) {
    const Tiling tiling(Call{.m = atoi(arguments[i])});
    for (u32 block = 0; block < tiling.count() * CLUSTER; block++) {
      const Tile tile = tiling.tile(block / CLUSTER, block % CLUSTER);
      printf("%c[%u, %u, %u]", block ? ',' : '[', tile.first_row(), tile.end_row(), tile.first_column());
    }
    puts("]");
  }
}
