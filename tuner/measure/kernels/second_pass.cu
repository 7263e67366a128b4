// The epilogue as a kernel of its own, to follow a GEMM that does not fuse it. It follows `epilogue_alone`.

template <class Raw> DEVICE void finish_rows(const Call &call, const Raw *products) {
  constexpr u32 RUN = N % D_RUN == 0 ? least<u32>(D_RUN, 16 / sizeof(Raw)) : 1, RUNS_A_ROW = N / RUN;
  const u64 index = u64(blockIdx.x) * blockDim.x + threadIdx.x, row = index / RUNS_A_ROW;
  if (row >= call.m * BATCH) return;
  const Coordinate at{u32(BATCH > 1 ? row % call.m : row), u32(index % RUNS_A_ROW * RUN)};
  const Epilogue epilogue(OutputTile{call, u32(call.m), at.column, u32(BATCH > 1 ? row / call.m : 0), 0});

  constexpr bool PAIRED = GATE == Gate::interleaved;
  const Raw *first = products + row * B_COLUMNS + at.column * (PAIRED ? 2 : 1);
  alignas(16) Raw raw[2 * RUN];
  using Run = Word<RUN * sizeof(Raw)>;
  reinterpret_cast<Run *>(raw)[0] = *reinterpret_cast<const Run *>(first);
  if (GATED) reinterpret_cast<Run *>(raw)[1] = *reinterpret_cast<const Run *>(first + (PAIRED ? RUN : N));

  Vector<Out, RUN> values;
  UNROLL for (u32 i = 0; i < RUN; i++) {
    const Raw gate = raw[PAIRED ? 2 * i : i], up = raw[PAIRED ? 2 * i + 1 : GATED ? RUN + i : i];
    values.at[i] = narrow<Out>(epilogue.output(widen(gate), widen(up), {at.row, at.column + i}));
  }
  epilogue.store(values, at);
}

// `partials` holds the products, packed: integers as they are summed, and floats in the type of D.
extern "C" __global__ void second_pass(const __grid_constant__ Call call) {
  if (SAME<Accumulator, u32>)
    finish_rows(call, call.partials);
  else
    finish_rows(call, reinterpret_cast<const Out *>(call.partials));
}
