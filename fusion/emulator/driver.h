/* The stand-in for libcuda: one sm_90 device, on which every call completes before it returns,
 * but for a launch that lets the next one start early: see overlap.h. */
#pragma once

#include "abi.h"

#define CUDA_RESULTS(X)                                                \
  X(CUDA_SUCCESS, 0, "no error")                                       \
  X(CUDA_ERROR_INVALID_VALUE, 1, "invalid argument")                   \
  X(CUDA_ERROR_OUT_OF_MEMORY, 2, "out of memory")                      \
  X(CUDA_ERROR_NOT_INITIALIZED, 3, "initialization error")             \
  X(CUDA_ERROR_INVALID_DEVICE, 101, "invalid device ordinal")          \
  X(CUDA_ERROR_INVALID_IMAGE, 200, "invalid module image")             \
  X(CUDA_ERROR_INVALID_CONTEXT, 201, "invalid device context")         \
  X(CUDA_ERROR_NO_BINARY_FOR_GPU, 209, "no code for this device")      \
  X(CUDA_ERROR_INVALID_PTX, 218, "the PTX could not be compiled")      \
  X(CUDA_ERROR_INVALID_HANDLE, 400, "invalid handle")                  \
  X(CUDA_ERROR_NOT_FOUND, 500, "name not found")                       \
  X(CUDA_ERROR_ILLEGAL_ADDRESS, 700, "illegal memory access")          \
  X(CUDA_ERROR_LAUNCH_TIMEOUT, 702, "the kernel would not have ended") \
  X(CUDA_ERROR_ILLEGAL_INSTRUCTION, 715, "illegal instruction")        \
  X(CUDA_ERROR_MISALIGNED_ADDRESS, 716, "misaligned address")          \
  X(CUDA_ERROR_LAUNCH_FAILED, 719, "the kernel failed")                \
  X(CUDA_ERROR_NOT_SUPPORTED, 801, "not supported")

#define ENUMERATOR(name, code, text) name = code,
typedef enum { CUDA_RESULTS(ENUMERATOR) } CUresult;
#undef ENUMERATOR

#define DEFAULT_SHARED_LIMIT (48 << 10)
#define MAX_SHARED_LIMIT (227 << 10)

/* Returns `result`, and keeps the detail for the calling thread's cuGetErrorString. */
__attribute__((format(printf, 2, 3))) CUresult explain(CUresult result, const char* format, ...);
bool has_context(void);
/* Ends this thread's unfinished launch, as every call must that is ordered after it. */
CUresult finish_work(void);

#define REQUIRE(condition, result, ...)                    \
  do {                                                     \
    if (!(condition)) return explain(result, __VA_ARGS__); \
  } while (0)
#define REQUIRE_POINTER(pointer) \
  REQUIRE(pointer, CUDA_ERROR_INVALID_VALUE, "%s: %s is null", __func__, #pointer)
#define REQUIRE_CONTEXT()                                                                      \
  REQUIRE(has_context(), CUDA_ERROR_INVALID_CONTEXT, "%s: this thread has no current context", \
          __func__)
#define FINISH_WORK()                  \
  do {                                 \
    CUresult finished = finish_work(); \
    if (finished) return finished;     \
  } while (0)
