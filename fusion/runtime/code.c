#include "code.h"

#include <pthread.h>
#include <stdalign.h>
#include <stdlib.h>
#include <string.h>

#include "checksum.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the stored format is little-endian");

enum { IMAGE_ALIGNMENT = 16 };

typedef struct {
  uint64_t capability;  // 90 for sm_90. The first image is PTX, and has 0.
  uint64_t offset, size;
} Entry;

typedef struct {
  char magic[8];
  uint64_t image_count;
  Entry images[];
} Header;

struct Code {
  Code* next;
  int64_t hash;
  size_t size;
  alignas(IMAGE_ALIGNMENT) char bytes[];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Code* interned;

static const Header* header_of(const Code* code) { return (const Header*)code->bytes; }

static bool is_well_formed(const Code* code) {
  const Header* header = header_of(code);
  if (code->size < sizeof *header || memcmp(header->magic, "ONNXWEAV", 8) != 0) return false;
  if (header->image_count > (code->size - sizeof *header) / sizeof(Entry)) return false;
  for (size_t i = 0; i < header->image_count; ++i) {
    const Entry* image = &header->images[i];
    if (image->offset >= code->size || image->size >= code->size - image->offset ||
        image->offset % IMAGE_ALIGNMENT || code->bytes[image->offset + image->size] != '\0') {
      return false;
    }
  }
  return header->image_count > 0 && header->images[0].capability == 0;
}

static Code* add(const void* bytes, size_t size, int64_t hash, Error* error) {
  Code* code = malloc(sizeof *code + size);
  if (!code) {
    fail_memory(error);
    return NULL;
  }
  *code = (Code){.next = interned, .hash = hash, .size = size};
  if (size) memcpy(code->bytes, bytes, size);
  if (checksum(code->bytes, size) != hash) {
    fail_damaged(error, "its code does not match the code's hash");
  } else if (!is_well_formed(code)) {
    fail_damaged(error, "its code is malformed");
  } else {
    return interned = code;
  }
  free(code);
  return NULL;
}

const Code* code_intern(const void* bytes, size_t size, int64_t hash, Error* error) {
  pthread_mutex_lock(&lock);
  Code* code = interned;
  while (code && (code->hash != hash || code->size != size || memcmp(code->bytes, bytes, size))) {
    code = code->next;
  }
  if (!code) code = add(bytes, size, hash, error);
  pthread_mutex_unlock(&lock);
  return code;
}

static Image image_of(const Code* code, size_t index) {
  const Entry* entry = &header_of(code)->images[index];
  Image image = {code->bytes + entry->offset, (int)entry->capability};
  const char* target = index == 0 ? strstr(image.bytes, ".target sm_") : NULL;
  if (target) image.capability = atoi(target + strlen(".target sm_"));
  return image;
}

// PTX runs on every later GPU. A cubin runs only on later minor versions of its major version.
static Image newest(const Code* code, int capability, bool is_cubin) {
  Image best = {NULL, -1};
  for (size_t i = 0; i < header_of(code)->image_count; ++i) {
    Image image = image_of(code, i);
    if ((strncmp(image.bytes, "\177ELF", 4) == 0) == is_cubin && image.capability <= capability &&
        (!is_cubin || image.capability / 10 == capability / 10) &&
        image.capability > best.capability) {
      best = image;
    }
  }
  return best;
}

Image code_cubin(const Code* code, int capability) { return newest(code, capability, true); }

Image code_ptx(const Code* code, int capability) {
  Image best = newest(code, capability, false);
  return best.bytes ? best : image_of(code, 0);
}
