// Products of a row or two with a matrix that changes on every run, and is not worth packing.
#include "kernels.h"
#include "rows.h"

enum { STREAMS = 4 };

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

// The weights operand has a dense row for each output channel.
KERNEL(inner_products) {
  const int64_t depth = call->operands[WEIGHTS].channels;
  for (int64_t column = call->c0; column < call->c1; column += LANES)
    for (int64_t y = call->y0; y < call->y1; y++) {
      const int64_t columns = least(LANES, call->c1 - column);
      Floats parts[LANES] = {0};
      for (int64_t c = 0; c < columns; c += STREAMS) {
        const char *weights[STREAMS];
        UNROLLED(s, STREAMS)
          weights[s] = at(call, WEIGHTS, column + least(c + s, columns - 1), 0, 0);
        multiply_lanes(at(call, INPUT, y, 0, 0), weights, depth, parts + c);
      }
      const Floats totals = across_each(plus, parts);
      char *out = at(call, OUT, y, 0, 0);
      const char *residual = call->data[RESIDUAL] ? at(call, RESIDUAL, y, 0, 0) : NULL;
      apply_epilogue(call,
                     &(Sums){(const char *)&totals, 0, 1, column, columns, &out, &residual, NULL});
    }
}
