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

INLINE Ints load_first_bytes(const void *from, int64_t n) {
  return (Ints)_mm512_maskz_loadu_epi8(~(__mmask64)0 >> (64 - n), from);
}
INLINE Ints load_parts(const char *from, int64_t stride, const int parts) {
  if (parts == 1) return (Ints)load(from);
  __m256i halves[2];
  UNROLLED(i, 2)
    halves[i] = parts == 2 ? _mm256_loadu_si256((const void *)(from + i * stride))
                           : _mm256_loadu2_m128i((const void *)(from + (2 * i + 1) * stride),
                                                 (const void *)(from + 2 * i * stride));
  return (Ints)_mm512_inserti64x4(_mm512_castsi256_si512(halves[0]), halves[1], 1);
}
INLINE Ints saturate_zipped(const Ints x[4], Ints addends) {
  __m512i low = _mm512_packs_epi32((__m512i)x[0], (__m512i)x[1]),
          high = _mm512_packs_epi32((__m512i)x[2], (__m512i)x[3]);
  if (__builtin_constant_p(addends[0]) && !addends[0]) return (Ints)_mm512_packus_epi16(low, high);
  return (Ints)_mm512_packus_epi16(_mm512_adds_epi16(low, (__m512i)addends),
                                   _mm512_adds_epi16(high, (__m512i)addends));
}
INLINE void store_quarters(void *to, Ints x, const int first, const int count, int64_t n) {
  const bool whole = __builtin_constant_p(n) && n == LANES;
  const __m512i all = (__m512i)x;
  const __mmask64 mask = ~(__mmask64)0 >> (64 - (count - 1) * LANES - n);
  if (count == 1) {
    __m128i part = first == 3   ? _mm512_extracti32x4_epi32(all, 3)
                   : first == 2 ? _mm512_extracti32x4_epi32(all, 2)
                   : first      ? _mm512_extracti32x4_epi32(all, 1)
                                : _mm512_castsi512_si128(all);
    whole ? _mm_storeu_si128(to, part) : _mm_mask_storeu_epi8(to, (__mmask16)mask, part);
  } else if (count == 2) {
    __m256i part = first ? _mm512_extracti64x4_epi64(all, 1) : _mm512_castsi512_si256(all);
    whole ? _mm256_storeu_si256(to, part) : _mm256_mask_storeu_epi8(to, (__mmask32)mask, part);
  } else {
    count == 4 && whole ? _mm512_storeu_si512(to, all) : _mm512_mask_storeu_epi8(to, mask, all);
  }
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
// floor(16 x) in the low four bits, for |x| below 2^18, and what that leaves of x.
INLINE Ints split_sixteenths(Floats x, Floats *rest) {
  *rest = _mm512_reduce_ps(x, 4 << 4 | 9);
  return (Ints)_mm512_add_round_ps(x, _mm512_set1_ps(0x1.8p19f), 9);
}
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
