/* Switching between stacks, so that a GPU thread can wait anywhere, also inside a call.
 *
 * Threads compiled to state machines could not, and would need code to save the live registers at
 * each collective. Hosts other than x86-64 use `swapcontext`, which is far slower. */
#pragma once

#include <stddef.h>

#if defined(__x86_64__) && !defined(PORTABLE_FIBERS)
#define FAST_FIBERS
typedef struct {
  void *stack_pointer, *resume, *frame_pointer; /* semantics/collectives.py switches these too */
} Fiber;
/* Inline, because a call that never returns would put the host's return predictor out of step. */
static inline __attribute__((always_inline, noreturn)) void fiber_leave(Fiber* to) {
  __asm__ volatile("mov (%0), %%rsp; mov 16(%0), %%rbp; jmp *8(%0)" : : "d"(to) : "memory");
  __builtin_unreachable();
}
#else
#include <ucontext.h>
typedef ucontext_t Fiber; /* far slower: each switch is a system call */
_Noreturn void fiber_leave(Fiber* to);
#endif

/* `run` must never return. A fiber that is not switched to again needs no cleaning up. */
void fiber_prepare(Fiber* fiber, void* stack, size_t bytes, void (*run)(void*), void* argument);
void fiber_switch(Fiber* from, Fiber* to);

/* A switch that the caller is to make. */
typedef struct {
  Fiber *from, *to;
} Turn;
