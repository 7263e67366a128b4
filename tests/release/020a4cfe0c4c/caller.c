/* A program written against the release's header. It must build and run as it stands. Device pointers are made up. */
#include <stdio.h>
#include <string.h>

#include "released.h"

#define AT(n) ((void *)((uintptr_t)(n) << 32))
#define EXPECT(condition) \
  if (!(condition)) return printf("line %d: not %s\n", __LINE__, #condition), 1

static int groups(void) {
  gemmsmith_args args = GEMMSMITH_ARGS_INIT;
  gemmsmith_pack_args pack = GEMMSMITH_PACK_ARGS_INIT;
  pack.values = AT(8), pack.scales = AT(9), pack.zeros = AT(10), pack.row_stride = 1, pack.column_stride = 256;
  pack.packed = AT(2), pack.packed_bytes = released_grouped_packed_bytes(1);
  EXPECT(released_grouped_pack(&pack) == GEMMSMITH_SUCCESS);

  args.m = 16, args.a = AT(1), args.b = AT(2), args.d = AT(3), args.pack_format = released_grouped_pack_format();
  args.workspace = AT(4), args.workspace_bytes = released_grouped_workspace_bytes(args.m);
  EXPECT(released_grouped(&args) == GEMMSMITH_INVALID_ARGUMENT);
  args.offsets = (const int32_t *)AT(5);
  EXPECT(released_grouped(&args) == GEMMSMITH_SUCCESS);
  return 0;
}

static int act_order(void) {
  gemmsmith_args args = GEMMSMITH_ARGS_INIT;
  gemmsmith_pack_args pack = GEMMSMITH_PACK_ARGS_INIT;
  pack.values = AT(8), pack.scales = AT(9), pack.zeros = AT(10), pack.row_stride = 1, pack.column_stride = 256;
  pack.packed = AT(2), pack.packed_bytes = released_gated_packed_bytes(1);
  EXPECT(released_ordered_pack(&pack) == GEMMSMITH_INVALID_ARGUMENT);
  EXPECT(released_gated_pack(&pack) == GEMMSMITH_SUCCESS);
  pack.order = (const int32_t *)AT(11);
  EXPECT(released_gated_pack(&pack) == GEMMSMITH_INVALID_ARGUMENT);

  args.m = 16, args.a = AT(1), args.b = AT(2), args.d = AT(3), args.pack_format = released_ordered_pack_format();
  args.workspace = AT(4), args.workspace_bytes = released_ordered_workspace_bytes(args.m);
  EXPECT(released_ordered(&args) == GEMMSMITH_SUCCESS);
  args.workspace_bytes = released_gated_workspace_bytes(args.m);
  EXPECT(released_gated(&args) == GEMMSMITH_WRONG_PACK_FORMAT);
  return 0;
}

static int experts(void) {
  gemmsmith_args args = GEMMSMITH_ARGS_INIT;
  gemmsmith_pack_args pack = GEMMSMITH_PACK_ARGS_INIT;
  pack.values = AT(8), pack.scales = AT(9), pack.row_stride = 1, pack.column_stride = released_experts_K / 2;
  pack.packed = AT(2), pack.packed_bytes = released_experts_packed_bytes(1);
  EXPECT(released_experts_pack(&pack) == GEMMSMITH_SUCCESS);
  pack.column_stride = released_experts_N / 2;
  pack.packed = AT(5), pack.packed_bytes = released_experts_packed_down_bytes();
  EXPECT(released_experts_pack_down(&pack) == GEMMSMITH_SUCCESS);

  args.m = 16, args.a = AT(1), args.b = AT(2), args.d = AT(3), args.pack_format = released_experts_pack_format();
  args.workspace = AT(4), args.workspace_bytes = released_experts_workspace_bytes(args.m);
  args.down = AT(5), args.ids = AT(6), args.weights = AT(7), args.bias = AT(10);
  EXPECT(released_experts(&args) == GEMMSMITH_INVALID_ARGUMENT);
  args.down_bias = AT(11);
  EXPECT(released_experts(&args) == GEMMSMITH_SUCCESS);
  args.flags = GEMMSMITH_IDS_INT64 | GEMMSMITH_WEIGHTS_LIKE_A | GEMMSMITH_NO_PDL;
  EXPECT(released_experts(&args) == GEMMSMITH_SUCCESS);
  args.down_scale = (const float *)AT(12);
  EXPECT(released_experts(&args) == GEMMSMITH_INVALID_ARGUMENT);
  return 0;
}

int main(void) {
  gemmsmith_args args = GEMMSMITH_ARGS_INIT;
  EXPECT(released_init() == GEMMSMITH_SUCCESS && released_driver_error() == 0);
  EXPECT(released_plain_N == 64 && released_plain_K == 128);
  args.a = AT(1), args.b = AT(2), args.d = AT(3);
  args.workspace = AT(4), args.workspace_bytes = released_plain_workspace_bytes(1000);
  for (args.m = 0; args.m <= 1000; args.m += 8) EXPECT(released_plain(&args) == GEMMSMITH_SUCCESS);
  return groups() || act_order() || experts();
}
