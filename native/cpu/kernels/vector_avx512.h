// The part of vector.h that is particular to AVX-512.
#pragma once

INLINE __mmask16 lanes_below(int64_t n) { return (__mmask16)((1u << n) - 1); }

INLINE Floats load_part(const void *from, int64_t n) {
  return _mm512_maskz_loadu_ps(lanes_below(n), from);
}
INLINE void store_part(void *to, Floats x, int64_t n) {
  _mm512_mask_storeu_ps(to, lanes_below(n), x);
}
INLINE Ints load_bytes(const void *from, int64_t n) {
  return (Ints)_mm512_cvtepu8_epi32(n >= LANES ? _mm_loadu_si128(from)
                                               : _mm_maskz_loadu_epi8(lanes_below(n), from));
}
INLINE void store_bytes(void *to, Ints x, int64_t n) {
  __m128i bytes = _mm512_cvtepi32_epi8((__m512i)x);
  n >= LANES ? _mm_storeu_si128(to, bytes) : _mm_mask_storeu_epi8(to, lanes_below(n), bytes);
}

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats lower(Floats a, Floats b) { return _mm512_min_ps(a, b); }
INLINE Floats higher(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats round_even(Floats x) { return _mm512_roundscale_ps(x, 8); }
INLINE Floats round_down(Floats x) { return _mm512_roundscale_ps(x, 9); }
INLINE Ints round_to_ints(Floats x) { return (Ints)_mm512_cvtps_epi32(x); }
INLINE Floats square_root(Floats x) { return _mm512_sqrt_ps(x); }
INLINE bool any(Ints mask) { return _mm512_movepi32_mask((__m512i)mask); }
INLINE Floats fraction(Floats x) { return _mm512_reduce_ps(x, 9); }
INLINE Floats times_power_of_two(Floats x, Floats n) { return _mm512_scalef_ps(x, n); }
INLINE Floats look_up(Floats table, Ints lanes) {
  return _mm512_permutexvar_ps((__m512i)lanes, table);
}

INLINE Floats reciprocal_root(Floats x) {
  Floats guess = _mm512_rsqrt14_ps(x), error = _mm512_fnmadd_ps(x * guess, guess, splat(1));
  // The error is NaN for 0 and infinity, where the guess is right.
  return _mm512_mask3_fmadd_ps(guess * 0.5f, error, guess,
                               _mm512_cmp_ps_mask(error, error, _CMP_ORD_Q));
}
INLINE Floats split_exponent(Floats x, Floats *exponent) {
  Floats mantissa =
      _mm512_getmant_ps(x, _MM_MANT_NORM_p75_1p5, _MM_MANT_SIGN_zero | _MM_MANT_SIGN_nan);
  *exponent = _mm512_getexp_ps(x) - _mm512_getexp_ps(mantissa);
  return mantissa;
}

INLINE Ints load_halves(const void *from) {
  return (Ints)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from));
}
INLINE void store_halves(void *to, Ints x) {
  _mm256_storeu_si256(to, _mm512_cvtepi32_epi16((__m512i)x));
}
INLINE Floats load_float16(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE void store_float16(void *to, Floats x) { _mm256_storeu_si256(to, _mm512_cvtps_ph(x, 0)); }
