// A libcuda.so.1 whose troubles are set in the environment. The emulator's driver does the rest.
#include <dlfcn.h>
#include <stddef.h>
#include <stdlib.h>

#define EMULATOR(name) ((int (*)())dlsym(dlopen(EMULATOR_PATH, RTLD_NOW), name))
#define FAILING(...) (getenv(__func__) ? atoi(getenv(__func__)) : EMULATOR(__func__)(__VA_ARGS__))

int cuInit(unsigned flags) { return FAILING(flags); }
int cuDevicePrimaryCtxRetain(void** context, int device) { return FAILING(context, device); }
int cuMemAlloc_v2(void** address, size_t bytes) { return FAILING(address, bytes); }
int cuModuleLoadData(void** module, const void* image) { return FAILING(module, image); }
int cuStreamSynchronize(void* stream) { return FAILING(stream); }

// NVRTC asks for this, to share the driver's cache, and takes it for granted.
int cuGetExportTable(void) { return 801; }

int cuDriverGetVersion(int* version) {
  *version = atoi(getenv("VERSION") ?: "13000");
  return 0;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  if (attribute != 75 || !getenv("MAJOR")) return EMULATOR(__func__)(value, attribute, device);
  *value = atoi(getenv("MAJOR"));
  return 0;
}

int cuGetErrorName(int result, const char** name) {
  if (result != 46 && result != 803) return EMULATOR(__func__)(result, name);
  *name = result == 46 ? "CUDA_ERROR_DEVICE_UNAVAILABLE" : "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH";
  return 0;
}
