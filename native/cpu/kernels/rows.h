// Reductions of one dense row of floats.
#pragma once

#include "vector.h"

// Combines map(x, parameter) over the row. The last vector is padded with `identity`.
INLINE float fold_row(Floats (*combine)(Floats, Floats), Floats (*map)(Floats, Floats),
                      Floats parameter, float identity, const char *row, int64_t length) {
  Floats parts[4] = {splat(identity), splat(identity), splat(identity), splat(identity)};
  int64_t i = 0;
  for (; i + 4 * LANES <= length; i += 4 * LANES)
    UNROLL for (int v = 0; v < 4; v++) parts[v] = combine(map(load(row + 4 * (i + v * LANES)), parameter), parts[v]);
  for (; i + LANES <= length; i += LANES) parts[0] = combine(map(load(row + 4 * i), parameter), parts[0]);
  if (i < length)
    parts[1] = combine(first_lanes(map(load_part(row + 4 * i, length - i), parameter), length - i, identity), parts[1]);
  return across(combine, combine(combine(parts[0], parts[1]), combine(parts[2], parts[3])))[0];
}

INLINE Floats unchanged(Floats x, Floats parameter) { return (void)parameter, x; }
INLINE Floats squared(Floats x, Floats parameter) { return (void)parameter, x * x; }

// Sums of this many floats are added up as doubles, which keeps long sums accurate.
enum { SUM_BLOCK = 256 * LANES };

INLINE double sum_row(Floats (*map)(Floats, Floats), Floats parameter, const char *row, int64_t length) {
  double sum = 0;
  for (int64_t i = 0; i < length; i += SUM_BLOCK)
    sum += fold_row(plus, map, parameter, 0, row + 4 * i, least(SUM_BLOCK, length - i));
  return sum;
}

// Runs `body` with `i` at each vector of a row, of which `left` lanes or more remain.
#define ALONG_ROW(length, body)                                                                    \
  do {                                                                                             \
    int64_t i = 0;                                                                                 \
    for (const int64_t left = LANES; i + LANES <= (length); i += LANES) body                       \
    if (i < (length)) {                                                                            \
      const int64_t left = (length) - i;                                                           \
      body                                                                                         \
    }                                                                                              \
  } while (0)
