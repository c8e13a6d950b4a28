// Vectors of which only some lanes count.
#pragma once

#include "vector.h"

// The first n lanes, for any n, and those of `rest` in the others.
INLINE Floats load_padded(const void *from, int64_t n, Floats rest) {
  if (__builtin_constant_p(n) && n >= LANES) return load(from);
#ifdef USE_AVX512
  return _mm512_mask_loadu_ps(rest, lanes_below(most(least(n, LANES), 0)), from);
#else
  if (n <= 0) return rest;
  return n >= LANES ? load(from) : choose(lane_numbers() < (int32_t)n, load_part(from, n), rest);
#endif
}

// A bit for each lane in which a comparison holds.
INLINE unsigned lane_bits(Ints mask) {
#if defined(USE_AVX512)
  return _mm512_movepi32_mask((__m512i)mask);
#elif defined(USE_AVX2)
  return (unsigned)_mm256_movemask_ps((Floats)mask);
#else
  mask &= 1 << lane_numbers();
  return (unsigned)(mask[0] | mask[1] | mask[2] | mask[3]);
#endif
}

// Runs a statement for each lane in which a comparison holds.
#define EACH_LANE_OF(mask, lane)                                                                   \
  for (unsigned bits = lane_bits(mask), lane; bits && (lane = (unsigned)__builtin_ctz(bits), true); \
       bits &= bits - 1)
