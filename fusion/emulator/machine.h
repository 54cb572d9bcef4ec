/* The state of one launch. Blocks run one after another; a block's threads take turns. */
#pragma once

#include "abi.h"
#include "fiber.h"
#include "footprint.h"
#include "shadow.h"

#define FOR_EACH_BIT(bit, mask)           \
  for (uint32_t rest_##bit = (mask), bit; \
       rest_##bit && (bit = (uint32_t)__builtin_ctz(rest_##bit), 1); rest_##bit &= rest_##bit - 1)

#define INLINE static inline __attribute__((always_inline))

typedef struct Machine Machine;
typedef struct Warp Warp;

typedef struct {
  uint32_t offset, size, group;
} Copy;

/* A thread's `cp.async` copies in flight, the oldest first. `group` is not yet committed. */
typedef struct {
  Copy* list;
  uint32_t count, capacity, group;
} Copies;

typedef struct {
  _Alignas(64) ThreadState state; /* first, so that generated code's pointer is a Thread's too */
  Copies copies;
  Machine* machine; /* from here on, the one cache line that a switch needs */
  Warp* warp;
  uint32_t lane_bit, line; /* where it last waited */
  Fiber fiber;
} Thread;

/* The order is that of Collective in abi.py. */
typedef enum {
  BARRIER_SYNC,
  BARRIER_ARRIVE,
  BARRIER_REDUCE,
  WARP_SYNC,
  ACTIVE_MASK,
  BALLOT,
  SHUFFLE_UP,
  SHUFFLE_DOWN,
  SHUFFLE_BUTTERFLY,
  SHUFFLE_INDEX,
  MATCH,
  REDUCE_ADD,
  REDUCE_MIN,
  REDUCE_MAX,
  REDUCE_AND,
  REDUCE_OR,
  REDUCE_XOR,
  WHOLE_WARP_SYNC, /* from here on, all 32 lanes must take part */
  MULTIPLY_MATRICES,
  LOAD_MATRIX,
  STORE_MATRIX,
  TRANSPOSE_MATRIX,
} Collective;

/* The instruction that a lane waits at. Generated code passes it as one 64-bit number. */
typedef union {
  struct {
    uint32_t collective : 8;
    uint32_t aligned : 24; /* 0, or the number of the one instruction that all must come from */
    uint32_t line;
  };
  uint64_t bits;
} Place;

/* Lanes of one warp that wait for the rest of `mask`. */
typedef struct {
  Place place;
  uint32_t mask, arrived;
} Meeting;

struct Warp {
  Thread* lanes;
  uint32_t live, meeting_count;
  Meeting meetings[WARP_SIZE];
};

typedef struct {
  uint32_t waiting;  /* a bit for each warp */
  uint32_t arrived;  /* threads, counted in whole warps */
  uint32_t expected; /* the same; 0 means every warp that has not exited */
  uint32_t votes, voters;
} Barrier;

/* An access to global memory that may come before the previous launch has ended. */
typedef struct {
  Thread* thread;
  uint64_t address;
  uint32_t size, line, block[3];
  bool stores, is_lifted;
} EarlyAccess;

#define MAX_UNCHECKED 8192

typedef struct {
  uint32_t waited[MAX_THREADS / WARP_SIZE]; /* a bit for each thread */
  Stamp first_wait;
  bool has_signalled;
} BlockOverlap;

/* See overlap.h. */
typedef struct {
  Footprint* footprint; /* NULL unless global memory is watched */
  bool is_early, has_waited;
  uint32_t unchecked_count;
  BlockOverlap block;
} Overlap;

struct Machine {
  BlockState block;
  const Program* program;
  Fault* fault;
  Site* sites;
  uint8_t* local;
  Shadow* shadow;
  uint64_t steps, max_steps, copies_in_flight;

  uint32_t thread_count, started, finished, live_warps;
  Thread threads[MAX_THREADS];
  Warp warps[MAX_THREADS / WARP_SIZE];
  Barrier barriers[BARRIERS];

  Thread* ready[MAX_THREADS]; /* a ring */
  uint32_t ready_head, ready_tail;

  uint8_t* stacks;
  size_t stack_bytes;
  uint16_t free_stacks[MAX_THREADS];
  uint32_t free_stack_count, newest_stack;
  Fiber host, newest;
  Thread* stopped; /* the one with which an unfinished launch goes on */
  Machine* next_idle;
  Overlap overlap;
  EarlyAccess unchecked[MAX_UNCHECKED]; /* made while the previous launch is unfinished */
  _Alignas(64) double factors[2][16 * 256]; /* for matrix.c: too large for a fiber's stack */
  _Alignas(16) uint8_t shared[MAX_SHARED_BYTES];
};

static inline bool is_shared(const Machine* machine, const uint8_t* host) {
  return (uintptr_t)host - (uintptr_t)machine->shared < MAX_SHARED_BYTES;
}

/* scheduler.c */
static inline bool any_ready(const Machine* machine) {
  return machine->ready_head != machine->ready_tail;
}
/* NULL, with `fault` set, if the launch cannot begin. */
Machine* start_machine(const Program* program, const Shape* shape, void** arguments, Fault* fault);
void run_machine(Machine* machine);
void return_machine(Machine* machine);
Turn give_way(Thread* thread);
EXPORT void onnxweave_emulator_pause(Thread* thread);

/* access.c */
EXPORT void* onnxweave_emulator_resolve(Thread* thread, Site* site, uint64_t given, uint32_t access,
                                        uint32_t line);

/* synchronize.c */
void stop_waiting_for_exited(Warp* warp);
bool release_active_masks(Machine* machine);
_Noreturn void report_deadlock(Machine* machine);

/* collectives.c: turns the operands of the lanes in `mask` into their results. */
void run_collective(Collective collective, Thread* lanes, uint32_t mask);

/* matrix.c: more such functions. */
void multiply_matrices(Collective collective, Thread* lanes, uint32_t mask);
void move_tiles(Collective collective, Thread* lanes, uint32_t mask);
void transpose_tile(Collective collective, Thread* lanes, uint32_t mask);

/* races.c */
void forget_accesses(Machine* machine);
void order_block(Machine* machine);
void order_lanes(Warp* warp, uint32_t mask);
void release_to(const Thread* thread, Clock* clock);
void acquire_from(const Thread* thread, const Clock* clock);
Clock* flag_clock(const Machine* machine, const void* host);
void watch_row_load(Thread* thread, const uint8_t* host);
EXPORT void onnxweave_emulator_watch(Thread* thread, const uint8_t* host, uint32_t size,
                                     uint32_t access, uint32_t line);

/* overlap.c */
void watch_global(Thread* thread, uint64_t address, uint32_t size, uint32_t access, uint32_t line);

/* copies.c */
void land_all_copies(Machine* machine);
EXPORT void onnxweave_emulator_await_copies(Thread* thread, int32_t kept);

/* fault.c */
__attribute__((format(printf, 4, 5))) _Noreturn void fail(Thread* thread, FaultKind kind,
                                                          uint32_t line, const char* format, ...);
__attribute__((format(printf, 4, 5))) uint32_t refuse(const Program* program, Fault* fault,
                                                      FaultKind kind, const char* format, ...);
uint32_t check_shape(const Program* program, const Shape* shape, Fault* fault);
