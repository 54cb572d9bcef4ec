#include <string.h>
#include <time.h>

#include "driver.h"
#include "memory.h"

#define REQUIRE_DEVICE_MEMORY(address, bytes)                                                  \
  REQUIRE(!(bytes) || is_device_memory((uintptr_t)(address), bytes), CUDA_ERROR_INVALID_VALUE, \
          "%s: the %zu bytes at %p do not lie within one device buffer", __func__, bytes, address)

/* A CUdeviceptr is passed like the host pointer that it is here. */
EXPORT CUresult cuMemAlloc_v2(void** address, size_t bytes) {
  REQUIRE_CONTEXT();
  REQUIRE_POINTER(address);
  REQUIRE(bytes, CUDA_ERROR_INVALID_VALUE, "cuMemAlloc: the size is 0");
  *address = onnxweave_emulator_allocate(bytes, "a device buffer", true);
  REQUIRE(*address, CUDA_ERROR_OUT_OF_MEMORY, "the emulator cannot allocate %zu bytes", bytes);
  return CUDA_SUCCESS;
}

EXPORT CUresult cuMemHostAlloc(void** address, size_t bytes, unsigned flags) {
  (void)flags;
  return cuMemAlloc_v2(address, bytes);
}

EXPORT CUresult cuMemFree_v2(void* address) {
  CUresult finished = finish_work();
  REQUIRE(!address || !onnxweave_emulator_free(address), CUDA_ERROR_INVALID_VALUE,
          "cuMemFree: %p is not an allocation", address);
  return finished;
}

static CUresult copy(void* target, const void* source, size_t bytes) {
  REQUIRE_CONTEXT();
  FINISH_WORK();
  if (!bytes) return CUDA_SUCCESS;
  REQUIRE_POINTER(target);
  REQUIRE_POINTER(source);
  memmove(target, source, bytes);
  return CUDA_SUCCESS;
}

EXPORT CUresult cuMemcpyHtoD_v2(void* target, const void* source, size_t bytes) {
  REQUIRE_DEVICE_MEMORY(target, bytes);
  return copy(target, source, bytes);
}

EXPORT CUresult cuMemcpyDtoH_v2(void* target, const void* source, size_t bytes) {
  REQUIRE_DEVICE_MEMORY(source, bytes);
  return copy(target, source, bytes);
}

EXPORT CUresult cuMemcpyDtoD_v2(void* target, const void* source, size_t bytes) {
  REQUIRE_DEVICE_MEMORY(target, bytes);
  REQUIRE_DEVICE_MEMORY(source, bytes);
  return copy(target, source, bytes);
}

EXPORT CUresult cuMemcpyDtoDAsync_v2(void* target, const void* source, size_t bytes, void* stream) {
  (void)stream;
  return cuMemcpyDtoD_v2(target, source, bytes);
}

EXPORT CUresult cuMemsetD32Async(void* target, unsigned value, size_t count, void* stream) {
  (void)stream;
  REQUIRE_CONTEXT();
  size_t bytes = count * sizeof value;
  REQUIRE_DEVICE_MEMORY(target, bytes);
  FINISH_WORK();
  for (size_t i = 0; i < count; i++) ((unsigned*)target)[i] = value;
  return CUDA_SUCCESS;
}

/* The calling thread stands for the stream, so it is the one that waits. */
EXPORT CUresult cuStreamWaitValue32_v2(void* stream, void* address, uint32_t value, unsigned how) {
  (void)stream;
  REQUIRE_CONTEXT();
  REQUIRE_DEVICE_MEMORY(address, sizeof value);
  REQUIRE(how == 0, CUDA_ERROR_NOT_SUPPORTED, "the emulator has only CU_STREAM_WAIT_VALUE_GEQ");
  FINISH_WORK();
  while ((int32_t)(*(volatile uint32_t*)address - value) < 0)
    nanosleep(&(struct timespec){.tv_nsec = 100000}, NULL);
  return CUDA_SUCCESS;
}

EXPORT CUresult cuMemsetD8_v2(void* target, unsigned char value, size_t bytes) {
  REQUIRE_CONTEXT();
  REQUIRE_DEVICE_MEMORY(target, bytes);
  FINISH_WORK();
  if (bytes) memset(target, value, bytes);
  return CUDA_SUCCESS;
}
