// Memory and streams, straight from the driver, so that this example builds with no CUDA toolkit.
// Your program can pass the pointers of cudaMalloc and a cudaStream_t instead.
#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <stdexcept>
#include <string>

namespace gpu {

template <class... Arguments> void call(const std::string &name, Arguments... arguments) {
  static void *const driver = dlopen("libcuda.so.1", RTLD_NOW);
  const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(driver, name.c_str()));
  if (const int error = function(arguments...)) throw std::runtime_error(name + " gave " + std::to_string(error));
}

// Makes GPU 0 current in this thread, and queues work on a stream of its own.
class Stream {
public:
  Stream() {
    void *context;
    call("cuDevicePrimaryCtxRetain", &context, 0);
    call("cuCtxSetCurrent", context);
    call("cuStreamCreate", &handle, NON_BLOCKING);
  }

  void *allocate(size_t bytes) const {
    void *memory = nullptr;
    if (bytes) call("cuMemAllocAsync", &memory, bytes, handle);
    return memory;
  }

  void *upload(const void *host, size_t bytes) const {
    void *memory = allocate(bytes);
    call("cuMemcpyHtoDAsync_v2", memory, host, bytes, handle);
    return memory;
  }

  void download(void *host, const void *memory, size_t bytes) const {
    call("cuMemcpyDtoHAsync_v2", host, memory, bytes, handle);
    call("cuStreamSynchronize", handle);
  }

  void *handle;

private:
  static constexpr unsigned NON_BLOCKING = 1;
};

} // namespace gpu
