// Reductions of one dense row of floats.
#pragma once

#include "vector.h"

// Combines map(x, parameter) over the row. The last vector is padded with `identity`.
INLINE float fold_row(Floats (*combine)(Floats, Floats), Floats (*map)(Floats, Floats),
                      Floats parameter, float identity, const char *row, int64_t length) {
  Floats parts[4] = {splat(identity), splat(identity), splat(identity), splat(identity)};
  int64_t i = 0;
  for (; i + 4 * LANES <= length; i += 4 * LANES)
    UNROLL for (int v = 0; v < 4; v++) parts[v] = combine(parts[v], map(load(row + 4 * (i + v * LANES)), parameter));
  for (; i + LANES <= length; i += LANES) parts[0] = combine(parts[0], map(load(row + 4 * i), parameter));
  if (i < length)
    parts[1] = combine(parts[1], first_lanes(map(load_part(row + 4 * i, length - i), parameter), length - i, identity));
  return across(combine, combine(combine(parts[0], parts[1]), combine(parts[2], parts[3])))[0];
}

INLINE Floats unchanged(Floats x, Floats parameter) { return (void)parameter, x; }

// Sums of this many floats are added up as doubles, which keeps long sums accurate.
enum { SUM_BLOCK = 256 * LANES };

INLINE double sum_row(Floats (*map)(Floats, Floats), Floats parameter, const char *row, int64_t length) {
  double sum = 0;
  for (int64_t i = 0; i < length; i += SUM_BLOCK)
    sum += fold_row(plus, map, parameter, 0, row + 4 * i, least(SUM_BLOCK, length - i));
  return sum;
}

INLINE float row_maximum(const char *row, int64_t length) {
  return fold_row(maximum, unchanged, splat(0), -INFINITY, row, length);
}
INLINE float row_minimum(const char *row, int64_t length) {
  return fold_row(minimum, unchanged, splat(0), INFINITY, row, length);
}
