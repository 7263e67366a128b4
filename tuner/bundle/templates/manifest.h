/* Manifests, as constant tables. Each struct mirrors the object of its name in a kernel's JSON file. */

/* An array that a call may give: a field of gemmsmith_args, or a line of its table of tensors. */
typedef struct {
  const char *name; /* in the table, or NULL for a field */
  size_t offset;    /* of the field */
  Input input;
  bool needed; /* by every call of a workload that has it */
  bool factor;
  uint64_t flag;            /* that gives it its other type, or 0 */
  unsigned other_alignment; /* of that type */
} Argument;

/* One that an epilogue names. */
typedef struct {
  const char *name;
  Input input;
} Number;

typedef struct {
  Input one, other;
} Pair;

typedef struct {
  int64_t scale, step;
} Term;

/* min(cap, constant + the sum over terms of scale * ceil(m / step)) */
typedef struct {
  int64_t constant, cap;
  bool capped;
  const Term *terms;
  int terms_count;
} Formula;

typedef struct {
  Formula value;
  Input input;
} Word;

typedef struct {
  bool used;
  int element, swizzle; /* as the driver numbers them */
  Word address;
  Formula dims[3], strides[2], box[3];
} TensorMap;

typedef struct {
  int function; /* among the kernel's symbols */
  Formula blocks;
  unsigned threads, cluster, shared_bytes;
  const TensorMap *tensor_maps;
  int tensor_maps_count;
  const Word *words;
  int words_count;
} Launch;

typedef struct {
  int64_t m_multiple, max_m;
  const Launch *launches;
  int launches_count;
} Path;

typedef struct {
  Formula bytes;
  Launch launch;
  int64_t k;
  int64_t rows, columns; /* of each group's values, which must be dense; 0 with no groups */
} Pack;

enum { FIRST_PACK, DOWN_PACK, PACKS };

typedef struct {
  const char *name;
  int shared_bytes;
} Symbol;

/* A kernel's functions in one context. Graphs may hold them for as long as the process lives, so none is unloaded. */
typedef struct Module {
  const struct Module *next;
  unsigned long long context;
  void *functions[];
} Module;

typedef struct {
  int arch, shared_bytes;
  const uint64_t *cubin;
  const Symbol *symbols;
  int symbols_count;
  unsigned alignment[INPUT_COUNT]; /* 0 for a buffer that the workload lacks */
  Formula workspace_bytes;
  const Path *paths;
  int paths_count;
  Pack packs[PACKS];
  const Module *modules; /* the one field that changes */
} Kernel;

typedef struct {
  Kernel *kernel;
  int64_t max_m;
} Entry;

typedef struct {
  const Entry *entries; /* by architecture, then by rising max_m */
  int entries_count;
  const Argument *tensors; /* the epilogue's own */
  int tensors_count;
  const Number *numbers;
  int numbers_count;
  const Pair *distinct; /* each output, with each array that it must not be */
  int distinct_count;
  int64_t k;
  bool integer;
  Input packed_operand;
  const char *pack_format;
} Function;

static int64_t evaluate(const Formula *formula, int64_t m) {
  int64_t value = formula->constant;
  for (int i = 0; i < formula->terms_count; i++) {
    const Term term = formula->terms[i];
    value += term.scale * ((m + term.step - 1) / term.step);
  }
  return formula->capped && value > formula->cap ? formula->cap : value;
}
