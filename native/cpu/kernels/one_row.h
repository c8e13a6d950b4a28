// One row of floats times packed weights, with the sums that tiles give. If the row is short, as in
// a recurrent cell, preparing tiles would take longer than the product. If a panel is two vectors
// wide, a tile would have too few sums to hide their latency.
#pragma once

#include "chunk.h"
#include "rows.h"

enum { SHORT_ROW_WORDS = 128, ONE_ROW_VECTORS = 8 };

INLINE bool is_one_row(const Call *call) {
  const Gemm *gemm = call->parameters;
  if ((call->y1 - call->y0) * call->task->width != 1) return false;
  const int64_t longest = gemm->panel == 2 * LANES ? PLAIN_PASSES * BLOCK_WORDS : SHORT_ROW_WORDS;
  return gemm->words <= longest && call->operands[INPUT].size == 4 && !gemm->block &&
         gemm->tap_rows * gemm->tap_columns * gemm->groups == 1;
}

// Adds the products with a vector of each of `weights`. With `pairs`, a lane has two words.
INLINE void add_row(const Call *call, Floats *sums, const char *const *weights, const bool pairs,
                    const int vectors) {
  typedef int64_t Longs __attribute__((vector_size(VECTOR_BYTES)));
  const Gemm *gemm = call->parameters;
  const char *input = at(call, INPUT, call->y0 * gemm->stride_y, 0, 0);
  const int64_t stride = pairs ? 4 * gemm->panel : call->operands[WEIGHTS].pixel;
  const int64_t pass = words_in_pass(gemm->words, 8);
  for (int64_t first = 0; first < gemm->words; first += pass) {
    Floats held[ONE_ROW_VECTORS];
    UNROLLED(v, vectors) held[v] = first ? splat(0) : sums[v];
    for (int64_t k = first; k < least(first + pass, gemm->words); k += 1 + pairs) {
      int64_t both = 0;
      if (pairs) memcpy(&both, input + 4 * k, 8);
      const Floats x = pairs ? (Floats)(both + (Longs){0}) : splat(load_float(input + 4 * k));
      UNROLLED(v, vectors) held[v] = multiply_add(x, load(weights[v] + k * stride), held[v]);
    }
    UNROLLED(v, vectors) sums[v] = first ? held[v] + sums[v] : held[v];
  }
}

INLINE void add_paired_row(const Call *call, Floats *sums) {
  const int64_t last = 2 * ((const Gemm *)call->parameters)->panel / LANES - 1;
  const char *weights[3];
  Floats halves[4] = {0};
  UNROLLED(v, 3) weights[v] = call->data[WEIGHTS] + least(v, last) * VECTOR_BYTES;
  add_row(call, halves, weights, true, 3);
  UNROLLED(v, 2) {
    const Floats a = halves[2 * v], b = halves[2 * v + 1];
    sums[v] += SHUFFLE(a, b, ALTERNATE, 0) + SHUFFLE(a, b, ALTERNATE, 1);
  }
}

static void multiply_one_row(const Call *call) {
  const Gemm *gemm = call->parameters;
  const char *start = call->data[START];
  const char *residual = call->data[RESIDUAL] ? at(call, RESIDUAL, call->y0, 0, 0) : NULL;
  char *out = at(call, OUT, call->y0, 0, 0);
  int64_t panel = call->c0 ? call->c0 / gemm->panel : 0, within = 0;
  for (int64_t column = call->c0; column < call->c1; column += ONE_ROW_VECTORS * LANES) {
    const int64_t columns = least(call->c1 - column, ONE_ROW_VECTORS * LANES);
    const char *weights[ONE_ROW_VECTORS];
    Floats sums[ONE_ROW_VECTORS];
    int vectors = 0;
    for (int64_t c = 0; c < columns; c += LANES, vectors++) {
      sums[vectors] = start ? load_up_to(start + 4 * (column + c), columns - c) : splat(0);
      weights[vectors] = at(call, WEIGHTS, panel, 0, 0) + 4 * within;
      if ((within += LANES) == gemm->panel) within = 0, panel++;
    }
    if (call->isa->dots[gemm->dot]->form == FORM_pairs)
      add_paired_row(call, sums);
    else
      UNROLLED(v, ONE_ROW_VECTORS)
        if (vectors == v + 1) add_row(call, sums, weights, false, v + 1);
    apply_epilogue(call, &(Sums){(const char *)sums, 0, 1, column, columns, &out, &residual, NULL});
  }
}
