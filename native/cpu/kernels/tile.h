// The register tile of the matrix kernel, for any dot step. The including file defines:
//   DOT_NAME, DOT_DTYPE, DOT_SIGNED   for the Dot
//   DOT_DEPTH                         the multiply-adds in each lane of a step
//   DOT_VECTORS, DOT_ROWS(vectors)    the widest tile, and the height of each width
//   DOT_IS_REAL                       whether sums are floats, which can be finished here
//   Input, Weights, load_input(address, flip), load_weights(address), accumulate(sum, input, weights)
#include "kernels.h"

INLINE void store_tile(const Tiles *t, int64_t row, Floats sums[MAX_TILE_ROWS][MAX_TILE_VECTORS],
                       const int rows, const int vectors, const bool full) {
  const int64_t last = full ? LANES : t->columns - (vectors - 1) * LANES;
  if (DOT_IS_REAL && t->residual) {
    UNROLL for (int i = 0; i < rows; i++) {
      const char *residual = t->residual[row + i] + t->residual_offset;
      UNROLL for (int v = 0; v < vectors; v++, residual += VECTOR_BYTES)
        sums[i][v] += full || v < vectors - 1 ? load(residual) : load_part(residual, last);
    }
  }
  if (DOT_IS_REAL && t->clamps) {
    const Floats low = splat(t->low), high = splat(t->high);
    UNROLL for (int i = 0; i < rows; i++)
      UNROLL for (int v = 0; v < vectors; v++) sums[i][v] = clamp(sums[i][v], low, high);
  }
  char *const *outs = t->out + row;
  const int64_t offset = t->out_offset;
  UNROLL for (int i = 0; i < rows; i++) {
    char *out = outs[i] + offset;
    UNROLL for (int v = 0; v < vectors; v++, out += VECTOR_BYTES)
      full || v < vectors - 1 ? store(out, sums[i][v]) : store_part(out, sums[i][v], last);
  }
}

INLINE void run_tiles(Tiles *t, int64_t row, int64_t count, const int rows, const int vectors) {
  for (; count--; row += rows) {
    Floats sums[MAX_TILE_ROWS][MAX_TILE_VECTORS];
    const char *input[MAX_TILE_ROWS];
    UNROLL for (int i = 0; i < rows; i++) {
      input[i] = t->input[row + i];
      const char *start = t->start + (row + i) * t->start_step;
      UNROLL for (int v = 0; v < vectors; v++) sums[i][v] = load(start + v * VECTOR_BYTES);
    }
    if (t->fetches_out) {
      UNROLL for (int i = 0; i < rows; i++)
        UNROLL for (int offset = 0; offset < vectors * VECTOR_BYTES; offset += 64) {
          __builtin_prefetch(t->out[row + i] + t->out_offset + offset);
          if (t->residual) __builtin_prefetch(t->residual[row + i] + t->residual_offset + offset);
        }
    }
    const char *weights = t->weights, *upcoming = t->upcoming;
    const Ints flip = splat_int((int32_t)t->flip);
    const Segment *segment = t->segments;
    do {
      int64_t offset = segment->begin;
      do {
        Weights w[MAX_TILE_VECTORS];
        UNROLL for (int v = 0; v < vectors; v++) w[v] = load_weights(weights + v * VECTOR_BYTES);
        __builtin_prefetch(upcoming, 0, 2);
        UNROLL for (int i = 0; i < rows; i++) {
          Input x = load_input(input[i] + offset, flip);
          UNROLL for (int v = 0; v < vectors; v++) sums[i][v] = accumulate(sums[i][v], x, w[v]);
        }
        weights += t->weight_step, upcoming += t->upcoming_step;
      } while ((offset += 4) < segment->end);
    } while (++segment < t->segments + t->segment_count);
    t->upcoming = upcoming;
    if (t->columns == vectors * LANES)
      store_tile(t, row, sums, rows, vectors, true);
    else
      store_tile(t, row, sums, rows, vectors, false);
  }
}

#define EACH_HEIGHT(X, v) X(v, 1) X(v, 2) X(v, 3) X(v, 4) X(v, 5) X(v, 6) X(v, 7) X(v, 8)
#define EACH_TILE(X) EACH_HEIGHT(X, 1) EACH_HEIGHT(X, 2) EACH_HEIGHT(X, 3) EACH_HEIGHT(X, 4)
#define TILE_FUNCTION(vectors, rows)                                                               \
  static void tile_##rows##x##vectors(Tiles *t, int64_t row, int64_t count) {                      \
    if (vectors <= DOT_VECTORS && rows <= DOT_ROWS(vectors)) run_tiles(t, row, count, rows, vectors); \
  }
EACH_TILE(TILE_FUNCTION)

static double spin(void) {
  enum { ROUNDS = 100000, CHAINS = DOT_ROWS(DOT_VECTORS) * DOT_VECTORS };
  static volatile Floats memory[CHAINS];
  Floats sums[CHAINS], zeros = memory[0];
  UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = memory[i];
  for (int round = 0; round < ROUNDS; round++) {
    Input x = load_input((const char *)&zeros, (Ints)zeros);
    Weights w = load_weights((const char *)&zeros);
    UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = accumulate(sums[i], x, w);
  }
  UNROLL for (int i = 1; i < CHAINS; i++) sums[0] += sums[i];
  return (double)ROUNDS * CHAINS * LANES * DOT_DEPTH + (sums[0][0] == 0.5f);
}

#define TILE_ENTRY(vectors, rows) [vectors - 1][rows - 1] = tile_##rows##x##vectors,
const Dot DOT_NAME = {
    .dtype = DOT_DTYPE,
    .lanes = LANES,
    .vectors = DOT_VECTORS,
    .signed_input = DOT_SIGNED,
    .rows = {DOT_ROWS(1), DOT_ROWS(2), DOT_ROWS(3), DOT_ROWS(4)},
    .tiles = {EACH_TILE(TILE_ENTRY)},
    .step_multiple = 1,
    .spin = spin,
};
