#include "halves.h"

typedef union {
  float number;
  uint32_t bits;
} Single;

enum {
  DROPPED_BITS = 13,
  REBIAS = (127 - 15) << 23,
  SINGLE_INFINITY = 0x7f800000,
  HALF_INFINITY = 0x7c00,
  HALF_NAN = 0x7e00,
  BFLOAT_NAN = 0x7fc0,
  HALF_SIGN = 0x8000,
  SMALLEST_NORMAL = 0x0400,
};

static uint32_t narrow_magnitude(Single x) {
  if (x.bits > SINGLE_INFINITY) return HALF_NAN;
  if (x.number >= 65520.f) return HALF_INFINITY;
  if (x.number < 0x1p-14f) {  // Beside 0.5, a float's last place is a subnormal half's.
    x.number += 0.5f;
    return x.bits & 0x7ff;
  }
  return (x.bits - REBIAS + 0xfff + (x.bits >> DROPPED_BITS & 1)) >> DROPPED_BITS;
}

static uint32_t narrow(int type, Single x) {
  Single magnitude = {.bits = x.bits << 1 >> 1};
  if (type == ONNX_FLOAT16) return (x.bits >> 16 & HALF_SIGN) | narrow_magnitude(magnitude);
  if (magnitude.bits > SINGLE_INFINITY) return BFLOAT_NAN;
  return (x.bits + 0x7fff + (x.bits >> 16 & 1)) >> 16;
}

static float widen(int type, uint32_t half) {
  if (type == ONNX_BFLOAT16) return (Single){.bits = half << 16}.number;
  uint32_t magnitude = half & (HALF_SIGN - 1u);
  Single x = {.bits = (magnitude << DROPPED_BITS) + REBIAS};
  if (magnitude >= HALF_INFINITY) x.bits |= SINGLE_INFINITY;
  if (magnitude < SMALLEST_NORMAL) x.number = (float)magnitude * 0x1p-24f;
  return half & HALF_SIGN ? -x.number : x.number;
}

void halves_from_floats(int type, uint16_t* halves, const float* floats, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    halves[i] = (uint16_t)narrow(type, (Single){.number = floats[i]});
  }
}

void floats_from_halves(int type, float* floats, const uint16_t* halves, size_t count) {
  for (size_t i = 0; i < count; ++i) floats[i] = widen(type, halves[i]);
}
