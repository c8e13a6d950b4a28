// Sorts rows, or finds the positions of their first elements in order. Each element becomes an
// integer key. For positions, the key also holds the position, so that ties keep their order.
#include "kernels.h"
#include "lanes.h"

enum { WORK = 2, MOST_NETWORK_ROWS = 16 };
// The lanes whose number has this bit set.
#define UPPER_LANES(bit) (int)(0xff00f0f0ccccaaaa >> 16 * (bit) & 0xffff)

INLINE int64_t median(int64_t a, int64_t b, int64_t c) {
  return most(least(a, b), least(most(a, b), c));
}

#define KEY_BITS 32
#include "quicksort.h"
#define KEY_BITS 64
#include "quicksort.h"

enum { INFINITE_BITS = 0x7f800000 };

// Both zeros have one key, and so have all NaNs.
INLINE Ints keys_of(Ints bits, const Sort sort) {
  const Ints size = bits & INT32_MAX, sign = bits >> 31, is_nan = size > INFINITE_BITS;
  if (sort.is_float) bits = (is_nan & INT32_MAX) | (~is_nan & ((size ^ sign) - sign));
  return bits ^ -(int32_t)sort.descending;
}

INLINE Ints elements_of(Ints keys, const Sort sort) {
  keys ^= -(int32_t)sort.descending;
  const Ints sign = keys >> 31;
  return sort.is_float ? (Ints)((Words)(keys ^ sign) - (Words)sign) | (sign & INT32_MIN) : keys;
}

// Gives the sorted zeros and NaNs the bits that they had.
static void restore_bits(Key32 *sorted, const Key32 *x, int64_t length) {
  int64_t zero = 0, nan = 0;
  while (zero < length && sorted[zero]) zero++;
  while (nan < length && sorted[nan] != INT32_MAX) nan++;
  for (int64_t i = 0; i < length; i++) {
    const int32_t size = x[i] & INT32_MAX;
    if (!size && zero < length) sorted[zero++] = x[i];
    if (size > INFINITE_BITS && nan < length) sorted[nan++] = x[i];
  }
}

INLINE void sort_row(Key32 *out, const Key32 *x, int64_t length, const Sort sort) {
  Ints loses_bits = {0};
  for (int64_t i = 0; i < length; i += LANES) {
    const Ints bits = (Ints)load_up_to(x + i, length - i);
    loses_bits |= (bits == INT32_MIN) | ((bits & INT32_MAX) > INFINITE_BITS);
    Keys32 keys = keys_of(bits, sort);
    // One vector stays in a register, since a load would wait long for a part that was just stored.
    if (length <= LANES) {
      keys = (Ints)choose(lane_numbers() < (int32_t)length, (Floats)keys,
                          (Floats)splat_int(INT32_MAX));
      network32(&keys, 0);
      keys = elements_of(keys, sort);
    }
    store_up_to(out + i, (Floats)keys, length - i);
  }
  if (length > LANES) sort_keys32(out, length, length);
  for (int64_t i = 0; length > LANES && i < length; i += LANES)
    store_up_to(out + i, (Floats)elements_of((Ints)load_up_to(out + i, length - i), sort),
                length - i);
  if (sort.is_float && any(loses_bits)) restore_bits(out, x, length);
}

// Wide integers are their own keys.
static void sort_wide_row(Key64 *out, const Key64 *x, int64_t length, const Sort sort) {
  for (int64_t i = 0; i < length; i++) out[i] = x[i] ^ -sort.descending;
  sort_keys64(out, length, length);
  for (int64_t i = 0; sort.descending && i < length; i++) out[i] = ~out[i];
}

// It holds the best keys so far. Whenever they fill their room, it sorts them and keeps `count`,
// and from then on takes only elements that beat the last of those.
static void rank_row(Key64 *out, const Key32 *x, Key64 *work, int64_t length, int64_t count,
                     const Sort sort) {
  Key64 *const best = count == length ? out : work;
  for (int64_t i = 0; i < sort.held; i += LANES) {
    const int64_t left = sort.held - i;
    const Ints keys = keys_of((Ints)load_up_to(x + i, left), sort);
    const Ints places = (Ints)((Words)lane_numbers() + (uint32_t)i);
    store_up_to(best + i, (Floats)SHUFFLE(places, keys, ZIPPED, 0), 2 * left);
    if (left > LANES / 2)
      store_up_to(best + i + LANES / 2, (Floats)SHUFFLE(places, keys, ZIPPED, LANES / 2),
                  2 * left - LANES);
  }
  sort_keys64(best, sort.held, count);
  for (int64_t i = sort.held; i < length;) {
    const int32_t last = (int32_t)(best[count - 1] >> 32);
    int64_t held = count;
    for (; i < length && held + LANES <= sort.held; i += LANES) {
      const Ints keys = keys_of((Ints)load_up_to(x + i, length - i), sort);
      EACH_LANE_OF(keys < last, lane)
      if (i + lane < length) best[held++] = keys[lane] * ((int64_t)1 << 32) + i + lane;
    }
    sort_keys64(best, held, count);
  }
  for (int64_t i = 0; i < count; i++) out[i] = best[i] & UINT32_MAX;
}

KERNEL(sort) {
  const Sort sort = *(const Sort *)call->parameters;
  const int64_t length = call->operands[INPUT].channels;
  for (int64_t y = call->y0; y < call->y1; y++) {
    void *out = at(call, OUT, y, 0, 0), *x = at(call, INPUT, y, 0, 0);
    void *work = call->data[WORK] ? at(call, WORK, y, 0, 0) : call->scratch;
    if (call->operands[INPUT].size == 8)
      sort_wide_row(out, x, length, sort);
    else if (call->operands[OUT].size == 8)
      rank_row(out, x, work, length, call->task->channels, sort);
    else
      sort_row(out, x, length, sort);
  }
}

KERNEL(nonzero) {
  const int64_t length = call->operands[INPUT].channels, count = call->task->channels;
  Key64 *out = (Key64 *)call->data[OUT];
  int64_t found = 0, i = 0;
#ifdef USE_AVX512
  for (; i + 8 <= length && found + 8 <= count; i += 8) {
    const __m128i bytes = _mm_loadl_epi64((const void *)(call->data[INPUT] + i));
    const __mmask8 holds = (__mmask8)_mm_test_epi8_mask(bytes, bytes);
    const __m512i places = (__m512i)((Keys64){0, 1, 2, 3, 4, 5, 6, 7} + i);
    store(out + found, (Floats)_mm512_mask_compress_epi64(places, holds, places));
    found += __builtin_popcount(holds);
  }
#else
  // A branch for each element would often be mispredicted.
  for (const char *x = call->data[INPUT]; i + LANES <= length && found + LANES <= count; i += LANES)
    if (any(load_bytes(x + i, LANES) != 0))
      UNROLLED(lane, LANES) out[found] = i + lane, found += x[i + lane] != 0;
#endif
  for (; i < length && found < count; i += LANES)
    EACH_LANE_OF(load_bytes(call->data[INPUT] + i, least(length - i, LANES)) != 0, lane)
  if (found < count) out[found++] = i + lane;
  while (found < count) out[found++] = 0;
}
