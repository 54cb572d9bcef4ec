// Says in a run's error which of the original model's nodes failed, and at what sizes.
#pragma once

#include "frame.h"

// The call's `origins` attribute, or NULL if it has none. The caller frees it.
char* origins_read(const OrtKernelInfo* info);

// Puts the nodes and their sizes before the message that `error` has. Always returns false.
__attribute__((cold)) bool fail_at_origin(const char* origins, Frame* frame, Error* error);
