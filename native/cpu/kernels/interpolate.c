// Weighted sums of neighbouring rows or columns, with any count of taps.
#include "kernels.h"

enum { STARTS = 2, TAP_WEIGHTS, SUMS = 4, READ_AHEAD = 1024 };

// The taps of one result, along an axis of `length` elements that lie `stride` apart.
typedef struct Taps {
  const char *weights;
  int64_t first, count, length, stride;
} Taps;

INLINE Taps taps_of(const Call *call, int64_t result, int64_t length, int64_t stride) {
  return (Taps){at(call, TAP_WEIGHTS, 0, result, 0), load_int(at(call, STARTS, 0, 0, result)),
                call->operands[TAP_WEIGHTS].channels, length, stride};
}

// Computes `count` vectors of up to `lanes` lanes. They share the weights, and hide the latency
// of each other's sums.
INLINE void sum_taps(char *out, int64_t out_step, const char *input, int64_t step, Taps taps,
                     int count, int64_t lanes, int size) {
  Floats sums[SUMS] = {{0}};
  for (int64_t tap = 0; tap < taps.count; tap++) {
    const float weight = load_float(taps.weights + 4 * tap);
    if (weight == 0) continue;
    const char *from = input + most(least(taps.first + tap, taps.length - 1), 0) * taps.stride;
    // The processor does not follow this many rows by itself.
    if (step == size * LANES) __builtin_prefetch(from + READ_AHEAD);
    UNROLLED(i, count) {
      const Floats x = size == 4 ? load_up_to(from + i * step, lanes)
                                 : to_floats(load_bytes(from + i * step, least(lanes, LANES)));
      sums[i] = multiply_add(x, splat(weight), sums[i]);
    }
  }
  UNROLLED(i, count) store_up_to(out + i * out_step, sums[i], lanes);
}

// The same for pixels of up to four floats, which a whole vector is slow to load. No tap may be
// near an end, as each reads four.
INLINE void sum_narrow_taps(char *out, int64_t out_step, const char *input, int64_t step, Taps taps,
                            int count, int64_t channels) {
  typedef float Four __attribute__((vector_size(16)));
  Four sums[SUMS] = {{0}}, x;
  input += taps.first * taps.stride;
  for (int64_t tap = 0; tap < taps.count; tap++, input += taps.stride) {
    if (!(load_int(taps.weights + 4 * tap) & INT32_MAX)) continue;
    const float weight = load_float(taps.weights + 4 * tap);
    UNROLLED(i, count) memcpy(&x, input + i * step, sizeof x), sums[i] += x * weight;
  }
  UNROLLED(c, 4)
    UNROLLED(i, count)
      if (c < channels) memcpy(out + i * out_step + 4 * c, &(float){sums[i][c]}, 4);
}

INLINE void between_rows(const Call *call, int size) {
  const Operand *image = &call->operands[INPUT];
  int64_t runs = call->task->width, length = call->task->channels;
  if (image->pixel == size * length && call->operands[OUT].pixel == 4 * length)
    length *= runs, runs = 1;
  for (int64_t y = call->y0; y < call->y1; y++) {
    const Taps taps = taps_of(call, y, image->rows, image->row);
    for (int64_t x = 0; x < runs; x++) {
      char *out = at(call, OUT, y, x, 0);
      const char *input = at(call, INPUT, 0, x, 0);
      int64_t i = 0;
      for (; i + SUMS * LANES <= length; i += SUMS * LANES)
        sum_taps(out + 4 * i, VECTOR_BYTES, input + size * i, size * LANES, taps, SUMS, LANES,
                 size);
      for (; i < length; i += LANES)
        sum_taps(out + 4 * i, 0, input + size * i, 0, taps, 1, length - i, size);
    }
  }
}

INLINE void between_columns(const Call *call, int64_t y, int rows, int size) {
  const Operand *image = &call->operands[INPUT], result = call->operands[OUT];
  const int64_t width = call->task->width, channels = call->task->channels;
  const char *input = at(call, INPUT, y, 0, 0);
  char *out = at(call, OUT, y, 0, 0);
  const bool is_narrow = size == 4 && channels <= 4 && image->pixel >= 4;
  for (int64_t x = 0; x < width; x++, out += result.pixel) {
    const Taps taps = taps_of(call, x, image->width, image->pixel);
    if (is_narrow && taps.first >= 0 && taps.first + taps.count + 3 <= taps.length) {
      sum_narrow_taps(out, result.row, input, image->row, taps, rows, channels);
      continue;
    }
    int64_t c = 0;
    for (; c + LANES <= channels; c += LANES)
      sum_taps(out + 4 * c, result.row, input + size * c, image->row, taps, rows, LANES, size);
    if (c < channels)
      sum_taps(out + 4 * c, result.row, input + size * c, image->row, taps, rows,
               (channels - c) & (LANES - 1), size);
  }
}

KERNEL(interpolate_rows) {
  call->operands[INPUT].size == 4 ? between_rows(call, 4) : between_rows(call, 1);
}

KERNEL(interpolate_columns) {
  const bool takes_floats = call->operands[INPUT].size == 4;
  int64_t y = call->y0;
  for (; takes_floats && y + SUMS <= call->y1; y += SUMS) between_columns(call, y, SUMS, 4);
  for (; y < call->y1; y++)
    takes_floats ? between_columns(call, y, 1, 4) : between_columns(call, y, 1, 1);
}
