// A register tile is the few rows by few vectors of a product whose sums stay in registers. This
// template makes the tile functions for one dot. The including file defines:
//   DOT_NAME, DOT_DTYPE, DOT_SIGNED   for the Dot
//   DOT_DEPTH                         the multiply-adds in each lane of a word
//   DOT_VECTORS, DOT_ROWS(vectors)    the widest tile, and the height of each width
//   DOT_IS_REAL                       whether sums are floats, which need no scale
//   DOT_FLIPS                         whether input bytes may need their sign bits flipped
//   Input, Weights, as_input(Floats), as_weights(Floats), accumulate(sum, input, weights)
//   DOT_MULTIPLIES_TILES              if it has a `multiply_tile` of its own
//   DOT_SORTS_WORDS                   the Dot's field, if it has `sort_words` and `add_words`
//   DOT_HAS_LEAN_TILES                if it is so fast that lean tiles are worth their code
#include "kernels.h"

// In the `pairs` form, a vector holds two words each of half as many columns. That fills the lanes
// and halves the loads of input when there are few columns.
INLINE Input load_input(const char *from, const bool pairs, const bool flips, Ints flip) {
  typedef int64_t Longs __attribute__((vector_size(4 * LANES)));
  int64_t both = 0;
  if (pairs) memcpy(&both, from, 8);
  Ints bits = pairs ? (Ints)(both + (Longs){0}) : splat_int(load_int(from));
  return as_input((Floats)(flips ? bits ^ flip : bits));
}

// Floats that go on from earlier passes start at zero, and `add_earlier` adds those passes' sums.
// One running sum over thousands of terms would lose too much to rounding.
INLINE void start_tile(const Tiles *t, int64_t row, Registers sums, const int rows,
                       const int vectors) {
  const char *start = t->start;
  if (!t->start_stride) {
    EACH_REGISTER(rows, vectors) sums[i][v] = load(start + v * VECTOR_BYTES);
  } else {
    start += row * t->start_stride;
    UNROLL for (int i = 0; i < rows; i++, start += t->start_stride) UNROLLED(v, vectors)
        sums[i][v] = DOT_IS_REAL ? splat(0) : load(start + v * VECTOR_BYTES);
  }
}

INLINE void add_earlier(const Tiles *t, int64_t row, Registers sums, const int rows,
                        const int vectors) {
  if (!DOT_IS_REAL || !t->start_stride) return;
  const char *start = t->start + row * t->start_stride;
  UNROLL for (int i = 0; i < rows; i++, start += t->start_stride) UNROLLED(v, vectors) sums[i][v] +=
      load(start + v * VECTOR_BYTES);
}

#ifndef DOT_MULTIPLIES_TILES
INLINE void add_products(Tiles *t, int64_t row, Registers sums, const bool pairs, const bool flips,
                         const int rows, const int vectors, const bool reloads) {
#ifdef DOT_SORTS_WORDS
  if (t->words) {
    add_words(t, row, sums, true, flips, rows, vectors);
    add_words(t, row, sums, false, flips, rows, vectors);
    return;
  }
#endif
  const char *input[MAX_TILE_ROWS], *weights = t->weights, *upcoming = t->upcoming;
  UNROLLED(i, rows) input[i] = t->input[row + i];
  const Ints flip = flips ? (Ints)in_register((Floats)splat_int((int32_t)t->flip)) : splat_int(0);
  const Segment *segment = t->segments;
  do {
    int64_t offset = segment->begin;
    do {
      Weights w[MAX_TILE_VECTORS];
      UNROLLED(v, vectors) w[v] = as_weights(load(weights + v * VECTOR_BYTES));
      __builtin_prefetch(upcoming, 0, 2);
      UNROLLED(i, rows) {
        Input x = load_input(input[i] + offset, pairs, flips, flip);
        UNROLLED(v, vectors) sums[i][v] = accumulate(sums[i][v], x, w[v]);
      }
      if (reloads) OPAQUE(t);
      weights += pairs ? vectors * VECTOR_BYTES : t->weight_stride, upcoming += t->upcoming_stride;
    } while ((offset += pairs ? 8 : 4) < segment->end);
  } while (++segment < t->segments_end);
  t->upcoming = upcoming;
}
#define multiply_tile(t, row, sums, pairs, flips, rows, vectors)                                   \
  add_products(t, row, sums, pairs, flips, rows, vectors, rows > 6)
#endif

#define EVERY_OTHER(i, first) (2 * i + first)
INLINE void add_pairs(Registers sums, Registers pairs, const int rows, const int vectors) {
  EACH_REGISTER(rows, (vectors + 1) / 2) {
    Floats a = pairs[i][2 * v], b = pairs[i][least(2 * v + 1, vectors - 1)];
    Floats even = SHUFFLE(a, b, EVERY_OTHER, 0), odd = SHUFFLE(a, b, EVERY_OTHER, 1);
    sums[i][v] = DOT_IS_REAL ? sums[i][v] + (even + odd)
                             : (Floats)((Words)sums[i][v] + (Words)even + (Words)odd);
  }
}

INLINE void run_either(Tiles *t, int64_t row, int64_t count, const bool pairs, const int rows,
                       const int vectors) {
  const int results = pairs ? (vectors + 1) / 2 : vectors;
  // In memory, these leave their registers to the rows' addresses.
  volatile int64_t next = row, end = row + count * rows;
  for (; (row = next) < end; next += rows) {
    Registers sums, halves = {0};
    OPAQUE(t);
    fetch_results(t, row, rows, results);
    if (!pairs) start_tile(t, row, sums, rows, results);
    if (DOT_FLIPS && t->flip)
      multiply_tile(t, row, pairs ? halves : sums, pairs, true, rows, vectors);
    else
      multiply_tile(t, row, pairs ? halves : sums, pairs, false, rows, vectors);
    OPAQUE(t);
    if (pairs) start_tile(t, next, sums, rows, results), add_pairs(sums, halves, rows, vectors);
    add_earlier(t, next, sums, rows, results);
    store_tile(t, next, sums, DOT_IS_REAL, rows, results);
  }
}
#define run_tiles(t, row, count, rows, vectors) run_either(t, row, count, false, rows, vectors)
#define run_pairs(t, row, count, rows, vectors)                                                    \
  if (vectors < 4) run_either(t, row, count, true, rows, vectors)

#define EACH_HEIGHT(X, name, v)                                                                    \
  X(name, v, 1) X(name, v, 2) X(name, v, 3) X(name, v, 4) X(name, v, 5) X(name, v, 6) X(name, v,   \
  7) X(name, v, 8)
#define EACH_TILE(X, name)                                                                         \
  EACH_HEIGHT(X, name, 1) EACH_HEIGHT(X, name, 2) EACH_HEIGHT(X, name, 3) EACH_HEIGHT(X, name, 4)
#define TILE_FUNCTION(name, vectors, rows)                                                         \
  static void name##_##rows##x##vectors(Tiles *t, int64_t row, int64_t count) {                    \
    if (vectors <= DOT_VECTORS && rows <= DOT_ROWS(vectors))                                       \
      run_##name(t, row, count, rows, vectors);                                                    \
  }
EACH_TILE(TILE_FUNCTION, tiles)

#ifdef DOT_HAS_LEAN_TILES
// See `Dot.lean_tiles`. A copy of `tiles` keeps the inner loop's fields in registers.
INLINE void run_lean(Tiles *tiles, int64_t row, int64_t count, const bool shifts, const int rows,
                     const int vectors) {
  Tiles t = *tiles;
  const RegisterEpilogue epilogue = shifts ? t.epilogue : (RegisterEpilogue){0};
  for (const int64_t end = row + count * rows; row < end; row += rows) {
    Registers sums;
    OPAQUE(tiles);
    fetch_results(tiles, row, rows, vectors);
    EACH_REGISTER(rows, vectors) sums[i][v] = load(t.start + v * VECTOR_BYTES);
    add_products(&t, row, sums, false, shifts, rows, vectors, false);
    OPAQUE(tiles);
    subtract_weight_zeros(tiles, row, sums, rows, vectors);
    scale_registers(t.epilogue.scale, sums, rows, vectors);
    store_quantized(&epilogue, sums, t.out + row, t.out_offset, LANES, rows, vectors);
  }
  tiles->upcoming = t.upcoming;
}

#define EACH_LEAN(X) X(0, 1) X(0, 2) X(0, 3) X(0, 4) X(1, 1) X(1, 2) X(1, 3) X(1, 4)
#define LEAN_FUNCTION(shifts, vectors)                                                             \
  static void lean_##shifts##_##vectors(Tiles *t, int64_t row, int64_t count) {                    \
    run_lean(t, row, count, shifts, DOT_ROWS(vectors), vectors);                                   \
  }
EACH_LEAN(LEAN_FUNCTION)
#else
#define EACH_LEAN(X)
#endif
#define LEAN_ENTRY(shifts, vectors) .lean_tiles[shifts][vectors - 1] = lean_##shifts##_##vectors,

#ifndef accumulate_fastest
#define accumulate_fastest(sum, x, w) accumulate(sum, as_input(x), as_weights(w))
#endif
static double spin(void) {
  enum { ROUNDS = 100000, CHAINS = DOT_ROWS(DOT_VECTORS) * DOT_VECTORS };
  static volatile Floats memory[CHAINS];
  Floats sums[CHAINS], zeros = memory[0], weights = memory[1];
  UNROLLED(i, CHAINS) sums[i] = memory[i];
  for (int round = 0; round < ROUNDS; round++)
    UNROLLED(i, CHAINS) {
      // A dot of several instructions could otherwise multiply once for all the sums.
      weights = in_register(weights);
      sums[i] = accumulate_fastest(sums[i], zeros, weights);
    }
  UNROLL for (int i = 1; i < CHAINS; i++) sums[0] += sums[i];
  return (double)ROUNDS * CHAINS * LANES * DOT_DEPTH + (sums[0][0] == 0.5f);
}

#define TILE_ENTRY(name, vectors, rows) [vectors - 1][rows - 1] = name##_##rows##x##vectors,
#define DOT_FIELDS(name)                                                                           \
  .dtype = DOT_DTYPE, .lanes = LANES, .vectors = DOT_VECTORS, .signed_input = DOT_SIGNED,          \
  .spin = spin,                                                                                    \
  .rows = {DOT_ROWS(1), DOT_ROWS(2), DOT_ROWS(3), DOT_ROWS(4)},                                    \
  .tiles = {EACH_TILE(TILE_ENTRY, name)}
#ifndef DOT_STRIPS
#define DOT_STRIPS
#endif
#ifndef DOT_SORTS_WORDS
#define DOT_SORTS_WORDS
#endif
const Dot DOT_NAME = {DOT_FIELDS(tiles), .form = FORM_plain,
                      DOT_SORTS_WORDS EACH_LEAN(LEAN_ENTRY) DOT_STRIPS};

#if LANES == 16 && DOT_VECTORS == 4
EACH_TILE(TILE_FUNCTION, pairs)
const Dot JOIN(DOT_NAME, _pairs) = {DOT_FIELDS(pairs), .form = FORM_pairs};
#endif
