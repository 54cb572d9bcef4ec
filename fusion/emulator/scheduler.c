/* Runs a grid. One fiber runs thread after thread until one of them has to wait; only then does the
 * next thread get a stack of its own. So a kernel that never synchronises never switches.
 * A long loop yields now and then, so that a thread can spin on another of its block. */
#include <fenv.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "machine.h"

#define TIME_SLICE (1 << 20)
#define PAUSE_STEPS 64
#define DEFAULT_MAX_STEPS 10000000000ull
#define HELPER_STACK_BYTES (64 << 10) /* for our own functions, libc's and signal handlers */
/* A page and five lines: keeps the stacks' tops in different sets of the TLB and the cache. */
#define STACK_STAGGER (4096 + 320)

static pthread_mutex_t idle_lock = PTHREAD_MUTEX_INITIALIZER;
static Machine* idle_machines;

static void begin_block(Machine* machine) {
  machine->started = machine->finished = 0;
  machine->steps = 0;
  machine->block.fuel = TIME_SLICE;
  machine->live_warps = (machine->thread_count + WARP_SIZE - 1) / WARP_SIZE;
  for (uint32_t i = 0; i < machine->live_warps; i++) {
    uint32_t lanes = machine->thread_count - i * WARP_SIZE;
    machine->warps[i].lanes = &machine->threads[i * WARP_SIZE];
    machine->warps[i].live = lanes < WARP_SIZE ? (1u << lanes) - 1 : UINT32_MAX;
    machine->warps[i].meeting_count = 0;
  }
  memset(machine->barriers, 0, sizeof machine->barriers);
  machine->overlap.block = (BlockOverlap){0};
  land_all_copies(machine);
  order_block(machine);
  memset(machine->shared, POISON, machine->block.total_smem_size);
  memset(machine->local, POISON, (size_t)machine->thread_count * machine->program->local_bytes);
}

static bool next_block(Machine* machine) {
  for (int axis = 0; axis < 3; axis++) {
    if (++machine->block.ctaid[axis] < machine->block.nctaid[axis]) {
      begin_block(machine);
      return true;
    }
    machine->block.ctaid[axis] = 0;
  }
  return false;
}

INLINE Thread* take_ready(Machine* machine) {
  if (!any_ready(machine) && !release_active_masks(machine)) report_deadlock(machine);
  return machine->ready[machine->ready_head++ % MAX_THREADS];
}

static void run_threads(void* argument) {
  Machine* machine = argument;
  uint32_t stack = machine->newest_stack;
  bool (*entry)(ThreadState*, BlockState*, Site*) = machine->program->entry;
  do {
    Thread* thread = &machine->threads[machine->started++];
    Warp* warp = thread->warp;
    entry(&thread->state, &machine->block, machine->sites);
    thread->state.call_depth = thread->state.stack_used = 0; /* `exit` unwinds neither */
    warp->live &= ~thread->lane_bit;
    if (warp->meeting_count || !warp->live) stop_waiting_for_exited(warp);
    if (++machine->finished == machine->thread_count && !next_block(machine))
      fiber_leave(&machine->host);
  } while (!any_ready(machine) && machine->started < machine->thread_count);
  machine->free_stacks[machine->free_stack_count++] = (uint16_t)stack;
  fiber_leave(&take_ready(machine)->fiber);
}

static Fiber* new_fiber(Machine* machine) {
  machine->newest_stack = machine->free_stacks[--machine->free_stack_count];
  fiber_prepare(&machine->newest, machine->stacks + machine->newest_stack * machine->stack_bytes,
                machine->stack_bytes, run_threads, machine);
  return &machine->newest;
}

/* Threads that have begun go first: a warp runs as far as it can, which exposes missing barriers.
 */
Turn give_way(Thread* thread) {
  Machine* machine = thread->machine;
  bool starts = !any_ready(machine) && machine->started < machine->thread_count;
  return (Turn){&thread->fiber, starts ? new_fiber(machine) : &take_ready(machine)->fiber};
}

/* Lets every other thread that can run do so. */
void onnxweave_emulator_pause(Thread* thread) {
  Machine* machine = thread->machine;
  machine->block.fuel -= PAUSE_STEPS;
  machine->ready[machine->ready_tail++ % MAX_THREADS] = thread;
  bool starts = machine->started < machine->thread_count;
  fiber_switch(&thread->fiber, starts ? new_fiber(machine) : &take_ready(machine)->fiber);
}

/* A stand-in for time: it never goes back, and each reading lets a waiting loop get on. */
EXPORT uint64_t onnxweave_emulator_clock(Thread* thread) {
  Machine* machine = thread->machine;
  machine->block.fuel -= PAUSE_STEPS;
  return machine->steps + (uint64_t)(TIME_SLICE - machine->block.fuel);
}

/* Called from a loop when the fuel has run out. It may be waiting for another thread, so yield. */
EXPORT void onnxweave_emulator_tick(Thread* thread, uint32_t line) {
  Machine* machine = thread->machine;
  machine->steps += (uint64_t)(TIME_SLICE - machine->block.fuel);
  machine->block.fuel = TIME_SLICE;
  if (machine->steps > machine->max_steps)
    fail(
        thread, FAULT_RUNAWAY, line,
        "the block is still looping after %ju steps (ONNXWEAVE_EMULATOR_MAX_STEPS sets that limit)",
        (uintmax_t)machine->max_steps);
  release_active_masks(machine);
  onnxweave_emulator_pause(thread);
}

/* Machines are kept for the next launch, because faulting in a thousand stacks takes milliseconds.
 */
static Machine* take_machine(void) {
  pthread_mutex_lock(&idle_lock);
  Machine* machine = idle_machines;
  if (machine) idle_machines = machine->next_idle;
  pthread_mutex_unlock(&idle_lock);
  if (machine || !(machine = aligned_alloc(_Alignof(Machine), sizeof *machine))) return machine;
  memset(machine, 0, sizeof *machine);
  if ((machine->shadow = calloc(1, sizeof(Shadow)))) return machine;
  free(machine);
  return NULL;
}

void return_machine(Machine* machine) {
  free(machine->sites);
  land_all_copies(machine);
  free(machine->local);
  free(machine->block.parameters);
  pthread_mutex_lock(&idle_lock);
  machine->next_idle = idle_machines;
  idle_machines = machine;
  pthread_mutex_unlock(&idle_lock);
}

static bool reserve_stacks(Machine* machine, size_t needed) {
  size_t bytes = (needed / HELPER_STACK_BYTES + 2) * HELPER_STACK_BYTES + STACK_STAGGER;
  if (bytes <= machine->stack_bytes) return true;
  void* stacks = mmap(NULL, bytes * MAX_THREADS, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
  if (stacks == MAP_FAILED) return false;
  madvise(stacks, bytes * MAX_THREADS, MADV_NOHUGEPAGE);
  if (machine->stacks) munmap(machine->stacks, machine->stack_bytes * MAX_THREADS);
  machine->stacks = stacks;
  machine->stack_bytes = bytes;
  return true;
}

static uint64_t max_steps(void) {
  const char* text = getenv("ONNXWEAVE_EMULATOR_MAX_STEPS");
  double steps = text ? strtod(text, NULL) : 0;
  return steps >= 1 ? (steps < 1e19 ? (uint64_t)steps : UINT64_MAX) : DEFAULT_MAX_STEPS;
}

static bool set_up(Machine* machine, const Program* program, const Shape* shape, void** arguments) {
  uint32_t width = shape->block[0], height = shape->block[1],
           count = width * height * shape->block[2];
  uintptr_t first_cell = (uintptr_t)machine->shared >> program->cell_shift;
  /* Time goes on from the last launch, so that its stamps need not be cleared. */
  machine->block = (BlockState){.parameters = malloc(program->parameter_bytes + 1),
                                .shadow = (uintptr_t)machine->shadow - first_cell * sizeof(Stamp),
                                .now = machine->block.now,
                                .globals = program->globals,
                                .dynamic_smem_size = shape->shared_bytes,
                                .total_smem_size = program->shared_bytes + shape->shared_bytes};
  memcpy(machine->block.ntid, shape->block, sizeof shape->block);
  memcpy(machine->block.nctaid, shape->grid, sizeof shape->grid);
  machine->program = program;
  machine->sites = calloc(program->site_count + 1, sizeof(Site));
  machine->local = malloc((size_t)count * program->local_bytes + 1);
  if (!machine->block.parameters || !machine->sites || !machine->local ||
      !reserve_stacks(machine, program->stack_bytes))
    return false;

  for (uint32_t i = 0; i < program->parameter_count; i++)
    memcpy(machine->block.parameters + program->variables[i].offset, arguments[i],
           program->variables[i].size);
  for (uint32_t i = 0; i < count; i++) {
    machine->threads[i].machine = machine;
    machine->threads[i].warp = &machine->warps[i / WARP_SIZE];
    machine->threads[i].lane_bit = 1u << i % WARP_SIZE;
    machine->threads[i].state =
        (ThreadState){.tid = {i % width, i / width % height, i / width / height},
                      .laneid = i % WARP_SIZE,
                      .warpid = i / WARP_SIZE,
                      .index = i,
                      .local = machine->local + (size_t)i * program->local_bytes};
    machine->free_stacks[i] = (uint16_t)(count - 1 - i);
  }
  machine->thread_count = machine->free_stack_count = count;
  machine->ready_head = machine->ready_tail = 0;
  machine->max_steps = max_steps();
  return true;
}

Machine* start_machine(const Program* program, const Shape* shape, void** arguments, Fault* fault) {
  if (check_shape(program, shape, fault)) return NULL;
  Machine* machine = take_machine();
  if (machine && set_up(machine, program, shape, arguments)) {
    machine->fault = fault;
    machine->overlap = (Overlap){0};
    begin_block(machine);
    return machine;
  }
  if (machine) return_machine(machine);
  refuse(program, fault, FAULT_NO_MEMORY, "the host is out of memory");
  return NULL;
}

void run_machine(Machine* machine) {
  Thread* stopped = machine->stopped;
  machine->stopped = NULL;
  fenv_t callers; /* ONNX Runtime can be told to flush subnormals on its threads */
  fegetenv(&callers);
  fesetenv(FE_DFL_ENV);
  fiber_switch(&machine->host, stopped ? &stopped->fiber : new_fiber(machine));
  fesetenv(&callers);
}

uint32_t onnxweave_emulator_launch(const Program* program, const Shape* shape, void** arguments,
                                   Fault* fault) {
  fault->kind = FAULT_NONE;
  Machine* machine = start_machine(program, shape, arguments, fault);
  if (machine) {
    run_machine(machine);
    return_machine(machine);
  }
  return fault->kind;
}
