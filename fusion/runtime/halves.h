// fp16 and bf16 on the host. ORT's CPU provider has few kernels for them, and it turns a call's
// fp16 tensors into fp32 when its neighbours have none: no schema or session option stops it.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "onnx_types.h"

// `type` is ONNX_FLOAT16 or ONNX_BFLOAT16. Rounds to nearest even.
void halves_from_floats(int type, uint16_t* halves, const float* floats, size_t count);

void floats_from_halves(int type, float* floats, const uint16_t* halves, size_t count);
