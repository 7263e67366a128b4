// Makes inputs, and the factors of the reference's products.

enum Pattern : i64 { UNIT, SMALL, RANDOM, EXTREME, SMALL_POSITIVE, RANDOM_POSITIVE, SOMETIMES_TINY, ANY_U4, ANY_S4 };

struct Filling {
  Matrix matrix;
  Pattern pattern;
  i64 seed, range_bits, k_is_column;
  i64 period, negate; // from k = period on, `period` values repeat the first, perhaps negated
  i64 sparse_cell;    // elements to each of a group's four places; 0 if dense
  double magnitude;
};

__device__ double draw(const Filling &f, u64 random, i64 outer) {
  const double sign = f.matrix.is_signed && random >> 63 ? -1 : 1, uniform = (random >> 8 & 0xffffff) / 16777216.0;
  const double lowest = f.matrix.is_signed ? -(1ll << f.range_bits - 1) : 0, count = 1ll << f.range_bits;
  switch (f.pattern) {
  case UNIT:
    return sign;
  case SMALL:
    return sign * (1 + (random & 1));
  case SMALL_POSITIVE:
    return 1 + (random & 1);
  case RANDOM_POSITIVE:
    return 0.5 + uniform;
  case SOMETIMES_TINY:
    return scalbn(0.5 + uniform, random & 3 ? 0 : -int(random >> 2 & 15));
  case ANY_U4:
  case ANY_S4:
    return int(random & 15) - (f.pattern == ANY_S4 ? 8 : 0);
  case EXTREME:
    return lowest + (outer % 4 < 2 ? outer & 1 : random & 1) * (count - 1); // whole lines, to overflow sums
  default:
    if (!f.matrix.exponent) return lowest + floor(uniform * count);
    const double normal = sqrtf(-2 * logf(1 - float(uniform))) * cospif((random >> 32) / 2147483648.0f);
    return normal * (1 + (random & 255) * 0x1p-45); // an f64 needs its low bits too
  }
}

extern "C" __global__ void fill(const Filling f) {
  f.matrix.for_each([&](i64 b, i64 row, i64 column) {
    const i64 outer = f.k_is_column ? row : column, index = f.k_is_column ? column : row;
    const bool repeat = index >= f.period && index < 2 * f.period;
    const i64 k = repeat ? index - f.period : index;
    const u64 line = mix(mix(f.seed, b), outer);
    double value = draw(f, mix(line, k), outer) * f.magnitude;
    if (repeat && f.negate && f.matrix.is_signed) value = -value;
    if (f.sparse_cell) {
      const i64 cell = k >> f.sparse_cell - 1;
      const unsigned kept = 0xca9653 >> unsigned(mix(~line, cell / 4)) % 6 * 4; // the six ways to keep two of four
      if (!(kept >> cell % 4 & 1)) value = 0;
    }
    f.matrix.write(f.matrix.index(b, row, column), f.matrix.encode(value));
  });
}

struct Expansion {
  Matrix matrix, scales, zeros;
  Matrix real;                   // the type that each step of dequantising is rounded to; of 64 bits for none
  i64 scale_rows, scale_columns; // of the matrix, that share a scale
  const i64 *rows;               // which of the matrix's each row is, or null for all in order
  const i64 *groups;             // each row's row of scales, or null where they go in order
  i64 window;                    // rows of scales, none of which counts for less than 2^-11 of their largest; or 0
  i64 squared, transposed;
  double *dense; // [batch][row][column], or transposed [batch][column][row]
};

extern "C" __global__ void expand(const Expansion e) {
  e.matrix.for_each([&](i64 b, i64 row, i64 column) {
    const i64 source = e.rows ? e.rows[row] : row;
    double value = e.matrix.at(b, source, column);
    if (e.scales.data) {
      const i64 down = e.groups ? e.groups[source] : source / e.scale_rows, across = column / e.scale_columns;
      if (e.zeros.data) value = e.real.round(value - e.zeros.at(b, down, across));
      const double scale = e.scales.at(b, down, across);
      double floor = 0;
      for (i64 i = 0; i < e.window; i++) {
        const i64 neighbour = down - down % e.window + i;
        if (neighbour < e.scales.rows) floor = fmax(floor, e.scales.at(b, neighbour, across) / 2048);
      }
      value = floor > fabs(scale) ? e.matrix.round(value * scale / floor) * floor : e.real.round(value * scale);
    }
    const i64 inside = e.transposed ? column * e.matrix.rows + row : row * e.matrix.columns + column;
    e.dense[b * e.matrix.rows * e.matrix.columns + inside] = e.squared ? value * value : value;
  });
}

struct Quantising {
  Matrix to, given_scale; // of `to`, only the shape and the type count
  i64 segment, measuring;
  double limit;
  double *dense;
  u64 *largest; // of each segment, as bits, which order as positive doubles do
};

// Turns a dense A into what is left of it after quantising. It runs twice: first only measuring.
extern "C" __global__ void quantise(const Quantising q) {
  q.to.for_each([&](i64, i64 row, i64 column) {
    double &value = q.dense[row * q.to.columns + column];
    u64 *largest = q.largest + row * ((q.to.columns - 1) / q.segment + 1) + column / q.segment;
    if (q.measuring) return void(atomicMax(largest, u64(__double_as_longlong(fabs(value)))));
    const double found = fmax(double(float(__longlong_as_double(*largest) / q.limit)), 0x1p-100);
    const double scale = q.given_scale.data ? q.given_scale.at(0, 0, 0) : found, quotient = float(value / scale);
    if (!q.to.exponent) return void(value = scale * fmin(fmax(rint(quotient), -128.0), q.limit));
    const int last_place = max(ilogb(quotient), q.to.least_exponent()) - q.to.mantissa;
    value = scale * fmin(fmax(scalbn(rint(scalbn(quotient, -last_place)), last_place), -q.limit), q.limit);
  });
}

struct Mixing {
  Matrix d, weights;
  const i64 *rows, *groups; // the row of each of a token's experts, or -1; and the expert of each row
  const double *values, *squared_errors;
  double *sums, *errors;
};

// Each term of an error lies evenly within its bound at worst, so four times their root is seven standard deviations.
extern "C" __global__ void mix_experts(const Mixing m) {
  m.d.for_each([&](i64, i64 token, i64 column) {
    double sum = 0, squares = 0;
    for (i64 slot = 0; slot < m.weights.columns; slot++) {
      const i64 *rows = m.rows + token * m.weights.columns, row = rows[slot];
      if (row < 0) continue;
      double alike = 0; // an expert that is named again makes the very same error again
      for (i64 other = 0; other < m.weights.columns; other++) {
        if (rows[other] >= 0 && m.groups[rows[other]] == m.groups[row]) alike += m.weights.at(0, token, other);
      }
      const double weight = m.weights.at(0, token, slot);
      sum += weight * m.values[row * m.d.columns + column];
      squares += weight * alike * m.squared_errors[row * m.d.columns + column];
    }
    m.sums[token * m.d.columns + column] = sum;
    m.errors[token * m.d.columns + column] = 4 * sqrt(squares);
  });
}

struct Disturbance {
  const double *numbers;
  i64 count, cycles;
  double *sink; // never written: it keeps the work alive
};

// Another program on the GPU. For a bounded time, its warps compete for issue slots, the f64 unit and memory.
extern "C" __global__ void disturb(const Disturbance d) {
  double sum = 0;
  i64 i = blockIdx.x * blockDim.x + threadIdx.x;
  for (const i64 start = clock64(); clock64() - start < d.cycles; i += gridDim.x * blockDim.x) {
    const double number = d.numbers[i % d.count];
    for (int turn = 0; turn < 64; turn++) sum = sum * number + 1;
  }
  if (sum == 0.5) *d.sink = sum;
}

struct Scan {
  const uint4 *words;
  i64 count;
  Findings *findings;
};

// Counts what is not poison. Reading a large buffer this way also empties L2 of everything else.
extern "C" __global__ void scan(const Scan s) {
  for (i64 i = blockIdx.x * blockDim.x + threadIdx.x; i < s.count; i += gridDim.x * blockDim.x) {
    const uint4 word = s.words[i];
    if ((word.x & word.y & word.z & word.w) != POISON) atomicAdd(&s.findings->stray, 1ull);
  }
}

extern "C" __global__ void checksum(const Scan s) {
  u64 total = 0;
  for (i64 i = blockIdx.x * blockDim.x + threadIdx.x; i < s.count; i += gridDim.x * blockDim.x) {
    const uint4 word = s.words[i];
    total += mix(mix(i, u64(word.x) << 32 | word.y), u64(word.z) << 32 | word.w);
  }
  for (int lanes = 16; lanes; lanes /= 2) total += __shfl_down_sync(~0u, total, lanes);
  if (threadIdx.x % 32 == 0) atomicAdd(&s.findings->checksum, total);
}
