// The part of vector.h that is particular to AVX2, to NEON, or to the generic build.
#pragma once

#if defined(USE_AVX2)
INLINE __m256i lanes_below(int64_t n) { return (__m256i)((Ints){0, 1, 2, 3, 4, 5, 6, 7} < (int)n); }
INLINE Floats load_part(const void *from, int64_t n) {
  return _mm256_maskload_ps(from, lanes_below(n));
}
INLINE Ints widen_bytes(Bytes x) {
  return (Ints)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((int64_t)x));
}
INLINE Bytes narrow_to_bytes(Ints x) {
  __m256i low = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0C080400));
  __m128i both = _mm_unpacklo_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
  return (Bytes)_mm_cvtsi128_si64(both);
}
INLINE Ints saturate_zipped(const Ints x[4], Ints addends) {
  __m256i low = _mm256_packs_epi32((__m256i)x[0], (__m256i)x[1]),
          high = _mm256_packs_epi32((__m256i)x[2], (__m256i)x[3]);
  return (Ints)_mm256_packus_epi16(_mm256_adds_epi16(low, (__m256i)addends),
                                   _mm256_adds_epi16(high, (__m256i)addends));
}
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats lower(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE Floats higher(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats round_even(Floats x) { return _mm256_round_ps(x, 8); }
INLINE Floats round_down(Floats x) { return _mm256_round_ps(x, 9); }
INLINE Ints round_to_ints(Floats x) { return (Ints)_mm256_cvtps_epi32(x); }
INLINE Floats square_root(Floats x) { return _mm256_sqrt_ps(x); }
INLINE bool any(Ints mask) { return _mm256_movemask_ps((__m256)mask); }
INLINE Ints load_halves(const void *from) {
  return (Ints)_mm256_cvtepu16_epi32(_mm_loadu_si128(from));
}
INLINE void store_halves(void *to, Ints x) {
  _mm_storeu_si128(to, _mm_packus_epi32(_mm256_castsi256_si128((__m256i)x),
                                        _mm256_extracti128_si256((__m256i)x, 1)));
}
INLINE Floats load_float16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE void store_float16(void *to, Floats x) { _mm_storeu_si128(to, _mm256_cvtps_ph(x, 0)); }

#else
INLINE Floats load_part(const void *from, int64_t n) {
  Ints x = {0};
  UNROLLED(i, LANES)
    if (i < n) x[i] = load_int((const char *)from + 4 * i);
  return (Floats)x;
}
INLINE Ints widen_bytes(Bytes x) { return __builtin_convertvector(x, Ints); }
INLINE Bytes narrow_to_bytes(Ints x) { return __builtin_convertvector(x, Bytes); }
INLINE bool any(Ints mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }

typedef uint16_t Halves __attribute__((vector_size(2 * LANES), aligned(1)));
INLINE Ints load_halves(const void *from) {
  return __builtin_convertvector(*(const Halves *)from, Ints);
}
INLINE void store_halves(void *to, Ints x) { *(Halves *)to = __builtin_convertvector(x, Halves); }

#if defined(USE_NEON)
INLINE Ints saturate_zipped(const Ints x[4], Ints addends) {
  int16x8_t low = vqmovn_high_s32(vqmovn_s32(x[0]), x[1]),
            high = vqmovn_high_s32(vqmovn_s32(x[2]), x[3]);
  return (Ints)vqmovun_high_s16(vqmovun_s16(vqaddq_s16(low, (int16x8_t)addends)),
                                vqaddq_s16(high, (int16x8_t)addends));
}
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats lower(Floats a, Floats b) { return vminq_f32(a, b); }
INLINE Floats higher(Floats a, Floats b) { return vmaxq_f32(a, b); }
INLINE Floats round_even(Floats x) { return vrndnq_f32(x); }
INLINE Floats round_down(Floats x) { return vrndmq_f32(x); }
INLINE Ints round_to_ints(Floats x) { return vcvtnq_s32_f32(x); }
INLINE Floats square_root(Floats x) { return vsqrtq_f32(x); }
INLINE Floats load_float16(const void *from) {
  return vcvt_f32_f16((float16x4_t) * (const Halves *)from);
}
INLINE void store_float16(void *to, Floats x) { *(Halves *)to = (Halves)vcvt_f16_f32(x); }

#else
INLINE Ints saturate_zipped(const Ints x[4], Ints addends) {
  const Ints zero = addends & 0xFFFF;
  Ints bytes;
  UNROLLED(i, 4) {
    const Ints sum = (Ints)((Words)x[i] + (Words)zero);
    bytes[i] = (int32_t)narrow_to_bytes((sum | (x[i] > 255 - zero)) & (x[i] > -zero));
  }
  return bytes;
}
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Floats lower(Floats a, Floats b) { return choose(a < b, a, b); }
INLINE Floats higher(Floats a, Floats b) { return choose(a > b, a, b); }
// From 2^23 up, floats are whole numbers.
INLINE Floats round_even(Floats x) {
  return choose(absolute(x) < 0x1p23f, with_sign(absolute(x) + 0x1p23f - 0x1p23f, x), x);
}
INLINE Floats round_down(Floats x) { return round_even(x) - to_floats(-(round_even(x) > x)); }
INLINE Ints round_to_ints(Floats x) { return truncate_to_ints(round_even(x)); }
INLINE Floats square_root(Floats x) {
  EACH_LANE(i) x[i] = sqrtf(x[i]);
  return x;
}
INLINE Floats load_float16(const void *from) {
  Ints half = load_halves(from), size = half & 0x7FFF;
  Ints normal = (size << 13) + (112 << 23) + ((size >= 0x7C00) & 112 << 23);
  return with_sign(choose(size < 0x400, to_floats(size) * 0x1p-24f, (Floats)normal),
                   (Floats)((Words)half << 16));
}
INLINE void store_float16(void *to, Floats x) {
  Floats size = lower(splat(0x1p16f), absolute(x));
  // Adding 1/2 leaves a float whose last place is float16's smallest number.
  Words subnormal = (Words)(size + 0.5f) - (Words)splat(0.5f);
  Words normal = ((Words)size - (112u << 23) + 0xFFF + ((Words)size >> 13 & 1)) >> 13;
  Floats number = choose(size < 0x1p-14f, (Floats)subnormal, (Floats)normal);
  store_halves(to,
               (Ints)choose(x == x, number, (Floats)splat_int(0x7E00)) | ((Ints)x >> 16 & 0x8000));
}
#endif
#endif

// For fewer than 32 bytes. AVX2's masked store is slower than this on AMD's cores.
INLINE void copy_few(char *to, const char *from, int64_t bytes) {
  UNROLL for (int piece = 16; piece; piece /= 2) {
    if (piece < VECTOR_BYTES && bytes & piece) {
      memcpy(to, from, (size_t)piece);
      to += piece, from += piece;
    }
  }
}

INLINE void store_part(void *to, Floats x, int64_t n) {
  n == LANES ? store(to, x) : copy_few(to, (const char *)&x, 4 * n);
}
INLINE Ints load_bytes(const void *from, int64_t n) {
  Bytes x = {0};
  n >= LANES ? (void)memcpy(&x, from, LANES) : copy_few((char *)&x, from, n & (LANES - 1));
  return widen_bytes(x);
}
INLINE void store_bytes(void *to, Ints x, int64_t n) {
  Bytes bytes = narrow_to_bytes(x);
  n >= LANES ? (void)memcpy(to, &bytes, LANES)
             : copy_few(to, (const char *)&bytes, n & (LANES - 1));
}

INLINE Ints load_first_bytes(const void *from, int64_t n) {
  if (n == VECTOR_BYTES) return (Ints)load(from);
  Ints x = {0};
  copy_few((char *)&x, from, n);
  return x;
}
INLINE Ints load_parts(const char *from, int64_t stride, const int parts) {
#if defined(USE_AVX2)
  if (parts == 2)
    return (Ints)_mm256_loadu2_m128i((const void *)(from + stride), (const void *)from);
#endif
  return (void)stride, (void)parts, (Ints)load(from);
}
INLINE void store_quarters(void *to, Ints x, const int first, const int count, int64_t n) {
  memcpy(to, (const char *)&x + first * LANES, (size_t)((count - 1) * LANES + n));
}

INLINE Floats fraction(Floats x) {
  x = lower(splat(0x1p23f), higher(splat(-0x1p23f), x));
  return x - round_down(x);
}
// Exponent bits of 0 and 255 stand for zero and infinity, which is what underflow and overflow
// need.
INLINE Floats times_power_of_two(Floats x, Floats n) {
  Floats limited = lower(higher(n, splat(-127)), splat(128));
  return x * (Floats)((Words)(truncate_to_ints(round_down(limited)) + 127) << 23);
}
INLINE Floats reciprocal_root(Floats x) {
#if defined(USE_AVX2)
  const Floats guess = _mm256_rsqrt_ps(x), root = x * guess;
  const Floats error = multiply_add(-root, guess, splat(1));
  const Floats better =
      multiply_add(guess * error, multiply_add(error, splat(0.375f), splat(0.5f)), guess);
  // The guess is useless for subnormals, 0 and infinity.
  const Ints is_good = absolute(error) < 1;
  if (__builtin_expect(any(~is_good), false)) return choose(is_good, better, 1 / square_root(x));
  return better;
#else
  return 1 / square_root(x);
#endif
}
INLINE Floats split_exponent(Floats x, Floats *exponent) {
  Ints whole = (Ints)((Words)x - (Words)splat(0.75f)) >> 23;
  Floats special = choose(x == 0, splat(-INFINITY), (Floats)((Ints)x | (x < 0)));
  *exponent = choose((x > 0) & (x < INFINITY), to_floats(whole), special);
  return (Floats)((Words)x - ((Words)whole << 23));
}
