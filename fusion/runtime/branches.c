#include "branches.h"

typedef struct {
  const Kernels* kernels;
  const Operators* operators;
  Frame* frame;
  const char* reason;  // What to say if nothing applies.
  bool has_failed;
  Error* error;
} Search;

static bool holds(Search* search, Value condition) {
  uint64_t bits = 1;
  if (condition != ALWAYS && !search->has_failed) {
    Values* values = &search->frame->values;
    search->has_failed = !bits_of(values, condition, "a condition", &bits, search->error);
  }
  return bits && !search->has_failed;
}

// Scratch and copies have no address yet. The allocators align them to 256 bytes.
static bool fits_buffers(const Launch* launch, const Frame* frame) {
  const Plan* plan = frame->values.plan;
  CUdeviceptr all = 0;
  for (size_t i = 0; i < launch->arguments.count; ++i) {
    const Argument* argument = &launch->arguments.items[i];
    if (argument->kind == BUFFER && argument->index < first_scratch(plan)) {
      all |= frame->buffers[argument->index].address;
    }
  }
  return (all & (launch->alignment - 1)) == 0;
}

// Why this session cannot run a launch that fits the tensors, or NULL.
static const char* obstacle(const Launch* launch, const Limits* limits, Frame* frame) {
  if (launch->capability > limits->capability) return "the fused kernel needs a newer GPU";
  if (launch->needs_tf32 && !frame->allows_tf32) {
    return "the fused kernel multiplies in TF32, and the session has use_tf32=0";
  }
  if (value_of(&frame->values, launch->shared_bytes) > limits->shared_bytes &&
      !launches_nothing(launch, &frame->values)) {
    return "the fused kernel needs more shared memory than this GPU has";
  }
  return NULL;
}

static const Launch* choose_variant(Search* search, const Step* step) {
  for (size_t i = 0; i < step->variants.count; ++i) {
    const Launch* launch = &step->variants.items[i];
    if (!fits_buffers(launch, search->frame) || !holds(search, launch->condition)) continue;
    const char* reason = obstacle(launch, &search->kernels->limits, search->frame);
    if (!reason) return launch;
    search->reason = reason;
  }
  return NULL;
}

static bool can_run(Search* search, const Branch* branch) {
  if (!holds(search, branch->condition)) return false;
  for (size_t i = 0; i < branch->steps.count; ++i) {
    const Step* step = &branch->steps.items[i];
    if (!step->invoke) {
      if (!(search->frame->variants[i] = choose_variant(search, step))) return false;
    } else if (search->operators->items[step->invoke->number].failure) {
      search->reason = search->operators->items[step->invoke->number].failure;
      return false;
    }
  }
  return true;
}

static bool take(const Branch* branch, Frame* frame, Error* error) {
  Buffer* scratch = frame->buffers + first_scratch(frame->values.plan);
  for (size_t i = 0; i < branch->scratch_bytes.count; ++i) {
    Value size = branch->scratch_bytes.items[i];
    int64_t bytes;
    if (!size_of(&frame->values, size, INT64_MAX, "scratch", &bytes, error)) return false;
    scratch[i] = (Buffer){.bytes = (size_t)bytes};
  }
  frame->branch = branch;
  return true;
}

bool choose_branch(const Kernels* kernels, const Operators* operators, Frame* frame, Error* error) {
  const Plan* plan = frame->values.plan;
  const char* misfit =
      "no variant of the fused kernel fits the shapes and addresses of these tensors";
  Search search = {kernels, operators, frame, misfit, .error = error};
  for (size_t i = 0; i < plan->branches.count; ++i) {
    const Branch* branch = &plan->branches.items[i];
    if (can_run(&search, branch)) return take(branch, frame, error);
    if (search.has_failed) return false;
  }
  return fail(error, "%s", search.reason);
}
