// Products of a row or two with a matrix that changes on every run, and is not worth packing.
#include "kernels.h"
#include "rows.h"

// Rows up to SHORT_ROW lie so close that all of a vector's can be read side by side.
enum { STREAMS = 4, STRIP = STREAMS * LANES, SHORT_ROW = 128 };

// For a few rows of weights, lanes that sum to their products with the input.
INLINE void multiply_lanes(const char *input, const char *const weights[STREAMS], int64_t depth,
                           Floats *totals) {
  Floats sums[STREAMS] = {0};
  UNROLLED(s, STREAMS) totals[s] = splat(0);
  for (int64_t first = 0; first < depth; first += SUM_BLOCK) {
    if (first)
      UNROLLED(s, STREAMS) carry(&totals[s], &sums[s]);
    ALONG_ROW(least(SUM_BLOCK, depth - first), {
      const Floats x = load_up_to(input + 4 * (first + i), left);
      UNROLLED(s, STREAMS)
        sums[s] = multiply_add(x, load_up_to(weights[s] + 4 * (first + i), left), sums[s]);
    });
  }
  UNROLLED(s, STREAMS) totals[s] += sums[s];
}

static void finish(const Call *call, int64_t y, int64_t column, const Floats *sums, int64_t count) {
  char *out = at(call, OUT, y, 0, 0);
  const char *residual = call->data[RESIDUAL] ? at(call, RESIDUAL, y, 0, 0) : NULL;
  apply_epilogue(call, &(Sums){(const char *)sums, 0, 1, column, count, &out, &residual, NULL});
}

// Lane c is the product of the input with row c of the weights.
INLINE Floats dot_lanes(const char *input, const char *weights, int64_t stride, int64_t depth,
                        int64_t columns) {
  Floats parts[LANES];
  if (columns == LANES && depth <= SHORT_ROW) {
    UNROLLED(c, LANES) parts[c] = splat(0);
    ALONG_ROW(depth, {
      const Floats x = load_up_to(input + 4 * i, left);
      UNROLLED(c, LANES)
        parts[c] = multiply_add(x, load_up_to(weights + c * stride + 4 * i, left), parts[c]);
    });
    return across_each(plus, parts);
  }
  for (int64_t c = 0; c < LANES; c += STREAMS) {
    const char *rows[STREAMS];
    UNROLLED(s, STREAMS) rows[s] = weights + least(c + s, columns - 1) * stride;
    multiply_lanes(input, rows, c < columns ? depth : 0, parts + c);
  }
  return across_each(plus, parts);
}

// The weights operand has a dense row for each output channel.
static void dot_rows(const Call *call) {
  const int64_t depth = call->operands[WEIGHTS].channels, stride = call->operands[WEIGHTS].row;
  for (int64_t column = call->c0; column < call->c1; column += STRIP)
    for (int64_t y = call->y0; y < call->y1; y++) {
      const int64_t columns = least(STRIP, call->c1 - column);
      Floats totals[STREAMS];
      for (int64_t c = 0; c < columns; c += LANES)
        totals[c / LANES] = dot_lanes(at(call, INPUT, y, 0, 0), at(call, WEIGHTS, column + c, 0, 0),
                                      stride, depth, least(LANES, columns - c));
      finish(call, y, column, totals, columns);
    }
}

// Adds `terms` rows of weights, each times its input, to a few vectors of sums.
INLINE void add_scaled(Floats *sums, const char *input, const char *weights, int64_t stride,
                       int64_t terms, int64_t left, const int vectors) {
  Floats parts[STREAMS] = {0};
  for (int64_t k = 0; k < terms; k++, weights += stride) {
    const Floats x = splat(load_float(input + 4 * k));
    UNROLLED(v, vectors)
      parts[v] = multiply_add(
          x, load_up_to(weights + v * VECTOR_BYTES, v + 1 < vectors ? LANES : left), parts[v]);
  }
  UNROLLED(v, vectors) sums[v] += parts[v];
}

// The weights operand has a dense pixel for each term. A few are read side by side, from end to
// end.
static void scale_pixels(const Call *call) {
  enum { VECTORS = 64, TERMS = 16 };
  const int64_t depth = call->operands[WEIGHTS].width, stride = call->operands[WEIGHTS].pixel;
  for (int64_t column = call->c0; column < call->c1; column += VECTORS * LANES)
    for (int64_t y = call->y0; y < call->y1; y++) {
      const int64_t columns = least(VECTORS * LANES, call->c1 - column);
      const int64_t vectors = (columns + LANES - 1) / LANES;
      Floats sums[VECTORS], totals[VECTORS];
      for (int64_t v = 0; v < vectors; v++) sums[v] = totals[v] = splat(0);
      for (int64_t k = 0; k < depth; k += TERMS) {
        const char *input = at(call, INPUT, y, 0, 0) + 4 * k;
        const char *weights = at(call, WEIGHTS, 0, k, 0) + 4 * column;
        const int64_t terms = least(TERMS, depth - k);
        int64_t c = 0;
        for (; c + STRIP <= columns; c += STRIP)
          add_scaled(sums + c / LANES, input, weights + 4 * c, stride, terms, LANES, STREAMS);
        for (; c < columns; c += LANES)
          add_scaled(sums + c / LANES, input, weights + 4 * c, stride, terms, columns - c, 1);
        for (int64_t v = 0; (k + TERMS) % SUM_BLOCK == 0 && v < vectors; v++)
          carry(&totals[v], &sums[v]);
      }
      for (int64_t v = 0; v < vectors; v++) totals[v] += sums[v];
      for (int64_t c = 0; c < columns; c += STRIP)
        finish(call, y, column + c, totals + c / LANES, least(STRIP, columns - c));
    }
}

KERNEL(inner_products) { call->operands[WEIGHTS].width > 1 ? scale_pixels(call) : dot_rows(call); }
