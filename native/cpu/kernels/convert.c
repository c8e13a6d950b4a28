// Converts elements whose channels are dense: floats to bfloat16, and bytes through a table.
#include "kernels.h"

typedef void Run(char *to, const char *from, int64_t count, const void *parameters);

// Neighbouring pixels and rows join into one run if they follow each other in both operands.
INLINE void each_run(const Call *call, Run *run) {
  const Operand out = call->operands[OUT], input = call->operands[INPUT];
  int64_t count = call->c1 - call->c0, width = call->task->width, rows = call->y1 - call->y0;
  if (input.pixel == input.size * count && out.pixel == out.size * count) count *= width, width = 1;
  if (width == 1 && input.row == input.size * count && out.row == out.size * count)
    count *= rows, rows = 1;
  for (int64_t y = call->y0; y < call->y0 + rows; y++) {
    const char *from = at(call, INPUT, y, 0, call->c0);
    char *to = at(call, OUT, y, 0, call->c0);
    for (int64_t x = 0; x < width; x++)
      run(to + x * out.pixel, from + x * input.pixel, count, call->parameters);
  }
}

INLINE void round_run(char *to, const char *from, int64_t count, const void *parameters) {
  (void)parameters;
  for (int64_t c = 0; WRITES_BFLOAT16 && c < count; c += LANES)
    store_bfloat16(to + 2 * c, load_up_to(from + 4 * c, count - c), count + count % 2 - c);
}

// Rounds the input of a product. An odd count of channels is followed by a zero.
KERNEL(to_bfloat16) { each_run(call, round_run); }

#if defined(USE_AVX512)
// Each half's low byte names a byte of the table, which goes in its low byte.
INLINE __m512i look_up_low(const __m512i table[4], __m512i x) {
  const __m512i pair = _mm512_srli_epi16(x, 1);
  const __m512i found =
      _mm512_mask_blend_epi16(_mm512_test_epi16_mask(x, _mm512_set1_epi16(128)),
                              _mm512_permutex2var_epi16(table[0], pair, table[1]),
                              _mm512_permutex2var_epi16(table[2], pair, table[3]));
  return _mm512_mask_srli_epi16(found, _mm512_test_epi16_mask(x, _mm512_set1_epi16(1)), found, 8);
}

INLINE void look_up_run(char *to, const char *from, int64_t count, const void *parameters) {
  __m512i table[4];
  UNROLLED(i, 4) table[i] = _mm512_loadu_si512((const char *)parameters + 64 * i);
  for (int64_t i = 0; i < count; i += VECTOR_BYTES) {
    const int64_t left = least(count - i, VECTOR_BYTES);
    const __m512i x = (__m512i)load_first_bytes(from + i, left);
    const __m512i odd = _mm512_slli_epi16(look_up_low(table, _mm512_srli_epi16(x, 8)), 8);
    store_first_bytes(
        to + i, (Ints)_mm512_mask_blend_epi8(0xAAAAAAAAAAAAAAAA, look_up_low(table, x), odd), left);
  }
}
#else
INLINE void look_up_run(char *to, const char *from, int64_t count, const void *parameters) {
  _Pragma("GCC unroll 8") for (int64_t i = 0; i < count; i++) to[i] =
      ((const char *)parameters)[(uint8_t)from[i]];
}
#endif

// The parameters are the table.
KERNEL(look_up) { each_run(call, look_up_run); }
