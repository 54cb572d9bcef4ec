/* `cp.async`. The bytes move at once, but their cells stay in flight until the thread has waited
 * for the copy's group, and any access to them until then is reported as a race. */
#include <stdlib.h>
#include <string.h>

#include "machine.h"

INLINE Copy* append(Thread* thread, uint32_t line) {
  Copies* copies = &thread->copies;
  if (copies->count == copies->capacity) {
    uint32_t capacity = 2 * copies->capacity + 16;
    Copy* grown = realloc(copies->list, capacity * sizeof *grown);
    if (!grown) fail(thread, FAULT_NO_MEMORY, line, "too many copies are in flight");
    copies->list = grown;
    copies->capacity = capacity;
  }
  thread->machine->copies_in_flight++;
  return &copies->list[copies->count++];
}

/* Stamps the cells as in flight, unless one was touched since the horizon and needs a full check. */
INLINE bool claim(Thread* thread, uint32_t offset, uint32_t size, uint32_t line) {
  Machine* machine = thread->machine;
  Shadow* shadow = machine->shadow;
  uint32_t shift = machine->program->cell_shift;
  uint32_t first = offset >> shift, end = (offset + size) >> shift;
  Stamp horizon = machine->block.horizon, stamp = STAMP_IN_FLIGHT | thread->state.index;
  for (uint32_t cell = first; cell < end; cell++)
    if (shadow->stored[cell] >= horizon || shadow->last_loaded[cell] >= horizon) return false;
  for (uint32_t cell = first; cell < end; cell++) {
    shadow->stored[cell] = stamp;
    shadow->store_line[cell] = line;
  }
  return true;
}

INLINE void copy(Thread* thread, uint8_t* to, const uint8_t* bytes, uint32_t size, uint32_t line) {
  uint32_t offset = (uint32_t)(to - thread->machine->shared);
  if (!claim(thread, offset, size, line)) {
    uint32_t same = memcmp(to, bytes, size) ? 0 : ACCESS_UNCHANGED;
    onnxweave_emulator_watch(thread, to, size, ACCESS_STORES | ACCESS_IN_FLIGHT | same, line);
  }
  memcpy(to, bytes, size);
  *append(thread, line) = (Copy){offset, size, thread->copies.group};
}

/* Copies `given` bytes, at most 16, and fills the rest of `size` with zeros. */
EXPORT void onnxweave_emulator_copy(Thread* thread, uint8_t* to, const uint8_t* from, uint32_t size,
                                    uint32_t given, uint32_t line) {
  static const uint8_t zeros[16];
  uint8_t padded[16];
  if (given > size)
    fail(thread, FAULT_ILLEGAL_OPERAND, line, "a copy of %u bytes cannot read %u", size, given);
  if (!given) {
    from = zeros;
  } else if (given < size) {
    from = memcpy(memset(padded, 0, sizeof padded), from, given);
  }
  /* With its size known, the compiler moves the bytes at once. */
  if (size == 16)
    copy(thread, to, from, 16, line);
  else if (size == 8)
    copy(thread, to, from, 8, line);
  else
    copy(thread, to, from, 4, line);
}

INLINE void land(Thread* thread, Copy landed) {
  Machine* machine = thread->machine;
  Stamp *stored = machine->shadow->stored, stamp = machine->block.now | thread->state.index;
  uint32_t shift = machine->program->cell_shift, end = (landed.offset + landed.size) >> shift;
  for (uint32_t cell = landed.offset >> shift; cell < end; cell++)
    if (stored[cell] >= STAMP_IN_FLIGHT) stored[cell] = stamp;
}

EXPORT void onnxweave_emulator_commit_copies(Thread* thread) { thread->copies.group++; }

/* Lands all but the newest `kept` groups and what is not committed; with -1, everything. */
void onnxweave_emulator_await_copies(Thread* thread, int32_t kept) {
  Copies* copies = &thread->copies;
  uint32_t landed = 0;
  for (; landed < copies->count && (int32_t)(copies->group - copies->list[landed].group) > kept;
       landed++)
    land(thread, copies->list[landed]);
  if (!landed) return;
  copies->count -= landed;
  thread->machine->copies_in_flight -= landed;
  memmove(copies->list, copies->list + landed, copies->count * sizeof *copies->list);
}

void land_all_copies(Machine* machine) {
  for (uint32_t i = 0; machine->copies_in_flight; i++)
    onnxweave_emulator_await_copies(&machine->threads[i], -1);
}
