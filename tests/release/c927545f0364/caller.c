/* A program written against the release's header. It must build and run as it stands. Device pointers are made up. */
#include <stdio.h>
#include <string.h>

#include "released.h"

#define AT(n) ((void *)((uintptr_t)(n) << 32))
#define EXPECT(condition) \
  if (!(condition)) return printf("line %d: not %s\n", __LINE__, #condition), 1

int main(void) {
  gemmsmith_status (*const plain)(const struct gemmsmith_args *) = released_plain;
  gemmsmith_args args = GEMMSMITH_ARGS_INIT;
  gemmsmith_pack_args pack = GEMMSMITH_PACK_ARGS_INIT;
  EXPECT(released_init() == GEMMSMITH_SUCCESS && released_driver_error() == 0);

  args.a = AT(1), args.b = AT(2), args.d = AT(3), args.c = NULL;
  args.alpha = 0.5, args.beta = 0, args.stream = NULL, args.flags = GEMMSMITH_NO_PDL;
  args.workspace = AT(4), args.workspace_bytes = released_plain_workspace_bytes(1000);
  for (args.m = 0; args.m <= 1000; args.m += 8) EXPECT(plain(&args) == GEMMSMITH_SUCCESS);
  args.m = -1;
  EXPECT(plain(&args) == GEMMSMITH_M_OUT_OF_RANGE);
  EXPECT(strstr(gemmsmith_status_string(GEMMSMITH_M_OUT_OF_RANGE), "GEMMSMITH_M_OUT_OF_RANGE"));

  args.m = 16, args.bias = AT(5), args.a_scale = (const float *)AT(6), args.b_scale = (const float *)AT(7);
  EXPECT(plain(&args) == GEMMSMITH_INVALID_ARGUMENT);
  args.workspace_bytes = 0;
  EXPECT(released_fused(&args) == GEMMSMITH_WORKSPACE_TOO_SMALL);
  args.workspace_bytes = released_fused_workspace_bytes(args.m);
  EXPECT(released_fused(&args) == GEMMSMITH_SUCCESS);

  pack.m = 1, pack.values = AT(8), pack.row_stride = 1, pack.column_stride = 256, pack.stream = NULL;
  pack.packed = AT(2), pack.packed_bytes = released_sparse_packed_bytes(1);
  EXPECT(released_sparse_pack(&pack) == GEMMSMITH_SUCCESS && pack.bad_row == 0 && pack.bad_column == 0);
  pack.scales = AT(9), pack.zeros = AT(10), pack.packed_bytes = released_quantised_packed_bytes(1);
  EXPECT(released_quantised_pack(&pack) == GEMMSMITH_SUCCESS);

  args.bias = NULL, args.a_scale = args.b_scale = NULL;
  args.workspace_bytes = released_quantised_workspace_bytes(args.m);
  args.pack_format = released_quantised_pack_format();
  EXPECT(released_quantised(&args) == GEMMSMITH_SUCCESS);
  EXPECT(released_sparse(&args) == GEMMSMITH_WRONG_PACK_FORMAT);
  return 0;
}
