/* Runs Qwen3-30B-A3B's layer of experts from a bundle, and prints its relative distance from a sum in doubles. */
#include "gemmsmith.h"

#include <dlfcn.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { TOKENS = 5, HIDDEN = 2048, WIDTH = 768, EXPERTS = 128, TOP_K = 8 };

static void *driver;

static double widen(uint16_t bf16) {
  const uint32_t bits = (uint32_t)bf16 << 16;
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

/* Of either sign, from 2^exponent to twice that. */
static uint16_t *random_bf16(size_t count, int exponent) {
  static uint64_t state = 1;
  uint16_t *values = malloc(2 * count);
  for (size_t i = 0; i < count; i++) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    values[i] = (uint16_t)((state >> 48 & 0x807f) | (uint64_t)(127 + exponent) << 7);
  }
  return values;
}

static void *on_gpu(const void *host, size_t bytes) {
  void *memory;
  if (((int (*)(void **, size_t))dlsym(driver, "cuMemAlloc_v2"))(&memory, bytes)) exit(2);
  if (host && ((int (*)(void *, const void *, size_t))dlsym(driver, "cuMemcpyHtoD_v2"))(memory, host, bytes)) exit(2);
  return memory;
}

static double dot(const double *x, const uint16_t *row, int length) {
  double sum = 0;
  for (int i = 0; i < length; i++) sum += x[i] * widen(row[i]);
  return sum;
}

int main(void) {
  const size_t matrix = (size_t)WIDTH * HIDDEN;
  const uint16_t *x = random_bf16(TOKENS * HIDDEN, 0);
  const uint16_t *up = random_bf16(EXPERTS * 2 * matrix, -6), *down = random_bf16(EXPERTS * matrix, -5);
  static uint16_t d[TOKENS][HIDDEN];
  int64_t ids[TOKENS][TOP_K];
  float weights[TOKENS][TOP_K];
  for (int i = 0; i < TOKENS * TOP_K; i++) {
    ids[i / TOP_K][i % TOP_K] = (127 + i * i * 7) % EXPERTS;
    weights[i / TOP_K][i % TOP_K] = 1.0f / (float)(2 + i % 5);
  }

  gemmsmith_status status = gemmsmith_init();
  if (status) return puts(gemmsmith_status_string(status));
  driver = dlopen("libcuda.so.1", RTLD_NOW);
  gemmsmith_args args = GEMMSMITH_ARGS_INIT;
  args.m = TOKENS;
  args.a = on_gpu(x, 2 * TOKENS * HIDDEN);
  args.b = on_gpu(up, EXPERTS * 4 * matrix);
  args.down = on_gpu(down, EXPERTS * 2 * matrix);
  args.ids = on_gpu(ids, sizeof ids);
  args.flags = GEMMSMITH_IDS_INT64;
  args.weights = on_gpu(weights, sizeof weights);
  args.d = on_gpu(NULL, sizeof d);
  args.workspace_bytes = gemmsmith_experts_workspace_bytes(TOKENS);
  args.workspace = on_gpu(NULL, args.workspace_bytes);
  if ((status = gemmsmith_experts(&args))) return puts(gemmsmith_status_string(status));
  if (((int (*)(void *, void *, size_t))dlsym(driver, "cuMemcpyDtoH_v2"))(d, args.d, sizeof d)) return 2;

  double error = 0, size = 0;
  for (int token = 0; token < TOKENS; token++) {
    double row[HIDDEN], hidden[WIDTH], wanted[HIDDEN] = {0};
    for (int i = 0; i < HIDDEN; i++) row[i] = widen(x[token * HIDDEN + i]);
    for (int slot = 0; slot < TOP_K; slot++) {
      const uint16_t *gates = up + ids[token][slot] * 2 * matrix, *second = down + ids[token][slot] * matrix;
      for (int i = 0; i < WIDTH; i++) {
        const double gate = dot(row, gates + i * HIDDEN, HIDDEN);
        hidden[i] = gate / (1 + exp(-gate)) * dot(row, gates + matrix + i * HIDDEN, HIDDEN);
      }
      for (int i = 0; i < HIDDEN; i++) wanted[i] += weights[token][slot] * dot(hidden, second + i * WIDTH, WIDTH);
    }
    for (int i = 0; i < HIDDEN; i++) error += pow(widen(d[token][i]) - wanted[i], 2), size += pow(wanted[i], 2);
  }
  printf("%g\n", sqrt(error / size));
  return 0;
}
