#include "plan.h"

#include <stdlib.h>
#include <string.h>

typedef struct Allocation {
  struct Allocation* next;
  max_align_t data[];
} Allocation;

// After the first fault every read gives 0 and every list is empty, so the fault needs checking
// only once, at the end.
typedef struct {
  Plan* plan;
  int version;
  size_t buffer_count;  // Of the branch that is being read.
  const int64_t *next, *end;
  LIST(const char*) strings;
  const char* fault;
  bool out_of_memory;
} Reader;

// By ONNX's element type; 0 for those without a fixed size.
static const uint8_t ELEMENT_BITS[] = {0,  32,  8,  8, 16, 16, 32, 64, 0, 8, 16, 64, 32, 64,
                                       64, 128, 16, 8, 8,  8,  8,  4,  4, 4, 8,  2,  2};

enum { MAX_COUNTERS = 1 << 20 };

static const char PAST_END[] = "its plan goes on past its end";
static const char WRONG_COUNT[] = "its plan has a wrong count";
static const char WRONG_OPERAND[] = "its plan has a wrong operand";

static void expect(Reader* reader, bool holds, const char* fault) {
  if (!holds && !reader->fault) reader->fault = fault;
}

static void* allocate(Reader* reader, size_t* count, size_t item_size) {
  Allocation* allocation = calloc(1, sizeof *allocation + *count * item_size);
  if (!allocation) {
    reader->out_of_memory = true;
    expect(reader, false, "");
    *count = 0;
    return NULL;
  }
  allocation->next = reader->plan->allocations;
  reader->plan->allocations = allocation;
  return allocation->data;
}

static int64_t read_word(Reader* reader) {
  expect(reader, reader->next < reader->end, "its plan ends early");
  return reader->fault ? 0 : *reader->next++;
}

static uint32_t read_below(Reader* reader, size_t limit, const char* fault) {
  int64_t word = read_word(reader);
  expect(reader, word >= 0 && word <= INT32_MAX && (size_t)word < limit, fault);
  return reader->fault ? 0 : (uint32_t)word;
}

// Whatever is counted takes at least a word each, which bounds the memory that a plan can ask for.
static size_t read_count(Reader* reader) {
  return read_below(reader, (size_t)(reader->end - reader->next), WRONG_COUNT);
}

#define READ_LIST(reader, list, read_item)                                         \
  do {                                                                             \
    (list).count = read_count(reader);                                             \
    (list).items = allocate(reader, &(list).count, sizeof *(list).items);          \
    for (size_t i = 0; i < (list).count; ++i) (list).items[i] = read_item(reader); \
  } while (0)

static Value read_value(Reader* reader) {
  return read_below(reader, reader->plan->value_count, "its plan uses an undefined value");
}

static const char* read_string(Reader* reader) {
  uint32_t index = read_below(reader, reader->strings.count, "its plan uses an undefined string");
  return reader->fault ? "" : reader->strings.items[index];
}

static Instruction read_instruction(Reader* reader) {
  Instruction instruction;
  instruction.operation = read_below(reader, OPERATION_COUNT, "its plan has an unknown operation");
  bool constant = instruction.operation == OP_CONSTANT;
  instruction.a = constant ? read_word(reader) : read_value(reader);
  instruction.b = constant ? read_word(reader) : read_value(reader);
  ++reader->plan->value_count;
  return instruction;
}

static size_t larger(size_t a, size_t b) { return a > b ? a : b; }

static int read_type(Reader* reader) {
  const char* fault = "its plan has an unknown element type";
  uint32_t type = read_below(reader, sizeof ELEMENT_BITS, fault);
  expect(reader, ELEMENT_BITS[type] > 0, fault);
  return (int)type;
}

static Tensor read_tensor(Reader* reader) {
  Tensor tensor = {.type = read_type(reader)};
  tensor.element_bits = ELEMENT_BITS[tensor.type];
  READ_LIST(reader, tensor.shape, read_value);
  reader->plan->highest_rank = larger(reader->plan->highest_rank, tensor.shape.count);
  return tensor;
}

static Check read_check(Reader* reader) {
  Check check = {.condition = read_value(reader)};
  check.message = read_string(reader);
  return check;
}

// ---- Kernels ----

static Argument read_argument(Reader* reader) {
  const char* fault = "its plan has a wrong kernel argument";
  ArgumentKind kind = read_below(reader, ARGUMENT_KIND_COUNT, fault);
  if (kind == SCALAR32 || kind == SCALAR64) return (Argument){kind, read_value(reader)};
  size_t count = kind == BUFFER ? reader->buffer_count : reader->plan->counter_count;
  return (Argument){kind, read_below(reader, count, fault)};
}

static const Preemptible* read_preemptible(Reader* reader) {
  Plan* plan = reader->plan;
  Preemptible* form = allocate(reader, &(size_t){1}, sizeof *form);
  if (!form) return NULL;
  form->entry = read_string(reader);
  form->number = plan->launch_count++;
  form->rounds = read_value(reader);
  form->finishing_blocks = read_value(reader);
  READ_LIST(reader, form->arguments, read_argument);
  plan->most_arguments = larger(plan->most_arguments, form->arguments.count + 2);
  plan->has_preemptibles = true;
  return form;
}

static Launch read_launch(Reader* reader) {
  enum { NEEDS_TF32 = 1, STARTS_EARLY = 2, ALL_FLAGS = 3 };
  Plan* plan = reader->plan;
  Launch launch = {.entry = read_string(reader), .number = plan->launch_count++};
  launch.condition = read_value(reader);
  launch.alignment = (uint64_t)read_word(reader);
  expect(reader, __builtin_popcountll(launch.alignment) == 1, "its plan has a wrong alignment");
  for (int axis = 0; axis < 3; ++axis) launch.grid[axis] = read_value(reader);
  for (int axis = 0; axis < 3; ++axis) launch.block[axis] = read_value(reader);
  launch.shared_bytes = read_value(reader);
  READ_LIST(reader, launch.arguments, read_argument);
  plan->most_arguments = larger(plan->most_arguments, launch.arguments.count);
  if (reader->version == 1) return launch;

  launch.capability = (int)read_below(reader, INT32_MAX, "its plan has a wrong target");
  uint32_t flags = read_below(reader, ALL_FLAGS + 1, "its plan has an unknown flag");
  plan->needs_tf32 |= launch.needs_tf32 = flags & NEEDS_TF32;
  launch.starts_early = flags & STARTS_EARLY;
  if (read_below(reader, 2, WRONG_COUNT)) launch.preemptible = read_preemptible(reader);
  return launch;
}

// ---- Operators ----

static Constraint read_constraint(Reader* reader) {
  Constraint constraint = {.name = read_string(reader)};
  constraint.type = read_type(reader);
  return constraint;
}

static uint32_t read_float_bits(Reader* reader) { return (uint32_t)read_word(reader); }

static Attribute read_attribute(Reader* reader) {
  const char* fault = "its plan has a wrong attribute";
  Attribute attribute = {.name = read_string(reader)};
  attribute.kind = read_below(reader, STRING + 1, fault);
  if (attribute.kind == STRING) {
    attribute.count = strlen(attribute.data = read_string(reader));
  } else if (attribute.kind == FLOAT || attribute.kind == FLOATS) {
    LIST(uint32_t) floats;
    READ_LIST(reader, floats, read_float_bits);
    attribute.data = floats.items;
    attribute.count = floats.count;
  } else {
    LIST(int64_t) integers;
    READ_LIST(reader, integers, read_word);
    attribute.data = integers.items;
    attribute.count = integers.count;
  }
  bool is_single = attribute.kind == INT || attribute.kind == FLOAT;
  expect(reader, attribute.kind >= INT && (!is_single || attribute.count == 1), fault);
  return attribute;
}

static Operand read_input(Reader* reader) {
  Operand operand = {.place = read_below(reader, PLACE_COUNT, WRONG_OPERAND)};
  if (operand.place == OMITTED) return operand;
  operand.tensor = read_tensor(reader);
  if (operand.place == ON_DEVICE) {
    operand.buffer = read_below(reader, reader->buffer_count, WRONG_OPERAND);
  } else {
    int type = operand.tensor.type;
    expect(reader, type == ONNX_INT32 || type == ONNX_INT64, WRONG_OPERAND);
    READ_LIST(reader, operand.values, read_value);
  }
  return operand;
}

static Operand read_output(Reader* reader) {
  Operand operand = read_input(reader);
  bool is_writable = operand.place == ON_DEVICE && operand.buffer >= reader->plan->inputs.count;
  expect(reader, is_writable, WRONG_OPERAND);
  return operand;
}

static const Invoke* read_invoke(Reader* reader) {
  Invoke* invoke = allocate(reader, &(size_t){1}, sizeof *invoke);
  if (!invoke) return NULL;
  invoke->op_type = read_string(reader);
  invoke->domain = read_string(reader);
  invoke->version = (int)read_below(reader, INT32_MAX, "its plan has a wrong opset");
  invoke->number = reader->plan->invoke_count++;
  READ_LIST(reader, invoke->constraints, read_constraint);
  READ_LIST(reader, invoke->attributes, read_attribute);
  READ_LIST(reader, invoke->inputs, read_input);
  READ_LIST(reader, invoke->outputs, read_output);
  size_t longest = larger(invoke->constraints.count, invoke->attributes.count);
  longest = larger(longest, invoke->inputs.count + invoke->outputs.count);
  expect(reader, longest <= MAX_OPERANDS, WRONG_COUNT);
  return invoke;
}

// ---- The whole ----

static Step read_step(Reader* reader) {
  Step step = {0};
  if (reader->version > 1 && read_below(reader, 2, "its plan has an unknown kind of step")) {
    step.invoke = read_invoke(reader);
  } else {
    READ_LIST(reader, step.variants, read_launch);
  }
  return step;
}

static Branch read_branch(Reader* reader) {
  Plan* plan = reader->plan;
  Branch branch = {.condition = reader->version > 1 ? read_value(reader) : ALWAYS};
  READ_LIST(reader, branch.scratch_bytes, read_value);
  reader->buffer_count = first_scratch(plan) + branch.scratch_bytes.count;
  READ_LIST(reader, branch.steps, read_step);
  plan->most_buffers = larger(plan->most_buffers, reader->buffer_count);
  plan->most_steps = larger(plan->most_steps, branch.steps.count);
  return branch;
}

// Format 1 has one branch. Its preemptible forms follow the steps, in a list that may be left out.
static void read_only_branch(Reader* reader) {
  const char* fault = "its plan names a launch that it does not have";
  Plan* plan = reader->plan;
  plan->branches.count = 1;
  Branch* branch = plan->branches.items = allocate(reader, &plan->branches.count, sizeof *branch);
  if (!branch) return;
  *branch = read_branch(reader);
  if (reader->next == reader->end) return;
  size_t count = read_below(reader, (size_t)(reader->end - reader->next), PAST_END);
  expect(reader, count > 0, PAST_END);
  while (count--) {
    Step* step = branch->steps.items + read_below(reader, branch->steps.count, fault);
    size_t variant = reader->fault ? 0 : read_below(reader, step->variants.count, fault);
    if (reader->fault) return;
    step->variants.items[variant].preemptible = read_preemptible(reader);
  }
}

static void split_strings(Reader* reader, const char* strings) {
  size_t size = strlen(strings) + 1, lines = 0;
  char* text = allocate(reader, &size, 1);
  if (!text) return;
  memcpy(text, strings, size);
  for (size_t i = 0; i < size; ++i) lines += text[i] == '\n';
  reader->strings.items = allocate(reader, &lines, sizeof *reader->strings.items);
  for (; reader->strings.count < lines; ++reader->strings.count) {
    reader->strings.items[reader->strings.count] = text;
    text = strchr(text, '\n');
    *text++ = '\0';
  }
}

static void read_plan(Reader* reader) {
  Plan* plan = reader->plan;
  plan->value_count = plan->size_count = read_count(reader);
  READ_LIST(reader, plan->instructions, read_instruction);
  READ_LIST(reader, plan->dims, read_value);
  READ_LIST(reader, plan->inputs, read_tensor);
  READ_LIST(reader, plan->checks, read_check);
  READ_LIST(reader, plan->outputs, read_tensor);
  plan->most_buffers = first_scratch(plan);
  if (reader->version == 1) {
    read_only_branch(reader);
  } else {
    plan->counter_count = read_below(reader, MAX_COUNTERS + 1, WRONG_COUNT);
    READ_LIST(reader, plan->branches, read_branch);
    size_t notes = read_count(reader);  // They serve only for estimates.
    reader->next += notes;
  }
  expect(reader, reader->next == reader->end, PAST_END);

  size_t sizes = plan->dims.count;
  for (size_t i = 0; i < plan->inputs.count; ++i) sizes += plan->inputs.items[i].shape.count;
  expect(reader, sizes == plan->size_count, WRONG_COUNT);
}

bool plan_decode(Plan* plan, int version, const int64_t* words, size_t word_count,
                 const char* strings, Error* error) {
  *plan = (Plan){0};
  Reader reader = {.plan = plan, .version = version, .next = words, .end = words + word_count};
  split_strings(&reader, strings);
  read_plan(&reader);
  if (reader.out_of_memory) return fail_memory(error);
  return !reader.fault || fail_damaged(error, reader.fault);
}

void plan_free(Plan* plan) {
  while (plan->allocations) {
    Allocation* allocation = plan->allocations;
    plan->allocations = allocation->next;
    free(allocation);
  }
}
