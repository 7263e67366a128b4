/* Packs a sparse or quantised operand, A[m, k] or B[k, n]. Start from GEMMSMITH_PACK_ARGS_INIT. With groups, each array
 * holds one dense matrix after another. */
typedef struct gemmsmith_pack_args {
  size_t size;
  int64_t m;             /* only where A is packed */
  const void *values;    /* a 4-bit integer takes a byte; e2m1 is [k / 2, n] bytes, the lower k in the low half */
  int64_t row_stride;    /* in elements, or e2m1's bytes: (i, j) is at i * row_stride + j * column_stride */
  int64_t column_stride; /* (a linear layer's weight, stored [n, k], has the strides 1 and k) */
  const void *scales; /* [ceil(k / group_size), n], row-major, in A's given type. For e2m1 and e4m3 they are bytes, and
                         column-major if row_stride is 1 */
  const void *zeros;  /* likewise */
  void *packed;       /* aligned to 16 bytes */
  size_t packed_bytes;
  void *stream;
  int64_t bad_row;      /* set with GEMMSMITH_NOT_PACKABLE, to the first such place */
  int64_t bad_column;   /* counted through all groups */
  const int32_t *order; /* with act_order: [k], the rows of values sorted by their group */
} gemmsmith_pack_args;

#define GEMMSMITH_PACK_ARGS_INIT {sizeof(gemmsmith_pack_args), 0, NULL, 0, 0, NULL, NULL, NULL, 0, NULL, 0, 0, NULL}

/* An array that has no field in gemmsmith_args. Each function's comment lists those that it takes. */
typedef struct gemmsmith_tensor {
  const char *name;
  const void *data; /* written, if it is an output */
} gemmsmith_tensor;

/* A number that an epilogue names. */
typedef struct gemmsmith_number {
  const char *name;
  double value;
} gemmsmith_number;

/* D = activation(alpha * scales * A B + beta * C + bias). Start from GEMMSMITH_ARGS_INIT, and leave NULL what the
 * workload lacks. Operands and workspace are in the memory of the current GPU. */
typedef struct gemmsmith_args {
  size_t size; /* of this struct */
  int64_t m;
  const void *a;
  const void *b;
  void *d;              /* neither a nor b */
  const void *c;        /* with add_c: laid out like D, which it may be. Not needed if beta is 0 */
  const void *bias;     /* with bias: one for each column of B, and for each group, in D's type */
  const float *a_scale; /* with scale and an 8- or 4-bit A: one, [m], or [m, ceil(k/128)]. With a_from, only one */
  const float *b_scale; /* with scale, for each group: one, [n], or [ceil(k/128), ceil(n/128)] laid out like B */
  double alpha;
  double beta;
  void *workspace; /* aligned to 16 bytes, with any contents; calls that may overlap need one each */
  size_t workspace_bytes;
  void *stream; /* a cudaStream_t or CUstream */
  uint64_t flags;
  const char *pack_format; /* of a packed operand that was saved; NULL is not checked */
  const int32_t *offsets;  /* with groups and no top_k: [groups], the row at which each group ends */
  const void *ids;         /* with top_k: int32 or int64 [m, top_k], each token's experts */
  const void *weights;     /* with top_k: [m, top_k] in f32 or A's type, what each of those experts counts for */
  const void *down;        /* with top_k: [groups, n, k], each expert's second matrix, laid out like B */
  const void *down_bias;   /* with top_k and bias: [groups, k], in D's type */
  const float *down_scale; /* with top_k and scale: as b_scale, for down */

  const gemmsmith_tensor *tensors; /* every other array, by name and in any order. The table is in host memory */
  size_t tensors_count;
  const gemmsmith_number *numbers; /* each of the epilogue's, in any order. This table is in host memory too */
  size_t numbers_count;
} gemmsmith_args;

#define GEMMSMITH_ARGS_INIT                                                                                            \
  {sizeof(gemmsmith_args),                                                                                             \
   0,                                                                                                                  \
   NULL,                                                                                                               \
   NULL,                                                                                                               \
   NULL,                                                                                                               \
   NULL,                                                                                                               \
   NULL,                                                                                                               \
   NULL,                                                                                                               \
   NULL,                                                                                                               \
   1.0,                                                                                                                \
   0.0,                                                                                                                \
   NULL,                                                                                                               \
   0,                                                                                                                  \
   NULL,                                                                                                               \
   0,                                                                                                                  \
   NULL,                                                                                                               \
   NULL,                                                                                                               \
   NULL,                                                                                                               \
   NULL,                                                                                                               \
   NULL,                                                                                                               \
   NULL,                                                                                                               \
   NULL,                                                                                                               \
   NULL,                                                                                                               \
   0,                                                                                                                  \
   NULL,                                                                                                               \
   0}
