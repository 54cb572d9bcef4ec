/* The slow path of a memory access: finds its buffer, checks it and refills the instruction's Site.
 */
#include "machine.h"
#include "memory.h"

/* An address further than this from every buffer is not described by its neighbour. */
#define NEARBY (16u << 20)

static const char* const SPACE_NAMES[] = {"generic", "global", "shared", "local", "const", "param"};

typedef struct {
  const char* name;
  uint64_t address, size, host;
  bool writable;
} Buffer;

static uint64_t distance(const Buffer* buffer, uint64_t address) {
  if (address < buffer->address) return buffer->address - address;
  return address - buffer->address < buffer->size ? 0
                                                  : address - buffer->address - buffer->size + 1;
}

static Buffer nearest_variable(const Thread* thread, Space space, uint64_t address) {
  const Machine* machine = thread->machine;
  const Program* program = machine->program;
  const uint8_t* storage[] = {[SPACE_SHARED] = machine->shared,
                              [SPACE_LOCAL] = thread->state.local,
                              [SPACE_CONST] = program->constants,
                              [SPACE_PARAM] = machine->block.parameters};
  Buffer nearest = {0};
  for (uint32_t i = 0; i < program->variable_count; i++) {
    const Variable* variable = &program->variables[i];
    if (variable->space != space) continue;
    Buffer buffer = {
        variable->name, variable->address,
        variable->size == DYNAMIC_SIZE ? machine->block.dynamic_smem_size : variable->size,
        (uintptr_t)storage[space] + variable->offset, space < SPACE_CONST};
    if (!nearest.name || distance(&buffer, address) < distance(&nearest, address)) nearest = buffer;
  }
  return nearest;
}

/* `access` is size << 8 | space << 1 | is a write. The size is a power of two, and the alignment.
 * With no `site`, only the first `access >> 16` bytes are touched, as by a short `cp.async`. */
EXPORT void* onnxweave_emulator_resolve(Thread* thread, Site* site, uint64_t given, uint32_t access,
                                        uint32_t line) {
  uint32_t alignment = access >> 8 & 255, size = site ? alignment : access >> 16;
  bool writes = access & 1;
  Space stated = (Space)(access >> 1 & 7), space = stated;
  uint64_t address = given, window = given >> WINDOW_SHIFT;
  /* Constants and parameters are backed by global memory, and NVRTC does read them through it. */
  if (stated == SPACE_GENERIC || (stated == SPACE_GLOBAL && window >= SPACE_CONST)) {
    space = window >= SPACE_SHARED && window <= SPACE_PARAM ? (Space)window : SPACE_GLOBAL;
    if (space != SPACE_GLOBAL) address -= window << WINDOW_SHIFT;
  }

  Region region;
  Buffer buffer = {0};
  if (space != SPACE_GLOBAL)
    buffer = nearest_variable(thread, space, address);
  else if (nearest_region(address, &region))
    buffer = (Buffer){region.name, region.address, region.size, region.address, region.writable};

  const char* verb = writes ? "store" : "load";
  if (!buffer.name || distance(&buffer, address) > NEARBY)
    fail(thread, FAULT_OUT_OF_BOUNDS, line,
         "%s %s of %u bytes at address 0x%jx, which is near no buffer", SPACE_NAMES[space], verb,
         size, (uintmax_t)address);
  uint64_t offset = address - buffer.address;
  FaultKind kind = size > buffer.size || offset > buffer.size - size ? FAULT_OUT_OF_BOUNDS
                   : address & (alignment - 1)                       ? FAULT_MISALIGNED
                   : writes && !buffer.writable                      ? FAULT_READ_ONLY
                                                                     : FAULT_NONE;
  if (kind)
    fail(thread, kind, line, "%s %s of %u bytes at offset %jd of %.200s, which holds %ju bytes",
         SPACE_NAMES[space], verb, size, (intmax_t)offset, buffer.name, (uintmax_t)buffer.size);

  if (space == SPACE_GLOBAL && thread->machine->overlap.footprint) {
    watch_global(thread, address, size, access, line);
    site = NULL; /* so that the next access comes here too */
  }
  /* A Site serves all threads, so it cannot hold a generic pointer to one thread's local memory. */
  if (site && (space != SPACE_LOCAL || stated == SPACE_LOCAL)) {
    uint64_t first = offset & (size - 1);
    uint64_t origin = space == SPACE_LOCAL ? (uintptr_t)thread->state.local : 0;
    *site =
        (Site){given - offset + first, (buffer.size - first) / size, buffer.host + first - origin};
  }
  return (void*)(uintptr_t)(buffer.host + offset);
}
