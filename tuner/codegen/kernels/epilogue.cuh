// D = activation(alpha * scales * sum + beta * C + bias), for every kernel. A gate multiplies that by a second column.

constexpr bool INTEGER_OUT = SAME<Out, int> || SAME<Out, u32>;

// Flushing subnormals spares the range checks around both approximations, which are good to two units in the last
// place.
DEVICE float times_sigmoid(float value, float of) {
  float sigmoid;
  asm("ex2.approx.ftz.f32 %0, %1; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;"
      : "=f"(sigmoid)
      : "f"(of * -1.44269504f));
  return value * sigmoid;
}
DEVICE double times_sigmoid(double value, double of) { return value / (1 + exp(-of)); }

template <class T> DEVICE T gelu(T value) { return T(0.5) * value * erfc(value * T(-0.70710678118654752)); }

// For a 16-bit D, in nine instructions: max(x, 0) - |x| P(-|x|), with a minimax fit of log2 P. The normal distribution
// P is then within 2^-21, and within 2^-12 of itself up to |x| = 6, past which 1 + erf is 0 in f32. Saturating costs
// nothing, and drops the highest terms where they would turn the fit upward.
DEVICE float gelu_for_16_bits(float value) {
  const float x = fabsf(value);
  const float highest =
      __saturatef(((-2.941874300e-5f * x + 7.183834678e-4f) * x - 7.852707058e-3f) * x + 0.0529886447f);
  float tail = ((-highest * x - 0.4591081738f) * x - 1.151098728f) * x - 1.000001192f;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(tail));
  return fmaxf(value, 0) - x * tail;
}

template <class T> DEVICE T activate(T value) {
  if constexpr (ACTIVATION == Activation::none) {
    return value;
  } else if constexpr (ACTIVATION == Activation::relu) {
    return value < 0 ? 0 : value; // keeps a NaN
  } else if constexpr (ACTIVATION == Activation::gelu) {
    return sizeof(Out) == 2 ? gelu_for_16_bits(value) : gelu(value);
  } else if constexpr (ACTIVATION == Activation::gelu_tanh) {
    // (1 + tanh u) / 2 is sigmoid 2u, which does not cancel for negative values.
    return times_sigmoid(value, value * (T(1.5957691216057308) + T(1.5957691216057308 * 0.044715) * value * value));
  } else {
    return times_sigmoid(value, value);
  }
}

template <class T> DEVICE T activate(T gate, T up) {
  if constexpr (ACTIVATION == Activation::swiglu_oai) {
    gate = gate > 7 ? 7 : gate, up = up > 7 ? 7 : up < -7 ? -7 : up; // these keep a NaN
    return (up + 1) * times_sigmoid(gate, T(1.702) * gate);
  } else {
    return activate(gate) * up;
  }
}

// Writes those of COUNT neighbours that lie in a row of D. They start at a multiple of COUNT.
template <int COUNT> DEVICE void store_run(Out *row, u32 column, const Vector<Out, COUNT> &values) {
  using Whole = Word<sizeof(values)>;
  if (column + COUNT - 1 < N) {
    *reinterpret_cast<Whole *>(row + column) = reinterpret_cast<const Whole &>(values);
  } else if constexpr (N % COUNT != 0) {
    UNROLL for (u32 i = 0; i < N % COUNT; i++) {
      if (column < N) row[column + i] = values.at[i];
    }
  }
}

// Finishes the outputs of one batch member or group. A place outside it gives a value that the caller drops.
struct Epilogue {
  const Call &call;
  const u32 end_row, first_column, batch, slice;
  Real alpha, beta;

  DEVICE Epilogue(const Call &call, u32 end_row, u32 first_column, u32 batch, u32 slice)
      : call(call), end_row(end_row), first_column(first_column), batch(batch), slice(slice),
        alpha(TAKES_ALPHA ? call.alpha : 1), beta(call.beta) {
    if constexpr (SUM_SHIFT > 0) alpha *= 1ull << SUM_SHIFT; // see widen_e2m1
    if constexpr (SCALE == Scale::tensor) alpha *= (SCALES_A ? *call.a_scale : 1) * call.b_scale[GROUPED ? batch : 0];
  }
  DEVICE Epilogue(const Call &call, const Tile &tile)
      : Epilogue(call, tile.end_row(), tile.first_column(), tile.batch, tile.slice) {}

  DEVICE u32 member() const { return GROUPED ? 0 : batch; } // of A and D
  DEVICE i64 offset(Place at) const { return member() * call.d_batch_stride + at.row * LDD + at.column; }
  DEVICE bool holds(Place at) const { return at.row < end_row && at.column < N; }

  DEVICE Projection projection(u32 column) const {
    return Projection::holding(Projections::ONE_IN_A_TILE ? first_column : column);
  }

  DEVICE const Out *bias(u32 column) const {
    if constexpr (Projections::WEIGHTS_APART) {
      const Projection own = projection(column);
      return own.pick(call.bias, call.bias1, call.bias2) + (column - own.start);
    }
    return call.bias + (u64(GROUPED ? batch : 0) * B_COLUMNS + column);
  }

  // All but the activation, for the sum of one of B's columns.
  DEVICE Real linear(Sum sum, Place at, u32 column) const {
    Real value = SIGNED_SUM ? Real(int(sum)) : Real(sum); // integers are summed as u32, which wraps
    if constexpr (SCALE == Scale::row) {
      const u32 row = least(at.row, end_row - 1);
      const float of_a = SCALES_A ? call.a_scale[GATHERS ? token_of(call, row) : u64(member()) * end_row + row] : 1;
      value *= alpha * of_a * call.b_scale[u64(batch) * B_COLUMNS + column];
    } else if constexpr (!INTEGER_OUT) {
      value *= alpha;
    }
    if (Has::C && beta != 0 && holds(at)) value += beta * widen(call.c[offset(at)]);
    if constexpr (Has::BIAS) value += widen(*bias(column));
    return value;
  }

  // Without a gate, `up` is not used.
  DEVICE Real finish(Sum sum, Sum up, Place at) const {
    const u32 column = least(at.column, N - 1);
    if constexpr (GATE == Gate::halves) return activate(linear(sum, at, column), linear(up, at, column + N));
    if constexpr (GATE == Gate::interleaved)
      return activate(linear(sum, at, 2 * column), linear(up, at, 2 * column + 1));
    const Real value = linear(sum, at, column);
    return SAME<Out, int> && ACTIVATION == Activation::relu ? Real(max(int(value), 0)) : activate(value);
  }

  // Writes COUNT neighbours of a row, which start at a multiple of COUNT. With K in slices, `reduce` finishes them.
  template <int COUNT> DEVICE void write(const Sum *sums, const Sum *ups, Place at) const {
    if constexpr (SLICES > 1) {
      Sum *row = call.partials + ((u64(slice) * BATCH + batch) * end_row + at.row) * N;
      UNROLL for (u32 i = 0; i < COUNT; i++) {
        if (holds({at.row, at.column + i})) row[at.column + i] = sums[i];
      }
    } else {
      Vector<Out, COUNT> values;
      UNROLL for (u32 i = 0; i < COUNT; i++) values.at[i] =
          narrow<Out>(finish(sums[i], ups[i], {at.row, at.column + i}));
      store(values, at);
    }
  }

  template <int COUNT> DEVICE void store(const Vector<Out, COUNT> &values, Place at) const {
    if (at.row >= end_row) return;
    if constexpr (Projections::OUTPUTS_APART) {
      const Projection own = projection(at.column);
      store_run(own.pick(call.d, call.d1, call.d2) + (i64(at.row) * own.width - own.start), at.column, values);
    } else {
      store_run(call.d + offset({at.row, 0}), at.column, values);
    }
  }
};

// The place in D of a place along X and Y.
DEVICE Place place_in_d(u32 x, u32 y) { return SWAP ? Place{y, x} : Place{x, y}; }

// Where the outputs start of a part of a tile that has both runs of a gate.
DEVICE Place corner_in_d(u32 x, u32 y) {
  const Place at = place_in_d(x, y);
  return {at.row, GATED ? at.column / 2 : at.column};
}

// Asks L2 for a tile's bias and scales. A short kernel would otherwise end by waiting for them to come from DRAM.
DEVICE void prefetch_for_epilogue(const Call &call, const Tile &tile) {
  auto prefetch = [](const void *address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); };
  constexpr u32 WIDTH = SWAP ? X::BLOCK : Y::BLOCK;
  constexpr bool INTERLEAVED_BY_PACK = GATE == Gate::halves && GATE_RUN == 1;
  if (threadIdx.x % 128 >= 32) return;
  const u32 index = tile.first_column() + lane_id() * WIDTH / 32;
  const u32 column =
      least(INTERLEAVED_BY_PACK ? index / 2 + lane_id() % 2 * N : within_operand<GATE_RUN>(index), B_COLUMNS - 1);
  if (Has::BIAS) prefetch(Epilogue(call, tile).bias(column));
  if (SCALE == Scale::row) prefetch(call.b_scale + u64(tile.batch) * B_COLUMNS + column);
  if (SCALE == Scale::tensor) prefetch(call.b_scale + (GROUPED ? tile.batch : 0));
  if (SCALES_A && SCALE != Scale::block && BATCH == 1 && !GATHERS)
    prefetch(call.a_scale + (SCALE == Scale::row ? least(tile.first_row() + lane_id() * 8, tile.end_row() - 1) : 0));
}
