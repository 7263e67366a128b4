/* Packs a sparse or quantised operand. */

/* The packed format is the same for every kernel of a function. */
static size_t bytes_packed(const Function *function, int which, int64_t m) {
  return (size_t)evaluate(&function->entries->kernel->packs[which].bytes, m < 0 ? 0 : m);
}

static bool strides_fit(const Pack *job, int64_t row, int64_t column) {
  if (!job->rows) return row || column;
  return (row == 1 && column == job->rows) || (row == job->columns && column == 1);
}

/* The kernel cannot see a repeated index, which is what g_idx in the place of the order would give. */
static gemmsmith_status check_permutation(uint64_t address, size_t count, void *stream) {
  uint32_t *order = calloc(count, sizeof *order + sizeof(bool));
  if (!order) return driver(ERROR_OUT_OF_MEMORY);
  bool *seen = (bool *)(order + count);
  gemmsmith_status status = driver(cu.cuMemcpyDtoHAsync_v2(order, address, count * sizeof *order, stream));
  if (status == GEMMSMITH_SUCCESS) status = driver(cu.cuStreamSynchronize(stream));
  for (size_t i = 0; i < count && status == GEMMSMITH_SUCCESS; i++) {
    if (order[i] >= count || seen[order[i]]) {
      status = GEMMSMITH_INVALID_ARGUMENT;
    } else {
      seen[order[i]] = true;
    }
  }
  free(order);
  return status;
}

/* The kernel lowers the word at INPUT_FAULT to row * K + k wherever it cannot pack. */
static gemmsmith_status run_pack(const Pack *job, const Module *module, int64_t m, const Inputs inputs, void *stream,
                                 uint64_t *fault) {
  TRY(driver(cu.cuMemsetD8Async(inputs[INPUT_FAULT], 0xFF, sizeof *fault, stream)));
  TRY(run(&job->launch, module, m, inputs, stream, false));
  TRY(driver(cu.cuMemcpyDtoHAsync_v2(fault, inputs[INPUT_FAULT], sizeof *fault, stream)));
  return driver(cu.cuStreamSynchronize(stream));
}

static gemmsmith_status pack(const Function *function, int which, gemmsmith_pack_args *given) {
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
      [INPUT_ORDER] = (uintptr_t)args->order,
      [INPUT_PACKED] = (uintptr_t)args->packed,
      [INPUT_ROW_STRIDE] = (uint64_t)(of_a ? args->row_stride : args->column_stride),
      [INPUT_K_STRIDE] = (uint64_t)(of_a ? args->column_stride : args->row_stride),
  };
  const Pack *job = &kernel->packs[which];
  if (!strides_fit(job, args->row_stride, args->column_stride)) return GEMMSMITH_INVALID_ARGUMENT;
  if (args->packed_bytes < bytes_packed(function, which, m)) return GEMMSMITH_INVALID_ARGUMENT;
  for (Input input = INPUT_SOURCE; input <= INPUT_PACKED; input++) {
    TRY(check_address(inputs[input], kernel->alignment[input], true));
  }
  if (args->order) TRY(check_permutation(inputs[INPUT_ORDER], (size_t)job->k, args->stream));

  const Module *module;
  uint64_t fault;
  TRY(module_of(kernel, context, &module));
  TRY(driver(cu.cuMemAllocAsync(&inputs[INPUT_FAULT], sizeof fault, args->stream)));
  const gemmsmith_status status = run_pack(job, module, m, inputs, args->stream, &fault);
  cu.cuMemFreeAsync(inputs[INPUT_FAULT], args->stream);
  if (status != GEMMSMITH_SUCCESS || fault == UINT64_MAX) return status;

  const int64_t row = (int64_t)fault / job->k, k = (int64_t)fault % job->k;
  given->bad_row = of_a ? row : k;
  given->bad_column = of_a ? k : row;
  return GEMMSMITH_NOT_PACKABLE;
}
