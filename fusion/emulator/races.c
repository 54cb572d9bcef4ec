#include <string.h>

#include "machine.h"

static Stamp advance(Machine* machine) {
  if (machine->block.now >= STAMP_IN_FLIGHT - 2 * STAMP_TICK) forget_accesses(machine);
  return machine->block.now += STAMP_TICK;
}

static void join(Clock* into, const Clock* from) {
  for (int i = 0; i < WARP_SIZE; i++)
    into->known[i] = from->known[i] > into->known[i] ? from->known[i] : into->known[i];
}

void forget_accesses(Machine* machine) {
  memset(machine->shadow, 0, sizeof *machine->shadow);
  machine->block.now = machine->block.horizon = STAMP_TICK;
}

void order_block(Machine* machine) { machine->block.horizon = advance(machine); }

void order_lanes(Warp* warp, uint32_t mask) {
  Machine* machine = warp->lanes->machine;
  if (!machine->block.total_smem_size) return;
  uint32_t index = warp->lanes->state.warpid;
  Stamp now = advance(machine);
  if (mask == warp->live) {
    machine->shadow->warps[index].known[index] = now;
    return;
  }
  Clock all = {0}, *lanes = &machine->shadow->lanes[index * WARP_SIZE];
  FOR_EACH_BIT (lane, mask) join(&all, &lanes[lane]);
  FOR_EACH_BIT (lane, mask) all.known[lane] = now;
  FOR_EACH_BIT (lane, mask) lanes[lane] = all;
}

void release_to(const Thread* thread, Clock* clock) {
  Stamp now = advance(thread->machine);
  join(clock, &thread->machine->shadow->warps[thread->state.warpid]);
  clock->known[thread->state.warpid] = now;
}

void acquire_from(const Thread* thread, const Clock* clock) {
  join(&thread->machine->shadow->warps[thread->state.warpid], clock);
}

Clock* flag_clock(const Machine* machine, const void* host) {
  return &machine->shadow->flags[(uintptr_t)host % FLAG_CLOCKS];
}

static bool is_unordered(const Thread* thread, Stamp earlier, uint32_t access) {
  const Shadow* shadow = thread->machine->shadow;
  uint32_t other = earlier % MAX_THREADS, warp = thread->state.warpid;
  if (earlier < thread->machine->block.horizon) return false;
  if (earlier >= STAMP_IN_FLIGHT) return true;
  if (other == thread->state.index || (earlier & STAMP_STRONG && access & ACCESS_STRONG))
    return false;
  if (earlier < shadow->warps[warp].known[other / WARP_SIZE]) return false;
  return other / WARP_SIZE != warp ||
         earlier >= shadow->lanes[thread->state.index].known[other % WARP_SIZE];
}

static _Noreturn void report(Thread* thread, size_t cell, Stamp earlier, bool was_store,
                             uint32_t access, uint32_t line) {
  const Machine* machine = thread->machine;
  const Program* program = machine->program;
  uint32_t offset = (uint32_t)cell << program->cell_shift;
  const Variable* home = NULL;
  const Variable* end = program->variables + program->variable_count;
  for (const Variable* v = program->variables; v < end; v++)
    if (v->space == SPACE_SHARED && v->offset <= offset && offset - v->offset < v->size) home = v;
  const uint32_t* other = machine->threads[earlier % MAX_THREADS].state.tid;
  const char* verb = access & ACCESS_STORES ? "stores to" : "loads";
  uint32_t store_line = machine->shadow->store_line[cell];
#define REPORT(format, ...)                                                                      \
  fail(thread, FAULT_RACE, line, "it %s offset %u of %.200s, which thread (%u, %u, %u) " format, \
       verb, offset - home->offset, home->name, other[0], other[1], other[2], __VA_ARGS__)
  if (earlier >= STAMP_IN_FLIGHT)
    REPORT("began to copy to at line %u and has not waited for", store_line);
  if (was_store) REPORT("stored to at line %u with no barrier between them", store_line);
  REPORT("%s with no barrier between them", "loaded");
}

static void check_cells(Thread* thread, size_t first, size_t end, uint32_t access, uint32_t line) {
  const BlockState* block = &thread->machine->block;
  Shadow* shadow = thread->machine->shadow;
  Stamp stamp = (access & ACCESS_IN_FLIGHT ? STAMP_IN_FLIGHT : block->now) | thread->state.index |
                (access & ACCESS_STRONG ? STAMP_STRONG : 0);
  for (size_t cell = first; cell < end; cell++) {
    Stamp *loaded = &shadow->first_loaded[cell], *last = &shadow->last_loaded[cell];
    if (!(access & ACCESS_UNCHANGED) && is_unordered(thread, shadow->stored[cell], access))
      report(thread, cell, shadow->stored[cell], true, access, line);
    if (!(access & ACCESS_STORES)) {
      if (*loaded < block->horizon) *loaded = stamp;
      *last = stamp;
      continue;
    }
    if (!(access & ACCESS_UNCHANGED)) {
      if (is_unordered(thread, *loaded, access)) report(thread, cell, *loaded, false, access, line);
      if (is_unordered(thread, *last, access)) report(thread, cell, *last, false, access, line);
      *loaded = *last = 0;
    }
    shadow->stored[cell] = stamp;
    shadow->store_line[cell] = line;
  }
}

/* Any address may come here: a flag in global memory orders shared memory too. */
void onnxweave_emulator_watch(Thread* thread, const uint8_t* host, uint32_t size, uint32_t access,
                              uint32_t line) {
  Machine* machine = thread->machine;
  uint32_t shift = machine->program->cell_shift;
  if (access & ACCESS_ACQUIRES) acquire_from(thread, flag_clock(machine, host));
  if (is_shared(machine, host)) {
    size_t offset = (size_t)(host - machine->shared);
    check_cells(thread, offset >> shift, (offset + size) >> shift, access, line);
  }
  if (access & ACCESS_STRONG && access & ACCESS_STORES)
    release_to(thread, flag_clock(machine, host));
}

/* A load of 16 bytes of shared memory. */
void watch_row_load(Thread* thread, const uint8_t* host) {
  Machine* machine = thread->machine;
  Shadow* shadow = machine->shadow;
  uint32_t shift = machine->program->cell_shift;
  Stamp horizon = machine->block.horizon, stamp = machine->block.now | thread->state.index;
  size_t first = (size_t)(host - machine->shared) >> shift, end = first + (16u >> shift);
  for (size_t cell = first; cell < end; cell++) {
    if (shadow->stored[cell] >= horizon) check_cells(thread, cell, cell + 1, 0, thread->line);
    if (shadow->first_loaded[cell] < horizon) shadow->first_loaded[cell] = stamp;
    shadow->last_loaded[cell] = stamp;
  }
}

/* Loads of `size` bytes at each of `count` pairs of an offset from `host` and a line. */
EXPORT void onnxweave_emulator_watch_loads(Thread* thread, const uint8_t* host, uint32_t size,
                                           const uint32_t (*loads)[2], uint32_t count) {
  for (uint32_t i = 0; i < count; i++)
    onnxweave_emulator_watch(thread, host + loads[i][0], size, 0, loads[i][1]);
}
