// On the CPU provider, ORT's tensors are on the host, and the kernels work on copies of them.
#pragma once

#include "frame.h"

// From the buffer's data to its address, and back. Both wait for the default stream.
bool copy_to_device(const Driver* driver, const Buffer* buffer, Error* error);
bool copy_to_host(const Driver* driver, const Buffer* buffer, Error* error);

// Gives every buffer of the frame an address, and copies the inputs there.
bool copies_make(Frame* frame, Error* error);

// Waits for the steps, and copies the outputs back.
bool copies_return(const Frame* frame, Error* error);

// Call it even after a failure.
void copies_free(const Frame* frame);

// The first buffer that is the same tensor as this one: an output may have an input's memory.
const Buffer* owner_of(const Frame* frame, const Buffer* buffer);
