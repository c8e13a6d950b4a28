// Depthwise convolution and pooling. Both read a window, so they meet no border and no tail.
#include "kernels.h"

enum { MAX_PIXELS = 8, BATCH = 32 };

typedef struct Strip {
  const char *input, *weights, *start;
  char *out;
  int64_t out_pixel, columns;
  int64_t pixel, tap_y, tap_x, kernel_y, kernel_x, weight_step;
  bool clamps;
  float low, high;
} Strip;

// A few pixels of one row. With a known kernel width and stride, each input is loaded once.
INLINE void run_strip(const Strip *strip, const int pixels, const int kernel_x, const int stride) {
  const Strip s = *strip;
  for (int64_t c = 0; c < 4 * s.columns; c += VECTOR_BYTES) {
    Floats sums[MAX_PIXELS];
    UNROLL for (int i = 0; i < pixels; i++) sums[i] = load(s.start + c);
    const char *row = s.input + c, *weights = s.weights + c;
    for (int64_t y = 0; y < s.kernel_y; y++, row += s.tap_y) {
      if (kernel_x) {
        Floats w[7];
        UNROLL for (int k = 0; k < kernel_x; k++, weights += s.weight_step) w[k] = load(weights);
        const char *input = row;
        UNROLL for (int j = 0; j < (pixels - 1) * stride + kernel_x; j++, input += s.tap_x) {
          // Hiding the pointer keeps the compiler from storing an offset for every pixel.
          __asm__("" : "+r"(input));
          Floats x = in_register(load(input));
          UNROLL for (int k = 0; k < kernel_x; k++)
            if (j >= k && (j - k) % stride == 0 && (j - k) / stride < pixels)
              sums[(j - k) / stride] = multiply_add(x, w[k], sums[(j - k) / stride]);
        }
      } else {
        for (int64_t k = 0; k < s.kernel_x; k++, weights += s.weight_step)
          UNROLL for (int i = 0; i < pixels; i++)
            sums[i] = multiply_add(load(row + k * s.tap_x + i * s.pixel), load(weights), sums[i]);
      }
    }
    if (s.clamps) UNROLL for (int i = 0; i < pixels; i++) sums[i] = clamp(sums[i], splat(s.low), splat(s.high));
    if (c + VECTOR_BYTES <= 4 * s.columns)
      UNROLL for (int i = 0; i < pixels; i++) store(s.out + i * s.out_pixel + c, sums[i]);
    else
      UNROLL for (int i = 0; i < pixels; i++) store_part(s.out + i * s.out_pixel + c, sums[i], s.columns - c / 4);
  }
}

// Strips of 8 and 7 pixels keep the multipliers busy, and together fit most widths.
INLINE void run_pixels(Strip *strip, int64_t count, const int kernel_x, const int stride) {
  while (count) {
    int pixels = count >= 8 && count % 7 ? 8 : count >= 7 ? 7 : count >= 3 ? 3 : 1;
    if (pixels == 8) run_strip(strip, 8, kernel_x, stride);
    else if (pixels == 7) run_strip(strip, 7, kernel_x, stride);
    else if (pixels == 3) run_strip(strip, 3, kernel_x, stride);
    else run_strip(strip, 1, kernel_x, stride);
    strip->input += pixels * strip->pixel;
    strip->out += pixels * strip->out_pixel;
    count -= pixels;
  }
}

typedef void PixelFunction(Strip *, int64_t count);
#define SHAPES(X) X(3, 1) X(3, 2) X(5, 1) X(5, 2) X(7, 1) X(0, 1)
#define PIXEL_FUNCTION(width, stride)                                                              \
  static void pixels_##width##_##stride(Strip *strip, int64_t count) {                             \
    run_pixels(strip, count, width, stride);                                                       \
  }
SHAPES(PIXEL_FUNCTION)

static PixelFunction *choose_function(const Depthwise *p) {
#define MATCH(width, stride)                                                                       \
  if (p->kernel_x == width && p->stride_x == stride && p->dilation_x == 1) return pixels_##width##_##stride;
  SHAPES(MATCH)
  return pixels_0_1;
}

// The weights operand is [panels, taps, columns].
KERNEL(depthwise) {
  const Depthwise *p = call->parameters;
  const Operand *input = &call->operands[INPUT], *weights = &call->operands[WEIGHTS];
  PixelFunction *run = choose_function(p);
  bool direct = finishes_simply(call) && !call->data[RESIDUAL];
  _Alignas(64) char start[4 * MAX_PANEL];
  Strip strip = {.start = start,
                 .pixel = input->pixel * p->stride_x,
                 .tap_y = input->row * p->dilation_y,
                 .tap_x = input->pixel * p->dilation_x,
                 .kernel_y = p->kernel_y,
                 .kernel_x = p->kernel_x,
                 .weight_step = weights->pixel,
                 .clamps = direct && clamps(call->parameters),
                 .low = (float)p->low,
                 .high = (float)p->high};
  int64_t width = call->step->width, panel = weights->channels;
  for (int64_t column = call->c0, columns; column < call->c1; column += columns) {
    columns = least(panel - column % panel, call->c1 - column);
    for (int64_t c = 0; c < columns; c += LANES)
      store(start + 4 * c, call->data[START] ? load_up_to(call->data[START] + 4 * (column + c), columns - c) : splat(0));
    strip.weights = at(call, WEIGHTS, column / panel, 0, column % panel);
    strip.columns = direct ? columns : (columns + LANES - 1) / LANES * LANES;
    strip.out_pixel = direct ? call->operands[OUT].pixel : 4 * strip.columns;
    char *out[BATCH];
    const char *residual[BATCH];
    Sums sums = {call->scratch, strip.out_pixel, 0, column, columns, out, residual, NULL};
    for (int64_t y = call->y0; y < call->y1; y++) {
      strip.input = at(call, INPUT, y * p->stride_y, 0, column);
      if (direct) {
        strip.out = at(call, OUT, y, 0, column);
        run(&strip, width);
        continue;
      }
      for (int64_t x = 0, count; x < width; x += count) {
        count = width - x > BATCH ? 28 : width - x;
        if (sums.rows + count > BATCH) finish_sums(call, &sums), sums.rows = 0;
        strip.out = call->scratch + sums.rows * sums.stride;
        run(&strip, count);
        for (int64_t i = 0; i < count; i++) out[sums.rows + i] = at(call, OUT, y, x + i, 0);
        for (int64_t i = 0; call->data[RESIDUAL] && i < count; i++)
          residual[sums.rows + i] = at(call, RESIDUAL, y, x + i, 0);
        sums.rows += count;
      }
    }
    if (sums.rows) finish_sums(call, &sums);
  }
}

enum { ROW_COUNTS = 2, COLUMN_COUNTS };

INLINE void pool_vectors(const Pool *p, const char *input, Strides taps, char *out, int64_t left,
                         float count, const bool mean, const int vectors) {
  Floats totals[4];
  UNROLL for (int v = 0; v < vectors; v++) totals[v] = splat(mean ? 0 : -INFINITY);
  for (int64_t y = 0; y < p->kernel_y; y++, input += taps.row) {
    Floats rows[4];
    UNROLL for (int v = 0; v < vectors; v++) rows[v] = load(input + v * VECTOR_BYTES);
    for (int64_t x = 1; x < p->kernel_x; x++)
      UNROLL for (int v = 0; v < vectors; v++)
        rows[v] = (mean ? plus : maximum)(rows[v], load(input + x * taps.column + v * VECTOR_BYTES));
    UNROLL for (int v = 0; v < vectors; v++) totals[v] = (mean ? plus : maximum)(totals[v], rows[v]);
  }
  UNROLL for (int v = 0; v < vectors; v++)
    store_up_to(out + v * VECTOR_BYTES, mean ? totals[v] / count : totals[v], left - v * LANES);
}

INLINE void pool(const Call *call, const bool mean) {
  const Pool p = *(const Pool *)call->parameters;
  const Strides taps = {call->operands[INPUT].row * p.dilation_y, call->operands[INPUT].pixel * p.dilation_x};
  const int64_t columns = call->c1 - call->c0, width = call->step->width;
  const int64_t in_pixel = call->operands[INPUT].pixel * p.stride_x, out_pixel = call->operands[OUT].pixel;
  for (int64_t y = call->y0; y < call->y1; y++) {
    const char *input = at(call, INPUT, y * p.stride_y, 0, call->c0);
    char *out = at(call, OUT, y, 0, call->c0);
    for (int64_t x = 0; x < width; x++, input += in_pixel, out += out_pixel) {
      float count = mean ? load_float(call->data[ROW_COUNTS] + 4 * y) * load_float(call->data[COLUMN_COUNTS] + 4 * x) : 1;
      int64_t c = 0;
      for (; c + 4 * LANES <= columns; c += 4 * LANES)
        pool_vectors(&p, input + 4 * c, taps, out + 4 * c, 4 * LANES, count, mean, 4);
      for (; c < columns; c += LANES) pool_vectors(&p, input + 4 * c, taps, out + 4 * c, columns - c, count, mean, 1);
    }
  }
}

KERNEL(pool) { call->data[ROW_COUNTS] ? pool(call, true) : pool(call, false); }
