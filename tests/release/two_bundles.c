/* C and C++. The test includes released.h and today.h, in each order. Device pointers are made up. */
#include <stdio.h>

#define AT(n) ((void *)((uintptr_t)(n) << 32))
#define EXPECT_OF_BOTH(args, status) \
  if (released_plain(args) != (status) || today_plain(args) != (status)) return printf("line %d\n", __LINE__), 1

int main(void) {
  gemmsmith_args shared = GEMMSMITH_ARGS_INIT;
  shared.m = 16, shared.a = AT(1), shared.b = AT(2), shared.d = AT(3);
  EXPECT_OF_BOTH(&shared, GEMMSMITH_SUCCESS);

  gemmsmith_pack_args pack = GEMMSMITH_PACK_ARGS_INIT;
  pack.values = AT(1), pack.row_stride = 1, pack.column_stride = 128;
  pack.packed = AT(2), pack.packed_bytes = today_sparse_packed_bytes(1);
  if (released_sparse_pack(&pack) || today_sparse_pack(&pack)) return puts("pack"), 1;

  if (today_written(&shared) != GEMMSMITH_INVALID_ARGUMENT) return puts("an epilogue with no tables"), 1;

#ifdef TODAY_FIRST /* both must see a table of tensors, which their workload lacks */
  const gemmsmith_tensor tensor = {"residual", AT(4)};
  shared.tensors = &tensor, shared.tensors_count = 1;
  EXPECT_OF_BOTH(&shared, GEMMSMITH_INVALID_ARGUMENT);

  const gemmsmith_number number = {"gain", 2};
  shared.numbers = &number, shared.numbers_count = 1;
  if (today_written(&shared)) return puts("an epilogue"), 1;
  shared.tensors = NULL, shared.tensors_count = 0;
  EXPECT_OF_BOTH(&shared, GEMMSMITH_INVALID_ARGUMENT);
#endif
  return 0;
}
