// Convolutions whose tensors and weights all have the channels last, on the provider's cuDNN.
//
// ORT's operators take such weights only if they have packed them, which a step cannot ask for.
// These describe to cuDNN what ORT's NhwcConv does.
#pragma once

#include "frame.h"

enum { MAX_CONVOLUTION_RANK = 5 };
enum { INPUT, WEIGHTS, RESULT, CONVOLUTION_OPERANDS };

typedef struct {
  int64_t shapes[CONVOLUTION_OPERANDS][MAX_CONVOLUTION_RANK];
  CUdeviceptr addresses[CONVOLUTION_OPERANDS];
} ConvolutionOperands;

// What one step has prepared for the sizes that it has met. Runs may share it.
typedef struct Convolution Convolution;

bool is_convolution(const Invoke* invoke);  // Whether the step is one of these.
bool convolution_check(const Invoke* invoke, Error* error);

Convolution* convolution_create(const Invoke* invoke);  // NULL without memory.
void convolution_destroy(Convolution* convolution);

bool convolution_run(Convolution* convolution, const ConvolutionOperands* operands, Frame* frame,
                     Error* error);
