// Writes rows as the integer dot of blocks reads them. Each block is its signed bytes, then their
// scale as a float, then an int32 that corrects their product with weights that have an offset.
// An input of bytes is quantized already, and gets scales of 1.
#include "kernels.h"

// For magnitudes, whose bits are in the same order as they are, with NaN last.
INLINE Floats greater_bits(Floats a, Floats b) { return choose((Ints)a > (Ints)b, a, b); }

INLINE float find_scale(const char *block, int64_t size) {
  Floats largest = {0};
  for (int64_t i = 0; i < size; i += LANES)
    largest = greater_bits(largest, absolute(load_up_to(block + 4 * i, size - i)));
  const float scale = across(greater_bits, largest)[0] / 127;
  return scale < 0x1p-126f ? 1 : scale;
}

// A word of 4-bit weights has its even terms in the low halves of its bytes, so each octet of input
// has its even terms first.
#define EVENS_FIRST(i, unused) ((i / 8 * 8 + i % 4 * 2 + i % 8 / 4) % LANES)
INLINE void store_evens_first(char *block, int64_t first, Ints x, int64_t count) {
  if (LANES >= 8)
    store_bytes(block + first, SHUFFLE(x, x, EVENS_FIRST, 0), count);
  else
    EACH_LANE(i) block[first / 8 * 8 + (first % 8 + i) / 2 + i % 2 * 4] = (char)x[i];
}

INLINE void quantize_block(char *out, const char *block, const int64_t size, int64_t format,
                           const bool is_real) {
  const float scale = is_real ? find_scale(block, size) : 1;
  Ints sums = {0};
  for (int64_t i = 0; i < size; i += LANES) {
    const int64_t count = least(size - i, LANES);
    // Zeros times a scale that is not finite give NaN.
    const Ints x = !is_real           ? (load_bytes(block + i, count) ^ 128) - 128
                   : scale < INFINITY ? round_to_ints(load_up_to(block + 4 * i, count) / scale)
                                      : splat_int(0);
    sums += x;
    format == FORMAT_int4 ? store_evens_first(out, i, x, count) : store_bytes(out + i, x, count);
  }
  const int32_t correction = -unsigned_offset(format) * (int32_t)across(plus, to_floats(sums))[0];
  memcpy(out + size, &scale, 4);
  memcpy(out + size + 4, &correction, 4);
}

KERNEL(quantize_blocks) {
  const QuantizeBlocks p = *(const QuantizeBlocks *)call->parameters;
  const int64_t size = call->operands[INPUT].size;
  for (int64_t y = call->y0; y < call->y1; y++)
    for (int64_t x = 0; x < call->task->width; x++) {
      const char *block = at(call, INPUT, y, x, 0);
      for (char *out = at(call, OUT, y, x, 0), *end = out + call->task->channels; out < end;
           out += p.block + BLOCK_TAIL, block += p.block * size)
        if (size == 1)
          quantize_block(out, block, p.block, p.weight_format, false);
        else if (p.block == 32)
          quantize_block(out, block, 32, p.weight_format, true);
        else
          quantize_block(out, block, p.block, p.weight_format, true);
    }
}
