#include "realign.h"

#include "copies.h"

enum { WIDEST_ACCESS = 16 };

static Buffer* end_of_tensors(const Frame* frame) {
  return frame->buffers + first_scratch(frame->values.plan);
}

static bool is_moved(const Buffer* buffer) {
  return buffer->bytes && buffer->address != (CUdeviceptr)buffer->data;
}

static bool copy(const Frame* frame, CUdeviceptr to, CUdeviceptr from, size_t bytes, Error* error) {
  return DRIVER_CALL(frame->driver, error, cuMemcpyDtoDAsync, to, from, bytes, frame->stream);
}

bool realign_mark(Frame* frame) {
  bool any = false;
  for (Buffer* buffer = frame->buffers; buffer < end_of_tensors(frame); ++buffer) {
    if (buffer->address % WIDEST_ACCESS) {
      buffer->address = 0;
      any = true;
    }
  }
  return any;
}

bool realign_copy_in(Frame* frame, Error* error) {
  const Buffer* outputs = frame->buffers + frame->values.plan->inputs.count;
  bool ok = true;
  for (Buffer* buffer = frame->buffers; ok && buffer < end_of_tensors(frame); ++buffer) {
    if (!is_moved(buffer) || (buffer->address = owner_of(frame, buffer)->address)) continue;
    ok = frame_allocate(frame, buffer->bytes, &buffer->address, error) &&
         (buffer >= outputs ||
          copy(frame, buffer->address, (CUdeviceptr)buffer->data, buffer->bytes, error));
  }
  return ok;
}

bool realign_copy_out(const Frame* frame, Error* error) {
  const Buffer* buffer = frame->buffers + frame->values.plan->inputs.count;
  bool ok = true;
  for (; ok && buffer < end_of_tensors(frame); ++buffer) {
    ok = !is_moved(buffer) ||
         copy(frame, (CUdeviceptr)buffer->data, buffer->address, buffer->bytes, error);
  }
  return ok;
}

void realign_free(const Frame* frame, OrtAllocator* allocator) {
  for (const Buffer* buffer = frame->buffers; buffer < end_of_tensors(frame); ++buffer) {
    if (is_moved(buffer) && buffer->address && owner_of(frame, buffer) == buffer) {
      ort_ignore(ort.AllocatorFree(allocator, (void*)buffer->address));
    }
  }
}
