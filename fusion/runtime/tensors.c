#include "tensors.h"

#include <inttypes.h>

bool view_tensor(const OrtValue* value, TensorView* view, Error* error) {
  if (!value) return fail_damaged(error, "an input or output is missing");
  return ort_ok(ort.GetTensorElementTypeAndShapeDataReference(value, &view->type, &view->shape,
                                                              &view->rank),
                error) &&
         ort_ok(ort.GetTensorMutableData(value, &view->data), error);
}

bool view_input(OrtKernelContext* context, size_t index, TensorView* view, Error* error) {
  const OrtValue* value = NULL;
  return ort_ok(ort.KernelContext_GetInput(context, index, &value), error) &&
         view_tensor(value, view, error);
}

static bool has_type(const TensorView* view, const Tensor* planned, const Frame* frame) {
  return view->type == planned->type ||
         (frame->is_on_host && view->type == ONNX_FLOAT && planned->type == ONNX_FLOAT16);
}

// ORT holds the tensor, so its size cannot overflow.
static Buffer buffer_of(const TensorView* view, const Tensor* planned, const Frame* frame) {
  size_t bits = planned->element_bits;
  for (size_t axis = 0; axis < view->rank; ++axis) bits *= (size_t)view->shape[axis];
  return (Buffer){.data = view->data,
                  .bytes = (bits + 7) / 8,
                  .address = frame->is_on_host ? 0 : (CUdeviceptr)view->data,
                  .widened_from = view->type == planned->type ? 0 : planned->type};
}

static bool read_dims(OrtKernelContext* context, Values* values, Error* error) {
  size_t count = values->plan->dims.count;
  TensorView dims;
  if (count == 0) return true;
  if (!view_input(context, DIMS_INPUT, &dims, error)) return false;
  if (dims.type != ONNX_INT64 || dims.rank != 1 || dims.shape[0] != (int64_t)count) {
    return fail(error, "dims must be a list of %zu int64 sizes", count);
  }
  for (size_t i = 0; i < count; ++i) {
    int64_t size = ((const int64_t*)dims.data)[i];
    if (size < 0) return fail(error, "dims[%zu] is negative: %" PRId64, i, size);
    values->items[values->known++] = size;
  }
  return true;
}

static bool read_input(OrtKernelContext* context, size_t index, Frame* frame, Error* error) {
  Values* values = &frame->values;
  const Tensor* planned = &values->plan->inputs.items[index];
  TensorView input;
  if (!view_input(context, FIRST_TENSOR_INPUT + index, &input, error)) return false;
  if (!has_type(&input, planned, frame)) {
    return fail(error, "input %zu has element type %d, not %d", index, input.type, planned->type);
  }
  if (input.rank != planned->shape.count) {
    return fail(error, "input %zu has rank %zu, not %zu", index, input.rank, planned->shape.count);
  }
  for (size_t axis = 0; axis < input.rank; ++axis) {
    values->items[values->known++] = input.shape[axis];
  }
  frame->buffers[index] = buffer_of(&input, planned, frame);
  return true;
}

static bool check_sizes(Frame* frame, Error* error) {
  Values* values = &frame->values;
  const Plan* plan = values->plan;
  const Integer* arrived = values->items;
  int64_t expected;
  for (size_t i = 0; i < plan->dims.count; ++i, ++arrived) {
    if (*arrived != value_of(values, plan->dims.items[i])) {
      return fail(error, "dims[%zu] differs from a size that it must equal", i);
    }
  }
  for (size_t i = 0; i < plan->inputs.count; ++i) {
    const ValueList* shape = &plan->inputs.items[i].shape;
    for (size_t axis = 0; axis < shape->count; ++axis, ++arrived) {
      if (!size_of(values, shape->items[axis], INT64_MAX, "an input's size", &expected, error)) {
        return false;
      }
      if (*arrived != expected) {
        return fail(error, "input %zu has size %" PRId64 " on axis %zu, not %" PRId64, i,
                    (int64_t)*arrived, axis, expected);
      }
    }
  }
  for (size_t i = 0; i < plan->checks.count; ++i) {
    uint64_t holds;
    if (!bits_of(values, plan->checks.items[i].condition, "a check", &holds, error)) return false;
    if (!holds) {
      frame->failed_check = &plan->checks.items[i];
      return fail(error, "%s", frame->failed_check->message);
    }
  }
  return true;
}

static bool make_output(OrtKernelContext* context, size_t index, Frame* frame, Error* error) {
  const Plan* plan = frame->values.plan;
  const Tensor* planned = &plan->outputs.items[index];
  size_t rank = planned->shape.count;
  for (size_t axis = 0; axis < rank; ++axis) {
    if (!size_of(&frame->values, planned->shape.items[axis], INT64_MAX, "an output's size",
                 &frame->shape[axis], error)) {
      return false;
    }
  }
  const OrtValue* value = NULL;
  TensorView output;
  if (!ort_ok(ort.KernelContext_GetOutput(context, index, frame->shape, rank, &value), error) ||
      !view_tensor(value, &output, error)) {
    return false;
  }
  if (!has_type(&output, planned, frame)) {
    return fail_damaged(error, "an output has the wrong type");
  }
  frame->buffers[plan->inputs.count + index] = buffer_of(&output, planned, frame);
  return true;
}

bool bind_tensors(Frame* frame, Error* error) {
  OrtKernelContext* context = frame->context;
  Values* values = &frame->values;
  const Plan* plan = values->plan;
  if (!read_dims(context, values, error)) return false;
  for (size_t i = 0; i < plan->inputs.count; ++i) {
    if (!read_input(context, i, frame, error)) return false;
  }
  if (!check_sizes(frame, error)) return false;
  for (size_t i = 0; i < plan->outputs.count; ++i) {
    if (!make_output(context, i, frame, error)) return false;
  }
  return true;
}
