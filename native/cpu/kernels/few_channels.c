// Products with too few output channels in a group to fill the matrix kernel's vectors.
#include "regions.h"
#include "rows.h"

enum { VECTORS = 8 };

// A row of output pixels, or a column if the image is one pixel wide. Steps are in bytes.
typedef struct Line {
  const char *input, *residual;
  char *out;
  int64_t pixels, input_step, residual_step, out_step;
} Line;

INLINE int64_t lines_in(const Call *call) {
  return call->task->width == 1 ? 1 : call->y1 - call->y0;
}

INLINE Line line_at(const Call *call, int64_t y) {
  const Gemm *p = call->parameters;
  const Operand *o = call->operands;
  const bool down = call->task->width == 1;
  return (Line){at(call, INPUT, y * p->stride_y, 0, 0),
                call->data[RESIDUAL] ? at(call, RESIDUAL, y, 0, 0) : NULL,
                at(call, OUT, y, 0, 0),
                down ? call->y1 - call->y0 : call->task->width,
                down ? o[INPUT].row * p->stride_y : o[INPUT].pixel * p->stride_x,
                down ? o[RESIDUAL].row : o[RESIDUAL].pixel,
                down ? o[OUT].row : o[OUT].pixel};
}

// Whether the results of neighbouring pixels follow each other, so that they count as one pixel's.
INLINE bool is_dense(const Call *call, const Line *line) {
  const int64_t channels = call->task->channels;
  return line->out_step == channels * call->operands[OUT].size &&
         (!line->residual || line->residual_step == channels * call->operands[RESIDUAL].size);
}

// The rows of `sums` are for the pixels from `first` on that lie `apart`.
static void finish(const Call *call, const Line *line, Sums sums, int64_t first, int64_t apart) {
  char *out[2 * LANES + VECTORS];
  const char *residual[2 * LANES + VECTORS];
  list_evenly((const char **)out, line->out + first * line->out_step, apart * line->out_step,
              sums.rows);
  if (line->residual)
    list_evenly(residual, line->residual + first * line->residual_step, apart * line->residual_step,
                sums.rows);
  sums.out = out, sums.residual = residual;
  apply_epilogue(call, &sums);
}

INLINE Floats permute(Floats x, Ints lanes) {
#if defined(USE_AVX512)
  return look_up(x, lanes);
#elif defined(USE_AVX2)
  return _mm256_permutevar8x32_ps(x, (__m256i)lanes);
#else
  Floats result;
  UNROLLED(i, LANES) result[i] = x[lanes[i] & (LANES - 1)];
  return result;
#endif
}

// What a vector of sums holds: `columns` channels from `column` on, for each of `pixels`.
typedef struct Lanes {
  int64_t column, columns, pixels;
  // Where the input starts in a pixel, in bytes, and how many floats of it one pixel reads.
  int64_t offset, terms;
  // For each lane, that of its first term in the input, and that of its weights.
  Ints input, weights;
} Lanes;

INLINE void multiply_permuted(const Call *call, const Line *line, const Lanes *lanes, int64_t first,
                              int64_t pixels, const int vectors) {
  const Gemm *p = call->parameters;
  const int64_t reach = (pixels - 1) * (line->input_step / 4) + lanes->terms,
                step = pixels * line->input_step, columns = pixels * lanes->columns;
  const char *weights = at(call, WEIGHTS, lanes->column / LANES, 0, 0);
  const Floats start = call->data[START]
                           ? load_up_to(call->data[START] + 4 * lanes->column, lanes->columns)
                           : splat(0);
  Registers sums;
  UNROLLED(i, vectors) sums[i][0] = permute(start, lanes->weights);
  for (int64_t y = 0; y < p->tap_rows; y++)
    for (int64_t x = 0; x < p->tap_columns; x++) {
      const char *input =
          line->input + first * line->input_step + lanes->offset + tap_offset(call, y, x);
      Floats values[VECTORS];
      UNROLLED(i, vectors) values[i] = load_part(input + i * step, reach);
      Ints sources = lanes->input;
      for (int64_t k = 0; k < p->words; k++, sources += 1, weights += VECTOR_BYTES) {
        const Floats w = permute(load(weights), lanes->weights);
        UNROLLED(i, vectors) sums[i][0] = multiply_add(permute(values[i], sources), w, sums[i][0]);
      }
    }
  if (line->residual || !epilogue_runs_in_registers(call)) {
    Floats values[VECTORS];
    UNROLLED(i, vectors) values[i] = sums[i][0];
    finish(call, line,
           (Sums){(char *)values, VECTOR_BYTES, vectors, lanes->column, columns, NULL, NULL, NULL},
           first, pixels);
    return;
  }
  const RegisterEpilogue epilogue = unscaled_epilogue(call);
  char *out[VECTORS];
  UNROLLED(i, vectors) out[i] = line->out + (first + i * pixels) * line->out_step;
  store_real(&epilogue, sums, out, epilogue.size * lanes->column, columns, vectors, 1);
}

static Lanes lanes_at(const Call *call, const Line *line, int64_t column) {
  const Gemm *p = call->parameters;
  const int64_t channels = call->task->channels, per_group = channels / p->groups,
                columns = least(LANES, channels - column), step = line->input_step / 4;
  Lanes lanes = {
      column, columns, 1, 4 * column / per_group * p->words, columns / per_group * p->words,
      {0},    {0}};
  if (columns == channels && step > 0 && line->input_step % 4 == 0 && is_dense(call, line))
    lanes.pixels = least(LANES / channels, (LANES - lanes.terms) / step + 1);
  for (int64_t pixel = 0, lane = 0; pixel < lanes.pixels; pixel++)
    for (int64_t c = 0, term = pixel * step; c < columns; term += p->words)
      for (const int64_t end = c + per_group; c < end; c++, lane++)
        lanes.input[lane] = (int32_t)term, lanes.weights[lane] = (int32_t)c;
  return lanes;
}

// A vector of sums holds several groups or several pixels. One load takes a tap's input for all of
// them, and a permutation brings each lane its term. The weights are [vectors, terms, lanes].
KERNEL(permuted_products) {
  Line line = line_at(call, call->y0);
  for (int64_t column = call->c0; column < call->c1; column += LANES) {
    const Lanes lanes = lanes_at(call, &line, column);
    const int64_t pixels = lanes.pixels, whole = line.pixels / pixels;
    for (int64_t y = 0; y < lines_in(call); y++) {
      line = line_at(call, call->y0 + y);
      int64_t first = 0;
      // Blocks of 8 and 7 vectors together fit most widths.
      for (int64_t left = whole, count; left; left -= count, first += count * pixels) {
        count = left >= 8 && left % 7 ? 8 : left >= 7 ? 7 : left >= 3 ? 3 : 1;
        count == 8   ? multiply_permuted(call, &line, &lanes, first, pixels, 8)
        : count == 7 ? multiply_permuted(call, &line, &lanes, first, pixels, 7)
        : count == 3 ? multiply_permuted(call, &line, &lanes, first, pixels, 3)
                     : multiply_permuted(call, &line, &lanes, first, pixels, 1);
      }
      if (first < line.pixels)
        multiply_permuted(call, &line, &lanes, first, line.pixels - first, 1);
    }
  }
}

// Lane i is the sum for the pixel `i * step` past `input`, or for the last of `pixels`.
INLINE Floats sum_pixels(const Call *call, const char *input, int64_t step, int64_t pixels,
                         const char *weights) {
  const Gemm *p = call->parameters;
  Floats parts[LANES] = {0};
  for (int64_t y = 0; y < p->tap_rows; y++)
    for (int64_t x = 0; x < p->tap_columns; x++, weights += 4 * p->words) {
      const char *tap = input + tap_offset(call, y, x);
      ALONG_ROW(p->words, {
        const Floats w = load_up_to(weights + 4 * i, left);
        const char *terms = tap + 4 * i;
        UNROLLED(lane, LANES) {
          parts[lane] = multiply_add(load_up_to(terms, left), w, parts[lane]);
          terms += lane + 1 < pixels ? step : 0;
          OPAQUE(terms);
        }
      });
    }
  return across_each(plus, parts);
}

// A vector holds terms of one sum, whose lanes are added up at the end. The weights are
// [channels, terms, 1].
KERNEL(few_outputs) {
  const int64_t channels = call->task->channels;
  for (int64_t y = 0; y < lines_in(call); y++) {
    const Line line = line_at(call, call->y0 + y);
    for (int64_t first = 0; first < line.pixels; first += LANES) {
      const int64_t pixels = least(LANES, line.pixels - first);
      const char *input = line.input + first * line.input_step;
      float values[(MOST_FEW_OUTPUTS + 1) * LANES];
      for (int64_t c = 0; c < channels; c++) {
        const char *weights = at(call, WEIGHTS, c, 0, 0);
        Floats sums = pixels == LANES ? sum_pixels(call, input, line.input_step, LANES, weights)
                                      : sum_pixels(call, input, line.input_step, pixels, weights);
        if (call->data[START]) sums += load_float(call->data[START] + 4 * c);
        if (channels == 1)
          store(values, sums);
        else
          UNROLLED(lane, LANES) values[lane * channels + c] = sums[lane];
      }
      const int64_t together = is_dense(call, &line) ? pixels : 1;
      finish(call, &line,
             (Sums){(char *)values, 4 * channels, pixels / together, 0, together * channels, NULL,
                    NULL, NULL},
             first, together);
    }
  }
}
