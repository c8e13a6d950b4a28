// Depthwise convolution of floats. A strip is a few neighbouring pixels of one output row, by one
// vector of channels. Its sums stay in registers.
#include "kernels.h"

enum { TAP_BLOCK = 256 };

// With a known kernel width and stride, each input is loaded once.
INLINE void run_strip(const Strip *s, const char *corner, char *first_out, const int pixels,
                      const int width, const int stride) {
  for (int64_t c = 0; c < 4 * s->columns; c += VECTOR_BYTES) {
    Registers sums;
    Floats totals[MAX_TILE_ROWS] = {0};
    OPAQUE(s);
    EACH_REGISTER(pixels, 1) sums[i][0] = load(s->start + c);
    const char *weights = s->weights + c;
    const int64_t *tap = s->taps, pixel = s->pixel, weight_stride = s->weight_stride;
    do {
      // Only the code for any shape meets filters long enough to be summed in blocks.
      if (width == 1 && __builtin_expect((tap - s->taps) % TAP_BLOCK == TAP_BLOCK - 1, false))
        UNROLLED(i, pixels) carry(&totals[i], &sums[i][0]);
      Floats w[7];
      UNROLL for (int k = 0; k < width; k++, weights += weight_stride) w[k] = load(weights);
      const char *input = corner + c + *tap;
      UNROLL for (int j = 0; j < (pixels - 1) * stride + width; j++, input += pixel) {
        __asm__("" : "+r"(input));
        const Floats x = in_register(load(input));
        UNROLLED(k, width)
          if (j >= k && (j - k) % stride == 0 && (j - k) / stride < pixels)
            sums[(j - k) / stride][0] = multiply_add(x, w[k], sums[(j - k) / stride][0]);
      }
    } while (++tap < s->taps_end);
    if (width == 1 && s->taps_end - s->taps >= TAP_BLOCK)
      UNROLLED(i, pixels) sums[i][0] += totals[i];
    OPAQUE(s);
    const RegisterEpilogue epilogue = s->epilogue;
    char *out[MAX_TILE_ROWS];
    UNROLLED(i, pixels) out[i] = i ? out[i - 1] + s->out_pixel : first_out + c / 4 * epilogue.size;
    store_real(&epilogue, sums, out, 0, s->columns - c / 4, pixels, 1);
  }
}

// Strips of 8 and 7 pixels keep the multipliers busy, and together fit most widths.
INLINE void run_row(const Strip *strip, int64_t y, int64_t count, const int width,
                    const int stride) {
  const char *input = strip->input + y * strip->row;
  char *out = strip->out + y * strip->out_row;
  while (count) {
    int pixels = count >= 8 && count % 7 ? 8 : count >= 7 ? 7 : count == 5 ? 5 : count >= 3 ? 3 : 1;
    if (count == 10 || count == 12) pixels = 5;
    if (pixels == 8)
      run_strip(strip, input, out, 8, width, stride);
    else if (pixels == 7)
      run_strip(strip, input, out, 7, width, stride);
    else if (pixels == 5)
      run_strip(strip, input, out, 5, width, stride);
    else if (pixels == 3)
      run_strip(strip, input, out, 3, width, stride);
    else
      run_strip(strip, input, out, 1, width, stride);
    input += pixels * stride * strip->pixel;
    out += pixels * strip->out_pixel;
    count -= pixels;
  }
}

#define STRIP_FUNCTION(width, stride)                                                              \
  static void strips_##width##_##stride(const Strip *strip, int64_t count) {                       \
    for (int64_t y = 0; y < strip->rows; y++) run_row(strip, y, count, width, stride);             \
  }
STRIP_SHAPES(STRIP_FUNCTION)
#define STRIP_ENTRY(width, stride) strips_##width##_##stride,
#define DOT_STRIPS .strips = {STRIP_SHAPES(STRIP_ENTRY)}, .taps = 1
