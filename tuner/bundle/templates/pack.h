/* Packs a sparse or quantised operand. */

/* The packed format is the same for every kernel of a function. */
static size_t bytes_packed(const Function *function, int64_t m) {
  return (size_t)evaluate(&function->entries->kernel->packed_bytes, m < 0 ? 0 : m);
}

/* The kernel lowers the word at INPUT_FAULT to row * K + k wherever it cannot pack. */
static gemmsmith_status run_pack(const Kernel *kernel, const Module *module, int64_t m, const Inputs inputs,
                                 void *stream, uint64_t *fault) {
  TRY(driver(cu.cuMemsetD8Async(inputs[INPUT_FAULT], 0xFF, sizeof *fault, stream)));
  TRY(run(&kernel->pack, module, m, inputs, stream, false));
  TRY(driver(cu.cuMemcpyDtoHAsync_v2(fault, inputs[INPUT_FAULT], sizeof *fault, stream)));
  return driver(cu.cuStreamSynchronize(stream));
}

static gemmsmith_status pack(const Function *function, gemmsmith_pack_args *given) {
  gemmsmith_pack_args whole;
  const gemmsmith_pack_args *args = &whole;
  if (!understood(given, FIRST_PACK_ARGS_BYTES, &whole, sizeof whole)) return GEMMSMITH_INVALID_ARGUMENT;
  const bool of_a = function->packed_operand == INPUT_A;
  const int64_t m = of_a ? args->m : 1;
  Context context;
  Kernel *kernel;
  TRY(current_context(args->stream, &context));
  TRY(choose(function, context, m, &kernel));
  if (m == 0) return GEMMSMITH_SUCCESS;

  Inputs inputs = {
      [INPUT_SOURCE] = (uintptr_t)args->values,
      [INPUT_SCALES] = (uintptr_t)args->scales,
      [INPUT_ZEROS] = (uintptr_t)args->zeros,
      [INPUT_PACKED] = (uintptr_t)args->packed,
      [INPUT_ROW_STRIDE] = (uint64_t)(of_a ? args->row_stride : args->column_stride),
      [INPUT_K_STRIDE] = (uint64_t)(of_a ? args->column_stride : args->row_stride),
  };
  const bool strides_unset = !args->row_stride && !args->column_stride;
  if (strides_unset || args->packed_bytes < bytes_packed(function, m)) return GEMMSMITH_INVALID_ARGUMENT;
  for (Input each = INPUT_SOURCE; each <= INPUT_PACKED; each++) {
    TRY(check_address(inputs[each], kernel->alignment[each], true));
  }

  const Module *module;
  uint64_t fault;
  TRY(module_of(kernel, context, &module));
  TRY(driver(cu.cuMemAllocAsync(&inputs[INPUT_FAULT], sizeof fault, args->stream)));
  const gemmsmith_status status = run_pack(kernel, module, m, inputs, args->stream, &fault);
  cu.cuMemFreeAsync(inputs[INPUT_FAULT], args->stream);
  if (status != GEMMSMITH_SUCCESS || fault == UINT64_MAX) return status;

  const int64_t row = (int64_t)fault / function->k, k = (int64_t)fault % function->k;
  given->bad_row = of_a ? row : k;
  given->bad_column = of_a ? k : row;
  return GEMMSMITH_NOT_PACKABLE;
}
