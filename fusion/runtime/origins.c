#include "origins.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tensors.h"

// It leaves room in an Error for the cause.
typedef struct {
  char text[1400];
  size_t length;
} Text;

__attribute__((format(printf, 2, 3))) static void append(Text* text, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text->text + text->length, sizeof text->text - text->length, format, arguments);
  va_end(arguments);
  text->length += strlen(text->text + text->length);
}

char* origins_read(const OrtKernelInfo* info) {
  Error ignored;
  size_t size = 0;
  if (!ort_ok(ort.KernelInfoGetAttribute_string(info, "origins", NULL, &size), &ignored)) {
    return NULL;
  }
  char* origins = calloc(size + 1, 1);
  if (origins) ort_ignore(ort.KernelInfoGetAttribute_string(info, "origins", origins, &size));
  return origins;
}

// NULL if the line is missing or empty.
static const char* find_line(const char* lines, size_t number) {
  for (; lines && number > 0; --number) {
    if ((lines = strchr(lines, '\n'))) ++lines;
  }
  return lines && *lines && *lines != '\n' ? lines : NULL;
}

// With the run's value N in place of each "{N}".
static void append_with_values(Text* text, const char* line, Values* values) {
  while (true) {
    size_t plain = strcspn(line, "{\n");
    append(text, "%.*s", (int)plain, line);
    if (line[plain] != '{') return;
    char* end;
    unsigned long long number = strtoull(line + plain + 1, &end, 10);
    if (*end != '}' || number >= values->plan->value_count) return;
    Integer value = value_of(values, (Value)number);
    if (value < INT64_MIN || value > INT64_MAX) {
      append(text, "overflow");
    } else {
      append(text, "%" PRId64, (int64_t)value);
    }
    line = end + 1;
  }
}

static void append_inputs(Text* text, const Frame* frame) {
  Error ignored;
  TensorView input;
  for (size_t i = 0; i < frame->values.plan->inputs.count; ++i) {
    if (!view_input(frame->context, FIRST_TENSOR_INPUT + i, &input, &ignored)) return;
    append(text, i ? ", [" : ", given the shapes [");
    for (size_t axis = 0; axis < input.rank; ++axis) {
      append(text, "%s%" PRId64, axis ? ", " : "", input.shape[axis]);
    }
    append(text, "]");
  }
}

bool fail_at_origin(const char* origins, Frame* frame, Error* error) {
  const Check* checks = frame->values.plan->checks.items;
  const Check* check = frame->failed_check;
  const char* line = check ? find_line(origins, 1 + (size_t)(check - checks)) : NULL;
  Text text = {0};
  if (line) {
    append_with_values(&text, line, &frame->values);
  } else {
    line = find_line(origins, 0);
    if (!line) line = "the fused call";
    append(&text, "%.*s", (int)strcspn(line, "\n"), line);
    append_inputs(&text, frame);
  }
  Error cause = *error;
  return fail(error, "%s: %s", text.text, cause.message);
}
