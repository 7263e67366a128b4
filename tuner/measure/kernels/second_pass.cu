// The epilogue as a kernel of its own, to follow cuBLASLt where that cannot fuse it. It is appended to a kernel's
// source.

template <class Raw> DEVICE void finish_rows(const Call &call, const Raw *products) {
  constexpr u32 RUN = N % D_RUN == 0 ? least<u32>(D_RUN, 16 / sizeof(Raw)) : 1, RUNS_A_ROW = N / RUN;
  const u64 index = u64(blockIdx.x) * blockDim.x + threadIdx.x, row = index / RUNS_A_ROW;
  if (row >= call.m * BATCH) return;
  const Epilogue epilogue(call, BATCH > 1 ? row / call.m : 0, 0);
  const Place at{u32(BATCH > 1 ? row % call.m : row), u32(index % RUNS_A_ROW * RUN)};
  const auto raw = reinterpret_cast<const Vector<Raw, RUN> *>(products)[index];
  Vector<Out, RUN> values;
  UNROLL for (u32 i = 0; i < RUN; i++) values.at[i] =
      narrow<Out>(epilogue.finish(widen(raw.at[i]), {at.row, at.column + i}));
  epilogue.store(values, at);
}

// `partials` holds the products, packed: integers as they are summed, and floats in the type of D.
extern "C" __global__ void second_pass(const __grid_constant__ Call call) {
  if (SAME<Sum, u32>)
    finish_rows(call, call.partials);
  else
    finish_rows(call, reinterpret_cast<const Out *>(call.partials));
}
