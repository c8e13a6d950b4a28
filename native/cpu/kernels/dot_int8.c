// Sums four products of an input byte and a signed weight in each lane, without saturation.
#include "vector.h"

#define DOT_NAME PER_ISA(dot_int8)
#define DOT_DTYPE "int8"
#define DOT_DEPTH 4
#define DOT_IS_REAL false
#define DOT_FLIPS true

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(__ARM_FEATURE_DOTPROD)
#define DOT_VECTORS (REGISTERS / 8)
#define DOT_ROWS(vectors) (vectors < DOT_VECTORS ? 8 : 6)
#ifdef USE_AVX512
#define DOT_HAS_LEAN_TILES
#endif

typedef Floats Input, Weights;
#define as_input
#define as_weights

#ifndef USE_NEON
#define DOT_SIGNED false
INLINE Floats accumulate(Floats sum, Input x, Weights w) {
  // With the intrinsic, GCC copies each sum to another register and back.
#ifdef USE_AVX512
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(w));
#else
  // Without the prefix, the assembler takes AVX-512's encoding.
  __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(x), "x"(w));
#endif
  return sum;
}
#else
#define DOT_SIGNED true
INLINE Floats accumulate(Floats sum, Input x, Weights w) {
  return (Floats)vdotq_s32((int32x4_t)sum, (int8x16_t)x, (int8x16_t)w);
}
#endif

#else
#define DOT_SIGNED false
#define DOT_VECTORS (REGISTERS == 32 ? 3 : 2)
#define DOT_ROWS(vectors) (REGISTERS == 32 ? 6 : vectors == 1 ? 8 : 4)

typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
// The even and the odd bytes, widened to 16 bits.
typedef struct {
  Shorts even, odd;
} Input, Weights;

INLINE Input as_input(Floats bytes) {
  AllHalves x = (AllHalves)bytes;
  return (Input){(Shorts)(x & 255), (Shorts)(x >> 8)};
}
INLINE Weights as_weights(Floats bytes) {
  AllHalves w = (AllHalves)bytes;
  return (Weights){(Shorts)(w << 8) >> 8, (Shorts)w >> 8};
}

INLINE Words multiply_pairs(Shorts a, Shorts b) {
#if defined(USE_AVX512)
  return (Words)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(USE_AVX2)
  return (Words)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#else
  // A byte times a signed byte fits in 16 bits.
  Words products = (Words)(a * b);
  return (Words)(((Ints)(products << 16) >> 16) + ((Ints)products >> 16));
#endif
}
INLINE Floats accumulate(Floats sum, Input x, Weights w) {
  return (Floats)((Words)sum + multiply_pairs(x.even, w.even) + multiply_pairs(x.odd, w.odd));
}

#if defined(USE_AVX512)
#define multiply_byte_pairs(a, b) (Shorts) _mm512_maddubs_epi16((__m512i)(a), (__m512i)(b))
#elif defined(USE_AVX2)
#define multiply_byte_pairs(a, b) (Shorts) _mm256_maddubs_epi16((__m256i)(a), (__m256i)(b))
#include "byte_pairs.h"
#endif
#ifdef multiply_byte_pairs
// As byte_blocks.h does with 4-bit weights.
#define accumulate_fastest(sum, x, w) in_register((Floats)((Shorts)sum + multiply_byte_pairs(x, w)))
#endif
#endif

#include "byte_strip.h"
#include "tile.h"

#include "byte_blocks.h"
