/* C and C++. The test includes released.h and today.h, in each order. Device pointers are made up. */
#include <stdio.h>

#define AT(n) ((void *)((uintptr_t)(n) << 32))
#define EXPECT_OF_BOTH(args, status) \
  if (released_plain(args) != (status) || today_plain(args) != (status)) return printf("line %d\n", __LINE__), 1

int main(void) {
  gemmsmith_args shared = GEMMSMITH_ARGS_INIT;
  shared.m = 16, shared.a = AT(1), shared.b = AT(2), shared.d = AT(3);
  EXPECT_OF_BOTH(&shared, GEMMSMITH_SUCCESS);

  gemmsmith_args_of_today whole = GEMMSMITH_ARGS_INIT_OF_today;
  whole.m = 16, whole.a = AT(1), whole.b = AT(2), whole.d = AT(3);
  EXPECT_OF_BOTH((const gemmsmith_args *)&whole, GEMMSMITH_SUCCESS);
  whole.down_bias = AT(4); /* which both must see, since their workload lacks it */
  EXPECT_OF_BOTH((const gemmsmith_args *)&whole, GEMMSMITH_INVALID_ARGUMENT);

  gemmsmith_pack_args_of_today pack = GEMMSMITH_PACK_ARGS_INIT_OF_today;
  gemmsmith_pack_args *const packing = (gemmsmith_pack_args *)&pack;
  pack.values = AT(1), pack.row_stride = 1, pack.column_stride = 128;
  pack.packed = AT(2), pack.packed_bytes = today_sparse_packed_bytes(1);
  if (released_sparse_pack(packing) || today_sparse_pack(packing)) return puts("pack"), 1;
  pack.order = (const int32_t *)AT(3); /* likewise */
  if (released_sparse_pack(packing) != GEMMSMITH_INVALID_ARGUMENT) return puts("order, released"), 1;
  if (today_sparse_pack(packing) != GEMMSMITH_INVALID_ARGUMENT) return puts("order, today"), 1;
  return 0;
}
