#include "footprint.h"

#include <stdio.h>
#include <stdlib.h>

#define PAGE_BYTES 4096

struct Page {
  Page* next;
  uint64_t number;
  uint64_t touched[2][PAGE_BYTES / 64]; /* a bit for each byte that was loaded, and stored */
};

static Page* find_page(const Footprint* footprint, uint64_t number) {
  Page* page = footprint->buckets[number % FOOTPRINT_BUCKETS];
  while (page && page->number != number) page = page->next;
  return page;
}

static uint64_t bits_of(uint64_t address, uint32_t size) {
  return UINT64_MAX >> (64 - size) << address % 64;
}

Footprint* new_footprint(const char* kernel, Footprint* earlier) {
  Footprint* footprint = calloc(1, sizeof *footprint);
  if (!footprint) return NULL;
  footprint->earlier = earlier;
  snprintf(footprint->kernel, sizeof footprint->kernel, "%s", kernel);
  return footprint;
}

void free_footprints(Footprint* footprint) {
  for (Footprint* earlier; footprint; footprint = earlier) {
    for (size_t i = 0; i < FOOTPRINT_BUCKETS; i++)
      for (Page *page = footprint->buckets[i], *next; page; page = next) {
        next = page->next;
        free(page);
      }
    earlier = footprint->earlier;
    free(footprint);
  }
}

bool add_access(Footprint* footprint, uint64_t address, uint32_t size, bool stores) {
  uint64_t number = address / PAGE_BYTES;
  Page** first = &footprint->buckets[number % FOOTPRINT_BUCKETS];
  Page* page = find_page(footprint, number);
  if (!page) {
    if (!(page = calloc(1, sizeof *page))) return false;
    page->number = number;
    page->next = *first;
    *first = page;
  }
  page->touched[stores][address % PAGE_BYTES / 64] |= bits_of(address, size);
  return true;
}

bool has_access(const Footprint* footprint, uint64_t address, uint32_t size, bool stores) {
  const Page* page = find_page(footprint, address / PAGE_BYTES);
  return page && page->touched[stores][address % PAGE_BYTES / 64] & bits_of(address, size);
}
