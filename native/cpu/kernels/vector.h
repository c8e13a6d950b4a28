// The thin layer under every kernel. The build defines ISA, and one of the USE_ macros or none.
#pragma once

#include <math.h>
#include <string.h>

#include "../isa.h"

#if defined(USE_AVX512)
#include <immintrin.h>
#define LANES 16
#define REGISTERS 32
#elif defined(USE_AVX2)
#include <immintrin.h>
#define LANES 8
#define REGISTERS 16
#elif defined(USE_NEON)
#include <arm_neon.h>
#define LANES 4
#define REGISTERS 32
#else
#define LANES 4
#define REGISTERS 16
#endif

#if defined(USE_AVX512) || defined(USE_AVX2) || defined(USE_NEON)
#define FUSES true
#else
#define FUSES false
#endif

#ifdef XG_COMPACT
// Unrolled loops and expanded templates take most of the compiler's time, minutes with sanitizers.
#define INLINE static inline __attribute__((unused))
#define UNROLL
#else
#define INLINE static inline __attribute__((always_inline, unused))
#define UNROLL _Pragma("GCC unroll 64")
#endif
#define JOIN_NOW(a, b) a##b
#define JOIN(a, b) JOIN_NOW(a, b)
// Each instruction set has its own copy of a function that is not static.
#define PER_ISA(name) JOIN(xg_##name##_, ISA)
#define KERNEL(name) void PER_ISA(name)(const Call *call)

enum { VECTOR_BYTES = 4 * LANES };
typedef float Floats __attribute__((vector_size(4 * LANES)));
// Comparisons give Ints, with all bits set where they hold.
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint8_t Bytes __attribute__((vector_size(LANES)));

#define UNROLLED(i, count) UNROLL for (int i = 0; i < (count); i++)
#define EACH_LANE(i) for (int i = 0; i < LANES; i++)

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }

INLINE Floats splat(float x) { return x - (Floats){0}; }
INLINE Ints splat_int(int32_t x) { return x + (Ints){0}; }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Ints truncate_to_ints(Floats x) { return __builtin_convertvector(x, Ints); }
INLINE Floats choose_bits(Ints mask, Floats yes, Floats no) {
  return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no));
}
INLINE Floats choose(Ints mask, Floats yes, Floats no) {
#if defined(USE_AVX512) && defined(__OPTIMIZE__)
  // Only from a loop does GCC make one masked instruction.
  Floats chosen;
  _Pragma("GCC unroll 1") EACH_LANE(i) chosen[i] = mask[i] ? yes[i] : no[i];
  return chosen;
#else
  return choose_bits(mask, yes, no);
#endif
}
INLINE Floats absolute(Floats x) { return (Floats)((Ints)x & INT32_MAX); }
INLINE Floats with_sign(Floats x, Floats sign) {
  return choose_bits(splat_int(INT32_MAX), x, sign);
}

INLINE Floats load(const void *from) {
  Floats x;
  memcpy(&x, from, sizeof x);
  return x;
}
INLINE void store(void *to, Floats x) { memcpy(to, &x, sizeof x); }
INLINE float load_float(const void *from) {
  float x;
  memcpy(&x, from, sizeof x);
  return x;
}
INLINE int32_t load_int(const void *from) {
  int32_t x;
  memcpy(&x, from, sizeof x);
  return x;
}

// Each instruction set defines these:
//   load_part, store_part   the first n lanes, for 0 < n <= LANES; the others load as 0
//   load_bytes, store_bytes the same, with a byte for each lane
//   load_first_bytes        the first n bytes of a vector, for n up to its size
//   load_parts              a vector from 1, 2 or 4 places, of 16 bytes or more each
//   saturate_zipped         the reverse of `zip_bytes` for whole lanes: four vectors plus a 16-bit
//                           number, as unsigned bytes in one vector
//   store_quarters          some quarters of a vector of bytes, with n bytes of the last
//   load_halves, store_halves, load_float16, store_float16
//                           whole vectors, with 16 bits for each lane
//   multiply_add            a * b + c, rounded once if FUSES
//   lower, higher           min and max, or the second argument if that is NaN
//   round_even, round_down, round_to_ints, square_root, reciprocal_root, any
//   fraction                x - floor(x), or 0 for an infinity
//   times_power_of_two      x * 2^floor(n)
//   split_exponent          m in [0.75, 1.5) and e, with x = m * 2^e. For 0 and infinity, e is
//                           infinite. For a negative x or NaN, one of them is NaN.
#if defined(USE_AVX512)
#include "vector_avx512.h"
#else
#include "vector_narrow.h"
#endif

// For any n above 0: a whole vector, or what is left.
INLINE Floats load_up_to(const void *from, int64_t n) {
  return n >= LANES ? load(from) : load_part(from, n);
}
INLINE void store_up_to(void *to, Floats x, int64_t n) {
  n >= LANES ? store(to, x) : store_part(to, x, n);
}

INLINE void store_first_bytes(void *to, Ints x, int64_t n) {
  n == VECTOR_BYTES ? store(to, (Floats)x) : store_quarters(to, x, 0, 4, n - 3 * LANES);
}

// Keeps the compiler from loading x again for each use.
INLINE Floats in_register(Floats x) {
#if defined(USE_AVX512) || defined(USE_AVX2)
  __asm__("" : "+v"(x));
#endif
  return x;
}

INLINE Ints lane_numbers(void) {
  Ints numbers = {0};
  EACH_LANE(i) numbers[i] = i;
  return numbers;
}
// The first n lanes of x, and `rest` in the others.
INLINE Floats first_lanes(Floats x, int64_t n, float rest) {
  return choose(lane_numbers() < (int32_t)least(n, LANES), x, splat(rest));
}

INLINE Floats clamp(Floats x, Floats low, Floats high) { return lower(high, higher(low, x)); }
INLINE Floats maximum(Floats a, Floats b) { return choose(a != a, a, higher(a, b)); }
INLINE Floats minimum(Floats a, Floats b) { return choose(a != a, a, lower(a, b)); }
INLINE Floats plus(Floats a, Floats b) { return a + b; }
INLINE Floats times(Floats a, Floats b) { return a * b; }

// Ends one block of a long sum. The next starts with what rounding took from the total, as in
// Kahan's sum, so that the error does not grow with the count of blocks.
INLINE void carry(Floats *total, Floats *block) {
  const Floats sum = *total + *block, lost = *block - (sum - *total);
  *total = sum, *block = choose(absolute(lost) < INFINITY, lost, splat(0));
}

#if LANES == 16
#define LANE_LIST(F, x)                                                                            \
  LANE_LIST_8(F, x), F(8, x), F(9, x), F(10, x), F(11, x), F(12, x), F(13, x), F(14, x), F(15, x)
#elif LANES == 8
#define LANE_LIST LANE_LIST_8
#else
#define LANE_LIST LANE_LIST_4
#endif
#define LANE_LIST_4(F, x) F(0, x), F(1, x), F(2, x), F(3, x)
#define LANE_LIST_8(F, x) LANE_LIST_4(F, x), F(4, x), F(5, x), F(6, x), F(7, x)
// Lane i of the result is lane F(i, x) of a followed by b.
#ifdef __clang__
#define SHUFFLE_AS(Indices, a, b, F, x) __builtin_shufflevector(a, b, LANE_LIST(F, x))
#else
#define SHUFFLE_AS(Indices, a, b, F, x) __builtin_shuffle(a, b, (Indices){LANE_LIST(F, x)})
#endif
#define SHUFFLE(a, b, F, x) SHUFFLE_AS(Ints, a, b, F, x)

#define PARTNER(i, distance) ((i ^ distance) % LANES)
// Combines all the lanes, and leaves the result in each.
INLINE Floats across(Floats (*combine)(Floats, Floats), Floats x) {
  if (LANES > 8) x = combine(x, SHUFFLE(x, x, PARTNER, 8));
  if (LANES > 4) x = combine(x, SHUFFLE(x, x, PARTNER, 4));
  x = combine(x, SHUFFLE(x, x, PARTNER, 2));
  return combine(x, SHUFFLE(x, x, PARTNER, 1));
}

#define ZIPPED(i, first) (first + i / 2 + i % 2 * LANES)
INLINE void transpose(Floats rows[LANES]) {
  UNROLL for (int round = 1; round < LANES; round *= 2) {
    Floats zipped[LANES];
    UNROLLED(i, LANES / 2) {
      zipped[2 * i] = SHUFFLE(rows[i], rows[i + LANES / 2], ZIPPED, 0);
      zipped[2 * i + 1] = SHUFFLE(rows[i], rows[i + LANES / 2], ZIPPED, LANES / 2);
    }
    UNROLLED(i, LANES) rows[i] = zipped[i];
  }
}

typedef uint8_t AllBytes __attribute__((vector_size(4 * LANES)));
typedef uint16_t AllHalves __attribute__((vector_size(4 * LANES)));
// Zips the lower or the upper halves of each run of `run` elements, of which a vector has `count`.
#define ZIP_RUNS(i, run, count, upper)                                                             \
  (i / run * run + i % run / 2 + upper * run / 2 + i % 2 * count)
#define ZIP_BYTE(i, upper) ZIP_RUNS((i), 16, VECTOR_BYTES, upper)
#define ZIP_HALF(i, upper) ZIP_RUNS((i), 8, VECTOR_BYTES / 2, upper)
#define FOUR_BYTES(i, x)                                                                           \
  ZIP_BYTE(4 * i, x), ZIP_BYTE(4 * i + 1, x), ZIP_BYTE(4 * i + 2, x), ZIP_BYTE(4 * i + 3, x)
#define TWO_HALVES(i, x) ZIP_HALF(2 * i, x), ZIP_HALF(2 * i + 1, x)
// Lane 4q + r of vector v gets byte 16q + 4v + r of each of the four vectors.
INLINE void zip_bytes(Ints x[4]) {
  AllHalves pairs[2][2];
  UNROLLED(i, 2) {
    const AllBytes a = (AllBytes)x[2 * i], b = (AllBytes)x[2 * i + 1];
    pairs[0][i] = (AllHalves)SHUFFLE_AS(AllBytes, a, b, FOUR_BYTES, 0);
    pairs[1][i] = (AllHalves)SHUFFLE_AS(AllBytes, a, b, FOUR_BYTES, 1);
  }
  UNROLLED(i, 2) {
    x[2 * i] = (Ints)SHUFFLE_AS(AllHalves, pairs[i][0], pairs[i][1], TWO_HALVES, 0);
    x[2 * i + 1] = (Ints)SHUFFLE_AS(AllHalves, pairs[i][0], pairs[i][1], TWO_HALVES, 1);
  }
}

#define UNZIPPED(i, unused) (i % (LANES / 4) * 4 + i / (LANES / 4))
// The same as `saturate_zipped`, for vectors whose lanes follow each other.
INLINE Ints saturate_to_bytes(const Ints x[4], Ints addends) {
  const Ints zipped = saturate_zipped(x, addends);
  return SHUFFLE(zipped, zipped, UNZIPPED, 0);
}

// Element (y, x, c) of operand number `index`.
INLINE char *at(const Call *call, int index, int64_t y, int64_t x, int64_t c) {
  const Operand *operand = &call->operands[index];
  return call->data[index] + y * operand->row + x * operand->pixel + c * operand->channel;
}
