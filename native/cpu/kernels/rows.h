// Reductions of dense rows of floats.
#pragma once

#include "vector.h"

typedef double Doubles __attribute__((vector_size(8 * LANES)));
typedef Floats Binary(Floats, Floats);

INLINE Floats unchanged(Floats x, Floats parameter) { return (void)parameter, x; }
INLINE Floats difference(Floats x, Floats center) { return x - center; }
INLINE Floats squared_difference(Floats x, Floats center) { return (x - center) * (x - center); }

// Combines map(x, parameter) over the row, lane by lane. The last vector is padded with `identity`.
// New values go first, since `maximum` waits longer for that argument.
INLINE Floats fold_lanes(Binary *combine, Binary *map, Floats parameter, float identity,
                         const char *row, int64_t length) {
  Floats total = splat(identity);
  int64_t i = 0;
  if (length >= 4 * LANES) {
    Floats parts[4];
    UNROLLED(v, 4) parts[v] = map(load(row + v * VECTOR_BYTES), parameter);
    for (i = 4 * LANES; i + 4 * LANES <= length; i += 4 * LANES)
      UNROLLED(v, 4) parts[v] = combine(map(load(row + 4 * (i + v * LANES)), parameter), parts[v]);
    total = combine(combine(parts[0], parts[1]), combine(parts[2], parts[3]));
  }
  for (; i + LANES <= length; i += LANES) total = combine(map(load(row + 4 * i), parameter), total);
  if (i == length) return total;
  Floats last = map(load_part(row + 4 * i, length - i), parameter);
  return combine(first_lanes(last, length - i, identity), total);
}

// Sums of this many floats are added up as doubles, which keeps long sums accurate.
enum { SUM_BLOCK = 256 * LANES };

INLINE Floats sum_lanes(Binary *map, Floats parameter, const char *row, int64_t length) {
  if (length <= SUM_BLOCK) return fold_lanes(plus, map, parameter, 0, row, length);
  Doubles sums = {0};
  for (int64_t i = 0; i < length; i += SUM_BLOCK) {
    Floats block = fold_lanes(plus, map, parameter, 0, row + 4 * i, least(SUM_BLOCK, length - i));
    sums += __builtin_convertvector(block, Doubles);
  }
  return __builtin_convertvector(sums, Floats);
}

#define ALTERNATE(i, first) (2 * i + first)
// Lane r of the result combines the lanes of rows[r]. That is far cheaper than one row at a time.
INLINE Floats across_each(Binary *combine, const Floats rows[LANES]) {
  Floats parts[LANES];
  UNROLLED(r, LANES) parts[r] = rows[r];
  // Each result joins the queue, in the place of a vector that has been used.
  UNROLLED(i, LANES - 1) {
    Floats a = parts[2 * i % LANES], b = parts[(2 * i + 1) % LANES];
    parts[i] = combine(SHUFFLE(a, b, ALTERNATE, 0), SHUFFLE(a, b, ALTERNATE, 1));
  }
  return parts[LANES - 2];
}

// Runs `body` with `i` at each vector of a row, of which `left` lanes or more remain.
#define ALONG_ROW(length, body)                                                                    \
  do {                                                                                             \
    int64_t i = 0;                                                                                 \
    _Pragma("GCC unroll 2") for (const int64_t left = LANES; i + LANES <= (length); i += LANES)    \
        body if (i < (length)) {                                                                   \
      const int64_t left = (length) - i;                                                           \
      body                                                                                         \
    }                                                                                              \
  } while (0)
