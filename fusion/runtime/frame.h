// All that one run of a call writes. Runs share no frame, so any number can be under way at once.
#pragma once

#include "driver.h"
#include "ort_api.h"
#include "values.h"

typedef struct {
  void* data;           // The tensor that ORT gave, if any.
  size_t bytes;         // On the device.
  CUdeviceptr address;  // The same as `data` on the CUDA provider; otherwise that of a copy.
  int widened_from;     // The half type for which `data` has floats, or 0. See halves.h.
} Buffer;

// Without a flag, every launch takes its plain form.
typedef struct {
  CUdeviceptr flag;   // The session's.
  CUdeviceptr state;  // One word of this run's.
  bool may_wait;      // Whether the stream is one that no urgent session shares.
} Preemption;

typedef struct {
  OrtKernelContext* context;
  const Driver* driver;
  CUstream stream;
  const OrtMemoryInfo* device_memory;  // On the CUDA provider, as is the next.
  OrtAllocator* allocator;
  bool is_on_host;                     // Whether ORT's tensors are.
  bool allows_tf32;
  Preemption preemption;

  Values values;
  const Check* failed_check;
  Buffer* buffers;
  CUdeviceptr counters;
  const Branch* branch;
  const Launch** variants;  // For each of its kernel steps.

  uint64_t* arguments;
  void** argument_addresses;
  int64_t* shape;  // Of the tensor being made.
} Frame;

// Device memory from the CUDA provider's arena, for work on the run's stream.
static inline bool frame_allocate(const Frame* frame, size_t bytes, CUdeviceptr* address,
                                  Error* error) {
  void* data = NULL;
  OrtStatus* status =
      ort.KernelContext_GetScratchBuffer(frame->context, frame->device_memory, bytes, &data);
  *address = (CUdeviceptr)data;
  return ort_ok(status, error) && (data || fail(error, "out of GPU memory"));
}
