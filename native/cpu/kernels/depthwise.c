// Depthwise convolution. It reads a window, so it meets no border and no partial vector, unless so
// much of that would be padding that it skips it.
#include "regions.h"

// For integers, this and the start are padded to whole panels, in the order of the zipped lanes.
enum { ZIPPED_SCALE = COLUMN_SUMS };
enum { BATCH = 48, TAPS_OFFSET = BATCH * 4 * MAX_PANEL };
_Static_assert(TAPS_OFFSET + MAX_DEPTHWISE_TAPS * sizeof(int64_t) <= KERNEL_SCRATCH,
               "the taps must fit in scratch");

// Lists the offsets of the taps that a strip does not reach by itself. Those that only fill up a
// word repeat the last, and have weights of zero. The second layer starts with the middle row,
// which tends to have the largest weights, so that it takes any spare tap of the first layer's last
// word.
static int64_t *list_taps(const Call *call, const Dot *dot, int64_t *taps) {
  const Depthwise *p = call->parameters;
  const Operand *input = &call->operands[INPUT];
  int64_t count = 0;
  for (int64_t layer = 0; layer < p->layers; layer++)
    for (int64_t y = 0; y < p->kernel_y; y++)
      for (int64_t x = 0; x < (p->shape ? 1 : p->kernel_x); x++)
        taps[count++] = (y + layer * (p->kernel_y / 2)) % p->kernel_y * p->dilation_y * input->row +
                        x * p->dilation_x * input->pixel;
  for (; count % dot->taps; count++) taps[count] = taps[count - 1];
  return taps + count;
}

// Few weights need more than one layer, so most panels end in words of zeros.
static int64_t words_in_use(const char *weights, int64_t words, int64_t word_bytes) {
  for (; words > 1; words--) {
    Ints bits = {0};
    for (int64_t i = (words - 1) * word_bytes; i < words * word_bytes; i += VECTOR_BYTES)
      bits |= (Ints)load(weights + i);
    if (any(bits != 0)) break;
  }
  return words;
}

static void apply_strip_epilogue(const Call *call, const Strip *strip, int64_t top, int64_t left,
                                 int64_t width, int64_t step, int64_t column, int64_t columns) {
  char *out[BATCH + LANES];
  const char *residual[BATCH + LANES];
  for (int64_t y = 0; y < strip->rows; y++) {
    list_evenly((const char **)out + y * width, at(call, OUT, top + y, left, 0),
                call->operands[OUT].pixel * step, width);
    if (call->data[RESIDUAL])
      list_evenly(residual + y * width, at(call, RESIDUAL, top + y, left, 0),
                  call->operands[RESIDUAL].pixel * step, width);
  }
  apply_epilogue(call, &(Sums){strip->out, strip->out_pixel, strip->rows * width, column, columns,
                               out, residual, NULL});
}

INLINE bool stores_directly(const Call *call) {
  return epilogue_runs_in_registers(call) && !call->data[RESIDUAL];
}

// The weights operand is [panels, words, columns].
static void convolve_window(const Call *call) {
  const Depthwise *p = call->parameters;
  // Pixels that lie a dilation apart share their inputs, as neighbours do without one.
  const int64_t step = p->shape ? p->dilation_x : 1;
  const Operand *input = &call->operands[INPUT], *weights = &call->operands[WEIGHTS];
  const Dot *dot = call->isa->dots[p->dot];
  const bool direct = stores_directly(call);
  _Alignas(64) char start[4 * MAX_PANEL];
  int64_t *taps = (int64_t *)(call->scratch + TAPS_OFFSET);
  Strip strip = {.taps = taps,
                 .taps_end = list_taps(call, dot, taps),
                 .row = input->row * p->stride_y,
                 .pixel = input->pixel * (p->shape ? step : p->stride_x),
                 .weight_stride = weights->pixel,
                 .flip = (int32_t)p->flip,
                 .epilogue.size = 4};
  int64_t width = call->task->width, panel = weights->channels;
  const int64_t words = (strip.taps_end - taps) / dot->taps,
                word_bytes = (p->shape ? p->kernel_x : 1) * 4 * panel;
  for (int64_t column = call->c0, columns; column < call->c1; column += columns) {
    columns = least(panel - column % panel, call->c1 - column);
    strip.start = p->integer ? call->data[START] + 4 * column : start;
    if (!p->integer) load_panel(start, call->data[START], column, columns);
    if (direct) strip.epilogue = unscaled_epilogue(call);
    if (direct && p->integer) strip.epilogue.scale = call->data[ZIPPED_SCALE] + 4 * column;
    strip.weights = at(call, WEIGHTS, column / panel, 0, column % panel);
    if (p->integer && p->layers > 1)
      strip.taps_end = taps + dot->taps * words_in_use(strip.weights, words, word_bytes);
    strip.columns = direct ? columns : (columns + LANES - 1) / LANES * LANES;
    strip.out_pixel =
        direct ? call->operands[OUT].pixel * step : 4 * (p->integer ? panel : strip.columns);
    // Going down a narrow column finds each row in L1 when it is needed again.
    for (int64_t phase = 0; phase < least(step, width); phase++)
      for (int64_t x = phase, left = divide_up(width - phase, step), count; left;
           x += count * step, left -= count) {
        count = left > 16 ? (left % 7 ? 16 : 14) : left;
        if (p->integer) count = direct ? left : least(left, BATCH);
        for (int64_t y = call->y0; y < call->y1; y += strip.rows) {
          strip.rows = direct ? call->y1 - y : least(BATCH / count, call->y1 - y);
          strip.input = at(call, INPUT, y * p->stride_y, x * p->stride_x, column);
          strip.out = direct ? at(call, OUT, y, x, column) : call->scratch;
          strip.out_row = direct ? call->operands[OUT].row : count * strip.out_pixel;
          dot->strips[p->shape](&strip, count);
          if (!direct) apply_strip_epilogue(call, &strip, y, x, count, step, column, columns);
        }
      }
  }
}

// Where a tap lies in the input and in the weights.
typedef struct Tap {
  int64_t input, weights;
} Tap;
_Static_assert(MAX_DEPTHWISE_TAPS * sizeof(Tap) <= KERNEL_SCRATCH, "the taps must fit in scratch");

typedef struct Pixel {
  const Tap *taps, *taps_end;
  const char *input, *residual;
  char *out;
  // Or NULL, if the epilogue cannot run in registers.
  const RegisterEpilogue *epilogue;
} Pixel;

// A few vectors of a pixel's channels, of which the last has `last` lanes.
INLINE void convolve_channels(const Call *call, const Pixel *pixel, int64_t column, int64_t last,
                              const int vectors) {
#define LOAD(from) load_up_to(from + 4 * column + v * VECTOR_BYTES, v + 1 < vectors ? LANES : last)
  Registers sums;
  UNROLLED(v, vectors) sums[0][v] = call->data[START] ? LOAD(call->data[START]) : splat(0);
  for (const Tap *tap = pixel->taps; tap < pixel->taps_end; tap++)
    UNROLLED(v, vectors)
      sums[0][v] = multiply_add(LOAD(pixel->input + tap->input),
                                LOAD(call->data[WEIGHTS] + tap->weights), sums[0][v]);
  if (pixel->epilogue) {
    store_real(pixel->epilogue, sums, &pixel->out, pixel->epilogue->size * column, last, 1,
               vectors);
    return;
  }
  Floats values[MAX_TILE_VECTORS];
  UNROLLED(v, vectors) values[v] = sums[0][v];
  apply_epilogue(call, &(Sums){(char *)values, 0, 1, column, (vectors - 1) * LANES + last,
                               &pixel->out, &pixel->residual, NULL});
}

// Positions that lie a dilation apart come one after the other, while their shared input is cached.
#define EACH_BY_PHASE(i, first, end, dilation)                                                     \
  for (int64_t phase = (first); phase < least((first) + (dilation), end); phase++)                 \
    for (int64_t i = phase; i < (end); i += (dilation))

// One row of a region. An input in place is fetched best along the channels of a pixel.
static void convolve_region(const Call *call, const Region *region, int64_t c0, int64_t c1) {
  const Depthwise *p = call->parameters;
  const Operand *o = call->operands;
  const RegisterEpilogue epilogue = unscaled_epilogue(call);
  Tap *taps = (Tap *)call->scratch, *end = taps;
  EACH_TAP(y, x, region)
    *end++ = (Tap){(y * p->dilation_y - p->top) * o[INPUT].row +
                       (x * p->dilation_x - p->left) * o[INPUT].pixel,
                   (y * p->kernel_x + x) * o[WEIGHTS].pixel};
  const int64_t y = region->y.first;
  EACH_BY_PHASE(x, region->x.first, region->x.end, p->dilation_x) {
    const Pixel pixel = {taps,
                         end,
                         at(call, INPUT, y * p->stride_y, x * p->stride_x, 0),
                         call->data[RESIDUAL] ? at(call, RESIDUAL, y, x, 0) : NULL,
                         at(call, OUT, y, x, 0),
                         stores_directly(call) ? &epilogue : NULL};
    int64_t c = c0;
    for (; c + MAX_TILE_VECTORS * LANES <= c1; c += MAX_TILE_VECTORS * LANES)
      convolve_channels(call, &pixel, c, LANES, MAX_TILE_VECTORS);
    for (; c < c1; c += LANES) convolve_channels(call, &pixel, c, least(c1 - c, LANES), 1);
  }
}

// The weights operand is [1, taps, channels].
static void convolve_skipping(const Call *call) {
  enum { CHANNELS_IN_CACHE = 512 };
  const Depthwise *p = call->parameters;
  const Operand *input = &call->operands[INPUT];
  const Axis down = {input->rows, p->top, p->kernel_y, p->stride_y, p->dilation_y},
             across = {input->width, p->left, p->kernel_x, p->stride_x, p->dilation_x};
  for (int64_t c = call->c0; c < call->c1; c += CHANNELS_IN_CACHE)
    EACH_BY_PHASE(y, call->y0, call->y1, p->dilation_y)
      EACH_SPAN(x, &across, 0, call->task->width)
        convolve_region(call, &(Region){0, 1, span_from(&down, y, y + 1), x}, c,
                        least(c + CHANNELS_IN_CACHE, call->c1));
}

KERNEL(depthwise) {
  ((const Depthwise *)call->parameters)->images ? convolve_skipping(call) : convolve_window(call);
}
