// Depthwise convolution. It reads a window, so it meets no border and no partial vector.
#include "kernels.h"

enum { BATCH = 48 };
// What is added after the sum, because an integer bias is too large to start it exactly.
enum { OFFSET = COLUMN_SUMS };

typedef struct Strip {
  const char *input, *weights, *start, *offset;
  char *out;
  int64_t out_pixel, columns;
  int64_t pixel, tap_y, tap_x, kernel_y, kernel_x, weight_step;
  Ending ending;
} Strip;

// A few pixels of one row. With a known kernel width and stride, each input is loaded once.
INLINE void run_strip(const Strip *s, const int pixels, const int kernel_x, const int stride) {
  for (int64_t c = 0; c < s->columns; c += LANES) {
    Registers sums;
    OPAQUE(s);
    EACH_REGISTER(pixels, 1) sums[i][0] = load(s->start + 4 * c);
    const char *row = s->input + 4 * c, *weights = s->weights + 4 * c;
    const int64_t tap_x = s->tap_x, weight_step = s->weight_step;
    int64_t rows = s->kernel_y;
    do {
      if (kernel_x) {
        Floats w[7];
        UNROLL for (int k = 0; k < kernel_x; k++, weights += weight_step) w[k] = load(weights);
        const char *input = row;
        UNROLL for (int j = 0; j < (pixels - 1) * stride + kernel_x; j++, input += tap_x) {
          __asm__("" : "+r"(input));
          Floats x = in_register(load(input));
          UNROLLED(k, kernel_x)
            if (j >= k && (j - k) % stride == 0 && (j - k) / stride < pixels)
              sums[(j - k) / stride][0] = multiply_add(x, w[k], sums[(j - k) / stride][0]);
        }
      } else {
        for (int64_t k = 0; k < s->kernel_x; k++, weights += weight_step)
          EACH_REGISTER(pixels, 1)
            sums[i][0] =
                multiply_add(load(row + k * tap_x + i * s->pixel), load(weights), sums[i][0]);
      }
      row += s->tap_y;
    } while (--rows);
    OPAQUE(s);
    Ending ending = s->ending;
    char *out[MAX_TILE_ROWS];
    UNROLLED(i, pixels) out[i] = i ? out[i - 1] + s->out_pixel : s->out + c * ending.size;
    if (s->offset)
      EACH_REGISTER(pixels, 1) sums[i][0] += load(s->offset + 4 * c);
    if (ending.scale) {
      ending.scale += 4 * c;
      end_registers(&ending, true, sums, out, 0, s->columns - c, pixels, 1);
    } else {
      end_registers(&ending, false, sums, out, 0, s->columns - c, pixels, 1);
    }
  }
}

// Strips of 8 and 7 pixels keep the multipliers busy, and together fit most widths.
INLINE void run_pixels(Strip *strip, int64_t count, const int kernel_x, const int stride) {
  while (count) {
    int pixels = count >= 8 && count % 7 ? 8 : count >= 7 ? 7 : count == 5 ? 5 : count >= 3 ? 3 : 1;
    if (count == 10 || count == 12) pixels = 5;
    if (pixels == 8)
      run_strip(strip, 8, kernel_x, stride);
    else if (pixels == 7)
      run_strip(strip, 7, kernel_x, stride);
    else if (pixels == 5)
      run_strip(strip, 5, kernel_x, stride);
    else if (pixels == 3)
      run_strip(strip, 3, kernel_x, stride);
    else
      run_strip(strip, 1, kernel_x, stride);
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
  if (p->kernel_x == width && p->stride_x == stride && p->dilation_x == 1)                         \
    return pixels_##width##_##stride;
  SHAPES(MATCH)
  return pixels_0_1;
}

// The weights operand is [panels, taps, columns].
KERNEL(depthwise) {
  const Depthwise *p = call->parameters;
  const Operand *input = &call->operands[INPUT], *weights = &call->operands[WEIGHTS];
  PixelFunction *run = choose_function(p);
  bool direct = ends_in_registers(call) && !call->data[RESIDUAL];
  _Alignas(64) char start[4 * MAX_PANEL], offset[4 * MAX_PANEL], scale[4 * MAX_PANEL];
  Strip strip = {.start = start,
                 .pixel = input->pixel * p->stride_x,
                 .tap_y = input->row * p->dilation_y,
                 .tap_x = input->pixel * p->dilation_x,
                 .kernel_y = p->kernel_y,
                 .kernel_x = p->kernel_x,
                 .weight_step = weights->pixel,
                 .offset = call->data[OFFSET] ? offset : NULL,
                 .ending.size = 4};
  int64_t width = call->step->width, panel = weights->channels;
  for (int64_t column = call->c0, columns; column < call->c1; column += columns) {
    columns = least(panel - column % panel, call->c1 - column);
    load_panel(start, call->data[START], column, columns);
    if (strip.offset) load_panel(offset, call->data[OFFSET], column, columns);
    if (direct) strip.ending = ending_of(call, scale, column, columns);
    strip.weights = at(call, WEIGHTS, column / panel, 0, column % panel);
    strip.columns = direct ? columns : (columns + LANES - 1) / LANES * LANES;
    strip.out_pixel = direct ? call->operands[OUT].pixel : 4 * strip.columns;
    char *out[BATCH];
    const char *residual[BATCH];
    Sums sums = {call->scratch, strip.out_pixel, 0, column, columns, out, residual, NULL};
    // Going down a narrow column finds each row in L1 when it is needed again.
    for (int64_t x = 0, count; x < width; x += count) {
      count = width - x > 16 ? ((width - x) % 7 ? 16 : 14) : width - x;
      for (int64_t y = call->y0; y < call->y1; y++) {
        if (sums.rows + count > BATCH) finish_sums(call, &sums), sums.rows = 0;
        strip.input = at(call, INPUT, y * p->stride_y, x * p->stride_x, column);
        strip.out = direct ? at(call, OUT, y, x, column) : call->scratch + sums.rows * sums.stride;
        run(&strip, count);
        if (direct) continue;
        for (int64_t i = 0; i < count; i++) out[sums.rows + i] = at(call, OUT, y, x + i, 0);
        for (int64_t i = 0; call->data[RESIDUAL] && i < count; i++)
          residual[sums.rows + i] = at(call, RESIDUAL, y, x + i, 0);
        sums.rows += count;
      }
    }
    if (sums.rows) finish_sums(call, &sums);
  }
}
