#include "counters.h"

#include <stdlib.h>

typedef struct CounterSet {
  struct CounterSet* next;
  CUstream stream;
  pthread_t thread;
  CUdeviceptr address;
  bool is_zeroed;
} CounterSet;

void counters_init(Counters* counters) { pthread_mutex_init(&counters->lock, NULL); }

// One handle stands for another stream in each thread.
static bool belongs_to(const CounterSet* set, CUstream stream) {
  return set->stream == stream &&
         (stream != CU_STREAM_PER_THREAD || pthread_equal(set->thread, pthread_self()));
}

static bool find(Counters* counters, Frame* frame, size_t count, Error* error) {
  CounterSet* set = counters->sets;
  while (set && !belongs_to(set, frame->stream)) set = set->next;
  if (!set) {
    if (!(set = malloc(sizeof *set))) return fail_memory(error);
    *set = (CounterSet){.next = counters->sets, .stream = frame->stream, .thread = pthread_self()};
    counters->sets = set;
  }
  if (!set->is_zeroed) {
    set->is_zeroed =
        (set->address || frame_allocate(frame, count * sizeof(uint32_t), &set->address, error)) &&
        DRIVER_CALL(frame->driver, error, cuMemsetD32Async, set->address, 0, count, frame->stream);
  }
  frame->counters = set->address;
  return set->is_zeroed;
}

bool counters_find(Counters* counters, Frame* frame, Error* error) {
  size_t count = frame->values.plan->counter_count;
  if (count == 0) return true;
  pthread_mutex_lock(&counters->lock);
  bool ok = find(counters, frame, count, error);
  pthread_mutex_unlock(&counters->lock);
  return ok;
}

void counters_destroy(Counters* counters, OrtAllocator* allocator) {
  for (CounterSet *set = counters->sets, *next; set; set = next) {
    next = set->next;
    if (set->address) ort_ignore(ort.AllocatorFree(allocator, (void*)set->address));
    free(set);
  }
  pthread_mutex_destroy(&counters->lock);
}
