// A call's `code` input: PTX, and cubins for some GPUs. docs/reference/format.md gives the layout.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "error.h"

typedef struct Code Code;

// A checked copy of `bytes` that lasts as long as the process. Equal bytes give the same copy.
const Code* code_intern(const void* bytes, size_t size, int64_t hash, Error* error);

typedef struct {
  const void* bytes;  // Or NULL.
  int capability;     // 90 for sm_90.
} Image;

// The newest cubin that runs on a GPU of this compute capability, if there is one.
Image code_cubin(const Code* code, int capability);

// The newest PTX that it can compile, or else the first, for the driver to refuse.
Image code_ptx(const Code* code, int capability);
