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
  return 0;
}
