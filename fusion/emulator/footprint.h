/* The bytes of global memory that a launch has loaded and stored. */
#pragma once

#include "abi.h"

#define FOOTPRINT_BUCKETS (1 << 14)

typedef struct Page Page;

typedef struct Footprint {
  struct Footprint* earlier; /* that of the launch before, if this one started early */
  bool holds_back;           /* whether the next launch can start only when `earlier` has ended */
  char kernel[201];
  Page* buckets[FOOTPRINT_BUCKETS];
} Footprint;

/* NULL if memory has run out. */
Footprint* new_footprint(const char* kernel, Footprint* earlier);

/* Also frees the earlier ones. */
void free_footprints(Footprint* footprint);

/* An access is aligned, and has at most 64 bytes. Adding fails if memory has run out. */
bool add_access(Footprint* footprint, uint64_t address, uint32_t size, bool stores);
bool has_access(const Footprint* footprint, uint64_t address, uint32_t size, bool stores);
