/* Finds races on shared memory: two accesses to a byte, one of them a store, that nothing orders.
 *
 * Each cell of shared memory keeps a Stamp of its last store, and of the first and the last load
 * since then. Time advances whenever threads synchronise. What a thread knows to be behind it is
 * kept at three levels, so that the usual cases cost little: the block's horizon, its warp's Clock,
 * and its own view of the other lanes. Wherever this is coarser than the truth, it errs towards
 * silence. Generated code handles accesses whose cell was last touched before the horizon. */
#pragma once

#include "abi.h"

typedef uint32_t Stamp; /* a multiple of STAMP_TICK, plus STAMP_STRONG, plus the thread's index */
#define STAMP_STRONG 1024u
#define STAMP_TICK 2048u
#define STAMP_IN_FLIGHT (0u - STAMP_TICK) /* the time of a copy that has not been waited for */

/* For each warp, the time before which all of its accesses are known. */
typedef struct {
  Stamp known[WARP_SIZE];
} Clock;

#define FLAG_CLOCKS 61

typedef struct {
  Stamp stored[SHADOW_CELLS], first_loaded[SHADOW_CELLS], last_loaded[SHADOW_CELLS];
  uint32_t store_line[SHADOW_CELLS];
  Clock warps[WARP_SIZE], barriers[BARRIERS];
  Clock flags[FLAG_CLOCKS]; /* of atomics and mbarriers, by a hash of their address */
  Clock lanes[MAX_THREADS]; /* by lane, not by warp */
} Shadow;

/* The order is that of Access in abi.py. */
enum {
  ACCESS_STORES = 1,
  ACCESS_STRONG = 2,    /* atomic or volatile: no race with another that is */
  ACCESS_ACQUIRES = 4,  /* what was released through this address is known from now on */
  ACCESS_UNCHANGED = 8, /* it stores the bytes that are there, so that order cannot matter */
  ACCESS_IN_FLIGHT = 16,
};
