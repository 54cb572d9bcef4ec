/* Modules, functions and launches.
 *
 * Only a function's first launch calls Python, with no lock of ours held. Loading and unloading
 * never do: callers do those under their own locks, which a thread that holds the GIL may be
 * waiting for, and after the interpreter has gone. So errors in the PTX surface at the launch. */
#include <ctype.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "driver.h"
#include "overlap.h"

#define MAX_DYNAMIC_SHARED_SIZE_BYTES 8
#define PREFERRED_SHARED_MEMORY_CARVEOUT 9
#define PROGRAMMATIC_STREAM_SERIALIZATION 6

typedef struct {
  int id;
  union {
    int value;
    uint64_t room[8];
  };
} LaunchAttribute;

typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
} LaunchConfig;

/* Sets *program, which lives as long as the module, or else writes `message`. */
typedef void Compiler(uint64_t module, const char* ptx, const char* entry, const Program** program,
                      char* message);

typedef struct Module Module;

typedef struct Function {
  struct Function* next;
  Module* module;
  _Atomic(const Program*) program;
  atomic_int max_dynamic_shared; /* -1 until set */
  char name[];
} Function;

struct Module {
  Module* next;
  Function* functions;
  uint64_t id;
  bool may_overlap;
  char ptx[];
};

static _Atomic(Compiler*) compiler;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Module* modules;
static uint64_t last_id;

static const CUresult FAULT_RESULTS[] = {
    [FAULT_LAUNCH] = CUDA_ERROR_INVALID_VALUE,
    [FAULT_NO_MEMORY] = CUDA_ERROR_OUT_OF_MEMORY,
    [FAULT_OUT_OF_BOUNDS] = CUDA_ERROR_ILLEGAL_ADDRESS,
    [FAULT_MISALIGNED] = CUDA_ERROR_MISALIGNED_ADDRESS,
    [FAULT_READ_ONLY] = CUDA_ERROR_ILLEGAL_ADDRESS,
    [FAULT_DEADLOCK] = CUDA_ERROR_LAUNCH_TIMEOUT,
    [FAULT_DIVERGENCE] = CUDA_ERROR_ILLEGAL_INSTRUCTION,
    [FAULT_RUNAWAY] = CUDA_ERROR_LAUNCH_TIMEOUT,
    [FAULT_ILLEGAL_OPERAND] = CUDA_ERROR_ILLEGAL_INSTRUCTION,
    [FAULT_TRAP] = CUDA_ERROR_LAUNCH_FAILED,
    [FAULT_STACK_OVERFLOW] = CUDA_ERROR_LAUNCH_FAILED,
    [FAULT_RACE] = CUDA_ERROR_LAUNCH_FAILED,
    [FAULT_GLOBAL_RACE] = CUDA_ERROR_LAUNCH_FAILED,
};

static CUresult result_of(const Fault* fault) {
  return fault ? explain(FAULT_RESULTS[fault->kind], "%s", fault->message) : CUDA_SUCCESS;
}

CUresult finish_work(void) { return result_of(finish_launches()); }

EXPORT void onnxweave_emulator_connect(Compiler* function) { compiler = function; }

EXPORT bool onnxweave_emulator_is_loaded(uint64_t id) {
  pthread_mutex_lock(&lock);
  Module* module = modules;
  while (module && module->id != id) module = module->next;
  pthread_mutex_unlock(&lock);
  return module != NULL;
}

static Module** link_to(const Module* module) {
  Module** link = &modules;
  while (*link && *link != module) link = &(*link)->next;
  return link;
}

static bool declares_entry(const char* ptx, const char* name) {
  size_t length = strlen(name);
  while ((ptx = strstr(ptx, ".entry"))) {
    ptx += strlen(".entry");
    ptx += strspn(ptx, " \t\r\n");
    if (!strncmp(ptx, name, length) && !isalnum((unsigned char)ptx[length]) &&
        !strchr("_$", ptx[length]))
      return true;
  }
  return false;
}

EXPORT CUresult cuModuleLoadData(Module** loaded, const char* image) {
  REQUIRE_CONTEXT();
  REQUIRE_POINTER(loaded);
  REQUIRE_POINTER(image);
  REQUIRE(strncmp(image, "\177ELF", 4) && strncmp(image, "\x50\xED\x55\xBA", 4),
          CUDA_ERROR_NO_BINARY_FOR_GPU, "the emulator runs PTX, not cubins or fat binaries");
  REQUIRE(strstr(image, ".version"), CUDA_ERROR_INVALID_IMAGE,
          "the image is neither PTX nor a cubin");
  Module* module = calloc(1, sizeof *module + strlen(image) + 1);
  REQUIRE(module, CUDA_ERROR_OUT_OF_MEMORY, "no memory for the module");
  strcpy(module->ptx, image);
  module->may_overlap = strstr(image, "griddepcontrol") != NULL;
  pthread_mutex_lock(&lock);
  module->id = ++last_id;
  module->next = modules;
  *loaded = modules = module;
  pthread_mutex_unlock(&lock);
  return CUDA_SUCCESS;
}

EXPORT CUresult cuModuleUnload(Module* module) {
  CUresult finished = finish_work();
  pthread_mutex_lock(&lock);
  Module** link = link_to(module);
  bool known = *link != NULL;
  if (known) *link = module->next;
  pthread_mutex_unlock(&lock);
  REQUIRE(known, CUDA_ERROR_INVALID_HANDLE, "cuModuleUnload: the module is not loaded");
  for (Function *function = module->functions, *next; function; function = next) {
    next = function->next;
    free(function);
  }
  free(module);
  return finished;
}

static CUresult find_function(Function** found, Module* module, const char* name) {
  REQUIRE(*link_to(module), CUDA_ERROR_INVALID_HANDLE,
          "cuModuleGetFunction: the module is not loaded");
  Function* function = module->functions;
  while (function && strcmp(function->name, name)) function = function->next;
  if (!function) {
    REQUIRE(declares_entry(module->ptx, name), CUDA_ERROR_NOT_FOUND,
            "the module has no entry named %s", name);
    function = calloc(1, sizeof *function + strlen(name) + 1);
    REQUIRE(function, CUDA_ERROR_OUT_OF_MEMORY, "no memory for the function");
    strcpy(function->name, name);
    function->module = module;
    function->max_dynamic_shared = -1;
    function->next = module->functions;
    module->functions = function;
  }
  *found = function;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuModuleGetFunction(Function** function, Module* module, const char* name) {
  REQUIRE_POINTER(function);
  REQUIRE_POINTER(name);
  pthread_mutex_lock(&lock);
  CUresult result = find_function(function, module, name);
  pthread_mutex_unlock(&lock);
  return result;
}

EXPORT CUresult cuFuncSetAttribute(Function* function, int attribute, int value) {
  REQUIRE(function, CUDA_ERROR_INVALID_HANDLE, "cuFuncSetAttribute: the function is null");
  if (attribute == PREFERRED_SHARED_MEMORY_CARVEOUT) return CUDA_SUCCESS; /* a hint about speed */
  REQUIRE(attribute == MAX_DYNAMIC_SHARED_SIZE_BYTES, CUDA_ERROR_INVALID_VALUE,
          "the emulator has no function attribute %d", attribute);
  REQUIRE(value >= 0 && value <= MAX_SHARED_LIMIT, CUDA_ERROR_INVALID_VALUE,
          "a block cannot have %d bytes of shared memory", value);
  function->max_dynamic_shared = value;
  return CUDA_SUCCESS;
}

/* Blocks run one at a time. */
EXPORT CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Function* function,
                                                            int threads, size_t shared_bytes) {
  REQUIRE_POINTER(blocks);
  REQUIRE(function, CUDA_ERROR_INVALID_HANDLE, "%s: the function is null", __func__);
  *blocks = threads <= MAX_THREADS && shared_bytes <= MAX_SHARED_LIMIT;
  return CUDA_SUCCESS;
}

static CUresult compile(Function* function) {
  Compiler* connected = compiler;
  REQUIRE(connected, CUDA_ERROR_NOT_INITIALIZED,
          "the emulator has no compiler: load it with onnxweave.emulator.driver_library()");
  const Program* program = NULL;
  char message[MESSAGE_BYTES] = "the emulator's compiler was interrupted";
  connected(function->module->id, function->module->ptx, function->name, &program, message);
  REQUIRE(program, CUDA_ERROR_INVALID_PTX, "%s", message);
  function->program = program;
  return CUDA_SUCCESS;
}

static uint32_t shared_limit(const Function* function, const Program* program) {
  int dynamic = function->max_dynamic_shared;
  if (dynamic < 0) return DEFAULT_SHARED_LIMIT;
  uint32_t total = program->shared_bytes + (uint32_t)dynamic;
  return total < MAX_SHARED_LIMIT ? total : MAX_SHARED_LIMIT;
}

EXPORT CUresult cuLaunchKernelEx(const LaunchConfig* config, Function* function, void** arguments,
                                 void** extra) {
  REQUIRE_CONTEXT();
  REQUIRE_POINTER(config);
  REQUIRE(function, CUDA_ERROR_INVALID_HANDLE, "cuLaunchKernel: the function is null");
  REQUIRE(!extra, CUDA_ERROR_NOT_SUPPORTED,
          "the emulator takes arguments in kernelParams, not in extra");
  LaunchKind kind = function->module->may_overlap ? LAUNCH_WATCHED : LAUNCH_PLAIN;
  for (unsigned i = 0; i < config->attribute_count; i++) {
    const LaunchAttribute* attribute = &config->attributes[i];
    REQUIRE(attribute->id == PROGRAMMATIC_STREAM_SERIALIZATION, CUDA_ERROR_NOT_SUPPORTED,
            "the emulator has no launch attribute %d", attribute->id);
    if (attribute->value) kind = LAUNCH_EARLY;
  }
  CUresult compiled = function->program ? CUDA_SUCCESS : compile(function);
  if (compiled) return compiled;
  const Program* program = function->program;
  for (uint32_t i = 0; i < program->parameter_count; i++)
    REQUIRE(arguments && arguments[i], CUDA_ERROR_INVALID_VALUE, "argument %u of %s is missing", i,
            program->name);

  Shape shape = {.shared_bytes = config->shared_bytes,
                 .shared_limit = shared_limit(function, program)};
  memcpy(shape.grid, config->grid, sizeof shape.grid);
  memcpy(shape.block, config->block, sizeof shape.block);
  return result_of(queue_launch(program, &shape, arguments, kind));
}

EXPORT CUresult cuLaunchKernel(Function* function, unsigned grid_x, unsigned grid_y,
                               unsigned grid_z, unsigned block_x, unsigned block_y,
                               unsigned block_z, unsigned shared_bytes, void* stream,
                               void** arguments, void** extra) {
  LaunchConfig config = {
      {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, stream, NULL, 0};
  return cuLaunchKernelEx(&config, function, arguments, extra);
}
