// The kernels loaded in each CUDA context, shared by all sessions.
//
// Nothing is ever unloaded: a captured CUDA graph or a queued launch may still use a kernel after
// its session has gone, and an unload would break another session's capture.
#pragma once

#include "code.h"
#include "driver.h"

typedef struct Function Function;
typedef struct Module Module;

// What a loaded module can launch.
typedef struct {
  int capability;    // That its image was made for.
  int shared_bytes;  // The most that its GPU gives a block.
} Limits;

// `code` in `context`, which must be current. Loads it on first use.
Module* module_find(const Driver* driver, CUcontext context, const Code* code, Limits* limits,
                    Error* error);

Function* function_find(const Driver* driver, Module* module, const char* entry, Error* error);

typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  bool starts_early;  // Programmatic dependent launch.
} Geometry;

// How many such blocks the current context's GPU holds at once; at least one.
bool function_capacity(const Driver* driver, Function* function, const Geometry* geometry,
                       unsigned* blocks, Error* error);

bool function_launch(const Driver* driver, Function* function, const Geometry* geometry,
                     CUstream stream, void** arguments, Error* error);
