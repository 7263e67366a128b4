// Judges outputs. It is compiled for each epilogue, with the `evaluate` that `epilogue/reference.py` writes.

enum Gate : i64 { UNGATED, HALVES, INTERLEAVED };
enum Half { WHOLE, GATE, UP };

// A value as it should be, and how far from that a right kernel's may lie.
struct Truth {
  double value, error;
};

struct Output {
  i64 batch, row, column;
};

// One of the epilogue's arrays. Its strides are 0 along any axis that it lacks.
struct Tensor {
  Matrix matrix;
  i64 by_column_of_d;
};

// From a product to the outputs.
struct Finishing {
  Matrix d, sums;                 // of `sums`, only the type counts
  const double *product, *errors; // `errors`, if not null, has one for each of the product's sums
  const i64 *groups, *tokens;     // of each row, or null
  Gate gate;
  double alpha, beta;
  double sum_error;     // what rounding may cost the product
  double folding_error; // of a scale that the product already has, so that it is not among the tensors
  Tensor tensors[TENSORS];

  __device__ i64 column_of_b(Output at, Half half) const {
    return gate == INTERLEAVED ? 2 * at.column + (half == UP) : at.column + (half == UP) * d.columns;
  }

  __device__ Truth accumulator(Output at, Half half) const {
    const i64 flat = (at.batch * d.rows + at.row) * d.columns * (gate ? 2 : 1) + column_of_b(at, half);
    if (!sums.exponent) return rounded({sums.round(product[flat]), 0});
    return {product[flat], errors ? errors[flat] : sum_error};
  }

  __device__ Truth load(int index, Output at, Half half) const {
    const auto &[matrix, by_column_of_d] = tensors[index];
    if (!matrix.data) return {1, folding_error};
    const i64 part = groups ? groups[at.row] : at.batch, row = tokens ? tokens[at.row] : at.row;
    return {matrix.at(part, row, by_column_of_d ? at.column : column_of_b(at, half)), 0};
  }

  // To the type that the kernel computes in: integers wrap, and a float that is exact so far may stay so. In double,
  // the reference rounds as much as the kernel does.
  __device__ Truth rounded(Truth x) const {
    if (!d.exponent) return {d.round(x.value), 0};
    if (x.error == 0 && (d.bits == 64 || float(x.value) == x.value)) return x;
    return {x.value, x.error + (fabs(x.value) + x.error) * (d.bits == 64 ? 0x1p-52 : 0x1p-24)};
  }

  // What an approximate function may cost, as a share of its operand.
  __device__ double fine() const { return d.bits == 64 ? 0x1p-48 : 0x1p-20; }

  // The most that rounding to D's type can change a value.
  __device__ double rounding(double value) const {
    return scalbn(fmax(fabs(value), scalbn(1.0, d.least_exponent())), -1 - int(d.mantissa));
  }
};

__device__ Truth evaluate(const Finishing &f, Output at);

struct Settling {
  Finishing finishing;
  Matrix gains;            // the scales that multiply the product, if there are any
  const double *inherited; // squared errors that come with the product, or null
  double quantising;       // what that may cost next, as a share of a value
  double *values, *squared_errors;
};

// What a GEMM inside a layer of experts hands on. Its rounding errors are independent, so their squares add up.
extern "C" __global__ void settle(const Settling s) {
  const Matrix &d = s.finishing.d;
  d.for_each([&](i64, i64 row, i64 column) {
    const i64 flat = row * d.columns + column;
    const Truth truth = evaluate(s.finishing, {0, row, column});
    const double error = truth.error + s.finishing.rounding(truth.value) + s.quantising * fabs(truth.value);
    const double gain = s.gains.data ? s.gains.at(s.finishing.groups[row], 0, column) : 1;
    s.values[flat] = truth.value;
    s.squared_errors[flat] = error * error + (s.inherited ? gain * gain * s.inherited[flat] : 0);
  });
}

struct Comparison {
  Finishing finishing;
  Findings *findings;
};

// Poisons each output again once it is judged, so that whatever is left unpoisoned was written astray.
extern "C" __global__ void compare(const Comparison c) {
  const Matrix &d = c.finishing.d;
  u64 checksum = 0;
  d.for_each([&](i64 b, i64 row, i64 column) {
    const i64 flat = (b * d.rows + row) * d.columns + column, index = d.index(b, row, column);
    const auto [wanted, error] = evaluate(c.finishing, {b, row, column});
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
