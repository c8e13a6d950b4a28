// Matrix products and convolutions. Each output pixel is a row, whose taps are read in place.
#include "kernels.h"

enum {
  // Rows that share one pass over a panel of weights.
  CHUNK = 256,
  LISTED = CHUNK + 8,
  // Rows whose sums wait in L1 to be finished.
  BATCH = 24,
  // Steps in one pass, so that their weights and the next ones stay in L2.
  BLOCK_STEPS = 512,
  // With this many rows, 4-bit weights are turned into floats once and not in every tile.
  ROWS_WORTH_EXPANDING = 24,
  SUM_BYTES = 4 * MAX_PANEL,
};

typedef struct Chunk {
  const char *input[LISTED], *residual[LISTED];
  char *out[LISTED], *partial[LISTED], *raw[2 * BATCH];
  int64_t count;
  float row_scales[CHUNK];
  int32_t row_zeros[CHUNK], row_sums[CHUNK];
  // Whether rows differ in scale or zero point. If not, theirs are these.
  bool rows_differ;
  float scale;
  int32_t zero;
  // The input rows of a dot that needs them evenly spaced.
  const char *gathered[CHUNK];
  int64_t gathered_group;
} Chunk;

enum {
  PARTIAL_OFFSET = 16 << 10,
  RAW_OFFSET = PARTIAL_OFFSET + (CHUNK + 32) * SUM_BYTES,
  GATHER_OFFSET = RAW_OFFSET + 64 * SUM_BYTES,
};
_Static_assert(sizeof(Chunk) <= PARTIAL_OFFSET &&
                   GATHER_OFFSET + 32 * (GATHERED_BYTES + 64) <= KERNEL_SCRATCH,
               "a chunk must fit in scratch");

// The addresses of `count` pixels from (y, x) on, in an operand that is read with these strides.
INLINE void list_pixels(const char **list, const char *data, int64_t row, int64_t pixel,
                        int64_t width, int64_t y, int64_t x, int64_t count) {
  if (width == 1 || row == width * pixel) {
    list_evenly(list, data + y * row + x * pixel, width == 1 ? row : pixel, count);
    return;
  }
  for (int64_t run; count; count -= run, list += run, y++, x = 0) {
    run = least(count, width - x);
    list_evenly(list, data + y * row + x * pixel, pixel, run);
  }
}

static void list_chunk(const Call *call, Chunk *chunk, int64_t first) {
  const Gemm *gemm = call->parameters;
  const Operand *o = call->operands;
  int64_t width = call->step->width, y = first / width, x = first % width, count = chunk->count;
  list_pixels(chunk->input, call->data[INPUT], o[INPUT].row * gemm->stride_y,
              o[INPUT].pixel * gemm->stride_x, width, y, x, count);
  list_pixels((const char **)chunk->out, call->data[OUT], o[OUT].row, o[OUT].pixel, width, y, x,
              count);
  if (call->data[RESIDUAL])
    list_pixels(chunk->residual, call->data[RESIDUAL], o[RESIDUAL].row, o[RESIDUAL].pixel, width, y,
                x, count);
  bool dynamic = call->data[ROW_PARAMETERS];
  chunk->rows_differ = dynamic && (gemm->block_bytes || (o[ROW_PARAMETERS].row && count > 1));
  for (int64_t i = 0; dynamic && i < count; i++) {
    chunk->row_scales[i] = load_float(at(call, ROW_PARAMETERS, first + i, 0, 0));
    chunk->row_zeros[i] = (int32_t)load_float(at(call, ROW_PARAMETERS, first + i, 0, 1));
  }
  chunk->scale = dynamic ? chunk->row_scales[0] : 1;
  chunk->zero =
      (int32_t)gemm->input_zero + (dynamic && !chunk->rows_differ ? chunk->row_zeros[0] : 0);
  chunk->gathered_group = -1;
}

INLINE int64_t tap_offset(const Call *call, int64_t y, int64_t x) {
  const Gemm *gemm = call->parameters;
  const Operand *input = &call->operands[INPUT];
  return y * gemm->dilation_y * input->row + x * gemm->dilation_x * input->pixel;
}

// Lists where steps [step, end) are in a row, and returns how far it got.
static int64_t list_segments(const Call *call, Tiles *tiles, Segment *segments, int64_t base,
                             int64_t step, int64_t end) {
  const Gemm *gemm = call->parameters;
  int64_t tap = step ? step / gemm->steps : 0, within = step - tap * gemm->steps, count = 0;
  int64_t y = tap ? tap / gemm->tap_columns : 0, x = tap - y * gemm->tap_columns;
  for (; step < end && count < MAX_SEGMENTS; within = 0) {
    int64_t steps = least(gemm->steps - within, end - step);
    int64_t begin = base + tap_offset(call, y, x) + 4 * within;
    segments[count++] = (Segment){begin, begin + 4 * steps};
    step += steps;
    if (++x == gemm->tap_columns) x = 0, y++;
  }
  tiles->segments_end = segments + count;
  return step;
}

// Copies each row's taps together, and pads them with zeros.
static void gather_rows(const Call *call, Chunk *chunk, int64_t base, int64_t stride) {
  const Gemm *gemm = call->parameters;
  char *first = call->scratch + GATHER_OFFSET;
  int64_t taps = gemm->tap_rows * gemm->tap_columns, run = 4 * gemm->steps;
  const int32_t flip = (int32_t)gemm->flip;
  for (int64_t i = 0; i < chunk->count; i++) chunk->gathered[i] = first + i * stride;
  for (int64_t tap = 0; tap < taps; tap++) {
    int64_t offset = base + tap_offset(call, tap / gemm->tap_columns, tap % gemm->tap_columns);
    for (int64_t i = 0; i < chunk->count; i++) {
      const char *from = chunk->input[i] + offset;
      char *to = first + i * stride + tap * run;
      for (int64_t k = 0; k < run; k += VECTOR_BYTES)
        store(to + k, (Floats)((Ints)load_up_to(from + k, (run - k) / 4) ^ flip));
      if (tap == taps - 1 && taps * run % VECTOR_BYTES) store(to + run, splat(0));
    }
  }
}

// Weights that have a zero point need the sum of each row's input, as the dot sees it.
static void sum_rows(const Call *call, const Dot *dot, Chunk *chunk, int64_t base) {
  const Gemm *gemm = call->parameters;
  uint8_t bias = dot->signed_input ? 128 : 0, flip = (uint8_t)gemm->flip ^ bias;
  for (int64_t i = 0; i < chunk->count; i++) {
    uint32_t sum = 0;
    for (int64_t tap = 0; tap < gemm->tap_rows * gemm->tap_columns; tap++) {
      const uint8_t *bytes = (const uint8_t *)chunk->input[i] + base +
                             tap_offset(call, tap / gemm->tap_columns, tap % gemm->tap_columns);
      for (int64_t k = 0; k < gemm->run_bytes; k++) sum += (uint32_t)(bytes[k] ^ flip) - bias;
    }
    chunk->row_sums[i] = (int32_t)sum;
  }
}

// sums[row][column] -= (rows[row] + shift) * columns[column], in floats for a dot of blocks.
INLINE void subtract_outer(const Sums *sums, const int32_t *rows, int32_t shift,
                           const char *columns, const bool real) {
  for (int64_t c = 0; c < sums->columns; c += LANES) {
    Floats factors = load_up_to(columns + 4 * (sums->column + c), sums->columns - c);
    char *values = (char *)sums->values + 4 * c;
    for (int64_t i = 0, count = sums->rows, stride = sums->stride; i < count; i++, values += stride)
      store(values, real ? multiply_add(factors, splat((float)-(rows[i] + shift)), load(values))
                         : (Floats)((Words)load(values) - (Words)factors * (uint32_t)rows[i]));
  }
}

// Whether an operand is too large to still be near, so that asking for its lines early pays.
INLINE bool is_far(const Call *call, int index) {
  const Operand *operand = &call->operands[index];
  return operand->space != SPACE_window && operand->rows * operand->row > 64 << 10;
}

INLINE void fetch_rows(const char *const *rows, int64_t count, int64_t size, int64_t column,
                       int64_t columns) {
  for (int64_t i = 0; i < count; i++)
    for (int64_t offset = size * column; offset < size * (column + columns); offset += 64)
      __builtin_prefetch(rows[i] + offset);
}

static void load_start(const Call *call, int32_t zero, char *start, int64_t column,
                       int64_t columns) {
  const Gemm *gemm = call->parameters;
  for (int64_t c = 0; c < columns; c += LANES) {
    int64_t offset = 4 * (column + c);
    // The next panel's numbers were last used a whole run ago.
    UNROLL for (int vector = START; vector <= COLUMN_SUMS;
                vector++) if (vector != RESIDUAL && call->data[vector])
        __builtin_prefetch(call->data[vector] + offset + 4 * gemm->panel);
    Floats x = call->data[START] ? load_up_to(call->data[START] + offset, columns - c) : splat(0);
    if (call->data[COLUMN_SUMS])
      x = (Floats)((Words)x - (Words)load_up_to(call->data[COLUMN_SUMS] + offset, columns - c) *
                                  (uint32_t)zero);
    store(start + 4 * c, x);
  }
}

// The last pass over a panel, when the tiles cannot finish their own sums.
static void multiply_and_finish(const Call *call, const Dot *dot, Tiles *tiles, Chunk *chunk,
                                int64_t column) {
  char *raw = call->scratch + RAW_OFFSET;
  int64_t columns = tiles->columns, stride = 4 * ((columns + LANES - 1) / LANES * LANES);
  int64_t batch = dot->whole ? dot->rows[0] : BATCH;
  tiles->columns = stride / 4;
  tiles->out = chunk->raw;
  list_evenly((const char **)chunk->raw, raw, stride, 2 * BATCH);
  for (int64_t row = 0, rows; row < chunk->count; row += rows) {
    // A short remainder joins the batch before it, so that no tile is very low.
    rows = chunk->count - row < batch * 3 / 2 ? chunk->count - row : batch;
    if (is_far(call, OUT))
      fetch_rows((const char *const *)chunk->out + row, rows, call->operands[OUT].size, column,
                 columns);
    if (is_far(call, RESIDUAL))
      fetch_rows(chunk->residual + row, rows, call->operands[RESIDUAL].size, column, columns);
    multiply_rows(dot, tiles, 0, rows);
    tiles->input += rows, tiles->start += rows * tiles->start_step;
    Sums sums = {raw, stride, rows, column, columns, chunk->out + row, chunk->residual + row, NULL};
    if (call->data[ROW_PARAMETERS]) sums.row_scales = chunk->row_scales + row;
    if (chunk->rows_differ) {
      if (dot->form == FORM_blocks)
        subtract_outer(&sums, chunk->row_zeros + row, 128, call->data[COLUMN_SUMS], true);
      else
        subtract_outer(&sums, chunk->row_zeros + row, 0, call->data[COLUMN_SUMS], false);
    }
    if (call->data[WEIGHT_ZEROS])
      subtract_outer(&sums, chunk->row_sums + row, 0, call->data[WEIGHT_ZEROS], false);
    finish_sums(call, &sums);
  }
}

static void multiply_panel(const Call *call, const Dot *dot, Chunk *chunk, const char *weights,
                           int64_t base, int64_t column, int64_t columns) {
  const Gemm *gemm = call->parameters;
  _Alignas(64) char start[SUM_BYTES], scale[SUM_BYTES], bias[SUM_BYTES];
  const Dot *narrow = dot->expand && chunk->count >= ROWS_WORTH_EXPANDING ? dot : NULL;
  if (narrow) dot = call->isa->dots[0];
  if (dot->form != FORM_blocks) load_start(call, chunk->zero, start, column, columns);
  Segment segments[MAX_SEGMENTS];
  int64_t weight_step = call->operands[WEIGHTS].pixel, total = call->operands[WEIGHTS].width;
  if (narrow) weight_step = 4 * gemm->panel, total = gemm->steps;
  if (gemm->triangle == TRIANGLE_steps) total = least(total, call->y1);
  int vectors =
      (int)(dot->form == FORM_pairs ? 2 * gemm->panel / LANES : (columns - 1) / LANES + 1);
  int height = tile_height(dot, vectors, total), passes = ((int)chunk->count + height - 1) / height;
  Tiles tiles = {.input = dot->whole ? chunk->gathered : chunk->input,
                 .segments = segments,
                 .segments_end = segments + 1,
                 .weight_step = weight_step,
                 .upcoming_step = (int)(least(weight_step, 64 * passes) + passes - 1) / passes,
                 .start = start,
                 .out = chunk->partial,
                 .columns = (columns + LANES - 1) / LANES * LANES,
                 .vectors = vectors,
                 .height = height,
                 .ending.size = 4,
                 .flip = (uint32_t)gemm->flip,
                 .block_bytes = gemm->block_bytes,
                 .panel = gemm->panel,
                 .scale_size = gemm->scale_size,
                 .has_zeros = gemm->has_zeros};
  if (dot->form == FORM_blocks) tiles.upcoming_step = passes > 1 ? weight_step / passes : 0;
  int64_t blocks = (total + BLOCK_STEPS - 1) / BLOCK_STEPS;
  int64_t block = blocks > 1 ? (total / blocks + 8) & ~7 : total;
  for (int64_t step = 0;;) {
    int64_t end = total;
    if (dot->whole || dot->form == FORM_blocks)
      segments[0] = (Segment){0, dot->whole ? 4 * total : gemm->run_bytes};
    else
      end = list_segments(call, &tiles, segments, base, step, least(step + block, total));
    if (narrow) {
      tiles.weights = call->scratch + GATHER_OFFSET;
      tiles.upcoming = narrow->expand(&tiles, weights, call->operands[WEIGHTS].pixel, step, end);
    } else {
      tiles.weights = weights + step * weight_step;
      tiles.upcoming = weights + end * weight_step;
    }
    if (end == total) break;
    char *partial = call->scratch + PARTIAL_OFFSET;
    if (!step) list_evenly((const char **)chunk->partial, partial, 4 * tiles.columns, chunk->count);
    multiply_rows(dot, &tiles, 0, chunk->count);
    tiles.start = partial;
    tiles.start_step = 4 * tiles.columns;
    step = end;
  }
  tiles.columns = columns;
  bool scales = gemm->integer && !gemm->rounds && !gemm->activation && !chunk->rows_differ;
  if (!(scales || ends_in_registers(call)) || call->data[WEIGHT_ZEROS]) {
    multiply_and_finish(call, dot, &tiles, chunk, column);
    return;
  }
  tiles.out = chunk->out;
  tiles.residual = call->data[RESIDUAL] ? chunk->residual : NULL;
  tiles.ending = ending_of(call, scale, column, columns);
  if (scales) {
    load_panel(scale, call->data[SCALE], column, columns);
    load_panel(bias, call->data[BIAS], column, columns);
    for (int64_t c = 0; c < 4 * columns; c += VECTOR_BYTES)
      store(scale + c, chunk->scale * load(scale + c));
    tiles.ending.scale = scale, tiles.ending.bias = bias;
  }
  tiles.out_offset = tiles.ending.size * column;
  tiles.residual_offset = 4 * column;
  if (tiles.residual && gemm->rounds) tiles.addition = addition_of(call->parameters);
  tiles.fetches_out = is_far(call, OUT);
  multiply_rows(dot, &tiles, 0, chunk->count);
}

// The weights operand is [panels, steps, columns]. Each group has panels of its own.
KERNEL(gemm) {
  const Gemm *gemm = call->parameters;
  const Dot *dot = call->isa->dots[gemm->dot];
  Chunk *chunk = (Chunk *)call->scratch;
  const int64_t end = gemm->triangle == TRIANGLE_columns ? least(call->c1, call->y1) : call->c1;
  int64_t first = call->y0 * call->step->width, left = (call->y1 - call->y0) * call->step->width;
  int64_t group_columns = call->step->channels / gemm->groups;
  int64_t group_panels = call->operands[WEIGHTS].rows / gemm->groups;
  // An odd number of cache lines keeps gathered rows in different cache sets.
  int64_t gather_stride = (4 * call->operands[WEIGHTS].width + 64) | 64, limit = CHUNK, unit = 24;
  if (dot->whole) {
    unit = dot->rows[0];
    limit = least(CHUNK, (KERNEL_SCRATCH - GATHER_OFFSET) / gather_stride / unit * unit);
  }
  for (int64_t chunks = (left + limit - 1) / limit; left; chunks--) {
    int64_t even = ((left + chunks - 1) / chunks + unit - 1) / unit * unit;
    chunk->count = least(left, least(even, limit));
    list_chunk(call, chunk, first);
    for (int64_t column = call->c0, columns; column < end; column += columns) {
      int64_t group = gemm->groups > 1 ? column / group_columns : 0,
              within = column - group * group_columns;
      int64_t base = group * gemm->group_bytes;
      columns = least(gemm->panel, group_columns - within);
      if (group != chunk->gathered_group) {
        if (dot->whole) gather_rows(call, chunk, base, gather_stride);
        if (call->data[WEIGHT_ZEROS]) sum_rows(call, dot, chunk, base);
        chunk->gathered_group = group;
      }
      const char *weights = at(call, WEIGHTS, group * group_panels + within / gemm->panel, 0, 0);
      multiply_panel(call, dot, chunk, weights, base, column, columns);
    }
    first += chunk->count, left -= chunk->count;
  }
}
