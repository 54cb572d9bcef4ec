/* What the C side shares with Python and with generated code. onnxweave/emulator/abi.py mirrors it.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

#define WARP_SIZE 32
#define MAX_THREADS 1024
#define BARRIERS 16
#define MAX_SHARED_BYTES (227 << 10)
#define SHADOW_CELLS (MAX_SHARED_BYTES + 80) /* staggered, so that the planes share no cache set */

/* Unwritten memory: NaN in every float type, -1 in every integer type. */
#define POISON 0xFF

/* The generic address of `a` in a space from SPACE_SHARED on is (space << WINDOW_SHIFT) + a,
 * which no host address can equal. Global addresses are host addresses. */
typedef enum {
  SPACE_GENERIC,
  SPACE_GLOBAL,
  SPACE_SHARED,
  SPACE_LOCAL,
  SPACE_CONST,
  SPACE_PARAM
} Space;
#define WINDOW_SHIFT 60

/* The size of an `.extern .shared` array, which the launch gives. */
#define DYNAMIC_SIZE UINT32_MAX

/* A variable outside global memory. Addresses lie far apart; the storage behind them is packed. */
typedef struct {
  const char* name;
  uint32_t space, address, size, offset;
} Variable;

/* Each memory instruction remembers the buffer that it touched last: `count` accesses of its own
 * size fit from `address` on, and lie at `host` (for local memory, an offset into the thread's). */
typedef struct {
  uint64_t address, count, host;
} Site;

/* In an `access`: a load with .nc, which ptxas may move above `griddepcontrol.wait`. */
#define NON_COHERENT 16u

#define EXCHANGE_WORDS 36

typedef struct {
  uint32_t tid[3], laneid, warpid, index, call_depth, stack_used;
  uint8_t* local;
  uint32_t exchange[EXCHANGE_WORDS]; /* a collective's operands, then its results */
} ThreadState;

typedef struct {
  int64_t fuel; /* steps until onnxweave_emulator_tick is due */
  uint8_t* parameters;
  const uint64_t* globals;
  uint64_t shadow; /* plus 4 * (a host address >> cell_shift) is that of its cell's first Stamp */
  uint32_t now, horizon; /* Stamps; the whole block knows of every access before the horizon */
  uint32_t ntid[3], ctaid[3], nctaid[3], dynamic_smem_size, total_smem_size;
} BlockState;

typedef struct {
  const char* name;
  bool (*entry)(ThreadState*, BlockState*, Site*);
  const Variable* variables; /* the kernel's parameters come first, in order */
  const uint8_t* constants;
  const uint64_t* globals;
  uint32_t variable_count, parameter_count, site_count;
  uint32_t parameter_bytes, shared_bytes, local_bytes, stack_bytes;
  uint32_t cell_shift; /* no access to shared memory is smaller than 1 << cell_shift bytes */
  uint32_t max_threads, required_block[3]; /* 0 where the kernel states none */
} Program;

typedef struct {
  uint32_t grid[3], block[3], shared_bytes, shared_limit;
} Shape;

typedef enum {
  FAULT_NONE,
  FAULT_LAUNCH,
  FAULT_NO_MEMORY,
  FAULT_OUT_OF_BOUNDS,
  FAULT_MISALIGNED,
  FAULT_READ_ONLY,
  FAULT_DEADLOCK,
  FAULT_DIVERGENCE,
  FAULT_RUNAWAY,
  FAULT_ILLEGAL_OPERAND,
  FAULT_TRAP,
  FAULT_STACK_OVERFLOW,
  FAULT_RACE,
  FAULT_GLOBAL_RACE,
} FaultKind;

#define MESSAGE_BYTES 1024

typedef struct {
  uint32_t kind, line, block[3], thread[3];
  char message[MESSAGE_BYTES];
} Fault;

/* One thread's access. `access` is size << 8 | space << 1 | is a write. */
typedef struct {
  uint64_t address, thread; /* MAX_THREADS threads are counted for each block */
  uint32_t access, site, iteration, line;
} Record;

typedef struct {
  Record* records;
  uint64_t count, capacity, max_blocks;
} Trace;

/* Runs the whole grid on the calling thread. Returns fault->kind. */
EXPORT uint32_t onnxweave_emulator_launch(const Program* program, const Shape* shape,
                                          void** arguments, Fault* fault);
