// Each function runs one instruction on registers or shared memory exactly as the host laid them out.

struct Buffers {
  const char *a, *b;
  const u32 *metadata;
  char *d;
};

constexpr u32 B_TILE = 8192, D_TILE = 40960;

// In pieces of 16 bytes where they fit, which compile several times sooner than single registers.
template <class T, int COUNT> using Piece = Vector<T, COUNT * sizeof(T) % 16 ? 1 : 16 / sizeof(T)>;

template <class T, int COUNT> DEVICE void read(T (&registers)[COUNT], const char *from) {
  constexpr int SIZE = sizeof(Piece<T, COUNT>) / sizeof(T);
  UNROLL for (int i = 0; i < COUNT; i += SIZE) {
    const auto piece = reinterpret_cast<const Piece<T, COUNT> *>(from + threadIdx.x * sizeof(registers))[i / SIZE];
    UNROLL for (int e = 0; e < SIZE; e++) registers[i + e] = piece.at[e];
  }
}
template <class T, int COUNT> DEVICE void write(const T (&registers)[COUNT], char *to) {
  constexpr int SIZE = sizeof(Piece<T, COUNT>) / sizeof(T);
  UNROLL for (int i = 0; i < COUNT; i += SIZE) {
    Piece<T, COUNT> piece;
    UNROLL for (int e = 0; e < SIZE; e++) piece.at[e] = registers[i + e];
    reinterpret_cast<Piece<T, COUNT> *>(to + threadIdx.x * sizeof(registers))[i / SIZE] = piece;
  }
}
__device__ __noinline__ void copy(char *to, const char *from, u32 bytes) {
  __syncthreads();
  ROLLED for (u32 i = threadIdx.x; i < bytes; i += blockDim.x) to[i] = from[i];
  __syncthreads();
}

template <class Op, bool SPARSE> DEVICE void in_registers(Buffers io) {
  typename Op::Input a[Op::A_REGISTERS], b[Op::B_REGISTERS];
  typename Op::Accumulator d[Op::D_REGISTERS];
  read(a, io.a), read(b, io.b), read(d, io.d);
  if constexpr (SPARSE) Op::run(d, a, b, io.metadata[threadIdx.x]);
  else Op::run(d, a, b);
  write(d, io.d);
}

template <class Op, class LoadA, class LoadB, class Fill, class Store, u32 LDA, u32 LDB> DEVICE void opaque(Buffers io) {
  u32 a[Op::A_REGISTERS], b[Op::B_REGISTERS];
  typename Op::Accumulator d[Op::D_REGISTERS];
  copy(shared, io.a, 2048), copy(shared + B_TILE, io.b, 2048);
  LoadA::run(a, shared_address(0), LDA), LoadB::run(b, shared_address(B_TILE), LDB);
  Fill::run(d, *reinterpret_cast<typename Op::Accumulator *>(io.d));
  Op::run(d, a, b);
  Store::run(d, shared_address(D_TILE), Op::N);
  copy(io.d, shared + D_TILE, 1024);
}

// Stores the given fragment, and after it a filled one.
template <class Register, u32 COUNT, class Fill, class Store> DEVICE void fill_and_store(Buffers io) {
  Register d[COUNT];
  read(d, io.a);
  Store::run(d, io.d, 8);
  Fill::run(d, *reinterpret_cast<const Register *>(io.b));
  Store::run(d, io.d + 1024, 8);
}

template <class Op, bool LOADS> DEVICE void matrices(Buffers io) {
  u32 registers[Op::COUNT];
  if (LOADS) copy(shared, io.a, 512);
  else read(registers, io.a);
  Op::run(registers, shared_address(threadIdx.x * 16));
  if (LOADS) write(registers, io.d);
  else copy(io.d, shared, 512);
}

#if __CUDA_ARCH__ == 900
// A comes from registers, which tests its mapping too; kernels with A in shared memory are run elsewhere.
template <class Op, bool SPARSE> DEVICE void warpgroup(Buffers io) {
  u32 a[4], metadata = io.metadata[threadIdx.x];
  typename Op::Accumulator d[Op::D_REGISTERS];
  copy(shared + B_TILE, io.b, Op::N * 128);
  show_stores_to_async_units();
  __syncthreads();
  read(a, io.a), read(d, io.d);
  pin(d), pin(a), wgmma_fence();
  if constexpr (SPARSE) Op::run(d, a, describe<128>(B_TILE), 1, metadata);
  else Op::run(d, a, describe<128>(B_TILE), 1);
  wgmma_commit(), wgmma_wait<0>(), pin(d);
  write(d, io.d);
}
#endif
