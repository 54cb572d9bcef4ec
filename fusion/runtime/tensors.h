// A call's tensors: checks the inputs against the plan, and makes the outputs.
#pragma once

#include "frame.h"
#include "ort_api.h"

enum { CODE_INPUT, DIMS_INPUT, FIRST_TENSOR_INPUT };

typedef struct {
  int type;
  const int64_t* shape;
  size_t rank;
  void* data;
} TensorView;

bool view_tensor(const OrtValue* value, TensorView* view, Error* error);
bool view_input(OrtKernelContext* context, size_t index, TensorView* view, Error* error);

// Fills in the frame's sizes, and the buffers of its inputs and outputs.
bool bind_tensors(Frame* frame, Error* error);
