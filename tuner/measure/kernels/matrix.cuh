// Strided matrices of any type. This shares no code with the kernels that are judged: every type is decoded from its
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

  // To the nearest value of the type, or for an integer modulo its range. FP8 saturates.
  __device__ double round(double value) const {
    if (bits == 64) return value;
    if (!exponent) return decode(u64(i64(value)) & (1ull << bits) - 1);
    const int last_place = max(ilogb(value), least_exponent()) - mantissa;
    value = scalbn(rint(scalbn(value, -last_place)), last_place);
    if (bits == 8 && is_signed) return copysign(fmin(fabs(value), exponent == 4 ? 448.0 : 57344.0), value);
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
  template <class Visit> __device__ void for_each(Visit visit) const {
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

struct Findings {
  u64 wrong, stray, checksum, judged; // `judged`: whether any value had a defined truth
  i64 batch, row, column;             // of one wrong output
  double got, wanted;
};
