// Judges outputs. It is compiled for each epilogue, with the `evaluate` that `epilogue/reference.py` writes.

enum Gate : i64 { UNGATED, HALVES, INTERLEAVED };
enum Half { WHOLE, GATE, UP };

#define UNDEFINED __longlong_as_double(0x7ffll << 52) // an error that has no bound

// A value as it should be, and how far from that a right kernel's may lie.
struct Truth {
  double value, error;

  __device__ bool defined() const { return fabs(value) + error < UNDEFINED; }
};

struct Output {
  i64 batch, row, column;
};

struct Fold {
  i64 divisor, modulus;

  __device__ i64 operator()(i64 index) const { return modulus ? index % modulus : index / divisor; }
};

// The results of a function across columns, which are found before anything that uses them.
struct Across {
  enum Operation : i64 { SUM, MAX, ROTATE_HALF } operation;
  i64 width, shared_by; // in columns: of its blocks, and of each result
  Truth *results;

  __device__ Truth &at(const Matrix &d, Output at) const {
    return results[((at.batch * d.rows + at.row) * d.columns + at.column) / shared_by];
  }
};

// From a product to the outputs.
struct Finishing {
  Matrix d, sums;                 // of `sums`, only the type counts
  const double *product, *errors; // `errors`, if not null, has one for each of the product's sums
  const i64 *groups, *tokens;     // of each row, or null
  Gate gate;
  double alpha, beta;
  double sum_error;        // what rounding may cost the product
  double folding_error;    // of a scale that the product already has, so that it is not among the tensors
  i64 written;             // the epilogue is a user's, so it may be undefined in places
  Matrix tensors[TENSORS]; // with a stride of 0 along any axis that one lacks
  double numbers[NUMBERS];
  Across across[ACROSS];

  __device__ i64 row_of_call(Output at) const { return tokens ? tokens[at.row] : at.row; }

  __device__ i64 column_of_b(Output at, Half half) const {
    return gate == INTERLEAVED ? 2 * at.column + (half == UP) : at.column + (half == UP) * d.columns;
  }

  LARGE __device__ Truth accumulator(Output at, Half half) const {
    const i64 flat = (at.batch * d.rows + at.row) * d.columns * (gate ? 2 : 1) + column_of_b(at, half);
    if (!sums.exponent) return rounded({sums.round(product[flat]), 0});
    return {product[flat], errors ? errors[flat] : sum_error};
  }

  LARGE __device__ Truth load(int index, Output at, i64 row, i64 column) const {
    if (!tensors[index].data) return {1, folding_error};
    return {tensors[index].at(groups ? groups[at.row] : at.batch, row, column), 0};
  }

  // To the type that the kernel computes in: integers wrap, and a float that is exact so far may stay so. In double,
  // the reference rounds the standard formula just as the kernel does.
  LARGE __device__ Truth rounded(Truth x) const {
    if (!d.exponent) return {d.round(x.value), 0};
    if (x.error == 0 && ((d.bits == 64 && !written) || float(x.value) == x.value)) return x;
    const double most = fabs(x.value) + x.error;
    if (d.bits == 64) return {x.value, x.error + most * 0x1p-52};
    return {x.value, most > 0x1.fffffep127 ? UNDEFINED : x.error + (most < 0x1p-126 ? 0x1p-126 : most * 0x1p-24)};
  }

  // What an approximate function may cost, as a share of its operand.
  __device__ double fine() const { return d.bits == 64 ? 0x1p-48 : 0x1p-20; }

  // The most that rounding to D's type can change a value.
  __device__ double rounding(double value) const {
    return scalbn(fmax(fabs(value), scalbn(1.0, d.least_exponent())), -1 - int(d.mantissa));
  }
};

LARGE __device__ Truth evaluate(const Finishing &f, i64 root, Output at);

struct Crossing {
  Matrix results; // only its shape counts
  Finishing finishing;
  i64 index; // of the function, and so of its operand's root
};

// A kernel sums in a binary tree, so each term is rounded once for each level.
extern "C" __global__ void across_columns(const __grid_constant__ Crossing c) {
  const Finishing &f = c.finishing;
  const Across &across = f.across[c.index];
  c.results.for_each([&](i64 b, i64 row, i64 index) {
    const i64 first = index * across.shared_by, half = across.width / 2;
    Truth &result = across.at(f.d, {b, row, first});
    if (across.operation == Across::ROTATE_HALF) {
      const bool lower = first % across.width < half;
      const Truth partner = evaluate(f, c.index, {b, row, lower ? first + half : first - half});
      return void(result = {lower ? -partner.value : partner.value, partner.error});
    }
    Truth sum = {}, largest = {-UNDEFINED, 0};
    double size = 0;
    for (i64 column = first; column < first + across.width; column++) {
      const Truth term = evaluate(f, c.index, {b, row, column});
      sum = {sum.value + term.value, sum.error + term.error};
      largest = {fmax(largest.value, term.value), fmax(largest.error, term.error)};
      size += fabs(term.value) + term.error;
    }
    sum.error += size * (ilogb(double(across.width)) + 1) * (f.d.bits == 64 ? across.width * 0x1p-53 : 0x1p-24);
    result = !sum.defined() ? Truth{0, UNDEFINED} : across.operation == Across::SUM ? f.rounded(sum) : largest;
  });
}

struct Settling {
  Finishing finishing;
  Matrix gains;            // the scales that multiply the product, if there are any
  const double *inherited; // squared errors that come with the product, or null
  double quantising;       // what that may cost next, as a share of a value
  double *values, *squared_errors;
};

// What a GEMM inside a layer of experts hands on. Its rounding errors are independent, so their squares add up.
extern "C" __global__ void settle(const __grid_constant__ Settling s) {
  const Matrix &d = s.finishing.d;
  d.for_each([&](i64, i64 row, i64 column) {
    const i64 flat = row * d.columns + column;
    const Truth truth = evaluate(s.finishing, ACROSS - 1, {0, row, column});
    const double error = truth.error + s.finishing.rounding(truth.value) + s.quantising * fabs(truth.value);
    const double gain = s.gains.data ? s.gains.at(s.finishing.groups[row], 0, column) : 1;
    s.values[flat] = truth.value;
    s.squared_errors[flat] = error * error + (s.inherited ? gain * gain * s.inherited[flat] : 0);
  });
}

struct Comparison {
  Matrix output;
  Finishing finishing;
  i64 root, shared_by; // so many of D's columns have one value of the output
  Findings *findings;
};

// Poisons each output again once it is judged, so that whatever is left unpoisoned was written astray.
extern "C" __global__ void compare(const __grid_constant__ Comparison c) {
  const Matrix &d = c.output;
  u64 checksum = 0;
  bool judged = false;
  d.for_each([&](i64 b, i64 row, i64 column) {
    const i64 flat = (b * d.rows + row) * d.columns + column, index = d.index(b, row, column);
    const Truth truth = evaluate(c.finishing, c.root, {b, row, column * c.shared_by});
    const auto [wanted, error] = truth;
    const u64 raw = d.read(index);
    const double got = d.decode(raw);
    const bool right =
        truth.defined() ? got >= d.round(wanted - error) && got <= d.round(wanted + error) : c.finishing.written;
    judged |= truth.defined();
    if (!right && !atomicAdd(&c.findings->wrong, 1ull)) {
      c.findings->batch = b, c.findings->row = row, c.findings->column = column;
      c.findings->got = got, c.findings->wanted = wanted;
    }
    checksum += mix(flat + (c.root << 48), got == got ? raw : 0); // NaNs differ in their bits
    d.write(index, ~0ull);
  });
  if (judged) c.findings->judged = true;
  for (int distance = 16; distance; distance /= 2) checksum += __shfl_xor_sync(~0u, checksum, distance);
  if (threadIdx.x % 32 == 0) atomicAdd(&c.findings->checksum, checksum);
}
