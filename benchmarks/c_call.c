/* The host time of one call of `gemm`. benchmarks/c_call.py builds this against a bundle, and passes M and sizes. */
#define _POSIX_C_SOURCE 199309L
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "gemmsmith.h"

enum { ROUNDS = 101, CALLS = 100 }; /* too few calls to fill the driver's queue, so none waits for the GPU */

static void need(int result, const char *what) {
  if (result) exit(fprintf(stderr, "%s failed with %d\n", what, result) > 0);
}

static double microseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static int rising(const void *a, const void *b) {
  return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

int main(int count, char **arguments) {
  need(count != 3, "usage: c_call M OPERAND_BYTES;");
  const gemmsmith_status status = gemmsmith_init();
  need(status, gemmsmith_status_string(status));
  void *driver = dlopen("libcuda.so.1", RTLD_NOW);
  int (*allocate)(void *, size_t) = dlsym(driver, "cuMemAlloc_v2");
  int (*create_stream)(void **, unsigned) = dlsym(driver, "cuStreamCreate");
  int (*synchronize)(void *) = dlsym(driver, "cuStreamSynchronize");

  gemmsmith_args args = GEMMSMITH_ARGS_INIT;
  const size_t bytes = (size_t)atoll(arguments[2]);
  args.m = atoll(arguments[1]);
  args.workspace_bytes = gemmsmith_gemm_workspace_bytes(args.m);
  need(allocate(&args.a, bytes) || allocate(&args.b, bytes) || allocate(&args.d, bytes), "cuMemAlloc");
  need(allocate(&args.workspace, args.workspace_bytes + 1), "cuMemAlloc");
  need(create_stream(&args.stream, 1), "cuStreamCreate");

  double times[ROUNDS];
  for (int round = 0; round < ROUNDS; round++) {
    const double start = microseconds();
    for (int call = 0; call < CALLS; call++) need(gemmsmith_gemm(&args), "the call");
    times[round] = (microseconds() - start) / CALLS;
    need(synchronize(args.stream), "the kernel");
  }
  qsort(times, ROUNDS, sizeof *times, rising);
  printf("median %.2f, least %.2f\n", times[ROUNDS / 2], times[0]);
  return 0;
}
