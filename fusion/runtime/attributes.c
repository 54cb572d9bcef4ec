#include "attributes.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "checksum.h"

static bool is_present(OrtStatus* status, const char* name, Error* error) {
  if (!status) return true;
  ort.ReleaseStatus(status);
  char what[64];
  snprintf(what, sizeof what, "a call lacks a proper %s attribute", name);
  return fail_damaged(error, what);
}

static bool read_integer(const OrtKernelInfo* info, const char* name, int64_t* value,
                         Error* error) {
  return is_present(ort.KernelInfoGetAttribute_int64(info, name, value), name, error);
}

// These two give only the size when the buffer is NULL.
static bool read_words(const OrtKernelInfo* info, int64_t* words, size_t* count, Error* error) {
  return is_present(ort.KernelInfoGetAttributeArray_int64(info, "plan", words, count), "plan",
                    error);
}

static bool read_strings(const OrtKernelInfo* info, char* text, size_t* size, Error* error) {
  return is_present(ort.KernelInfoGetAttribute_string(info, "strings", text, size), "strings",
                    error);
}

static bool check_version(const OrtKernelInfo* info, int* checked, Error* error) {
  int64_t version;
  if (!read_integer(info, "format_version", &version, error)) return false;
  if (version > FORMAT_VERSION) {
    return fail(error,
                "the fused model has format version %" PRId64
                ", and this library reads up to "
                "%d: upgrade onnxweave, or run the model without registering the library",
                version, FORMAT_VERSION);
  }
  *checked = (int)version;
  return version >= 1 || fail_damaged(error, "its format version is wrong");
}

static bool read_plan(const OrtKernelInfo* info, int version, Plan* plan, Error* error) {
  size_t word_count = 0, text_size = 0;
  int64_t hash;
  if (!read_integer(info, "plan_hash", &hash, error) ||
      !read_words(info, NULL, &word_count, error) || !read_strings(info, NULL, &text_size, error)) {
    return false;
  }
  // The text follows the words, as it does in the hash.
  int64_t* words = calloc(1, word_count * sizeof *words + text_size + 1);
  if (!words) return fail_memory(error);
  char* text = (char*)(words + word_count);
  bool ok = read_words(info, words, &word_count, error) &&
            read_strings(info, text, &text_size, error) &&
            (checksum(words, word_count * sizeof *words + strlen(text)) == hash ||
             fail_damaged(error, "its plan does not match the plan's hash")) &&
            plan_decode(plan, version, words, word_count, text, error);
  free(words);
  return ok;
}

bool read_attributes(const OrtKernelInfo* info, Plan* plan, int64_t* code_hash, Error* error) {
  int version = 0;
  return check_version(info, &version, error) &&
         read_integer(info, "code_hash", code_hash, error) && read_plan(info, version, plan, error);
}
