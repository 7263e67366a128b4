// Follows a kernel's copy_loader.cuh. A block's threads are the host's, and a copy arrives only when it is waited for.

#include <pthread.h>

pthread_barrier_t block_barrier, warp_barriers[THREADS / 32];
void __syncwarp() { pthread_barrier_wait(warp_barriers + threadIdx.x / 32); }

struct Job {
  struct {
    const char *begin, *end;
  } matrices[3]; // of a batch, of groups, or of projections
  i64 pitch, m, batch, first, extent, first_step;
  const u32 *tokens;
  char *tiles; // [step][line][byte]
  i64 bad_copies;
} *job;

struct Copy {
  u32 to, width, bytes;
  const char *from;
};
thread_local Copy copies[256];
thread_local u32 pending;

void check_access(const char *from, u32 width) {
  auto holds = [&](auto matrix) { return from >= matrix.begin && from + width <= matrix.end; };
  if (std::ranges::none_of(job->matrices, holds) || u64(from) % width) job->bad_copies = 1;
}

char read_byte(const char *from) { return check_access(from, 1), *from; }

// As compute-sanitizer does, it judges a copy by its whole width, however few `bytes` are wanted.
void start_copy(u32 to, const char *from, u32 width, u32 bytes) {
  check_access(from, width);
  if (bytes > width || to % width) job->bad_copies = 1;
  copies[pending++] = {to, width, bytes, from};
}

template <class Operand> void *load_tiles(void *thread) {
  threadIdx.x = u64(thread);
  const auto [first, second, third] = job->matrices;
  const Call call{.m = job->m, .b1 = second.begin, .b2 = third.begin};
  const Source source{first.begin, job->pitch, second.begin - first.begin};
  const Tile tile{.batch = u32(job->batch), .first_step = u32(job->first_step)};
  auto loader = make_loader<Operand>(call, source, tile, job->first, job->extent);
  for (u32 step = tile.first_step, stop = step; step < K_STEPS + 2; step++) { // the ring runs ahead of the last step
    if (step == stop) stop += loader.load_if_edge(0, step < K_STEPS);
    for (u32 part = 0; part < COPY_PARTS; part++) loader.template load<COPY_PARTS>(0, part, step < K_STEPS);
    if (step >= K_STEPS) continue;
    while (pending) {
      const Copy copy = copies[--pending];
      memset(shared + copy.to, 0, copy.width), memcpy(shared + copy.to, copy.from, copy.bytes);
    }
    loader.finish(0);
    pthread_barrier_wait(&block_barrier);
    constexpr u32 BYTES = Operand::LINES * Operand::LINE_BYTES;
    for (u32 i = threadIdx.x; i < BYTES; i += THREADS)
      job->tiles[step * BYTES + i] = shared[in_tile<Operand>(i / Operand::LINE_BYTES, i % Operand::LINE_BYTES)];
    pthread_barrier_wait(&block_barrier);
  }
  return nullptr;
}

extern "C" void load_on_host(Job *given, bool of_x) {
  job = given;
  memset(shared, 0xff, sizeof shared);
  if (GATHERS) memcpy(&token_in_tile(0), job->tokens, 4 * STRIP_ROWS);
  pthread_barrier_init(&block_barrier, nullptr, THREADS);
  for (auto &barrier : warp_barriers) pthread_barrier_init(&barrier, nullptr, 32);
  pthread_t threads[THREADS];
  for (u64 i = 0; i < THREADS; i++)
    pthread_create(threads + i, nullptr, of_x ? load_tiles<X> : load_tiles<Y>, reinterpret_cast<void *>(i));
  for (pthread_t thread : threads) pthread_join(thread, nullptr);
}
