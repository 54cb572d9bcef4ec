// onnxweave's emulator, which exports the driver API's names and runs PTX on host memory.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

namespace standin {

class Emulator {
 public:
  bool attach(const char* path) {
    library_ = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    return library_ && find<CUresult(CUcontext*, CUdevice)>("cuDevicePrimaryCtxRetain")(
                           &context_, 0) == CUDA_SUCCESS;
  }

  bool attached() const { return library_; }

  bool paused = false;  // Launches are then only logged.

  void map(void* memory, size_t bytes) const {
    find<int(void*, size_t)>("onnxweave_emulator_map")(memory, bytes);
  }

  void unmap(void* memory) const { find<int(void*)>("onnxweave_emulator_unmap")(memory); }

  // One of its driver functions. Our context is current on every thread, so its own must be too.
  template <typename Function>
  Function* driver(const char* name) const {
    find<CUresult(CUcontext)>("cuCtxSetCurrent")(context_);
    return find<Function>(name);
  }

 private:
  template <typename Function>
  Function* find(const char* name) const {
    return reinterpret_cast<Function*>(dlsym(library_, name));
  }

  void* library_ = nullptr;
  CUcontext context_ = nullptr;
};

inline Emulator emulator;

}  // namespace standin

#define FORWARD(name, ...) standin::emulator.driver<decltype(name)>(#name)(__VA_ARGS__)
