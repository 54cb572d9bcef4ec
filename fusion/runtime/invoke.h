// ORT's own operators as steps of a plan, through CreateOp and InvokeOp.
//
// On the CPU provider they are ORT's CPU kernels. Those get copies of the operands, and get floats
// for fp16 and bf16. In place of cuDNN they get copies with the channels second.
#pragma once

#include "cudnn.h"

typedef struct {
  OrtOp* kernel;
  Convolution* convolution;  // In place of a kernel: see cudnn.h.
  char* failure;             // Why there is no kernel, or NULL.
} Operator;

// One for each of a plan's steps, since a kernel such as Conv's keeps what it made for its shapes.
typedef struct {
  Operator* items;
  size_t count;
  OrtMemoryInfo* host_memory;
} Operators;

// An operator that ORT does not have is no error here. Call operators_destroy even after a failure.
bool operators_create(Operators* operators, const Plan* plan, const OrtKernelInfo* info,
                      bool is_on_host, Error* error);
void operators_destroy(Operators* operators);

bool invoke_operator(const Operators* operators, const Invoke* invoke, Frame* frame, Error* error);
