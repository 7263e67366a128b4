/* The part of the CUDA driver's ABI that launching needs, restated so that a build needs no toolkit. */

enum { ERROR_STUB_LIBRARY = 34, ERROR_OUT_OF_MEMORY = 2, ERROR_NO_DEVICE = 100 };
enum { LEAST_VERSION = 13000 }; /* the cubins come from CUDA 13, which drivers know from release 580 */
enum { DEVICE_MAJOR = 75, DEVICE_MINOR = 76, DEVICE_SHARED_BYTES = 97 };
enum { FUNCTION_MAX_DYNAMIC_SHARED = 8, CAPTURE_RELAXED = 2, CAPTURE_ACTIVE = 1 };
enum { LAUNCH_CLUSTER = 4, LAUNCH_PDL = 6, L2_PROMOTION_128 = 2, TENSOR_MAP_BYTES = 128, LAST_DEFAULT_STREAM = 2 };
enum { ELEMENT_UINT8 = 0, ELEMENT_UINT16 = 1, ELEMENT_UINT32 = 2, ELEMENT_TFLOAT32 = 11 };
enum { SWIZZLE_0 = 0, SWIZZLE_32 = 1, SWIZZLE_64 = 2, SWIZZLE_128 = 3 };

typedef struct {
  uint32_t id;
  union {
    uint32_t words[3];
    uint64_t whole[8];
  } value;
} LaunchAttribute;

typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void *stream;
  LaunchAttribute *attributes;
  unsigned attributes_count;
} LaunchConfig;

#define DRIVER_CALLS(CALL)                                                                                             \
  CALL(cuInit, unsigned)                                                                                               \
  CALL(cuDriverGetVersion, int *)                                                                                      \
  CALL(cuDeviceGetAttribute, int *, int, int)                                                                          \
  CALL(cuDevicePrimaryCtxRetain, void **, int)                                                                         \
  CALL(cuCtxGetCurrent, void **)                                                                                       \
  CALL(cuCtxSetCurrent, void *)                                                                                        \
  CALL(cuCtxGetDevice, int *)                                                                                          \
  CALL(cuCtxGetId, void *, unsigned long long *)                                                                       \
  CALL(cuStreamGetCtx, void *, void **)                                                                                \
  CALL(cuStreamGetCaptureInfo_v3, void *, int *, uint64_t *, void **, void ***, void **, size_t *)                     \
  CALL(cuStreamSynchronize, void *)                                                                                    \
  CALL(cuThreadExchangeStreamCaptureMode, int *)                                                                       \
  CALL(cuModuleLoadData, void **, const void *)                                                                        \
  CALL(cuModuleUnload, void *)                                                                                         \
  CALL(cuModuleGetFunction, void **, void *, const char *)                                                             \
  CALL(cuFuncSetAttribute, void *, int, int)                                                                           \
  CALL(cuTensorMapEncodeTiled, void *, int, uint32_t, void *, const uint64_t *, const uint64_t *, const uint32_t *,    \
       const uint32_t *, int, int, int, int)                                                                           \
  CALL(cuLaunchKernelEx, const LaunchConfig *, void *, void **, void **)                                               \
  CALL(cuMemAllocAsync, uint64_t *, size_t, void *)                                                                    \
  CALL(cuMemFreeAsync, uint64_t, void *)                                                                               \
  CALL(cuMemsetD8Async, uint64_t, unsigned char, size_t, void *)                                                       \
  CALL(cuMemcpyDtoHAsync_v2, void *, uint64_t, size_t, void *)

#define DECLARE(name, ...) int (*name)(__VA_ARGS__);
static struct {
  DRIVER_CALLS(DECLARE)
} cu;

static int init_result = ERROR_STUB_LIBRARY; /* as good as no driver, until one is found */
static __thread int last_result;

/* Returns from the caller unless all is well. */
#define TRY(expression)                                                                                                \
  do {                                                                                                                 \
    const gemmsmith_status outcome = (expression);                                                                     \
    if (outcome != GEMMSMITH_SUCCESS) return outcome;                                                                  \
  } while (0)

static gemmsmith_status driver(int result) {
  if (result == 0) return GEMMSMITH_SUCCESS;
  last_result = result;
  return GEMMSMITH_DRIVER_ERROR;
}

/* ISO C has no cast from an object pointer to a function pointer, so the bytes are copied. */
static bool resolve(void *library, const char *name, void *function) {
  void *address = dlsym(library, name);
  memcpy(function, &address, sizeof address);
  return address != NULL;
}

static void open_driver(void) {
  void *library = dlopen("libcuda.so.1", RTLD_NOW);
#define RESOLVE(name, ...) &&resolve(library, #name, &cu.name)
  int version;
  if (!(library DRIVER_CALLS(RESOLVE)) || cu.cuDriverGetVersion(&version) || version < LEAST_VERSION) return;
  init_result = cu.cuInit(0);
}

/* The last node of the graph that a stream is capturing, or with none yet the stream. NULL if it captures none. */
static void *capture_end(void *stream) {
  int status;
  void **nodes, *edges;
  size_t count;
  if (!stream || cu.cuStreamGetCaptureInfo_v3(stream, &status, NULL, NULL, &nodes, &edges, &count)) return NULL;
  return status != CAPTURE_ACTIVE ? NULL : count ? nodes[count - 1] : stream;
}

typedef struct {
  unsigned long long id; /* unlike a context's address, never used again after a reset */
  int device, arch;
} Context;

/* The thread's context. A thread with none is given that of its stream, or else of GPU 0, as the CUDA runtime does. */
static gemmsmith_status current_context(void *stream, Context *context) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, open_driver);
  if (init_result == ERROR_STUB_LIBRARY) return GEMMSMITH_NO_DRIVER;
  if (init_result == ERROR_NO_DEVICE) return GEMMSMITH_NO_DEVICE;
  TRY(driver(init_result));

  void *handle;
  TRY(driver(cu.cuCtxGetCurrent(&handle)));
  if (!handle) {
    const bool own = (uintptr_t)stream > LAST_DEFAULT_STREAM;
    TRY(driver(own ? cu.cuStreamGetCtx(stream, &handle) : cu.cuDevicePrimaryCtxRetain(&handle, 0)));
    TRY(driver(cu.cuCtxSetCurrent(handle)));
  }
  int major, minor;
  TRY(driver(cu.cuCtxGetDevice(&context->device)));
  TRY(driver(cu.cuDeviceGetAttribute(&major, DEVICE_MAJOR, context->device)));
  TRY(driver(cu.cuDeviceGetAttribute(&minor, DEVICE_MINOR, context->device)));
  context->arch = 10 * major + minor;
  return driver(cu.cuCtxGetId(handle, &context->id));
}
