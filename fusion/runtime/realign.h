// On the CUDA provider, a call that has no variant for a misaligned tensor works on a copy of it.
// ORT's own buffers are aligned, so only those that a caller binds can need this.
#pragma once

#include "frame.h"

// Takes their addresses from the misaligned tensors. False if there is none.
bool realign_mark(Frame* frame);
bool realign_copy_in(Frame* frame, Error* error);
bool realign_copy_out(const Frame* frame, Error* error);
void realign_free(const Frame* frame, OrtAllocator* allocator);
