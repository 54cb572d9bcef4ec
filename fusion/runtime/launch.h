// Launches one of a plan's kernels, once the buffers are on the device.
#pragma once

#include "frame.h"
#include "modules.h"

// A plan's kernels, loaded in one context.
typedef struct {
  Function** functions;  // By number. NULL for one that the loaded image does not have.
  Limits limits;
} Kernels;

bool launches_nothing(const Launch* launch, Values* values);

bool launch_kernel(const Kernels* kernels, const Launch* launch, Frame* frame, Error* error);
