// A launch plan, decoded and validated. docs/reference/format.md gives the stored form, which
// onnxweave/runtime/encode.py writes.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "error.h"
#include "onnx_types.h"

enum { FORMAT_VERSION = 2 };
enum { MAX_OPERANDS = 32 };  // Of an operator: its inputs and outputs together.

// The number of a value: first the sizes that arrive, then the result of each instruction.
typedef uint32_t Value;
#define ALWAYS UINT32_MAX  // In place of a branch's condition.

#define LIST(Item) \
  struct {         \
    Item* items;   \
    size_t count;  \
  }

typedef LIST(Value) ValueList;

typedef enum {
  OP_CONSTANT,  // The low and the high 64 bits. Every other operation takes two earlier values.
  OP_ADD,
  OP_MULTIPLY,
  OP_DIV,
  OP_MOD,
  OP_MIN,
  OP_MAX,
  OP_EQUAL,
  OP_LESS,
  OP_BROADCAST,
  OP_CEIL_LOG2,
  OP_RECIPROCAL32,
  OP_RECIPROCAL64,
  OPERATION_COUNT,
} Operation;

typedef struct {
  Operation operation;
  int64_t a, b;
} Instruction;

typedef struct {
  int type;
  unsigned element_bits;
  ValueList shape;
} Tensor;

typedef LIST(Tensor) TensorList;

typedef struct {
  Value condition;
  const char* message;
} Check;

typedef enum { BUFFER, SCALAR32, SCALAR64, COUNTER, ARGUMENT_KIND_COUNT } ArgumentKind;

// Buffers are numbered in one sequence: inputs, outputs, the branch's scratch.
typedef struct {
  ArgumentKind kind;
  uint32_t index;  // Of a buffer, a value or a counter.
} Argument;

typedef LIST(Argument) ArgumentList;

// A launch's preemptible form. Its kernel takes `arguments`, then the state and the flag.
typedef struct {
  const char* entry;
  size_t number;
  Value rounds, finishing_blocks;
  ArgumentList arguments;
} Preemptible;

typedef struct {
  const char* entry;
  size_t number;  // Among all the kernels of the plan.
  Value condition;
  uint64_t alignment;
  Value grid[3], block[3], shared_bytes;
  ArgumentList arguments;
  int capability;
  bool needs_tf32, starts_early;
  const Preemptible* preemptible;  // Or NULL.
} Launch;

typedef enum { OMITTED, ON_DEVICE, ON_HOST, PLACE_COUNT } Place;

typedef struct {
  Place place;
  Tensor tensor;
  uint32_t buffer;   // On the device.
  ValueList values;  // On the host.
} Operand;

typedef struct {
  const char* name;
  int type;
} Constraint;

// As in ORT's OrtOpAttrType.
typedef enum { INT = 1, INTS, FLOAT, FLOATS, STRING } AttributeKind;

// As CreateOpAttr takes it.
typedef struct {
  const char* name;
  AttributeKind kind;
  const void* data;
  size_t count;
} Attribute;

// One of ORT's own operators.
typedef struct {
  const char *op_type, *domain;
  int version;
  size_t number;  // Among all the operators of the plan.
  LIST(Constraint) constraints;
  LIST(Attribute) attributes;
  LIST(Operand) inputs, outputs;
} Invoke;

// An operator, or else a kernel.
typedef struct {
  const Invoke* invoke;
  LIST(Launch) variants;
} Step;

typedef struct {
  Value condition;
  ValueList scratch_bytes;
  LIST(Step) steps;
} Branch;

typedef struct {
  size_t size_count;
  LIST(Instruction) instructions;
  ValueList dims;
  TensorList inputs;
  LIST(Check) checks;
  TensorList outputs;
  size_t counter_count;
  LIST(Branch) branches;

  size_t value_count, launch_count, invoke_count;
  size_t most_buffers, most_steps, most_arguments, highest_rank;
  bool has_preemptibles, needs_tf32;  // Whether any launch does.
  struct Allocation* allocations;
} Plan;

static inline size_t first_scratch(const Plan* plan) {
  return plan->inputs.count + plan->outputs.count;
}

// `strings` holds lines, each ended by a newline. Call plan_free even after a failure.
bool plan_decode(Plan* plan, int version, const int64_t* words, size_t word_count,
                 const char* strings, Error* error);
void plan_free(Plan* plan);
