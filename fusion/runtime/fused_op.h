// One call of a fused function in one session: what ORT calls a kernel.
#pragma once

#include "ort_api.h"

typedef enum { PROVIDER_CPU, PROVIDER_CUDA, PROVIDER_COUNT } Provider;

typedef struct FusedOp FusedOp;

FusedOp* fused_op_create(const OrtKernelInfo* info, Provider provider, Error* error);

// Safe to call from several threads. Only the first run loads anything.
bool fused_op_run(FusedOp* op, OrtKernelContext* context, Error* error);

void fused_op_destroy(FusedOp* op);
