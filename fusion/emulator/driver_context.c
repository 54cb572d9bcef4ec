/* The device, its one context, and streams, for which the calling thread stands. */
#include <stdatomic.h>
#include <stdio.h>

#include "driver.h"

#define REQUIRE_DEVICE(device)                                                                     \
  REQUIRE((device) == 0, CUDA_ERROR_INVALID_DEVICE, "%s: the emulator has no device %d", __func__, \
          device)
#define REQUIRE_PRIMARY(context)                                                               \
  REQUIRE((context) == &primary, CUDA_ERROR_INVALID_CONTEXT, "%s: not the emulator's context", \
          __func__)

#define LAST_SPECIAL_STREAM 2 /* null, legacy and per-thread belong to the current context */

static char primary;
static _Thread_local unsigned context_depth; /* the stack of contexts can hold only the one */
static atomic_uintptr_t last_stream = LAST_SPECIAL_STREAM;

static const struct {
  int attribute, value;
} ATTRIBUTES[] = {
    {1, 1024},                 /* threads in a block */
    {2, 1024},                 /* block x */
    {3, 1024},                 /* block y */
    {4, 64},                   /* block z */
    {5, INT32_MAX},            /* grid x */
    {6, 65535},                /* grid y */
    {7, 65535},                /* grid z */
    {8, DEFAULT_SHARED_LIMIT}, /* shared memory of a block */
    {9, 64 << 10},             /* constant memory */
    {10, 32},                  /* warp size */
    {12, 64 << 10},            /* registers of a block */
    {16, 132},                 /* multiprocessors */
    {38, 50 << 20},            /* L2 cache */
    {39, 2048},                /* threads on a multiprocessor */
    {41, 1},                   /* unified addressing */
    {75, 9},                   /* compute capability, major */
    {76, 0},                   /* and minor */
    {81, 228 << 10},           /* shared memory of a multiprocessor */
    {82, 64 << 10},            /* registers of a multiprocessor */
    {97, MAX_SHARED_LIMIT},    /* shared memory of a block that opts in */
    {106, 32},                 /* blocks on a multiprocessor */
};

bool has_context(void) { return context_depth > 0; }

EXPORT CUresult cuInit(unsigned flags) {
  REQUIRE(flags == 0, CUDA_ERROR_INVALID_VALUE, "cuInit: the flags must be 0");
  return CUDA_SUCCESS;
}

EXPORT CUresult cuDriverGetVersion(int* version) {
  REQUIRE_POINTER(version);
  *version = 13000;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuDeviceGetCount(int* count) {
  REQUIRE_POINTER(count);
  *count = 1;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuDeviceGet(int* device, int ordinal) {
  REQUIRE_POINTER(device);
  REQUIRE_DEVICE(ordinal);
  *device = 0;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuDeviceGetName(char* name, int length, int device) {
  REQUIRE(name && length > 0, CUDA_ERROR_INVALID_VALUE, "cuDeviceGetName: no room for the name");
  REQUIRE_DEVICE(device);
  snprintf(name, (size_t)length, "onnxweave emulator");
  return CUDA_SUCCESS;
}

EXPORT CUresult cuDeviceGetAttribute(int* value, int attribute, int device) {
  REQUIRE_POINTER(value);
  REQUIRE_DEVICE(device);
  for (size_t i = 0; i < sizeof ATTRIBUTES / sizeof *ATTRIBUTES; i++)
    if (ATTRIBUTES[i].attribute == attribute) {
      *value = ATTRIBUTES[i].value;
      return CUDA_SUCCESS;
    }
  return explain(CUDA_ERROR_INVALID_VALUE, "the emulator has no device attribute %d", attribute);
}

EXPORT CUresult cuDevicePrimaryCtxRetain(void** context, int device) {
  REQUIRE_POINTER(context);
  REQUIRE_DEVICE(device);
  *context = &primary;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuDevicePrimaryCtxRelease_v2(int device) {
  REQUIRE_DEVICE(device);
  return CUDA_SUCCESS;
}

EXPORT CUresult cuCtxGetCurrent(void** context) {
  REQUIRE_POINTER(context);
  *context = has_context() ? &primary : NULL;
  return CUDA_SUCCESS;
}

/* Replaces the top of the stack; null pops it. */
EXPORT CUresult cuCtxSetCurrent(void* context) {
  if (context) REQUIRE_PRIMARY(context);
  if (has_context()) context_depth--;
  if (context) context_depth++;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuCtxPushCurrent_v2(void* context) {
  REQUIRE_PRIMARY(context);
  context_depth++;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuCtxPopCurrent_v2(void** context) {
  REQUIRE_CONTEXT();
  context_depth--;
  if (context) *context = &primary;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuCtxGetDevice(int* device) {
  REQUIRE_CONTEXT();
  return cuDeviceGet(device, 0);
}

EXPORT CUresult cuCtxGetId(void* context, unsigned long long* id) {
  REQUIRE_POINTER(id);
  if (context)
    REQUIRE_PRIMARY(context);
  else
    REQUIRE_CONTEXT();
  *id = 1;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuCtxSynchronize(void) {
  REQUIRE_CONTEXT();
  return finish_work();
}

EXPORT CUresult cuStreamCreate(void** stream, unsigned flags) {
  (void)flags;
  REQUIRE_POINTER(stream);
  REQUIRE_CONTEXT();
  *stream = (void*)++last_stream;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuStreamCreateWithPriority(void** stream, unsigned flags, int priority) {
  (void)priority;
  return cuStreamCreate(stream, flags);
}

EXPORT CUresult cuStreamDestroy_v2(void* stream) {
  REQUIRE((uintptr_t)stream > LAST_SPECIAL_STREAM, CUDA_ERROR_INVALID_HANDLE,
          "a default stream cannot be destroyed");
  return CUDA_SUCCESS;
}

EXPORT CUresult cuStreamSynchronize(void* stream) {
  if ((uintptr_t)stream <= LAST_SPECIAL_STREAM) REQUIRE_CONTEXT();
  return finish_work();
}

EXPORT CUresult cuStreamGetCtx(void* stream, void** context) {
  if ((uintptr_t)stream <= LAST_SPECIAL_STREAM) REQUIRE_CONTEXT();
  return cuDevicePrimaryCtxRetain(context, 0);
}
