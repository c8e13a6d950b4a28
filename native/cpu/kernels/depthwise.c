// Depthwise convolution. It reads a window, so it meets no border and no partial vector.
#include "kernels.h"

// For integers, this and the start are padded to whole panels, in the order of the zipped lanes.
enum { ZIPPED_SCALE = COLUMN_SUMS };
enum { BATCH = 48, TAPS_OFFSET = BATCH * 4 * MAX_PANEL };
_Static_assert(TAPS_OFFSET + MAX_DEPTHWISE_TAPS * sizeof(int64_t) <= KERNEL_SCRATCH,
               "the taps must fit in scratch");

// Lists the offsets of the taps that a strip does not reach by itself. Those that only fill up a
// word repeat the last, and have weights of zero.
static int64_t *list_taps(const Call *call, const Dot *dot, int64_t *taps) {
  const Depthwise *p = call->parameters;
  const Operand *input = &call->operands[INPUT];
  int64_t count = 0;
  for (int64_t layer = 0; layer < p->layers; layer++)
    for (int64_t y = 0; y < p->kernel_y; y++)
      for (int64_t x = 0; x < (p->shape ? 1 : p->kernel_x); x++)
        taps[count++] = y * p->dilation_y * input->row + x * p->dilation_x * input->pixel;
  for (; count % dot->taps; count++) taps[count] = taps[count - 1];
  return taps + count;
}

static void apply_strip_epilogue(const Call *call, const Strip *strip, int64_t top, int64_t left,
                                 int64_t width, int64_t column, int64_t columns) {
  char *out[BATCH + LANES];
  const char *residual[BATCH + LANES];
  for (int64_t y = 0; y < strip->rows; y++) {
    list_evenly((const char **)out + y * width, at(call, OUT, top + y, left, 0),
                call->operands[OUT].pixel, width);
    if (call->data[RESIDUAL])
      list_evenly(residual + y * width, at(call, RESIDUAL, top + y, left, 0),
                  call->operands[RESIDUAL].pixel, width);
  }
  apply_epilogue(call, &(Sums){strip->out, strip->out_pixel, strip->rows * width, column, columns,
                               out, residual, NULL});
}

// The weights operand is [panels, words, columns].
KERNEL(depthwise) {
  const Depthwise *p = call->parameters;
  const Operand *input = &call->operands[INPUT], *weights = &call->operands[WEIGHTS];
  const Dot *dot = call->isa->dots[p->dot];
  bool direct = epilogue_runs_in_registers(call) && !call->data[RESIDUAL];
  _Alignas(64) char start[4 * MAX_PANEL];
  int64_t *taps = (int64_t *)(call->scratch + TAPS_OFFSET);
  Strip strip = {.taps = taps,
                 .taps_end = list_taps(call, dot, taps),
                 .row = input->row * p->stride_y,
                 .pixel = input->pixel * (p->shape ? 1 : p->stride_x),
                 .weight_stride = weights->pixel,
                 .flip = (int32_t)p->flip,
                 .epilogue.size = 4};
  int64_t width = call->task->width, panel = weights->channels;
  for (int64_t column = call->c0, columns; column < call->c1; column += columns) {
    columns = least(panel - column % panel, call->c1 - column);
    strip.start = p->integer ? call->data[START] + 4 * column : start;
    if (!p->integer) load_panel(start, call->data[START], column, columns);
    if (direct) strip.epilogue = unscaled_epilogue(call);
    if (direct && p->integer) strip.epilogue.scale = call->data[ZIPPED_SCALE] + 4 * column;
    strip.weights = at(call, WEIGHTS, column / panel, 0, column % panel);
    strip.columns = direct ? columns : (columns + LANES - 1) / LANES * LANES;
    strip.out_pixel = direct ? call->operands[OUT].pixel : 4 * (p->integer ? panel : strip.columns);
    // Going down a narrow column finds each row in L1 when it is needed again.
    for (int64_t x = 0, count; x < width; x += count) {
      count = width - x > 16 ? ((width - x) % 7 ? 16 : 14) : width - x;
      if (p->integer) count = direct ? width : least(width - x, BATCH);
      for (int64_t y = call->y0; y < call->y1; y += strip.rows) {
        strip.rows = direct ? call->y1 - y : least(BATCH / count, call->y1 - y);
        strip.input = at(call, INPUT, y * p->stride_y, x * p->stride_x, column);
        strip.out = direct ? at(call, OUT, y, x, column) : call->scratch;
        strip.out_row = direct ? call->operands[OUT].row : count * strip.out_pixel;
        dot->strips[p->shape](&strip, count);
        if (!direct) apply_strip_epilogue(call, &strip, y, x, count, column, columns);
      }
    }
  }
}
