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

// The first n lanes, for any n.
INLINE void store_clipped(void *to, Floats x, int64_t n) {
  if (__builtin_constant_p(n) && n >= LANES) return store(to, x);
#ifdef USE_AVX512
  _mm512_mask_storeu_ps(to, lanes_below(most(least(n, LANES), 0)), x);
#else
  if (n > 0) store_up_to(to, x, n);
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

#ifdef USE_AVX2
// Where lane i goes, as its number in that lane's four bits.
#define MOVE(i, m) ((uint32_t)i << 4 * ((m) >> i & 1 ? __builtin_popcount((m) % (1 << i)) : i + __builtin_popcount((m) >> i)))
#define MOVES(m) MOVE(1, m) | MOVE(2, m) | MOVE(3, m) | MOVE(4, m) | MOVE(5, m) | MOVE(6, m) | MOVE(7, m)
#define MOVES_4(m) MOVES(m), MOVES(m + 1), MOVES(m + 2), MOVES(m + 3)
#define MOVES_16(m) MOVES_4(m), MOVES_4(m + 4), MOVES_4(m + 8), MOVES_4(m + 12)
#define MOVES_64(m) MOVES_16(m), MOVES_16(m + 16), MOVES_16(m + 32), MOVES_16(m + 48)
// The lanes whose bits are set, and then the others.
INLINE Floats chosen_first(Floats x, unsigned bits) {
  static const uint32_t moves[] = {MOVES_64(0), MOVES_64(64), MOVES_64(128), MOVES_64(192)};
  return _mm256_permutevar8x32_ps(x, (__m256i)(moves[bits] >> (Words)(4 * lane_numbers())));
}
#endif

// Runs a statement for each lane in which a comparison holds.
#define EACH_LANE_OF(mask, lane)                                                                   \
  for (unsigned bits = lane_bits(mask), lane; bits && (lane = (unsigned)__builtin_ctz(bits), true); \
       bits &= bits - 1)
