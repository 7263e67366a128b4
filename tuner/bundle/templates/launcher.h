/* Checks a call, picks its kernel and runs the manifest's launches. Once a kernel is loaded, a call takes no lock. */

typedef uint64_t Inputs[INPUT_COUNT];

static const Module *find_module(const Kernel *kernel, Context context) {
  const Module *module = __atomic_load_n(&kernel->modules, __ATOMIC_ACQUIRE);
  while (module && module->context != context.id) module = module->next;
  return module;
}

static int load_functions(const Kernel *kernel, void **functions) {
  void *handle;
  int result = cu.cuModuleLoadData(&handle, kernel->cubin);
  if (result) return result;
  for (int i = 0; i < kernel->symbols_count && !result; i++) {
    const Symbol symbol = kernel->symbols[i];
    result = cu.cuModuleGetFunction(&functions[i], handle, symbol.name);
    if (!result) result = cu.cuFuncSetAttribute(functions[i], FUNCTION_MAX_DYNAMIC_SHARED, symbol.shared_bytes);
  }
  if (result) cu.cuModuleUnload(handle);
  return result;
}

static int add_module(Kernel *kernel, Context context) {
  Module *module = malloc(sizeof *module + (size_t)kernel->symbols_count * sizeof *module->functions);
  if (!module) return ERROR_OUT_OF_MEMORY;
  int mode = CAPTURE_RELAXED; /* lets the load go ahead while a graph is being captured */
  cu.cuThreadExchangeStreamCaptureMode(&mode);
  const int result = load_functions(kernel, module->functions);
  cu.cuThreadExchangeStreamCaptureMode(&mode);
  if (result) {
    free(module);
    return result;
  }
  module->context = context.id;
  module->next = kernel->modules;
  __atomic_store_n(&kernel->modules, module, __ATOMIC_RELEASE);
  return 0;
}

static gemmsmith_status module_of(Kernel *kernel, Context context, const Module **module) {
  static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;
  if ((*module = find_module(kernel, context))) return GEMMSMITH_SUCCESS;
  pthread_mutex_lock(&loading);
  const int result = find_module(kernel, context) ? 0 : add_module(kernel, context);
  pthread_mutex_unlock(&loading);
  *module = find_module(kernel, context);
  return driver(result);
}

/* CUDA runs a cubin on GPUs of its major version and no lower a minor one. */
static bool compatible(int built, int arch) {
  if (built == arch) return true;
  for (size_t i = 0; i < sizeof ISOLATED_ARCHS / sizeof *ISOLATED_ARCHS; i++) {
    if (built == ISOLATED_ARCHS[i] || arch == ISOLATED_ARCHS[i]) return false;
  }
  return built / 10 == arch / 10 && built < arch;
}

/* A later GPU may have less shared memory than the one that a kernel was built for. */
static bool runs_on(const Kernel *kernel, Context context) {
  int shared_bytes;
  if (kernel->arch == context.arch) return true;
  if (!compatible(kernel->arch, context.arch)) return false;
  if (cu.cuDeviceGetAttribute(&shared_bytes, DEVICE_SHARED_BYTES, context.device)) return false;
  return kernel->shared_bytes <= shared_bytes;
}

static gemmsmith_status load_all(Kernel *const *kernels, size_t count) {
  Context context;
  TRY(current_context(NULL, &context));
  const Module *module = NULL;
  for (size_t i = 0; i < count; i++) {
    if (runs_on(kernels[i], context)) TRY(module_of(kernels[i], context, &module));
  }
  return module ? GEMMSMITH_SUCCESS : GEMMSMITH_WRONG_ARCH;
}

/* The rows that earlier lines of the same architecture serve, or -1. */
static int64_t served_before(const Function *function, const Entry *entry) {
  return entry > function->entries && entry[-1].kernel->arch == entry->kernel->arch ? entry[-1].max_m : -1;
}

/* An architecture's line is its first that reaches M. The nearest architecture whose line the GPU can run wins. */
static gemmsmith_status choose(const Function *function, Context context, int64_t m, Kernel **kernel) {
  bool any = false, reached = false;
  *kernel = NULL;
  for (const Entry *entry = function->entries; entry < function->entries + function->entries_count; entry++) {
    if (!compatible(entry->kernel->arch, context.arch)) continue;
    any = true;
    if (m <= served_before(function, entry) || m > entry->max_m) continue;
    reached = true;
    if ((!*kernel || (*kernel)->arch < entry->kernel->arch) && runs_on(entry->kernel, context)) *kernel = entry->kernel;
  }
  return *kernel ? GEMMSMITH_SUCCESS : any && !reached ? GEMMSMITH_M_OUT_OF_RANGE : GEMMSMITH_WRONG_ARCH;
}

static size_t most_workspace(const Function *function, int64_t m) {
  int64_t most = 0;
  for (int i = 0; i < function->entries_count; i++) {
    const Entry *entry = &function->entries[i];
    if (m <= 0 || m <= served_before(function, entry)) continue;
    const int64_t bytes = evaluate(&entry->kernel->workspace_bytes, m < entry->max_m ? m : entry->max_m);
    if (bytes > most) most = bytes;
  }
  return (size_t)most;
}

static uint64_t word_at(const Word *word, int64_t m, const Inputs inputs) {
  return inputs[word->input] + (uint64_t)evaluate(&word->value, m);
}

static gemmsmith_status encode(const TensorMap *map, int64_t m, const Inputs inputs, void *encoded) {
  static const uint32_t element_strides[3] = {1, 1, 1};
  if (!map->used) {
    memset(encoded, 0, TENSOR_MAP_BYTES);
    return GEMMSMITH_SUCCESS;
  }
  uint64_t dims[3], strides[2];
  uint32_t box[3];
  for (int i = 0; i < 3; i++) box[i] = (uint32_t)evaluate(&map->box[i], m);
  for (int i = 0; i < 3; i++) dims[i] = (uint64_t)evaluate(&map->dims[i], m);
  for (int i = 0; i < 2; i++) strides[i] = (uint64_t)evaluate(&map->strides[i], m);
  void *address = (void *)(uintptr_t)word_at(&map->address, m, inputs);
  return driver(cu.cuTensorMapEncodeTiled(encoded, map->element, 3, address, dims, strides, box, element_strides, 0,
                                          map->swizzle, L2_PROMOTION_128, 0));
}

static gemmsmith_status run(const Launch *launch, const Module *module, int64_t m, const Inputs inputs, void *stream,
                            bool pdl) {
  const int64_t blocks = evaluate(&launch->blocks, m);
  if (blocks > INT32_MAX) return GEMMSMITH_M_OUT_OF_RANGE;

  __attribute__((aligned(TENSOR_MAP_BYTES))) unsigned char maps[MAX_TENSOR_MAPS][TENSOR_MAP_BYTES];
  uint64_t words[MAX_WORDS];
  void *parameters[MAX_TENSOR_MAPS + 1];
  for (int i = 0; i < launch->tensor_maps_count; i++) {
    TRY(encode(&launch->tensor_maps[i], m, inputs, maps[i]));
    parameters[i] = maps[i];
  }
  for (int i = 0; i < launch->words_count; i++) words[i] = word_at(&launch->words[i], m, inputs);
  parameters[launch->tensor_maps_count] = words;

  LaunchAttribute attributes[2];
  unsigned count = 0;
  if (launch->cluster > 1) attributes[count++] = (LaunchAttribute){LAUNCH_CLUSTER, {{launch->cluster, 1, 1}}};
  if (pdl) attributes[count++] = (LaunchAttribute){LAUNCH_PDL, {{1}}};
  const LaunchConfig config = {
      {(unsigned)blocks, 1, 1}, {launch->threads, 1, 1}, launch->shared_bytes, stream, attributes, count};
  return driver(cu.cuLaunchKernelEx(&config, module->functions[launch->function], parameters, NULL));
}

/* The sizes that the structs had in the first header. No caller's are smaller. */
enum { FIRST_ARGS_BYTES = 128, FIRST_PACK_ARGS_BYTES = 96 };

/* Copies a caller's struct, which starts with its size. An older one's missing fields read as NULL or 0, and a newer
 * one is served unless it sets a field that this launcher does not know. */
static bool understood(const void *given, size_t least, void *copy, size_t known) {
  size_t size = 0;
  if (given) memcpy(&size, given, sizeof size);
  if (size < least) return false;
  for (size_t i = known; i < size; i++) {
    if (((const unsigned char *)given)[i]) return false;
  }
  memset(copy, 0, known);
  memcpy(copy, given, size < known ? size : known);
  return true;
}

/* `alignment` is 0 for a buffer that the workload lacks. */
static gemmsmith_status check_address(uint64_t address, unsigned alignment, bool needed) {
  if (!address) return needed && alignment ? GEMMSMITH_INVALID_ARGUMENT : GEMMSMITH_SUCCESS;
  if (!alignment) return GEMMSMITH_INVALID_ARGUMENT;
  return address % alignment ? GEMMSMITH_MISALIGNED : GEMMSMITH_SUCCESS;
}

enum { ARGUMENTS_COUNT = sizeof ARGUMENTS / sizeof *ARGUMENTS };

static const Argument *find_argument(const Argument *arguments, int count, const char *name) {
  for (int i = 0; name && i < count; i++) {
    if (arguments[i].name && !strcmp(arguments[i].name, name)) return &arguments[i];
  }
  return NULL;
}

/* Refuses a name that is unknown, or that comes twice. */
static gemmsmith_status read_tensor(const Function *function, gemmsmith_tensor tensor, Inputs inputs) {
  const Argument *argument = find_argument(function->tensors, function->tensors_count, tensor.name);
  if (!argument) argument = find_argument(ARGUMENTS, ARGUMENTS_COUNT, tensor.name);
  if (!argument || inputs[argument->input]) return GEMMSMITH_INVALID_ARGUMENT;
  inputs[argument->input] = (uintptr_t)tensor.data;
  return GEMMSMITH_SUCCESS;
}

/* The call must give each of the epilogue's numbers once, and no other. */
static gemmsmith_status read_numbers(const Function *function, const gemmsmith_args *args, Inputs inputs) {
  if (args->numbers_count != (size_t)function->numbers_count) return GEMMSMITH_INVALID_ARGUMENT;
  for (int i = 0; i < function->numbers_count; i++) {
    const gemmsmith_number *given = NULL;
    for (size_t j = 0; args->numbers && j < args->numbers_count; j++) {
      if (args->numbers[j].name && !strcmp(args->numbers[j].name, function->numbers[i].name)) given = &args->numbers[j];
    }
    if (!given) return GEMMSMITH_INVALID_ARGUMENT;
    memcpy(&inputs[function->numbers[i].input], &given->value, sizeof given->value);
  }
  return GEMMSMITH_SUCCESS;
}

/* Puts each pointer in `inputs`, and the flags of their types in INPUT_TYPES. */
static gemmsmith_status read_arguments(const Function *function, const Kernel *kernel, const gemmsmith_args *args,
                                       Inputs inputs) {
  if (args->tensors_count && !args->tensors) return GEMMSMITH_INVALID_ARGUMENT;
  for (size_t i = 0; i < args->tensors_count; i++) TRY(read_tensor(function, args->tensors[i], inputs));
  for (const Argument *argument = ARGUMENTS; argument < ARGUMENTS + ARGUMENTS_COUNT; argument++) {
    if (!argument->name) {
      const void *pointer;
      memcpy(&pointer, (const char *)args + argument->offset, sizeof pointer);
      inputs[argument->input] = (uintptr_t)pointer;
    }
    unsigned alignment = kernel->alignment[argument->input];
    if (alignment && args->flags & argument->flag) {
      inputs[INPUT_TYPES] |= argument->flag;
      alignment = argument->other_alignment;
    }
    const bool empty = function->k == 0 && argument->factor;
    TRY(check_address(inputs[argument->input], alignment, argument->needed && !empty));
  }
  for (int i = 0; i < function->tensors_count; i++) {
    const Input input = function->tensors[i].input;
    TRY(check_address(inputs[input], kernel->alignment[input], true));
  }
  return args->flags & ~(inputs[INPUT_TYPES] | GEMMSMITH_NO_PDL) ? GEMMSMITH_INVALID_ARGUMENT : GEMMSMITH_SUCCESS;
}

/* Whether an output is also an input that other tiles would still be reading, or another output. */
static bool overwrites(const Function *function, const Inputs inputs) {
  for (int i = 0; i < function->distinct_count; i++) {
    if (inputs[function->distinct[i].one] == inputs[function->distinct[i].other]) return true;
  }
  return false;
}

static gemmsmith_status check_call(const Function *function, const Kernel *kernel, const gemmsmith_args *args) {
  const bool adds_c = args->beta != 0;
  if (adds_c && !args->c) return GEMMSMITH_INVALID_ARGUMENT;
  if (function->integer && (args->alpha != 1 || (adds_c && args->beta != 1))) return GEMMSMITH_INVALID_ARGUMENT;
  if (args->pack_format && strcmp(args->pack_format, function->pack_format)) return GEMMSMITH_WRONG_PACK_FORMAT;
  const uint64_t needed = (uint64_t)evaluate(&kernel->workspace_bytes, args->m);
  if (!needed) return GEMMSMITH_SUCCESS;
  if (!args->workspace || args->workspace_bytes < needed) return GEMMSMITH_WORKSPACE_TOO_SMALL;
  return check_address((uintptr_t)args->workspace, kernel->alignment[INPUT_WORKSPACE], true);
}

static gemmsmith_status call(const Function *function, const gemmsmith_args *given) {
  gemmsmith_args whole;
  const gemmsmith_args *args = &whole;
  if (!understood(given, FIRST_ARGS_BYTES, &whole, sizeof whole)) return GEMMSMITH_INVALID_ARGUMENT;
  Context context;
  Kernel *kernel;
  TRY(current_context(args->stream, &context));
  TRY(choose(function, context, args->m, &kernel));
  if (args->m == 0) return GEMMSMITH_SUCCESS;

  Inputs inputs = {[INPUT_WORKSPACE] = (uintptr_t)args->workspace};
  memcpy(&inputs[INPUT_ALPHA], &args->alpha, sizeof args->alpha);
  memcpy(&inputs[INPUT_BETA], &args->beta, sizeof args->beta);
  TRY(read_arguments(function, kernel, args, inputs));
  TRY(read_numbers(function, args, inputs));
  if (overwrites(function, inputs)) return GEMMSMITH_INVALID_ARGUMENT;
  TRY(check_call(function, kernel, args));

  const Module *module;
  TRY(module_of(kernel, context, &module));
  const Path *path = kernel->paths;
  while (args->m % path->m_multiple || args->m > path->max_m) path++;
  const bool pdl = kernel->arch >= 90 && !(args->flags & GEMMSMITH_NO_PDL);
  /* Dependent launch pays after a kernel that signals early, and costs after any other. In a graph we know which. */
  static __thread void *our_end;
  const void *end = pdl ? capture_end(args->stream) : NULL;
  for (int i = 0; i < path->launches_count; i++) {
    TRY(run(&path->launches[i], module, args->m, inputs, args->stream, pdl && (i || !end || end == our_end)));
  }
  if (end) our_end = capture_end(args->stream);
  return GEMMSMITH_SUCCESS;
}
