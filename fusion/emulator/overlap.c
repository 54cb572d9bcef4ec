#include "overlap.h"

#include <string.h>

#include "machine.h"
#include "memory.h"

static _Thread_local struct {
  Machine* unfinished;
  Footprint* last;
  Fault fault; /* of whichever launch fails first */
} queue;

/* Until it ends, or stops for the next launch. */
static void advance(Machine* machine) {
  run_machine(machine);
  if (machine->stopped) {
    queue.unfinished = machine;
    return;
  }
  /* Else the next launch, in waiting for this one, would not wait for the one before. */
  if (machine->overlap.is_early && !machine->overlap.has_waited && !queue.fault.kind)
    refuse(machine->program, &queue.fault, FAULT_GLOBAL_RACE,
           "it may start early, but none of its threads executes griddepcontrol.wait");
  return_machine(machine);
}

static void finish_unfinished(void) {
  Machine* machine = queue.unfinished;
  queue.unfinished = NULL;
  if (machine) advance(machine);
}

static _Noreturn void report(const EarlyAccess* early, const Footprint* other, bool was_store) {
  Region region;
  nearest_region(early->address, &region);
  memcpy(early->thread->machine->block.ctaid, early->block, sizeof early->block);
  fail(early->thread, FAULT_GLOBAL_RACE, early->line,
       "it %s offset %ju of %s %s griddepcontrol.wait, while kernel %s may still %s it",
       early->stores ? "stores to" : "loads", (uintmax_t)(early->address - region.address),
       region.name, early->is_lifted ? "with .nc, which may come before" : "before", other->kernel,
       was_store ? "store to" : "load");
}

static void check(const EarlyAccess* early) {
  const Footprint* other = early->thread->machine->overlap.footprint->earlier;
  for (; other; other = other->holds_back ? NULL : other->earlier) {
    if (has_access(other, early->address, early->size, true)) report(early, other, true);
    if (early->stores && has_access(other, early->address, early->size, false))
      report(early, other, false);
  }
}

/* On a fiber of the early launch. */
static void await_previous(Machine* machine) {
  finish_unfinished();
  if (queue.fault.kind) fiber_leave(&machine->host);
  Overlap* overlap = &machine->overlap;
  for (uint32_t i = 0; i < overlap->unchecked_count; i++) check(&machine->unchecked[i]);
  overlap->unchecked_count = 0;
}

/* A barrier passes one thread's wait on to its block. */
static bool has_waited(const Thread* thread) {
  const Machine* machine = thread->machine;
  const BlockOverlap* block = &machine->overlap.block;
  return block->waited[thread->state.warpid] & thread->lane_bit ||
         (block->first_wait && machine->block.horizon > block->first_wait);
}

void watch_global(Thread* thread, uint64_t address, uint32_t size, uint32_t access, uint32_t line) {
  Machine* machine = thread->machine;
  Overlap* overlap = &machine->overlap;
  bool stores = access & 1, is_ordered = has_waited(thread);
  if (!add_access(overlap->footprint, address, size, stores))
    fail(thread, FAULT_NO_MEMORY, line, "there are too many accesses to watch");
  if (!overlap->footprint->earlier || (is_ordered && !(access & NON_COHERENT))) return;
  EarlyAccess early = {thread, address, size, line, {0}, stores, is_ordered};
  memcpy(early.block, machine->block.ctaid, sizeof early.block);
  if (!queue.unfinished) {
    check(&early);
    return;
  }
  machine->unchecked[overlap->unchecked_count++] = early;
  if (overlap->unchecked_count == MAX_UNCHECKED) await_previous(machine);
}

EXPORT void onnxweave_emulator_wait(Thread* thread) {
  Machine* machine = thread->machine;
  Overlap* overlap = &machine->overlap;
  if (!overlap->is_early) return;
  if (queue.unfinished) onnxweave_emulator_pause(thread); /* the others get as far as they can */
  await_previous(machine);
  overlap->has_waited = true;
  overlap->footprint->holds_back |= !overlap->block.has_signalled;
  overlap->block.waited[thread->state.warpid] |= thread->lane_bit;
  if (!overlap->block.first_wait) overlap->block.first_wait = machine->block.now;
}

EXPORT void onnxweave_emulator_launch_dependents(Thread* thread) {
  Machine* machine = thread->machine;
  Overlap* overlap = &machine->overlap;
  if (!overlap->footprint || overlap->block.has_signalled) return;
  overlap->block.has_signalled = true;
  for (int axis = 0; axis < 3; axis++)
    if (machine->block.ctaid[axis] + 1 < machine->block.nctaid[axis]) return;
  await_previous(machine);
  machine->stopped = thread;
  fiber_switch(&thread->fiber, &machine->host);
}

/* Keeps what the last launch, which may be unfinished, can still race with. */
static void forget_ended(void) {
  Footprint* oldest = queue.last ? queue.last->earlier : NULL;
  while (oldest && !oldest->holds_back) oldest = oldest->earlier;
  if (!oldest) return;
  free_footprints(oldest->earlier);
  oldest->earlier = NULL;
}

/* A fault ends all that is queued, and is reported once. */
static const Fault* outcome(void) {
  static _Thread_local Fault reported;
  if (!queue.fault.kind) return NULL;
  reported = queue.fault;
  finish_unfinished();
  free_footprints(queue.last);
  memset(&queue, 0, sizeof queue);
  return &reported;
}

const Fault* finish_launches(void) {
  finish_unfinished();
  free_footprints(queue.last);
  queue.last = NULL;
  return outcome();
}

const Fault* queue_launch(const Program* program, const Shape* shape, void** arguments,
                          LaunchKind kind) {
  const Fault* earlier = kind == LAUNCH_EARLY ? NULL : finish_launches();
  if (earlier) return earlier;
  forget_ended();
  Footprint* footprint = NULL;
  if (kind != LAUNCH_PLAIN) {
    if (!(footprint = new_footprint(program->name, queue.last))) {
      refuse(program, &queue.fault, FAULT_NO_MEMORY, "the host is out of memory");
      return outcome();
    }
    queue.last = footprint;
  }
  Machine* machine = start_machine(program, shape, arguments, &queue.fault);
  if (machine) {
    machine->overlap = (Overlap){.footprint = footprint, .is_early = kind == LAUNCH_EARLY};
    advance(machine);
  }
  return outcome();
}
