// Every name that Python declares for a kernel, with what it means. The values are examples, for an editor: no kernel
// is compiled from this file. `source.py` generates the header for each kernel, with the names that it needs.

#pragma once

#include "types.cuh"

// The workload. In a layer of experts, these describe one of its two GEMMs.

constexpr u32 N = 4096; // columns of D
constexpr u32 K = 4096;
constexpr u32 BATCH = 1;
constexpr i64 LDD = 4096;               // elements from one row of D to the next
using Out = bf16;                       // of D
using Accumulator = float;              // float, double, or u32 for all integers
using Real = float;                     // what the epilogue computes in
constexpr auto SIGNED_SUM = false;      // an integer accumulator is read as signed
constexpr auto TF32 = false;            // operands are rounded to tf32 on their way to the tensor cores
constexpr auto EXACT_ADDITIONS = false; // none is fused with a product
constexpr auto PROMOTE = false;         // short sums leave the tensor cores, and are added in f32
constexpr auto SCALE = Scale::none;
constexpr auto SCALES_A = false;        // A has scales too, and not only B
constexpr u32 SCALE_PITCH = 32;         // from the first of one row's scales to that of the next row's
constexpr auto B_SCALES_ALONG_K = true; // B's block scales are contiguous along K
constexpr u32 SUM_SHIFT = 0;            // the epilogue multiplies by 2 to this power: see widen_e2m1
constexpr auto GATE = Gate::none;
constexpr u32 GROUPS = 128;        // matrices of B
constexpr u32 TOP_K = 8;           // experts for each token, or 0 outside a layer of experts
constexpr u32 FEW_PAIRS = 0;       // up to so many pairs of a token and an expert are not sorted
constexpr auto GATHERS = false;    // this is a layer's first GEMM, whose rows come from their tokens
constexpr u32 DOWN_BYTES = 0;      // of an expert's second matrix, if this GEMM should prefetch it
constexpr auto TAKES_ALPHA = true; // false for a layer's second GEMM

// Bits of a call's `types`, for the arguments that may come in either of two types.
constexpr u32 IDS_INT64 = 1;
constexpr u32 WEIGHTS_LIKE_A = 2;

// The linear layers that share A, from the workload's `widths`.
#define SEVERAL_PROJECTIONS 0
struct Projections {
  static constexpr u32 COUNT = 1;
  static constexpr u32 SECOND = 4096; // the column of B where it starts, or B's end
  static constexpr u32 THIRD = 4096;
  static constexpr auto SEPARATE_WEIGHTS = false; // each has its own B and bias
  static constexpr auto SEPARATE_OUTPUTS = false; // each has its own D
  static constexpr auto ONE_IN_A_TILE = true;     // no tile spans two of them
};

// The schedule. Sizes are in elements, and offsets in bytes of shared memory.

constexpr auto SWAP = false; // X is B and Y is A
constexpr u32 BLOCK_K = 64;  // of one step of the main loop
constexpr u32 WARP_X = 64;   // the part of a tile that one warp, or warpgroup, multiplies
constexpr u32 WARP_Y = 128;
constexpr u32 CLUSTER_X = 1; // blocks of a cluster
constexpr u32 CLUSTER_Y = 1;
constexpr u32 SPLIT = 1;        // blocks of a cluster that divide K
constexpr u32 SLICES = 1;       // parts of K that go through workspace to `reduce`
constexpr u32 BAND = 8;         // tiles along X that run together, to share operands in L2
constexpr auto ELASTIC = false; // the heights of tiles follow M, to fill whole waves
constexpr u32 MOST_PIECES = 4;  // that an elastic tile of the last wave is cut into
constexpr u32 ROW_STEP = 0;     // a tile that ends early has a multiple of so many rows; 0 if none is shortened
constexpr u32 D_RUN = 8;        // outputs in the widest store that D's alignment allows
constexpr u32 THREADS = 256;
constexpr u32 RESIDENT = 1; // blocks that fit on a multiprocessor
constexpr u32 STAGES = 4;   // of the pipeline's ring of buffers
constexpr u32 STAGE_BYTES = 32768;
constexpr u32 Y_OFFSET = 16384;        // of Y's tile within a stage
constexpr u32 ROUTING_OFFSET = 147584; // of the table of groups
constexpr u32 GATE_RUN = 0;            // gate columns of B that lie together in a tile; 0 with no gate
constexpr u32 SCALE_SEGMENT = 128;     // neighbouring columns of a tile of B that always share a block scale
constexpr u32 STAGING_OFFSET = 131072; // of the sums on their way to D

// Of gemm_warp.cuh and gemm_warp_tma.cuh.
constexpr auto TMA_PRODUCER = false;  // it is the latter
using Staged = Accumulator;           // how sums pass through shared memory on their way to D
constexpr u32 STRIP_STRIDE = 136;     // elements from one row of such sums to the next
constexpr u32 COPY_PARTS = 2;         // a step's copies are issued in so many parts, between its multiplies
constexpr auto ASYNCHRONOUS = true;   // no copy passes through registers
constexpr u32 TOKENS_OFFSET = 131072; // of the token of each gathered row

// Of gemm_warp_tma.cuh alone.
constexpr u32 STAGED_BOXES = 2; // of D, that each warp has room for

// Of gemm_warpgroup.cuh. gemm_warp_tma.cuh has the two counts of registers, and those from STORE on.
constexpr u32 CONSUMERS = 2;            // warpgroups that multiply
constexpr auto PINGPONG = false;        // they take whole tiles in turn
constexpr u32 PRODUCER_REGISTERS = 40;  // for each thread, after setmaxnreg
constexpr u32 CONSUMER_REGISTERS = 232; // likewise, or 0 if registers are not moved
constexpr u32 BATCH_K = 64;             // of the instructions that are committed together
constexpr auto OVERLAPPED = true;       // one such batch is in flight while the next is issued
constexpr u32 UNROLLED_STEPS = 1;       // of a main loop that is not OVERLAPPED
constexpr auto TWO_BATCHES = false;     // the tile is one of those of core_fp8.cuh
constexpr auto ALPHA_ONLY = false;      // the epilogue only multiplies by alpha
constexpr auto NOTES_TILES = true;      // the producer tells the consumers where each later tile lies
constexpr u32 NOTES_OFFSET = 147456;
constexpr auto STORE = Store::tma;
constexpr u32 CHUNK = 32;                // of Y, in each part of D that is staged in shared memory
constexpr auto STAGE_WHOLE_TILE = false; // a persistent block has room for all of a tile's chunks
constexpr auto PERSISTENT = true;        // a block takes one tile after another
constexpr auto STREAM_D = false;         // D should leave L2 first
constexpr u32 BARRIERS_OFFSET = 147456;

// Of staged_scales.cuh.
struct Scales {
  static constexpr u32 OFFSET = 147456;
  static constexpr u32 WINDOWS = 2;
  static constexpr u32 WINDOW_BYTES = 2176;
  static constexpr u32 COPIERS = 32;   // threads
  static constexpr auto BY_TMA = true; // those of A
  static constexpr auto EARLY = true;  // there are registers to read a batch's scales while it runs
};

// The format of a sparse or quantised operand.
struct Packed {
  static constexpr auto PACKING = Packing::quantised;
  static constexpr u32 BITS = 4;
  static constexpr auto SIGNED = false;
  static constexpr u32 MANTISSA = 0;     // bits; 0 for an integer
  static constexpr auto ORDERED = false; // act-order: K is packed in the order of its groups
  using Real = bf16;                     // what weights are widened to; for W4A8, the type of their scales
  static constexpr u32 GROUP = 128;      // of K that shares a scale within a packed unit
  static constexpr u32 GROUP_SIZE = 128; // of K that shares a scale in the workload
  static constexpr auto ZERO_POINT = false;
};

// The operand on the instruction's A side. Y, on its B side, has the same members with values of its own.
struct X {
  static constexpr u32 BITS = 16;
  static constexpr auto K_MAJOR = true; // K is contiguous
  static constexpr u32 BLOCK = 128;     // rows of a tile
  static constexpr u32 TILE_BYTES = 16384;
  static constexpr u32 LINES = 128;       // contiguous runs in a tile
  static constexpr i64 PITCH = 8192;      // bytes between runs in global memory, or 0 if it is not compiled in
  static constexpr auto SLIDES = false;   // a last tile moves back to end where the operand does
  static constexpr auto WIDENED = false;  // FP8 weights, which threads widen to A's type
  static constexpr auto GATHERED = false; // each row comes from its token
  static constexpr auto SEPARATE = false; // each projection's rows are an array of their own
  static constexpr u32 GATE_RUN = 0;      // as above for B, and 0 for A

  // If it is packed or widened.
  static constexpr auto PACKING = Packing::none;
  using Format = Packed;
  static constexpr u32 UNIT_K = 128; // see packed.cuh
  static constexpr u32 UNIT_BYTES = 4224;
  static constexpr u32 UNITS = 32; // along all of K

  // For copy_loader.cuh and panels.cuh.
  static constexpr u32 WIDTH = 16;       // bytes of each copy
  static constexpr auto SHIFTED = false; // copies start before each line, at an aligned address
  static constexpr u32 LINE_BYTES = 128;
  static constexpr auto SWIZZLED = true; // or else padded
  static constexpr u32 PANEL = 128;      // bytes of a line that lie together in shared memory
  static constexpr u32 LINE_STRIDE = 128;
  static constexpr u32 PANEL_STRIDE = 16384;

  // For tma_loader.cuh.
  static constexpr u32 BOXES = 1;         // TMA loads for each panel
  static constexpr auto TRIMMED = false;  // those past a tile's early end are left out
  static constexpr auto STREAMED = false; // it should leave L2 first
  static constexpr auto BATCHED = false;  // it has a matrix for each member of the batch, or each group
};
struct Y : X {};

// The instructions. `intrins/ptx.py` wraps each in a struct, whose `run` takes that instruction's operands.

struct ExampleIntrinsic {
  static constexpr int M = 16, N = 8, K = 16, A_REGISTERS = 4, B_REGISTERS = 2, D_REGISTERS = 64; // of a multiply
  static constexpr int COUNT = 4; // matrices of an ldmatrix or stmatrix
  using Input = u32;
  using Accumulator = float;

  static DEVICE Coordinate d_coordinate(u32 thread, u32 element) { return {}; } // of a thread's element of a fragment
  static DEVICE void run(auto &&...operands) {}
};
using Multiply = ExampleIntrinsic;
using Widths = Choices<Multiply>; // for a tile that ends early: wgmma from the narrowest up to Multiply
using LoadX = ExampleIntrinsic;   // fragments from shared memory; void where there is no such instruction
using LoadY = ExampleIntrinsic;
using Fill = ExampleIntrinsic;              // zeroes accumulators
using StoreAccumulators = ExampleIntrinsic; // writes them to shared memory
using StoreMatrices = ExampleIntrinsic;     // stmatrix, or void

// The other passes.

constexpr u32 REDUCE_THREADS = 256;

// If the epilogue goes by rows. A segment is one row of a tile.
struct Row {
  static constexpr u32 WIDTH = 128;         // of a segment, in columns of D
  static constexpr u32 RUN = 8;             // neighbours in it that a thread takes
  static constexpr u32 LANES = 16;          // threads that take it
  static constexpr u32 SEGMENTS = 4;        // in a row of D
  static constexpr u32 REDUCTIONS = 1;      // over whole rows
  static constexpr auto HAS_OUTPUTS = true; // with one value for each row
  static constexpr u32 OF_A_BLOCK = 4;      // rows, where a block finishes whole ones
  static constexpr u32 CREW = 32;           // threads that share a buffer of sums
  static constexpr u32 LINES = 16;          // the crew's rows of a tile
  static constexpr u32 STAGED = 8;          // how many of them the buffer holds
  static constexpr u32 STRIDE = 136;        // of the buffer, in sums
  static constexpr u32 AHEAD = 4;           // runs whose inputs a thread fetches together
  static constexpr auto STREAMED = false;   // matrices like D leave L2 first
  static constexpr auto EARLY = false;      // it fetches the first ones before the main loop
};
constexpr u32 REPACK_THREADS = 256;
constexpr u32 SORT_THREADS = 1024;
constexpr u32 COMBINE_THREADS = 128;

// How `repack` copies A. RepackB has the same members.
struct RepackA {
  static constexpr u32 WIDTH = 16; // bytes of each load, or 0 if the operand is read where it lies
  static constexpr u32 BITS = 16;
  static constexpr u32 TO_BITS = 16;
  static constexpr auto SIGNED = true;
  static constexpr auto TRANSPOSE = false;
  static constexpr u32 TILE_LINES = 16;
  static constexpr u32 TILE_LENGTH = 512;
  static constexpr u32 BATCH = 1;
};
struct RepackB : RepackA {};

// How `prepare` quantises or reorders A.
struct Prepare {
  using Given = bf16;
  static constexpr i64 PITCH = 8192;  // bytes between the rows that it reads
  static constexpr i64 LDD = 4096;    // elements between the rows that it writes
  static constexpr u32 RUN = 8;       // elements of each load
  static constexpr u32 SEGMENT = 128; // of a row, which shares a scale
  static constexpr u32 TEAM = 8;      // threads for each segment
  static constexpr u32 THREADS = 256;
  static constexpr u32 MANTISSA = 3;  // bits of the quantised type; 0 for s8
  static constexpr u32 LARGEST = 448; // of its values
};

// The D that `combine` writes for a layer of experts.
struct Combined {
  static constexpr i64 LDD = 4096;
  static constexpr u32 RUN = 8; // outputs in each store
};

// The kernels' arguments, from `parameters.py`. `workload/arguments.py` says what each array of a call holds. `Call`
// also gets a member for each tensor that an activation loads.

struct Call {
  i64 m;
  Source x;
  Source y;
  Out *d;
  i64 d_batch_stride;
  Accumulator *partials;
  Real *row_parts;
  const u32 *tokens;
  double alpha;
  double beta;
  u64 types;
  const Out *c;
  const Out *bias;
  const float *a_scale;
  const float *b_scale;
  const int *offsets;
  const void *ids;
  const void *weights;
  const void *down;
  const Out *down_bias;
  const float *down_scale;
  const char *b1;
  const Out *bias1;
  Out *d1;
  const char *b2;
  const Out *bias2;
  Out *d2;
  const void *tensor0; // from here on, they are the epilogue's own
  void *tensor1;
};

struct Layer {
  u64 pairs;
  const void *ids;
  const void *weights;
  u64 types;
  int *offsets;
  u32 *tokens;
  u32 *rows;
  const Out *results;
  Out *d;
};

struct Preparing {
  u64 rows;
  const char *source;
  char *to;
  float *scales;
  const u32 *order;
};

struct Packer {
  const char *source;
  i64 row_stride;
  i64 k_stride;
  i64 rows;
  const char *scales;
  const char *zeros;
  const u32 *order;
  char *packed;
  u64 *fault;
};
