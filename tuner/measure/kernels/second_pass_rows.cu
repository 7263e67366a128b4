// As second_pass.cu, for an epilogue that goes by rows. Its outputs [m] take no further launch.

template <class Raw> DEVICE void finish_products(const Call &call, const Raw *products) {
  constexpr bool PAIRED = GATE == Gate::interleaved;
  constexpr u32 PIECE = lowest_bit(Row::RUN | N | 16 / sizeof(Raw));
  finish_whole_rows(call, [&](u64 row, u32 column, Accumulator *gates, Accumulator *ups) {
    UNROLL for (u32 first = 0; first < Row::RUN; first += PIECE) {
      const Raw *from = products + row * B_COLUMNS + least(column + first, N - PIECE) * (PAIRED ? 2 : 1);
      Vector<Raw, PIECE> pieces[2];
      UNROLL for (u32 half = 0; half <= GATED; half++) {
        using Piece = Word<PIECE * sizeof(Raw)>;
        pieces[half] =
            same_bits<Vector<Raw, PIECE>>(*reinterpret_cast<const Piece *>(from + half * (PAIRED ? PIECE : N)));
      }
      UNROLL for (u32 i = 0; i < PIECE; i++) {
        const u32 gate = PAIRED ? 2 * i : i, up = PAIRED ? 2 * i + 1 : GATED ? PIECE + i : i;
        gates[first + i] = widen(pieces[gate / PIECE].at[gate % PIECE]);
        ups[first + i] = widen(pieces[up / PIECE].at[up % PIECE]);
      }
    }
  });
}

extern "C" __global__ void __launch_bounds__(REDUCE_THREADS) second_pass(const __grid_constant__ Call call) {
  if (SAME<Accumulator, u32>)
    finish_products(call, call.partials);
  else
    finish_products(call, reinterpret_cast<const Out *>(call.partials));
}
