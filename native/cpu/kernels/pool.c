// Max and average pooling. Taps that fall outside the image are skipped.
#include "kernels.h"

enum { ROW_COUNTS = 2, COLUMN_COUNTS, MAX_VECTORS = 4 };

// The taps, along one axis, that are inside the image.
typedef struct Taps {
  int64_t first, count;
} Taps;

INLINE Taps taps_inside(int64_t start, int64_t kernel, int64_t dilation, int64_t size) {
  if (start >= 0 && start + (kernel - 1) * dilation < size) return (Taps){start, kernel};
  int64_t skipped = start < 0 ? (dilation - 1 - start) / dilation : 0;
  int64_t end = start < size ? least(kernel, (size - start + dilation - 1) / dilation) : 0;
  return (Taps){start + skipped * dilation, most(end - skipped, 0)};
}

INLINE void fold_taps(Floats (*combine)(Floats, Floats), const char *input, Strides strides,
                      int64_t rows, int64_t columns, int64_t last, Floats maxima[], Floats sums[],
                      const int vectors) {
  UNROLLED(v, vectors) maxima[v] = splat(-INFINITY), sums[v] = splat(0);
  Floats parts[MAX_VECTORS] = {0};
  for (int64_t taps = 0; rows--; input += strides.row) {
    const char *pixel = input;
    for (int64_t x = 0; x < columns; x++, pixel += strides.column) {
      UNROLLED(v, vectors) {
        Floats tap = load_up_to(pixel + v * VECTOR_BYTES, v < vectors - 1 ? LANES : last);
        if (combine)
          tap = in_register(tap), maxima[v] = combine(maxima[v], tap), sums[v] += tap;
        else
          parts[v] += tap;
      }
      if (combine || __builtin_expect(++taps % 256, 1)) continue;
      UNROLLED(v, vectors) carry(&sums[v], &parts[v]);
    }
  }
  if (!combine)
    UNROLLED(v, vectors) sums[v] += parts[v];
}

INLINE void pool_vectors(const char *input, Strides strides, int64_t rows, int64_t columns,
                         char *out, int64_t last, float count, const bool mean, const int vectors) {
  Floats maxima[MAX_VECTORS], sums[MAX_VECTORS];
  fold_taps(mean ? NULL : higher, input, strides, rows, columns, last, maxima, sums, vectors);
  if (!mean) {
    // The quick maximum can drop a NaN, but the sum cannot.
    UNROLL for (int v = 1; v < vectors; v++) sums[0] += sums[v];
    if (any(sums[0] != sums[0]))
      fold_taps(maximum, input, strides, rows, columns, last, maxima, sums, vectors);
  }
  UNROLLED(v, vectors)
    store_up_to(out + v * VECTOR_BYTES, mean ? sums[v] / count : maxima[v],
                v < vectors - 1 ? LANES : last);
}

INLINE void pool_bytes(const char *input, Strides strides, int64_t rows, int64_t columns, char *out,
                       int64_t count, uint8_t flip) {
  AllBytes top = {0};
  for (; rows--; input += strides.row)
    for (int64_t x = 0; x < columns; x++) {
      const AllBytes tap = (AllBytes)load_first_bytes(input + x * strides.column, count) ^ flip;
      top ^= (top ^ tap) & (AllBytes)(tap > top);
    }
  store_first_bytes(out, (Ints)(top ^ flip), count);
}

INLINE void pool(const Call *call, const bool mean, const bool bytes) {
  const Pool p = *(const Pool *)call->parameters;
  const Operand image = call->operands[INPUT];
  const Strides strides = {image.row * p.dilation_y, image.pixel * p.dilation_x};
  const int64_t channels = call->c1 - call->c0, width = call->task->width,
                out_pixel = call->operands[OUT].pixel;
  for (int64_t y = call->y0; y < call->y1; y++) {
    Taps rows = taps_inside(y * p.stride_y - p.top, p.kernel_y, p.dilation_y, p.rows);
    // A window's rows start at the padding.
    const char *row = at(call, INPUT, rows.first + (call->task->source ? p.top : 0), 0, call->c0);
    char *out = at(call, OUT, y, 0, call->c0);
    for (int64_t x = 0; x < width; x++, out += out_pixel) {
      Taps columns = taps_inside(x * p.stride_x - p.left, p.kernel_x, p.dilation_x, p.width);
      const char *input = row + columns.first * image.pixel;
      for (int64_t c = 0; bytes && c < channels; c += VECTOR_BYTES)
        pool_bytes(input + c, strides, rows.count, columns.count, out + c,
                   least(channels - c, VECTOR_BYTES), (uint8_t)p.flip);
      if (bytes) continue;
      float count = mean ? load_float(call->data[ROW_COUNTS] + 4 * y) *
                               load_float(call->data[COLUMN_COUNTS] + 4 * x)
                         : 1;
      int64_t c = 0;
      for (; c + MAX_VECTORS * LANES <= channels; c += MAX_VECTORS * LANES)
        pool_vectors(input + 4 * c, strides, rows.count, columns.count, out + 4 * c, LANES, count,
                     mean, MAX_VECTORS);
      UNROLL for (int vectors = 1; vectors <= MAX_VECTORS; vectors++) {
        int64_t last = channels - c - (vectors - 1) * LANES;
        if (last > 0 && last <= LANES)
          pool_vectors(input + 4 * c, strides, rows.count, columns.count, out + 4 * c, last, count,
                       mean, vectors);
      }
    }
  }
}

KERNEL(pool) {
  if (call->operands[OUT].size == 1)
    pool(call, false, true);
  else
    call->data[ROW_COUNTS] ? pool(call, true, false) : pool(call, false, false);
}
