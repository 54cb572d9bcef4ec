#include "fused_op.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "attributes.h"
#include "branches.h"
#include "copies.h"
#include "counters.h"
#include "origins.h"
#include "realign.h"
#include "tensors.h"

// Room for about 2,000 values. A larger frame goes on the heap.
enum { STACK_FRAME_BYTES = 32 << 10 };

struct FusedOp {
  Provider provider;
  Plan plan;
  char* origins;
  int64_t code_hash;
  Driver driver;
  CUdeviceptr flag;         // 0 unless the session has a priority and the plan can use it.
  OrtAllocator* allocator;  // Of scratch on the CUDA provider.
  const OrtMemoryInfo* device_memory;
  Operators operators;
  Counters counters;
  bool uses_tf32_on_host;

  // A session stays on one device, so these are set once.
  pthread_mutex_t load_lock;
  atomic_bool is_loaded;
  const Code* code;
  CUcontext context;
  Kernels kernels;
};

// ---- Loading the kernels ----

static bool take_code(FusedOp* op, const OrtValue* value, Error* error) {
  TensorView view;
  if (!view_tensor(value, &view, error)) return false;
  if (view.type != ONNX_UINT8 || view.rank != 1) {
    return fail_damaged(error, "its code is not a list of bytes");
  }
  op->code = code_intern(view.data, (size_t)view.shape[0], op->code_hash, error);
  return op->code != NULL;
}

static bool find_forms(FusedOp* op, Module* module, const Launch* launch, Error* error) {
  const Preemptible* form = op->flag ? launch->preemptible : NULL;
  Function** found = op->kernels.functions;
  if (launch->capability > op->kernels.limits.capability) return true;
  return (found[launch->number] = function_find(&op->driver, module, launch->entry, error)) &&
         (!form || (found[form->number] = function_find(&op->driver, module, form->entry, error)));
}

// Loads every variant, since one that warm-up did not need may be the one that is captured.
static bool find_functions(FusedOp* op, Error* error) {
  if (op->plan.launch_count == 0) return true;
  Module* module = module_find(&op->driver, op->context, op->code, &op->kernels.limits, error);
  bool ok = module != NULL;
  for (size_t i = 0; i < op->plan.branches.count; ++i) {
    const Branch* branch = &op->plan.branches.items[i];
    const Step* steps = branch->steps.items;
    for (const Step* step = steps; step < steps + branch->steps.count; ++step) {
      for (size_t j = 0; ok && j < step->variants.count; ++j) {
        ok = find_forms(op, module, &step->variants.items[j], error);
      }
    }
  }
  return ok;
}

static bool load(FusedOp* op, Error* error) {
  bool pushed;
  bool ok = driver_enter(&op->driver, op->context, &pushed, error) && find_functions(op, error);
  if (pushed) driver_leave(&op->driver);
  atomic_store(&op->is_loaded, ok);
  return ok;
}

// Two things may be unknown until a run: the context of ORT's stream, and the code of a call in a
// subgraph, where ORT does not count an outer initializer as a constant.
static bool load_on_first_run(FusedOp* op, OrtKernelContext* context, CUstream stream,
                              Error* error) {
  if (atomic_load(&op->is_loaded)) return true;
  const OrtValue* code = NULL;
  pthread_mutex_lock(&op->load_lock);
  bool ok =
      atomic_load(&op->is_loaded) ||
      (ort_ok(ort.KernelContext_GetInput(context, CODE_INPUT, &code), error) &&
       (op->code || take_code(op, code, error)) &&
       (op->context || DRIVER_CALL(&op->driver, error, cuStreamGetCtx, stream, &op->context)) &&
       load(op, error));
  pthread_mutex_unlock(&op->load_lock);
  return ok;
}

// ---- Creation ----

static bool check_operands(FusedOp* op, const OrtKernelInfo* info, Error* error) {
  size_t inputs, outputs;
  if (!ort_ok(ort.KernelInfo_GetInputCount(info, &inputs), error) ||
      !ort_ok(ort.KernelInfo_GetOutputCount(info, &outputs), error)) {
    return false;
  }
  if (inputs != FIRST_TENSOR_INPUT + op->plan.inputs.count || outputs != op->plan.outputs.count) {
    return fail_damaged(error, "a call's inputs or outputs do not match its plan");
  }
  int is_constant = 0;
  const OrtValue* code = NULL;
  ort_ignore(ort.KernelInfoGetConstantInput_tensor(info, CODE_INPUT, &is_constant, &code));
  return !is_constant || take_code(op, code, error);
}

static bool apply_settings(FusedOp* op, const OrtKernelInfo* info, Error* error) {
  OrtKeyValuePairs* settings;
  if (!ort_ok(ort.KernelInfo_GetConfigEntries(info, &settings), error)) return false;
  const char* path = ort.GetKeyValue(settings, "onnxweave.driver");
  const char* flag = ort.GetKeyValue(settings, "onnxweave.flag");
  if (flag && op->plan.has_preemptibles) op->flag = strtoull(flag, NULL, 10);
  const char* tf32 = ort.GetKeyValue(settings, "onnxweave.use_tf32");
  op->uses_tf32_on_host = tf32 && strcmp(tf32, "1") == 0;
  bool ok = driver_open(&op->driver, path && *path ? path : NULL, error);
  ort.ReleaseKeyValuePairs(settings);
  return ok;
}

// Loading may wait for all work on the GPU, which an urgent run should not. ORT has made its device
// current by now. The first run finds the kernels loaded, or else reports why they do not load.
static void load_ahead(FusedOp* op) {
  Error ignored;
  if (op->code && op->driver.cuCtxGetCurrent(&op->context) == 0 && op->context) {
    find_functions(op, &ignored);
  }
  op->context = NULL;
}

static bool prepare_for_cuda(FusedOp* op, const OrtKernelInfo* info, Error* error) {
  load_ahead(op);
  return ort_ok(ort.KernelInfoGetAllocator(info, ORT_MEMORY_DEFAULT, &op->allocator), error) &&
         ort_ok(ort.AllocatorGetInfo(op->allocator, &op->device_memory), error);
}

static bool prepare_for_cpu(FusedOp* op, const OrtKernelInfo* info, Error* error) {
  const Driver* driver = &op->driver;
  if (!driver->is_emulator) {
    const OrtLogger* logger;
    if (!ort_ok(ort.KernelInfo_GetLogger(info, &logger), error)) return false;
    ort_ignore(ort.Logger_LogMessage(
        logger, ORT_LOGGING_LEVEL_WARNING,
        "onnxweave: a fused operator is on the CPU provider, so every run copies its tensors to "
        "the GPU and back. Use CUDAExecutionProvider for speed.",
        "onnxweave", __LINE__, __func__));
  }
  int device;  // Its context is never released, like the modules in it.
  return DRIVER_CALL(driver, error, cuDeviceGet, &device, 0) &&
         DRIVER_CALL(driver, error, cuDevicePrimaryCtxRetain, &op->context, device) &&
         (!op->code || load(op, error));
}

static bool initialise(FusedOp* op, const OrtKernelInfo* info, Error* error) {
  if (!read_attributes(info, &op->plan, &op->code_hash, error)) return false;
  op->origins = origins_read(info);
  op->kernels.functions = calloc(op->plan.launch_count + 1, sizeof(Function*));
  if (!op->kernels.functions) return fail_memory(error);
  if (!check_operands(op, info, error) || !apply_settings(op, info, error) ||
      !operators_create(&op->operators, &op->plan, info, op->provider == PROVIDER_CPU, error)) {
    return false;
  }
  return op->provider == PROVIDER_CUDA ? prepare_for_cuda(op, info, error)
                                       : prepare_for_cpu(op, info, error);
}

FusedOp* fused_op_create(const OrtKernelInfo* info, Provider provider, Error* error) {
  FusedOp* op = calloc(1, sizeof *op);
  if (!op) {
    fail_memory(error);
    return NULL;
  }
  op->provider = provider;
  pthread_mutex_init(&op->load_lock, NULL);
  counters_init(&op->counters);
  if (initialise(op, info, error)) return op;
  fused_op_destroy(op);
  return NULL;
}

void fused_op_destroy(FusedOp* op) {
  if (!op) return;
  operators_destroy(&op->operators);
  counters_destroy(&op->counters, op->allocator);
  if (op->allocator) ort.ReleaseAllocator(op->allocator);
  pthread_mutex_destroy(&op->load_lock);
  plan_free(&op->plan);
  free(op->origins);
  free(op->kernels.functions);
  free(op);
}

// ---- Running ----

static bool run_steps(FusedOp* op, Frame* frame, Error* error) {
  bool ok = true;
  for (size_t i = 0; ok && i < frame->branch->steps.count; ++i) {
    const Invoke* invoke = frame->branch->steps.items[i].invoke;
    ok = invoke ? invoke_operator(&op->operators, invoke, frame, error) ||
                      fail_at_origin(op->origins, frame, error)
                : launch_kernel(&op->kernels, frame->variants[i], frame, error);
  }
  return ok;
}

static bool run_on_stream(FusedOp* op, Frame* frame, Error* error) {
  Buffer* scratch = frame->buffers + first_scratch(&op->plan);
  size_t count = frame->branch->scratch_bytes.count;
  CUdeviceptr* state = &frame->preemption.state;
  bool ok = counters_find(&op->counters, frame, error) &&
            (!op->flag || frame_allocate(frame, sizeof(uint32_t), state, error));
  for (size_t i = 0; ok && i < count; ++i) {
    ok = !scratch[i].bytes || frame_allocate(frame, scratch[i].bytes, &scratch[i].address, error);
  }
  ok = ok && realign_copy_in(frame, error) && run_steps(op, frame, error) &&
       realign_copy_out(frame, error);
  // ORT's arena hands this memory out again only to work that is ordered after ours.
  realign_free(frame, op->allocator);
  for (size_t i = 0; i < count; ++i) {
    if (scratch[i].address) ort_ignore(ort.AllocatorFree(op->allocator, (void*)scratch[i].address));
  }
  if (*state) ort_ignore(ort.AllocatorFree(op->allocator, (void*)*state));
  return ok;
}

static bool run_between_copies(FusedOp* op, Frame* frame, Error* error) {
  bool ok = copies_make(frame, error) && run_steps(op, frame, error) && copies_return(frame, error);
  copies_free(frame);
  return ok;
}

// The answer is the resource itself. The CPU provider has no such option, so a setting stands in.
static bool allows_tf32(const FusedOp* op, const Frame* frame) {
  void* answer = NULL;
  if (frame->is_on_host) return op->uses_tf32_on_host;
  ort_ignore(ort.KernelContext_GetResource(frame->context, ORT_CUDA_RESOURCE_VERSION,
                                           ORT_CUDA_USE_TF32, &answer));
  return answer != NULL;
}

static bool choose(FusedOp* op, Frame* frame, Error* error) {
  return choose_branch(&op->kernels, &op->operators, frame, error) ||
         (realign_mark(frame) && choose_branch(&op->kernels, &op->operators, frame, error));
}

static bool run_in_frame(FusedOp* op, OrtKernelContext* context, Frame* frame, Error* error) {
  bool on_cuda = op->provider == PROVIDER_CUDA, pushed;
  void* stream = NULL;
  if ((on_cuda && !ort_ok(ort.KernelContext_GetGPUComputeStream(context, &stream), error)) ||
      !load_on_first_run(op, context, stream, error)) {
    return false;
  }
  frame->context = context;
  frame->driver = &op->driver;
  frame->stream = stream;
  frame->device_memory = op->device_memory;
  frame->allocator = op->allocator;
  frame->is_on_host = !on_cuda;
  frame->allows_tf32 = op->plan.needs_tf32 && allows_tf32(op, frame);
  // On the CPU provider, all sessions share a real GPU's default stream.
  frame->preemption = (Preemption){.flag = op->flag, .may_wait = on_cuda || op->driver.is_emulator};
  if (!bind_tensors(frame, error) || !choose(op, frame, error)) {
    return fail_at_origin(op->origins, frame, error);
  }
  if (!driver_enter(&op->driver, op->context, &pushed, error)) return false;
  bool ok = on_cuda ? run_on_stream(op, frame, error) : run_between_copies(op, frame, error);
  if (pushed) driver_leave(&op->driver);
  return ok;
}

static size_t frame_bytes(const Plan* plan) {
  return plan->value_count * sizeof(Integer) + plan->most_buffers * sizeof(Buffer) +
         plan->most_steps * sizeof(Launch*) +
         plan->most_arguments * (sizeof(uint64_t) + sizeof(void*)) +
         plan->highest_rank * sizeof(int64_t);
}

static Frame frame_at(void* memory, const Plan* plan) {
  Frame frame = {.values = {.plan = plan, .items = memory}};
  frame.buffers = (Buffer*)(frame.values.items + plan->value_count);
  frame.variants = (const Launch**)(frame.buffers + plan->most_buffers);
  frame.arguments = (uint64_t*)(frame.variants + plan->most_steps);
  frame.argument_addresses = (void**)(frame.arguments + plan->most_arguments);
  frame.shape = (int64_t*)(frame.argument_addresses + plan->most_arguments);
  return frame;
}

bool fused_op_run(FusedOp* op, OrtKernelContext* context, Error* error) {
  size_t bytes = frame_bytes(&op->plan);
  void* heap = NULL;
  if (bytes > STACK_FRAME_BYTES && !(heap = malloc(bytes))) return fail_memory(error);
  Frame frame = frame_at(heap ? heap : __builtin_alloca(bytes), &op->plan);
  bool ok = run_in_frame(op, context, &frame, error);
  free(heap);
  return ok;
}
