// A convolution that skips its padding cuts its output into regions. All the pixels of a region
// have the same taps inside the image.
#pragma once

#include "kernels.h"

// How a filter slides along one axis of an image of `size` pixels.
typedef struct Axis {
  int64_t size, padding, taps, stride, dilation;
} Axis;

// Outputs [first, end) along an axis, and the taps that they read.
typedef struct Span {
  int64_t first, end, first_tap, end_tap;
} Span;

typedef struct Region {
  int64_t first_image, images;
  Span y, x;
} Region;

// A span ends where a tap enters the image or leaves it, or else at `end`.
INLINE Span span_from(const Axis *a, int64_t first, int64_t end) {
  const int64_t before = a->padding - first * a->stride, after = before + a->size;
  Span span = {first, end, 0, 0};
  if (before > 0) {
    span.first_tap = least(divide_up(before, a->dilation), a->taps);
    span.end =
        least(end, first + divide_up(before - (span.first_tap - 1) * a->dilation, a->stride));
  }
  if (after > 0) {
    span.end_tap = least(divide_up(after, a->dilation), a->taps);
    span.end =
        least(span.end, first + divide_up(after - (span.end_tap - 1) * a->dilation, a->stride));
  }
  return span;
}

#define EACH_SPAN(span, axis, from, to)                                                            \
  for (Span span = span_from(axis, from, to); span.first < (to);                                   \
       span = span_from(axis, span.end, to))

#define EACH_TAP(y_tap, x_tap, region)                                                             \
  for (int64_t y_tap = (region)->y.first_tap; y_tap < (region)->y.end_tap; y_tap++)                \
    for (int64_t x_tap = (region)->x.first_tap; x_tap < (region)->x.end_tap; x_tap++)

INLINE int64_t taps_in(const Region *region) {
  return (region->y.end_tap - region->y.first_tap) * (region->x.end_tap - region->x.first_tap);
}

// For a kernel whose parameters are a `Gemm`.
INLINE int64_t tap_offset(const Call *call, int64_t y, int64_t x) {
  const Gemm *gemm = call->parameters;
  const Operand *input = &call->operands[INPUT];
  return y * gemm->dilation_y * input->row + x * gemm->dilation_x * input->pixel;
}
