// Many products of small matrices, for which packing and a call each would cost more than the sums.
// A row of the task is one product, and a pixel is a row of its matrices.
#include "kernels.h"

enum { BATCH = 48, ROWS = 4 };

// A few rows by a few vectors of one product. Rows past `last` repeat it.
INLINE void multiply_block(const Call *call, const char *input, const char *weights, Floats *out,
                           int64_t last, int64_t columns, const int vectors) {
  const Operand *o = call->operands;
  const char *rows[ROWS];
  UNROLLED(i, ROWS) rows[i] = input + least(i, last) * o[INPUT].pixel;
  Registers sums = {0};
  for (int64_t k = 0; k < o[WEIGHTS].width; k++, weights += o[WEIGHTS].pixel) {
    Floats w[MAX_TILE_VECTORS];
    UNROLLED(v, vectors)
      w[v] = load_up_to(weights + v * VECTOR_BYTES, v + 1 < vectors ? LANES : columns - v * LANES);
    EACH_REGISTER(ROWS, vectors)
      sums[i][v] = multiply_add(splat(load_float(rows[i] + 4 * k)), w[v], sums[i][v]);
  }
  EACH_REGISTER(ROWS, vectors) out[i * vectors + v] = sums[i][v];
}

INLINE void multiply_columns(const Call *call, int64_t column, int64_t columns, const int vectors) {
  Floats values[(BATCH + ROWS) * 2];
  char *out[BATCH + ROWS];
  const char *residual[BATCH + ROWS];
  Sums sums = {(char *)values, vectors * VECTOR_BYTES, 0, column, columns, out, residual, NULL};
  const int64_t height = call->task->width;
  for (int64_t y = call->y0; y < call->y1; y++)
    for (int64_t x = 0; x < height; x += ROWS) {
      multiply_block(call, at(call, INPUT, y, x, 0), at(call, WEIGHTS, y, 0, column),
                     values + sums.rows * vectors, height - x - 1, columns, vectors);
      UNROLLED(i, ROWS) out[sums.rows + i] = at(call, OUT, y, x + i, 0);
      if (call->data[RESIDUAL])
        UNROLLED(i, ROWS) residual[sums.rows + i] = at(call, RESIDUAL, y, x + i, 0);
      sums.rows += least(ROWS, height - x);
      if (sums.rows >= BATCH) apply_epilogue(call, &sums), sums.rows = 0;
    }
  apply_epilogue(call, &sums);
}

// The weights operand is [products, terms, columns].
KERNEL(small_products) {
  for (int64_t column = call->c0; column < call->c1; column += 2 * LANES) {
    const int64_t columns = least(2 * LANES, call->c1 - column);
    columns > LANES ? multiply_columns(call, column, columns, 2)
                    : multiply_columns(call, column, columns, 1);
  }
}
