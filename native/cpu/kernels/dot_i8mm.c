// Multiplies bytes with Arm's matrix instruction, which takes two words of two rows and of two
// columns, and adds to their 2x2 sums. Weights have the plain form, and are interleaved as they are
// loaded. Depthwise convolution and blocks stay with the dot of dot_int8.c.
#include "kernels.h"

#define DOT_NAME PER_ISA(dot_int8)
#define DOT_DTYPE "int8"
#define DOT_SIGNED true
#define DOT_DEPTH 8
#define DOT_IS_REAL false
#define DOT_FLIPS true
#define DOT_VECTORS 4
#define DOT_ROWS(vectors) (vectors < 3 ? 8 : 6)

typedef Floats Input, Weights;
#define as_input
#define as_weights
INLINE Floats accumulate(Floats sum, Input x, Weights w) {
  return (Floats)vmmlaq_s32((int32x4_t)sum, (int8x16_t)x, (int8x16_t)w);
}

// Turns the sums of rows 2i and 2i + 1 into two 2x2 squares, or those back into rows.
INLINE void swap_halves(Registers sums, const int pairs, const int vectors) {
  EACH_REGISTER(pairs, vectors) {
    const int64x2_t upper = (int64x2_t)sums[2 * i][v], lower = (int64x2_t)sums[2 * i + 1][v];
    sums[2 * i][v] = (Floats)vzip1q_s64(upper, lower);
    sums[2 * i + 1][v] = (Floats)vzip2q_s64(upper, lower);
  }
}

// Adds the products of one word or two.
INLINE void multiply_words(const char *const *input, int64_t offset, const char *weights,
                           int64_t stride, Ints flip, Registers squares, const int words,
                           const int pairs, const int vectors) {
  Input x[MAX_TILE_ROWS / 2];
  UNROLLED(i, pairs) {
    int64_t upper = 0, lower = 0;
    memcpy(&upper, input[2 * i] + offset, 4 * (size_t)words);
    memcpy(&lower, input[2 * i + 1] + offset, 4 * (size_t)words);
    x[i] = (Floats)((Ints)(int64x2_t){upper, lower} ^ flip);
  }
  UNROLLED(v, vectors) {
    const Floats first = load(weights + v * VECTOR_BYTES);
    const Floats second = words == 2 ? load(weights + stride + v * VECTOR_BYTES) : splat(0);
    const Weights left = vzip1q_f32(first, second), right = vzip2q_f32(first, second);
    UNROLLED(i, pairs) {
      squares[2 * i][v] = accumulate(squares[2 * i][v], x[i], left);
      squares[2 * i + 1][v] = accumulate(squares[2 * i + 1][v], x[i], right);
    }
  }
}

// A last row without a partner is computed twice.
#define DOT_MULTIPLIES_TILES
INLINE void multiply_tile(Tiles *t, int64_t row, Registers sums, const bool paired_form,
                          const bool flips, const int rows, const int vectors) {
  (void)paired_form;
  const int pairs = (rows + 1) / 2;
  const char *input[MAX_TILE_ROWS], *weights = t->weights;
  const int64_t stride = t->weight_stride;
  const Ints flip = splat_int(flips ? (int32_t)t->flip : 0);
  UNROLLED(i, 2 * pairs) input[i] = t->input[row + least(i, rows - 1)];
  if (rows % 2)
    UNROLLED(v, vectors) sums[rows][v] = splat(0);
  swap_halves(sums, pairs, vectors);
  for (const Segment *segment = t->segments; segment < t->segments_end; segment++) {
    int64_t offset = segment->begin;
    for (; offset + 4 < segment->end; offset += 8, weights += 2 * stride)
      multiply_words(input, offset, weights, stride, flip, sums, 2, pairs, vectors);
    if (offset >= segment->end) continue;
    multiply_words(input, offset, weights, stride, flip, sums, 1, pairs, vectors);
    weights += stride;
  }
  swap_halves(sums, pairs, vectors);
}

#include "tile.h"
