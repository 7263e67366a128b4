/* Calls a function whose epilogue has two outputs and a number, and checks both against sums made on the host. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "gemmsmith.h"

enum { M = 37, N = gemmsmith_residual_N, K = gemmsmith_residual_K };

static float a[M][K], b[N][K], residual[M][N], d[M][N], squares[M];

static void *driver;

static void *on_gpu(const void *host, size_t bytes) {
  void *memory;
  if (((int (*)(void **, size_t))dlsym(driver, "cuMemAlloc_v2"))(&memory, bytes)) exit(2);
  if (host && ((int (*)(void *, const void *, size_t))dlsym(driver, "cuMemcpyHtoD_v2"))(memory, host, bytes)) exit(2);
  return memory;
}

static void to_host(void *host, const void *memory, size_t bytes) {
  if (((int (*)(void *, const void *, size_t))dlsym(driver, "cuMemcpyDtoH_v2"))(host, memory, bytes)) exit(2);
}

static void fill(float *values, int count) {
  for (int i = 0; i < count; i++) values[i] = (float)(rand() % 3 - 1);
}

int main(void) {
  if (gemmsmith_init() != GEMMSMITH_SUCCESS || !(driver = dlopen("libcuda.so.1", RTLD_NOW))) return 2;
  fill(*a, M * K), fill(*b, N * K), fill(*residual, M * N);

  const gemmsmith_tensor tensors[] = {{"squares", on_gpu(NULL, sizeof squares)},
                                      {"residual", on_gpu(residual, sizeof residual)}};
  const gemmsmith_number numbers[] = {{"gain", 2}};
  gemmsmith_args args = GEMMSMITH_ARGS_INIT;
  args.m = M;
  args.a = on_gpu(a, sizeof a);
  args.b = on_gpu(b, sizeof b);
  args.d = on_gpu(NULL, sizeof d);
  args.tensors = tensors, args.tensors_count = 2;
  args.numbers = numbers, args.numbers_count = 1;
  args.workspace_bytes = gemmsmith_residual_workspace_bytes(M);
  args.workspace = on_gpu(NULL, args.workspace_bytes);
  if (gemmsmith_residual(&args) != GEMMSMITH_SUCCESS) return 3;
  to_host(d, args.d, sizeof d);
  to_host(squares, tensors[0].data, sizeof squares);

  int wrong = 0;
  for (int i = 0; i < M; i++) {
    float total = 0;
    for (int j = 0; j < N; j++) {
      float value = 2 * residual[i][j];
      for (int k = 0; k < K; k++) value += a[i][k] * b[j][k];
      wrong += d[i][j] != value;
      total += value * value;
    }
    wrong += squares[i] != total;
  }
  printf("%d wrong\n", wrong);
  return 0;
}
