/* Programmatic dependent launch, and races in global memory between the launches that overlap.
 *
 * A launch stops where its last block lets the next one start, and stays unfinished. An early
 * launch then runs until its first block waits, and only then does the unfinished one go on. Races
 * do not depend on that schedule: each access that a thread makes before it has waited is held
 * against the whole footprint of the launches that it may overlap.
 *
 * Only early launches, and kernels of a module that has `griddepcontrol`, are recorded, so all
 * others run at full speed. The calling thread stands for the stream. */
#pragma once

#include "abi.h"

typedef enum {
  LAUNCH_PLAIN,
  LAUNCH_WATCHED, /* an early launch may follow it */
  LAUNCH_EARLY,
} LaunchKind;

/* These give NULL, or a fault that stays valid until the thread's next call. It may be that of an
 * earlier launch. */
const Fault* queue_launch(const Program* program, const Shape* shape, void** arguments,
                          LaunchKind kind);
const Fault* finish_launches(void);
