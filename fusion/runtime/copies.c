#include "copies.h"

#include <stdlib.h>

#include "halves.h"

bool copy_to_device(const Driver* driver, const Buffer* buffer, Error* error) {
  size_t bytes = buffer->bytes;
  if (bytes == 0) return true;
  uint16_t* halves = NULL;
  if (buffer->widened_from) {
    if (!(halves = malloc(bytes))) return fail_memory(error);
    halves_from_floats(buffer->widened_from, halves, buffer->data, bytes / sizeof *halves);
  }
  const void* source = halves ? halves : buffer->data;
  bool ok = DRIVER_CALL(driver, error, cuMemcpyHtoD, buffer->address, source, bytes);
  free(halves);
  return ok;
}

// Halves are widened a part at a time: a vocabulary's weights may be a fifth of a model.
bool copy_to_host(const Driver* driver, const Buffer* buffer, Error* error) {
  size_t bytes = buffer->bytes;
  if (bytes == 0) return true;
  if (!buffer->widened_from) {
    return DRIVER_CALL(driver, error, cuMemcpyDtoH, buffer->data, buffer->address, bytes);
  }
  uint16_t halves[1 << 14];
  for (size_t done = 0; done < bytes; done += sizeof halves) {
    size_t part = bytes - done < sizeof halves ? bytes - done : sizeof halves;
    if (!DRIVER_CALL(driver, error, cuMemcpyDtoH, halves, buffer->address + done, part)) {
      return false;
    }
    float* floats = (float*)buffer->data + done / sizeof *halves;
    floats_from_halves(buffer->widened_from, floats, halves, part / sizeof *halves);
  }
  return true;
}

static size_t buffer_count(const Frame* frame) {
  return first_scratch(frame->values.plan) + frame->branch->scratch_bytes.count;
}

static bool is_one_tensor(const Buffer* a, const Buffer* b) {
  return a->data && a->data == b->data && a->bytes == b->bytes;
}

const Buffer* owner_of(const Frame* frame, const Buffer* buffer) {
  const Buffer* owner = frame->buffers;
  while (owner < buffer && !is_one_tensor(owner, buffer)) ++owner;
  return owner;
}

static bool allocate(const Driver* driver, CUdeviceptr* address, size_t bytes, unsigned char fill,
                     Error* error) {
  return bytes == 0 || (DRIVER_CALL(driver, error, cuMemAlloc, address, bytes) &&
                        DRIVER_CALL(driver, error, cuMemsetD8, *address, fill, bytes));
}

// Outputs and scratch start as all ones, a NaN in every float type, so that an element that no
// kernel writes shows in verification.
static bool make_copy(Frame* frame, size_t index, Error* error) {
  const Driver* driver = frame->driver;
  Buffer* buffer = &frame->buffers[index];
  if ((buffer->address = owner_of(frame, buffer)->address) || buffer->bytes == 0) return true;
  if (index >= frame->values.plan->inputs.count) {
    return allocate(driver, &buffer->address, buffer->bytes, 0xFF, error);
  }
  return DRIVER_CALL(driver, error, cuMemAlloc, &buffer->address, buffer->bytes) &&
         copy_to_device(driver, buffer, error);
}

bool copies_make(Frame* frame, Error* error) {
  size_t state_bytes = frame->preemption.flag ? sizeof(uint32_t) : 0;
  size_t counter_bytes = frame->values.plan->counter_count * sizeof(uint32_t);
  bool ok = allocate(frame->driver, &frame->preemption.state, state_bytes, 0, error) &&
            allocate(frame->driver, &frame->counters, counter_bytes, 0, error);
  for (size_t i = 0; ok && i < buffer_count(frame); ++i) ok = make_copy(frame, i, error);
  return ok;
}

// On the CUDA provider the next run would get these values, so verification must see them.
static bool check_counters(const Frame* frame, Error* error) {
  size_t count = frame->values.plan->counter_count;
  if (count == 0) return true;
  uint32_t* left = malloc(count * sizeof *left);
  if (!left) return fail_memory(error);
  bool ok =
      DRIVER_CALL(frame->driver, error, cuMemcpyDtoH, left, frame->counters, count * sizeof *left);
  for (size_t i = 0; ok && i < count; ++i) {
    ok = left[i] == 0 || fail(error, "a kernel left counter %zu at %u, not 0", i, left[i]);
  }
  free(left);
  return ok;
}

bool copies_return(const Frame* frame, Error* error) {
  const Plan* plan = frame->values.plan;
  bool ok =
      DRIVER_CALL(frame->driver, error, cuStreamSynchronize, NULL) && check_counters(frame, error);
  for (size_t i = plan->inputs.count; ok && i < first_scratch(plan); ++i) {
    ok = copy_to_host(frame->driver, &frame->buffers[i], error);
  }
  return ok;
}

void copies_free(const Frame* frame) {
  for (size_t i = 0; i < buffer_count(frame); ++i) {
    const Buffer* buffer = &frame->buffers[i];
    if (buffer->address && owner_of(frame, buffer) == buffer) {
      frame->driver->cuMemFree(buffer->address);
    }
  }
  if (frame->preemption.state) frame->driver->cuMemFree(frame->preemption.state);
  if (frame->counters) frame->driver->cuMemFree(frame->counters);
}
