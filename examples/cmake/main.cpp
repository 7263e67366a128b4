// Runs the model's qkv layer from several threads, and checks every output. Exits with 1 if it cannot.
#include <gemmsmith.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <future>
#include <random>
#include <vector>

#include "gpu.hpp"

constexpr int N = gemmsmith_qkv_N, K = gemmsmith_qkv_K;
constexpr int THREADS = 8, DISTINCT_ROWS = 101;

using Matrix = std::vector<uint16_t>; // of bf16

static uint16_t to_bf16(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return static_cast<uint16_t>(bits >> 16);
}

// Values of -1, 0 and 1, whose sums bf16 holds exactly.
struct Layer {
  Matrix inputs, weight, outputs;

  Layer() {
    std::mt19937 random;
    std::vector<int> x(DISTINCT_ROWS * K), w(N * K);
    for (int &value : x) inputs.push_back(to_bf16(value = static_cast<int>(random() % 3) - 1));
    for (int &value : w) weight.push_back(to_bf16(value = static_cast<int>(random() % 3) - 1));
    for (int row = 0; row < DISTINCT_ROWS; row++) {
      for (int column = 0; column < N; column++) {
        int sum = 0;
        for (int k = 0; k < K; k++) sum += x[row * K + k] * w[column * K + k];
        outputs.push_back(to_bf16(sum));
      }
    }
  }
};

// m rows of `from`, going round from the row `first`.
static Matrix rows(const Matrix &from, int first, int m) {
  const size_t width = from.size() / DISTINCT_ROWS;
  Matrix result(m * width);
  for (int row = 0; row < m; row++) {
    std::copy_n(from.data() + (first + row) % DISTINCT_ROWS * width, width, result.data() + row * width);
  }
  return result;
}

static void check(gemmsmith_status status) {
  if (status != GEMMSMITH_SUCCESS) throw std::runtime_error(gemmsmith_status_string(status));
}

static void run(const Layer &layer, int thread, int m) {
  const gpu::Stream stream;
  const Matrix a = rows(layer.inputs, thread, m);
  Matrix d(m * N, 0xFFFF);

  gemmsmith_args args = GEMMSMITH_ARGS_INIT;
  args.m = m;
  args.a = stream.upload(a.data(), 2 * a.size());
  args.b = stream.upload(layer.weight.data(), 2 * layer.weight.size());
  args.d = stream.upload(d.data(), 2 * d.size());
  args.workspace_bytes = gemmsmith_qkv_workspace_bytes(m);
  args.workspace = stream.allocate(args.workspace_bytes);
  args.stream = stream.handle;
  check(gemmsmith_qkv(&args));

  stream.download(d.data(), args.d, 2 * d.size());
  const auto equal = [](uint16_t x, uint16_t y) { return x == y || ((x | y) & 0x7FFF) == 0; }; // -0 is 0
  if (!std::equal(d.begin(), d.end(), rows(layer.outputs, thread, m).begin(), equal)) {
    throw std::runtime_error("wrong outputs at M = " + std::to_string(m));
  }
}

int main() try {
  check(gemmsmith_init());
  const Layer layer;
  for (const int m : {1, 37, 4096}) {
    std::vector<std::future<void>> threads;
    for (int thread = 0; thread < THREADS; thread++) {
      threads.push_back(std::async(std::launch::async, run, std::cref(layer), thread, m));
    }
    for (auto &thread : threads) thread.get();
    std::printf("M = %d: right in %d threads\n", m, THREADS);
  }
} catch (const std::exception &error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
