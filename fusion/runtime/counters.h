// A call's counters on the CUDA provider. They are zeroed once, and every kernel leaves them at 0,
// so neither a run nor a replayed graph needs a memset. Kernels of different streams may run at the
// same time, so each stream has its own.
#pragma once

#include <pthread.h>

#include "frame.h"

typedef struct {
  pthread_mutex_t lock;
  struct CounterSet* sets;
} Counters;

void counters_init(Counters* counters);

// Gives the frame the counters of its stream, which the stream's first run makes.
bool counters_find(Counters* counters, Frame* frame, Error* error);

void counters_destroy(Counters* counters, OrtAllocator* allocator);
