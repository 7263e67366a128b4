// Makes inputs and judges outputs. It shares no code with the kernels that it judges: every type is decoded from its
// bit fields, and all arithmetic is in double.

using i64 = long long;
using u64 = unsigned long long;

constexpr unsigned POISON = ~0u; // NaN in every float type

struct Matrix {
  unsigned char *data;                     // null if the workload has no such operand
  i64 bits, exponent, mantissa, is_signed; // an integer has no exponent
  i64 batch, rows, columns, batch_stride, row_stride, column_stride;

  __device__ i64 index(i64 b, i64 row, i64 column) const {
    return b * batch_stride + row * row_stride + column * column_stride;
  }
  __device__ int least_exponent() const { return 2 - (1 << exponent - 1); }

  __device__ u64 read(i64 i) const {
    if (bits == 4) return data[i / 2] >> i % 2 * 4 & 15;
    if (bits == 8) return data[i];
    if (bits == 16) return reinterpret_cast<unsigned short *>(data)[i];
    return bits == 32 ? reinterpret_cast<unsigned *>(data)[i] : reinterpret_cast<u64 *>(data)[i];
  }

  __device__ void write(i64 i, u64 raw) const {
    if (bits == 4) {
      const u64 address = u64(data + i / 2), shift = address % 4 * 8 + i % 2 * 4;
      unsigned *word = reinterpret_cast<unsigned *>(address & ~3ull);
      atomicAnd(word, ~(15u << shift));
      atomicOr(word, unsigned(raw & 15) << shift);
    }
    if (bits == 8) data[i] = raw;
    if (bits == 16) reinterpret_cast<unsigned short *>(data)[i] = raw;
    if (bits == 32) reinterpret_cast<unsigned *>(data)[i] = raw;
    if (bits == 64) reinterpret_cast<u64 *>(data)[i] = raw;
  }

  __device__ double decode(u64 raw) const {
    if (bits == 64) return __longlong_as_double(raw);
    if (!exponent) return is_signed && raw >> bits - 1 ? double(raw) - double(1ull << bits) : double(raw);
    const int field = raw >> mantissa & (1 << exponent) - 1, fraction = raw & (1 << mantissa) - 1;
    double size =
        scalbn(double(fraction + (field ? 1 << mantissa : 0)), max(field, 1) - 1 + least_exponent() - int(mantissa));
    const bool e4m3 = exponent == 4; // has no infinity, and uses those codes for numbers
    if (bits > 4 && field == (1 << exponent) - 1 && (!e4m3 || fraction == 7))
      size = __longlong_as_double(fraction ? -1 : 0x7ffll << 52);
    return is_signed && raw >> bits - 1 ? -size : size;
  }

  __device__ double at(i64 b, i64 row, i64 column) const { return decode(read(index(b, row, column))); }

  // To the nearest value of the type, or for an integer modulo its range.
  __device__ double round(double value) const {
    if (bits == 64) return value;
    if (!exponent) return decode(u64(i64(value)) & (1ull << bits) - 1);
    const int last_place = max(ilogb(value), least_exponent()) - mantissa;
    value = scalbn(rint(scalbn(value, -last_place)), last_place);
    return fabs(value) >= scalbn(1.0, 1 << exponent - 1) ? copysign(__longlong_as_double(0x7ffll << 52), value) : value;
  }

  __device__ u64 encode(double value) const {
    if (bits == 64) return __double_as_longlong(value);
    if (!exponent) return i64(value);
    value = round(value);
    const int power = max(ilogb(value), least_exponent());
    return (u64(value < 0) << bits - 1) + (u64(power - least_exponent()) << mantissa) +
           u64(scalbn(fabs(value), int(mantissa) - power));
  }

  // Neighbouring threads take neighbours in memory.
  template <class Visit> __device__ void each(Visit visit) const {
    const bool by_rows = column_stride <= row_stride;
    const i64 lines = by_rows ? rows : columns, length = by_rows ? columns : rows;
    for (i64 line = blockIdx.y; line < lines * batch; line += gridDim.y) {
      const i64 b = batch == 1 ? 0 : line / lines, outer = line - b * lines;
      for (i64 i = blockIdx.x * blockDim.x + threadIdx.x; i < length; i += gridDim.x * blockDim.x)
        visit(b, by_rows ? outer : i, by_rows ? i : outer);
    }
  }
};

__device__ u64 mix(u64 seed, u64 value) {
  u64 x = (seed ^ value) * 0x9e3779b97f4a7c15 + value;
  x = (x ^ x >> 32) * 0xd6e8feb86659fd93;
  x = (x ^ x >> 32) * 0xd6e8feb86659fd93;
  return x ^ x >> 32;
}

enum Pattern : i64 { UNIT, SMALL, RANDOM, EXTREME, SMALL_POSITIVE, RANDOM_POSITIVE };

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
  case EXTREME:
    return lowest + (outer % 4 < 2 ? outer & 1 : random & 1) * (count - 1); // whole lines, to overflow sums
  default:
    if (!f.matrix.exponent) return lowest + floor(uniform * count);
    const double normal = sqrtf(-2 * logf(1 - float(uniform))) * cospif((random >> 32) / 2147483648.0f);
    return normal * (1 + (random & 255) * 0x1p-45); // an f64 needs its low bits too
  }
}

extern "C" __global__ void fill(const Filling f) {
  f.matrix.each([&](i64 b, i64 row, i64 column) {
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
  i64 squared, transposed;
  double *dense; // [batch][row][column], or transposed [batch][column][row]
};

extern "C" __global__ void expand(const Expansion e) {
  e.matrix.each([&](i64 b, i64 row, i64 column) {
    const i64 source = e.rows ? e.rows[row] : row;
    double value = e.matrix.at(b, source, column);
    if (e.scales.data) {
      const i64 down = e.groups ? e.groups[source] : source / e.scale_rows, across = column / e.scale_columns;
      if (e.zeros.data) value = e.real.round(value - e.zeros.at(b, down, across));
      value = e.real.round(value * e.scales.at(b, down, across));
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
  q.to.each([&](i64, i64 row, i64 column) {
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

enum Activation : i64 { NONE, RELU, GELU, GELU_TANH, SILU, SWIGLU_OAI };
enum Gate : i64 { UNGATED, HALVES, INTERLEAVED };

__device__ double activated(Activation activation, double x) {
  switch (activation) {
  case RELU:
    return fmax(x, 0.0);
  case GELU:
    return x / 2 * (1 + erf(x / sqrt(2.0)));
  case GELU_TANH:
    return x / 2 * (1 + tanh(sqrt(2 / 3.14159265358979323846) * (x + 0.044715 * x * x * x)));
  case SILU:
    return x / (1 + exp(-x));
  case SWIGLU_OAI:
    return fmin(x, 7.0) / (1 + exp(-1.702 * fmin(x, 7.0)));
  default:
    return x;
  }
}

// An output as it should be, and how far from that it may lie before it is rounded to its type.
struct Truth {
  double value, error;
};

// From a product to the outputs.
struct Finishing {
  Matrix d, sums, c, bias, a_scale, b_scale; // of `sums`, only the type counts
  const double *product, *errors;            // `errors`, if not null, has one for each of the product's sums
  const i64 *groups;                         // of each row, or null
  Activation activation;
  Gate gate;
  double alpha, beta;
  double sum_error, epsilon; // what rounding may cost the product, and the epilogue's unit; both 0 for an exact case

  __device__ double scale_of_b(i64 group, i64 column) const { return b_scale.data ? b_scale.at(group, 0, column) : 1; }

  __device__ Truth before_activation(i64 b, i64 row, i64 column) const {
    const i64 flat = (b * d.rows + row) * d.columns * (gate ? 2 : 1) + column, group = groups ? groups[row] : b;
    const double sum = sums.exponent ? product[flat] : sums.round(product[flat]);
    const double gain = alpha * (a_scale.data ? a_scale.at(b, row, 0) : 1) * scale_of_b(group, column);
    const double added = c.data && beta != 0 ? beta * c.at(b, row, column) : 0;
    const double offset = bias.data ? bias.at(group, 0, column) : 0;
    return {gain * sum + added + offset, fabs(gain) * (errors ? errors[flat] : sum_error) +
                                             8 * epsilon * (fabs(gain * sum) + fabs(added) + fabs(offset))};
  }

  __device__ Truth at(i64 b, i64 row, i64 column) const {
    const double fine = d.bits == 64 ? 0x1p-48 : 0x1p-20;
    Truth x = before_activation(b, row, gate == INTERLEAVED ? 2 * column : column);
    if (activation > RELU) x.error = 1.2 * x.error + fabs(x.value) * fine;
    x.value = activated(activation, d.exponent ? x.value : d.round(x.value));
    if (!gate) return x;

    Truth up = before_activation(b, row, gate == INTERLEAVED ? 2 * column + 1 : d.columns + column);
    if (activation == SWIGLU_OAI) up.value = fmin(fmax(up.value, -7.0), 7.0) + 1;
    const double gated = x.value * up.value;
    return {gated, x.error * fabs(up.value) + (fabs(x.value) + x.error) * up.error + fabs(gated) * fine / 4};
  }

  // The most that rounding to D's type can change a value.
  __device__ double rounding(double value) const {
    return scalbn(fmax(fabs(value), scalbn(1.0, d.least_exponent())), -1 - int(d.mantissa));
  }
};

struct Settling {
  Finishing finishing;
  const double *inherited; // squared errors that come with the product, or null
  double quantising;       // what that may cost next, as a share of a value
  double *values, *squared_errors;
};

// What a GEMM inside a layer of experts hands on. Its rounding errors are independent, so their squares add up.
extern "C" __global__ void settle(const Settling s) {
  const Matrix &d = s.finishing.d;
  d.each([&](i64, i64 row, i64 column) {
    const i64 flat = row * d.columns + column;
    const Truth truth = s.finishing.at(0, row, column);
    const double error = truth.error + s.finishing.rounding(truth.value) + s.quantising * fabs(truth.value);
    const double gain = s.finishing.scale_of_b(s.finishing.groups[row], column);
    s.values[flat] = truth.value;
    s.squared_errors[flat] = error * error + (s.inherited ? gain * gain * s.inherited[flat] : 0);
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
  m.d.each([&](i64, i64 token, i64 column) {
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

struct Findings {
  u64 wrong, stray, checksum;
  i64 batch, row, column; // of one wrong output
  double got, wanted;
};

struct Comparison {
  Finishing finishing;
  Findings *findings;
};

// Poisons each output again once it is judged, so that whatever is left unpoisoned was written astray.
extern "C" __global__ void compare(const Comparison c) {
  const Matrix &d = c.finishing.d;
  u64 checksum = 0;
  d.each([&](i64 b, i64 row, i64 column) {
    const i64 flat = (b * d.rows + row) * d.columns + column, index = d.index(b, row, column);
    const auto [wanted, error] = c.finishing.at(b, row, column);
    const u64 raw = d.read(index);
    const double got = d.decode(raw);
    if (!(got >= d.round(wanted - error) && got <= d.round(wanted + error)) && !atomicAdd(&c.findings->wrong, 1ull)) {
      c.findings->batch = b, c.findings->row = row, c.findings->column = column;
      c.findings->got = got, c.findings->wanted = wanted;
    }
    checksum += mix(flat, raw);
    d.write(index, ~0ull);
  });
  for (int distance = 16; distance; distance /= 2) checksum += __shfl_xor_sync(~0u, checksum, distance);
  if (threadIdx.x % 32 == 0) atomicAdd(&c.findings->checksum, checksum);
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
