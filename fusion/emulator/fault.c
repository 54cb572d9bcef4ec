/* Why a launch is refused, or stops. */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "machine.h"

#define XYZ(v) (v)[0], (v)[1], (v)[2]

static const char* const KIND_NAMES[] = {
    [FAULT_NO_MEMORY] = "no memory left",
    [FAULT_OUT_OF_BOUNDS] = "out-of-bounds access",
    [FAULT_MISALIGNED] = "misaligned access",
    [FAULT_READ_ONLY] = "write to read-only memory",
    [FAULT_DEADLOCK] = "deadlock",
    [FAULT_DIVERGENCE] = "divergent aligned instruction",
    [FAULT_RUNAWAY] = "runaway loop",
    [FAULT_ILLEGAL_OPERAND] = "illegal operand",
    [FAULT_TRAP] = "trap",
    [FAULT_STACK_OVERFLOW] = "stack overflow",
    [FAULT_RACE] = "race on shared memory",
    [FAULT_GLOBAL_RACE] = "race on global memory",
};

static void append(Fault* fault, const char* format, va_list details) {
  size_t used = strlen(fault->message);
  vsnprintf(fault->message + used, sizeof fault->message - used, format, details);
}

void fail(Thread* thread, FaultKind kind, uint32_t line, const char* format, ...) {
  Machine* machine = thread->machine;
  Fault* fault = machine->fault;
  *fault = (Fault){kind, line, {XYZ(machine->block.ctaid)}, {XYZ(thread->state.tid)}, ""};
  snprintf(fault->message, sizeof fault->message,
           "%s in kernel %.200s at PTX line %u, block (%u, %u, %u), thread (%u, %u, %u): ",
           KIND_NAMES[kind], machine->program->name, line, XYZ(fault->block), XYZ(fault->thread));
  va_list details;
  va_start(details, format);
  append(fault, format, details);
  va_end(details);
  fiber_leave(&machine->host);
}

uint32_t refuse(const Program* program, Fault* fault, FaultKind kind, const char* format, ...) {
  *fault = (Fault){.kind = kind};
  snprintf(fault->message, sizeof fault->message, "cannot launch kernel %.200s: ", program->name);
  va_list details;
  va_start(details, format);
  append(fault, format, details);
  va_end(details);
  return kind;
}

static bool within(const uint32_t extents[3], uint32_t x, uint32_t y, uint32_t z) {
  return extents[0] - 1 < x && extents[1] - 1 < y && extents[2] - 1 < z;
}

uint32_t check_shape(const Program* program, const Shape* shape, Fault* fault) {
  uint32_t threads = shape->block[0] * shape->block[1] * shape->block[2];
  uint64_t shared = (uint64_t)program->shared_bytes + shape->shared_bytes;
  if (!within(shape->grid, INT32_MAX, 65535, 65535))
    return refuse(program, fault, FAULT_LAUNCH, "no GPU takes the grid (%u, %u, %u)",
                  XYZ(shape->grid));
  if (!within(shape->block, 1024, 1024, 64) || threads > MAX_THREADS)
    return refuse(program, fault, FAULT_LAUNCH, "no GPU takes the block (%u, %u, %u)",
                  XYZ(shape->block));
  if (program->max_threads && threads > program->max_threads)
    return refuse(program, fault, FAULT_LAUNCH, "its .maxntid allows %u threads in a block, not %u",
                  program->max_threads, threads);
  if (program->required_block[0] &&
      memcmp(program->required_block, shape->block, sizeof shape->block))
    return refuse(program, fault, FAULT_LAUNCH,
                  "its .reqntid demands the block (%u, %u, %u), not (%u, %u, %u)",
                  XYZ(program->required_block), XYZ(shape->block));
  if (shared > shape->shared_limit)
    return refuse(program, fault, FAULT_LAUNCH,
                  "it asks for %ju bytes of shared memory, and the limit is %u", (uintmax_t)shared,
                  shape->shared_limit);
  return FAULT_NONE;
}

EXPORT _Noreturn void onnxweave_emulator_trap(Thread* thread, uint32_t line) {
  fail(thread, FAULT_TRAP, line, "the kernel stopped itself");
}

EXPORT _Noreturn void onnxweave_emulator_stray(Thread* thread, uint64_t target, uint32_t line) {
  fail(thread, FAULT_ILLEGAL_OPERAND, line, "0x%jx is none of the places that it may go to",
       (uintmax_t)target);
}

EXPORT _Noreturn void onnxweave_emulator_overflow(Thread* thread, uint32_t line) {
  fail(thread, FAULT_STACK_OVERFLOW, line, "calls are nested %u deep, and hold %u bytes of stack",
       thread->state.call_depth, thread->state.stack_used);
}
