#include "cudnn.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "onnx_types.h"

// ---- What is used of cuDNN 9's backend, as its cudnn_graph.h numbers it ----

typedef void* Descriptor;

enum { HANDLE = 0, DATA_TYPE = 1, INT64 = 3, FLOAT32 = 4, POINTER = 6, CONVOLUTION_MODE = 7 };
enum { HEURISTIC_MODE = 8, NUMERICAL_NOTE = 11, DESCRIPTOR = 15 };
enum { WINDOW = 1, ENGINE = 2, CONFIG = 3, HEURISTIC = 4, EXECUTION = 5, FORWARD = 10 };
enum { BACKWARD_DATA = 12, GRAPH = 15, VARIANT_PACK = 16, TENSOR = 17 };
enum { DATA_FLOAT = 0, DATA_HALF = 2, CROSS_CORRELATION = 1 };
enum { MODE_B = 1, MODE_FALLBACK = 2, MODE_A = 3 };
enum { USES_TENSOR_CORES = 0, NARROWS_INPUTS = 1, MOST_NOTES = 32 };
enum { WINDOW_TYPE = 100, WINDOW_MODE, DILATIONS, STRIDES, PADS_AFTER, PADS_BEFORE, WINDOW_RANK };
enum { HEURISTIC_KIND = 200, HEURISTIC_GRAPH, HEURISTIC_RESULTS, CONFIG_ENGINE = 300 };
enum { EXECUTION_HANDLE = 400, EXECUTION_CONFIG, EXECUTION_WORKSPACE };
enum { GRAPH_HANDLE = 800, GRAPH_OPERATIONS, ENGINE_NOTES = 1303 };
enum { TENSOR_ALIGNMENT = 900, TENSOR_TYPE, TENSOR_SHAPE, TENSOR_STRIDES, TENSOR_ID = 906 };
enum { PACK_IDS = 1000, PACK_ADDRESSES, PACK_WORKSPACE = 1003 };
// An operation's attributes follow one another from these. ConvTranspose is Conv's gradient.
enum { FORWARD_ATTRIBUTES = 700, BACKWARD_ATTRIBUTES = 706 };
enum { ALPHA, BETA, OPERATION_WINDOW, OPERATION_WEIGHTS, WIDE_SIDE, NARROW_SIDE };

#define CUDNN_FUNCTIONS(X)                                             \
  X(BackendCreateDescriptor, int, Descriptor*)                         \
  X(BackendDestroyDescriptor, Descriptor)                              \
  X(BackendSetAttribute, Descriptor, int, int, int64_t, const void*)   \
  X(BackendGetAttribute, Descriptor, int, int, int64_t, int64_t*, void*) \
  X(BackendFinalize, Descriptor)                                       \
  X(BackendExecute, void*, Descriptor, Descriptor)

static struct {
#define DECLARE(name, ...) int (*name)(__VA_ARGS__);
  CUDNN_FUNCTIONS(DECLARE)
#undef DECLARE
  bool is_loaded;
} cudnn;

// ORT has opened the library by the time that it hands out a handle.
static void find_functions(void) {
  void* library = dlopen("libcudnn.so.9", RTLD_NOW | RTLD_LOCAL);
  cudnn.is_loaded = library != NULL;
#define FIND(name, ...) \
  cudnn.is_loaded =     \
      cudnn.is_loaded && (cudnn.name = (int (*)(__VA_ARGS__))dlsym(library, "cudnn" #name));
  CUDNN_FUNCTIONS(FIND)
#undef FIND
}

// ---- Descriptors ----

enum { MOST_CONFIGS = 32, MOST_DESCRIPTORS = 3 * MOST_CONFIGS + 8, MOST_KEPT = 32 };

typedef struct {
  int name, type;
  int64_t count;
  const void* values;
} Setting;

// For one set of sizes.
typedef struct Prepared {
  struct Prepared* next;
  int64_t shapes[CONVOLUTION_OPERANDS][MAX_CONVOLUTION_RANK], alignment, workspace_bytes;
  Descriptor execution;
  bool is_captured;  // A CUDA graph may then need its kernels at any time.
  int status;        // Of the last call of cuDNN that failed.
  size_t count;
  Descriptor owned[MOST_DESCRIPTORS];
} Prepared;

struct Convolution {
  const Invoke* invoke;
  pthread_mutex_t lock;
  Prepared* prepared;  // The last to be made is first.
};

static bool succeeds(Prepared* prepared, int status) {
  if (status) prepared->status = status;
  return status == 0;
}

static Descriptor create(Prepared* prepared, int kind) {
  Descriptor made = NULL;
  if (!succeeds(prepared, cudnn.BackendCreateDescriptor(kind, &made))) return NULL;
  return prepared->owned[prepared->count++] = made;
}

static void destroy_from(Prepared* prepared, size_t count) {
  while (prepared->count > count) cudnn.BackendDestroyDescriptor(prepared->owned[--prepared->count]);
}

// `settings` end with one that has no values. NULL if cuDNN refuses them.
static Descriptor describe(Prepared* prepared, int kind, const Setting* settings) {
  Descriptor made = create(prepared, kind);
  for (const Setting* one = settings; made && one->values; ++one) {
    int status = cudnn.BackendSetAttribute(made, one->name, one->type, one->count, one->values);
    if (!succeeds(prepared, status)) return NULL;
  }
  return made && succeeds(prepared, cudnn.BackendFinalize(made)) ? made : NULL;
}

#define DESCRIBE(prepared, kind, ...) describe(prepared, kind, (Setting[]){__VA_ARGS__, {0}})

// ---- The convolution as a graph of one operation ----

static const Attribute* attribute_of(const Invoke* invoke, const char* name) {
  for (size_t i = 0; i < invoke->attributes.count; ++i) {
    if (strcmp(invoke->attributes.items[i].name, name) == 0) return &invoke->attributes.items[i];
  }
  return NULL;
}

static int64_t item_of(const Invoke* invoke, const char* name, size_t place, int64_t otherwise) {
  const Attribute* found = attribute_of(invoke, name);
  bool is_given = found && found->kind == INTS && place < found->count;
  return is_given ? ((const int64_t*)found->data)[place] : otherwise;
}

static bool pads_as(const Invoke* invoke, const char* mode) {
  const Attribute* found = attribute_of(invoke, "auto_pad");
  return found && found->kind == STRING && found->count == strlen(mode) &&
         memcmp(found->data, mode, found->count) == 0;
}

static int64_t rank_of(const Invoke* invoke) {
  return (int64_t)invoke->outputs.items[0].tensor.shape.count;
}

// cuDNN wants the channels listed second, and at least two axes after them.
static Descriptor tensor(Prepared* prepared, const Invoke* invoke, int64_t operand) {
  const int64_t *stored = prepared->shapes[operand], rank = rank_of(invoke);
  int64_t shape[MAX_CONVOLUTION_RANK] = {stored[0], stored[rank - 1], 1, 1};
  int64_t strides[MAX_CONVOLUTION_RANK] = {0, 1}, count = rank < 4 ? 4 : rank;
  memcpy(shape + 2, stored + 1, (size_t)(rank - 2) * sizeof *shape);
  strides[0] = shape[1];
  for (int64_t axis = count - 1; axis > 1; --axis) {
    strides[axis] = strides[0];
    strides[0] *= shape[axis];
  }
  int type = invoke->outputs.items[0].tensor.type == ONNX_FLOAT ? DATA_FLOAT : DATA_HALF;
  int64_t id = operand + 1;
  return DESCRIBE(prepared, TENSOR, {TENSOR_TYPE, DATA_TYPE, 1, &type},
                  {TENSOR_SHAPE, INT64, count, shape}, {TENSOR_STRIDES, INT64, count, strides},
                  {TENSOR_ID, INT64, 1, &id}, {TENSOR_ALIGNMENT, INT64, 1, &prepared->alignment});
}

static Descriptor window(Prepared* prepared, const Invoke* invoke) {
  int64_t strides[] = {1, 1, 1}, dilations[] = {1, 1, 1}, before[3] = {0}, after[3] = {0};
  const size_t axes = (size_t)rank_of(invoke) - 2;
  const bool is_lower = pads_as(invoke, "SAME_LOWER");
  for (size_t axis = 0; axis < axes; ++axis) {
    strides[axis] = item_of(invoke, "strides", axis, 1);
    dilations[axis] = item_of(invoke, "dilations", axis, 1);
    if (is_lower || pads_as(invoke, "SAME_UPPER")) {
      int64_t needed = (prepared->shapes[RESULT][axis + 1] - 1) * strides[axis] +
                       prepared->shapes[WEIGHTS][axis + 1] - prepared->shapes[INPUT][axis + 1];
      before[axis] = needed > 0 ? (needed + is_lower) / 2 : 0;
      after[axis] = needed > 0 ? needed - before[axis] : 0;
    } else if (!pads_as(invoke, "VALID")) {
      before[axis] = item_of(invoke, "pads", axis, 0);
      after[axis] = item_of(invoke, "pads", axes + axis, 0);
    }
  }
  const int64_t count = axes < 2 ? 2 : (int64_t)axes;
  const int type = DATA_FLOAT, mode = CROSS_CORRELATION;
  return DESCRIBE(prepared, WINDOW, {WINDOW_TYPE, DATA_TYPE, 1, &type},
                  {WINDOW_MODE, CONVOLUTION_MODE, 1, &mode}, {WINDOW_RANK, INT64, 1, &count},
                  {PADS_BEFORE, INT64, count, before}, {PADS_AFTER, INT64, count, after},
                  {DILATIONS, INT64, count, dilations}, {STRIDES, INT64, count, strides});
}

static Descriptor graph(Prepared* prepared, const Invoke* invoke, void* handle) {
  const bool is_forward = strcmp(invoke->op_type, "Conv") == 0;
  const int first = is_forward ? FORWARD_ATTRIBUTES : BACKWARD_ATTRIBUTES;
  const float one = 1, zero = 0;
  Descriptor wide, narrow, weights, taps, operation;
  if (!(wide = tensor(prepared, invoke, is_forward ? INPUT : RESULT)) ||
      !(narrow = tensor(prepared, invoke, is_forward ? RESULT : INPUT)) ||
      !(weights = tensor(prepared, invoke, WEIGHTS)) || !(taps = window(prepared, invoke))) {
    return NULL;
  }
  operation = DESCRIBE(
      prepared, is_forward ? FORWARD : BACKWARD_DATA, {first + WIDE_SIDE, DESCRIPTOR, 1, &wide},
      {first + OPERATION_WEIGHTS, DESCRIPTOR, 1, &weights},
      {first + NARROW_SIDE, DESCRIPTOR, 1, &narrow}, {first + OPERATION_WINDOW, DESCRIPTOR, 1, &taps},
      {first + ALPHA, FLOAT32, 1, &one}, {first + BETA, FLOAT32, 1, &zero});
  return operation ? DESCRIBE(prepared, GRAPH, {GRAPH_OPERATIONS, DESCRIPTOR, 1, &operation},
                              {GRAPH_HANDLE, HANDLE, 1, &handle})
                   : NULL;
}

// ---- Choosing cuDNN's kernel ----

// The answer is the resource itself.
static void* resource(const Frame* frame, int id) {
  void* answer = NULL;
  ort_ignore(ort.KernelContext_GetResource(frame->context, ORT_CUDA_RESOURCE_VERSION, id, &answer));
  return answer;
}

static bool is_exact_enough(Prepared* prepared, Descriptor config, bool allows_tensor_cores) {
  Descriptor engine = create(prepared, ENGINE);
  int notes[MOST_NOTES];
  int64_t count = 0;
  if (!engine || cudnn.BackendGetAttribute(config, CONFIG_ENGINE, DESCRIPTOR, 1, &count, &engine) ||
      cudnn.BackendGetAttribute(engine, ENGINE_NOTES, NUMERICAL_NOTE, MOST_NOTES, &count, notes)) {
    return false;
  }
  for (int64_t i = 0; i < count && i < MOST_NOTES; ++i) {
    if (notes[i] == NARROWS_INPUTS) return false;
    if (notes[i] == USES_TENSOR_CORES && !allows_tensor_cores) return false;
  }
  return true;
}

// The first of the heuristic's suggestions that works, as ORT chooses.
static void choose(Prepared* prepared, Descriptor whole, int mode, void* handle, bool allows) {
  Descriptor configs[MOST_CONFIGS];
  Descriptor heuristic = DESCRIBE(prepared, HEURISTIC, {HEURISTIC_GRAPH, DESCRIPTOR, 1, &whole},
                                  {HEURISTIC_KIND, HEURISTIC_MODE, 1, &mode});
  int64_t count = 0;
  while (heuristic && count < MOST_CONFIGS && (configs[count] = create(prepared, CONFIG))) ++count;
  if (!count || !succeeds(prepared, cudnn.BackendGetAttribute(heuristic, HEURISTIC_RESULTS,
                                                              DESCRIPTOR, count, &count, configs))) {
    return;
  }
  for (int64_t i = 0; i < count && i < MOST_CONFIGS && !prepared->execution; ++i) {
    if (!is_exact_enough(prepared, configs[i], allows)) continue;
    prepared->execution = DESCRIBE(prepared, EXECUTION, {EXECUTION_HANDLE, HANDLE, 1, &handle},
                                   {EXECUTION_CONFIG, DESCRIPTOR, 1, &configs[i]});
  }
}

static bool prepare(Prepared* prepared, const Invoke* invoke, const Frame* frame, void* handle) {
  const bool is_half = invoke->outputs.items[0].tensor.type != ONNX_FLOAT;
  const bool allows = is_half || resource(frame, ORT_CUDA_USE_TF32);
  // The provider's cudnn_conv_algo_search is the place of the first to be asked.
  static const int modes[] = {MODE_B, MODE_A, MODE_FALLBACK};
  const uintptr_t first = (uintptr_t)resource(frame, ORT_CUDA_ALGORITHM_SEARCH);
  Descriptor whole = graph(prepared, invoke, handle);
  const size_t kept = prepared->count;
  // If no engine does without tensor cores, ORT takes one that has them, whatever use_tf32 says.
  for (int may_round = allows; may_round < 2; ++may_round) {
    for (uintptr_t n = first < 3 ? first : 1; whole && n < 3 && !prepared->execution; ++n) {
      destroy_from(prepared, kept);
      choose(prepared, whole, modes[n], handle, may_round);
    }
  }
  int64_t count;
  return prepared->execution &&
         succeeds(prepared, cudnn.BackendGetAttribute(prepared->execution, EXECUTION_WORKSPACE, INT64,
                                                      1, &count, &prepared->workspace_bytes));
}

static void discard(Prepared* prepared) {
  destroy_from(prepared, 0);
  free(prepared);
}

static void forget_oldest(Convolution* convolution) {
  size_t count = 0;
  for (Prepared** link = &convolution->prepared; *link; link = &(*link)->next) {
    if (!(*link)->is_captured && ++count == MOST_KEPT) {
      Prepared* old = *link;
      *link = old->next;
      discard(old);
      return;
    }
  }
}

static Prepared* find(Convolution* convolution, const ConvolutionOperands* operands,
                      const Frame* frame, void* handle, Error* error) {
  const CUdeviceptr* at = operands->addresses;
  const uint64_t bits = at[INPUT] | at[WEIGHTS] | at[RESULT] | 16;
  const int64_t alignment = (int64_t)(bits & -bits);
  for (Prepared* known = convolution->prepared; known; known = known->next) {
    bool is_same = memcmp(known->shapes, operands->shapes, sizeof known->shapes) == 0;
    if (is_same && known->alignment == alignment) return known;
  }
  Prepared* made = calloc(1, sizeof *made);
  if (!made) {
    fail_memory(error);
    return NULL;
  }
  memcpy(made->shapes, operands->shapes, sizeof made->shapes);
  made->alignment = alignment;
  if (!prepare(made, convolution->invoke, frame, handle)) {
    fail(error, "cuDNN has no kernel for this %s (status %d)", convolution->invoke->op_type,
         made->status);
    discard(made);
    return NULL;
  }
  forget_oldest(convolution);
  made->next = convolution->prepared;
  return convolution->prepared = made;
}

// ---- Running ----

// Only a real driver has this function, and only the CUDA provider comes here.
static bool is_capturing(const Frame* frame) {
  int (*ask)(CUstream, int*) =
      (int (*)(CUstream, int*))dlsym(frame->driver->library, "cuStreamIsCapturing");
  int status = 0;
  return !ask || ask(frame->stream, &status) != 0 || status != 0;
}

static bool execute(Prepared* prepared, const ConvolutionOperands* operands, const Frame* frame,
                    void* handle, Error* error) {
  static const int64_t ids[] = {INPUT + 1, WEIGHTS + 1, RESULT + 1};
  const size_t bytes = (size_t)prepared->workspace_bytes, kept = prepared->count;
  CUdeviceptr workspace = 0;
  if (bytes && !frame_allocate(frame, bytes, &workspace, error)) return false;
  prepared->is_captured = prepared->is_captured || is_capturing(frame);
  Descriptor pack = DESCRIBE(prepared, VARIANT_PACK, {PACK_IDS, INT64, CONVOLUTION_OPERANDS, ids},
                             {PACK_ADDRESSES, POINTER, CONVOLUTION_OPERANDS, operands->addresses},
                             {PACK_WORKSPACE, POINTER, 1, &workspace});
  bool ok = pack && succeeds(prepared, cudnn.BackendExecute(handle, prepared->execution, pack));
  destroy_from(prepared, kept);
  if (workspace) ort_ignore(ort.AllocatorFree(frame->allocator, (void*)workspace));
  return ok || fail(error, "cuDNN failed to run a convolution (status %d)", prepared->status);
}

bool convolution_run(Convolution* convolution, const ConvolutionOperands* operands, Frame* frame,
                     Error* error) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  void* handle = resource(frame, ORT_CUDA_CUDNN_HANDLE);  // It is set to the run's stream.
  if (handle) pthread_once(&once, find_functions);
  if (!handle || !cudnn.is_loaded) {
    return fail(error, "a convolution needs cuDNN 9, which the CUDA provider has not loaded");
  }
  pthread_mutex_lock(&convolution->lock);
  Prepared* prepared = find(convolution, operands, frame, handle, error);
  bool ok = prepared && execute(prepared, operands, frame, handle, error);
  pthread_mutex_unlock(&convolution->lock);
  return ok;
}

bool is_convolution(const Invoke* invoke) { return strcmp(invoke->domain, "cudnn") == 0; }

bool convolution_check(const Invoke* invoke, Error* error) {
  bool ok = invoke->inputs.count == 2 && invoke->outputs.count == 1 && rank_of(invoke) > 2 &&
            rank_of(invoke) <= MAX_CONVOLUTION_RANK;
  for (size_t i = 0; ok && i < CONVOLUTION_OPERANDS; ++i) {
    const Operand *result = invoke->outputs.items, *one = i < 2 ? &invoke->inputs.items[i] : result;
    ok = one->place == ON_DEVICE && one->tensor.type == result->tensor.type &&
         one->tensor.shape.count == result->tensor.shape.count &&
         (one->tensor.type == ONNX_FLOAT || one->tensor.type == ONNX_FLOAT16);
  }
  return ok || fail_damaged(error, "a convolution's operands do not belong together");
}

Convolution* convolution_create(const Invoke* invoke) {
  Convolution* convolution = calloc(1, sizeof *convolution);
  if (convolution) {
    convolution->invoke = invoke;
    pthread_mutex_init(&convolution->lock, NULL);
  }
  return convolution;
}

void convolution_destroy(Convolution* convolution) {
  if (!convolution) return;
  for (Prepared *one = convolution->prepared, *next; one; one = next) {
    next = one->next;
    discard(one);
  }
  pthread_mutex_destroy(&convolution->lock);
  free(convolution);
}
