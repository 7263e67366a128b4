/* A libcuda that runs nothing, and tells the test what it was given. It is built against NVIDIA's own header, so a
 * struct, constant or name that the launcher restates wrongly shows. Device memory is the host's. */
#include <cuda.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct CUctx_st {
  int device;
  unsigned long long id;
};
struct CUstream_st {
  CUcontext context;
};
struct CUmod_st {
  unsigned long long context;
  const void *image;
};
struct CUfunc_st {
  CUmodule module;
  const char *name;
  int shared_bytes;
};

/* What a test sets and reads. ARCHS has each device's architecture. */
int init_result, launch_result, load_result, loads, allocations, encodings, version = CUDA_VERSION;
uint64_t last_node; /* of the graph that every stream is capturing, or 0 */
void (*on_launch)(const void *image, const char *name, const uint64_t *config, void **parameters);

static const int ARCHS[] = {90, 80, 90, 86, 87, 89, 103, 121};
static const int SHARED_KIB[] = {227, 163, 227, 99, 163, 99, 227, 99};
static struct CUctx_st contexts[] = {{0, 1}, {1, 2}, {2, 3}, {3, 4}, {4, 5}, {5, 6}, {6, 7}, {7, 8}};
static __thread CUcontext current, pushed[8];
static __thread int depth;
static __thread CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

void use_device(int device) { current = device < 0 ? NULL : &contexts[device]; }
void reset_device(void) { current->id += 100; }

#define REQUIRE(condition)                                                                                             \
  if (!(condition)) return fprintf(stderr, "mock driver: not %s\n", #condition), CUDA_ERROR_INVALID_VALUE
#define GIVE(effect) return (effect), CUDA_SUCCESS

CUresult cuInit(unsigned flags) { return init_result; }
CUresult cuCtxGetCurrent(CUcontext *context) { GIVE(*context = current); }
CUresult cuCtxSetCurrent(CUcontext context) { GIVE(current = context); }
CUresult cuCtxPushCurrent(CUcontext context) { GIVE((pushed[depth++] = current, current = context)); }
CUresult cuCtxPopCurrent(CUcontext *context) { GIVE((*context = current, current = pushed[--depth])); }
CUresult cuDriverGetVersion(int *found) { GIVE(*found = version); }
CUresult cuDeviceGetCount(int *count) { GIVE(*count = sizeof ARCHS / sizeof *ARCHS); }
CUresult cuDeviceGetName(char *name, int size, CUdevice device) { GIVE(snprintf(name, size, "Mock %d", device)); }
CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) { GIVE(*uuid = (CUuuid){{device}}); }
CUresult cuCtxGetDevice(CUdevice *device) { GIVE(*device = current->device); }
CUresult cuCtxGetId(CUcontext context, unsigned long long *id) { GIVE(*id = context->id); }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { GIVE(*context = &contexts[device]); }
CUresult cuStreamCreate(CUstream *stream, unsigned flags) { GIVE((*stream = malloc(8))->context = current); }
CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) { GIVE(*context = stream->context); }
CUresult cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph,
                                const CUgraphNode **nodes, const CUgraphEdgeData **edges, size_t *count) {
  REQUIRE(edges); /* or the driver refuses to describe a programmatic edge */
  *status = last_node ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  GIVE((*nodes = (const CUgraphNode *)&last_node, *count = 1));
}
CUresult cuStreamSynchronize(CUstream stream) { return CUDA_SUCCESS; }
CUresult cuModuleUnload(CUmodule module) { GIVE(free(module)); }
CUresult cuMemAlloc(CUdeviceptr *at, size_t size) { GIVE((allocations++, *at = (uintptr_t)malloc(size))); }
CUresult cuMemAllocAsync(CUdeviceptr *at, size_t size, CUstream stream) { return cuMemAlloc(at, size); }
CUresult cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *properties) {
  REQUIRE(properties->allocType == CU_MEM_ALLOCATION_TYPE_PINNED && properties->location.id == current->device);
  GIVE(*pool = (CUmemoryPool)current);
}
CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void *value) {
  REQUIRE(attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD && *(uint64_t *)value > 0);
  return CUDA_SUCCESS;
}
CUresult cuMemAllocFromPoolAsync(CUdeviceptr *at, size_t size, CUmemoryPool pool, CUstream stream) {
  REQUIRE(pool == (CUmemoryPool)current);
  return cuMemAlloc(at, size);
}
CUresult cuMemFreeAsync(CUdeviceptr at, CUstream stream) { GIVE((allocations--, free((void *)at))); }
CUresult cuMemsetD8Async(CUdeviceptr at, unsigned char byte, size_t n, CUstream s) {
  GIVE(memset((void *)at, byte, n));
}
CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr at, size_t n, CUstream s) { GIVE(memcpy(to, (void *)at, n)); }
CUresult cuMemcpyHtoDAsync(CUdeviceptr at, const void *from, size_t n, CUstream s) {
  GIVE(memcpy((void *)at, from, n));
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) GIVE(*value = ARCHS[device] / 10);
  if (attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN) GIVE(*value = SHARED_KIB[device] * 1024);
  if (attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) GIVE(*value = 132);
  REQUIRE(attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  GIVE(*value = ARCHS[device] % 10);
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
  const CUstreamCaptureMode before = capture_mode;
  capture_mode = *mode;
  GIVE(*mode = before);
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  REQUIRE(capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED);
  if (load_result) return load_result;
  __atomic_add_fetch(&loads, 1, __ATOMIC_RELAXED);
  *module = malloc(sizeof **module);
  GIVE((**module = (struct CUmod_st){current->id, image}));
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *function = malloc(sizeof **function);
  GIVE((**function = (struct CUfunc_st){module, strdup(name), 0}));
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
  GIVE(function->shared_bytes = value);
}

/* The map becomes its arguments, as the manifest spells them: the element's name, and then numbers. */
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *dims, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  static const char elements[32][8] = {[CU_TENSOR_MAP_DATA_TYPE_UINT8] = "uint8",
                                       [CU_TENSOR_MAP_DATA_TYPE_UINT16] = "uint16",
                                       [CU_TENSOR_MAP_DATA_TYPE_UINT32] = "uint32",
                                       [CU_TENSOR_MAP_DATA_TYPE_TFLOAT32] = "tfloat32"};
  static const int swizzles[8] = {
      [CU_TENSOR_MAP_SWIZZLE_32B] = 32, [CU_TENSOR_MAP_SWIZZLE_64B] = 64, [CU_TENSOR_MAP_SWIZZLE_128B] = 128};
  REQUIRE((uintptr_t)map % 64 == 0 && rank == 3 && steps[0] == 1 && steps[1] == 1 && steps[2] == 1);
  REQUIRE(interleave == CU_TENSOR_MAP_INTERLEAVE_NONE && promotion == CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
  REQUIRE(fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  *map = (CUtensorMap){{0, (uintptr_t)address, dims[0], dims[1], dims[2], strides[0], strides[1], box[0], box[1],
                        box[2], swizzles[swizzle]}};
  encodings++;
  GIVE(memcpy(map, elements[type], 8));
}

CUresult cuTensorMapReplaceAddress(CUtensorMap *map, void *address) {
  REQUIRE((uintptr_t)map % 64 == 0 && map->opaque[0]);
  encodings++;
  GIVE(map->opaque[1] = (uintptr_t)address);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
  REQUIRE(current && function->module->context == current->id && capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL && !extra);
  REQUIRE(config->gridDimY * config->gridDimZ * config->blockDimY * config->blockDimZ == 1);
  REQUIRE((int)config->sharedMemBytes <= function->shared_bytes);
  uint64_t cluster = 1, pdl = 0;
  for (const CUlaunchAttribute *each = config->attrs; each < config->attrs + config->numAttrs; each++) {
    if (each->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) {
      REQUIRE(each->value.clusterDim.x > 1 && each->value.clusterDim.y * each->value.clusterDim.z == 1);
      cluster = each->value.clusterDim.x;
    } else {
      REQUIRE(each->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
      pdl = each->value.programmaticStreamSerializationAllowed;
    }
  }
  const uint64_t told[] = {config->gridDimX,          config->blockDimX, config->sharedMemBytes, cluster, pdl,
                           (uintptr_t)config->hStream};
  if (on_launch && !launch_result) on_launch(function->module->image, function->name, told, parameters);
  last_node += last_node > 0;
  return launch_result;
}
