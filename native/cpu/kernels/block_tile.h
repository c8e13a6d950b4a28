// What the dots of the `blocks` form share. Their weights stay narrow, and are widened in
// registers.
//
// A panel is always as wide as the dot allows, and is a list of blocks. Each holds, in this order:
//   - The weights, in octets of 8 terms for each column. Integers are unsigned, offset by half
//   their
//     range, and fill a word for each column with 8 or 4 terms, the first in the lowest bits.
//     Floats have a row of columns for each term.
//   - A scale for each column, if there is a `scale_format`.
//   - A byte with each column's zero point, offset likewise, if it `has_zeros`.
// A tile's sums are floats, and go to scratch.
#pragma once

enum { VECTORS = DOT_VECTORS, PANEL = VECTORS * LANES, READ_AHEAD = 4096 };

// Vector number v of a row of floats.
INLINE Floats load_floats(const int64_t format, const char *row, int v) {
  if (format == FORMAT_float32) return load(row + v * VECTOR_BYTES);
  row += v * VECTOR_BYTES / 2;
  return format == FORMAT_float16 ? load_float16(row) : (Floats)((Words)load_halves(row) << 16);
}

// `tail` is where a block's weights end.
INLINE Floats load_scales(const Gemm *gemm, const char *tail, int v) {
  return gemm->scale_format ? load_floats(gemm->scale_format, tail, v) : splat(1);
}

INLINE Ints load_zeros(const Gemm *gemm, const int format, const char *tail, int v) {
  if (!gemm->has_zeros) return splat_int(unsigned_offset(format));
  return load_bytes(tail + PANEL / 8 * format_bits(gemm->scale_format) + v * LANES, LANES);
}

// Few rows do not leave the time to read ahead into the next panel.
INLINE void fetch_octet(const char *octet, const int format, const int rows) {
  if (rows <= 2)
    UNROLL for (int line = 0; line < PANEL * format_bits(format); line += 64)
        __builtin_prefetch(octet + line + READ_AHEAD);
}

INLINE void fetch_tail(const char *tail, const int rows) {
  if (rows <= 2)
    UNROLL for (int line = 0; line < 2 * PANEL; line += 64)
        __builtin_prefetch(tail + line + READ_AHEAD);
}

INLINE void fetch_upcoming(Tiles *t) {
  const char *upcoming = t->upcoming;
  t->upcoming += t->upcoming_stride;
  for (; upcoming < t->upcoming; upcoming += 64) __builtin_prefetch(upcoming, 0, 2);
}

INLINE Floats *start_sums(const Tiles *t, int64_t row, const int rows) {
  Floats *sums = (Floats *)t->out[row];
  EACH_REGISTER(rows, VECTORS) sums[i * VECTORS + v] = load(t->start + v * VECTOR_BYTES);
  return sums;
}

#define BLOCKS_FUNCTION(name, vectors, rows)                                                       \
  static void name##_##rows(Tiles *t, int64_t row, int64_t count) {                                \
    for (; rows <= BLOCKS_ROWS && count--; row += rows) run_blocks(t, row, rows);                  \
  }
#define BLOCKS_ENTRY(name, vectors, rows) name##_##rows,
#define BLOCKS_FIELDS                                                                              \
  .dtype = DOT_DTYPE, .form = FORM_blocks, .lanes = LANES, .vectors = VECTORS,                     \
  .signed_input = true, .spin = spin, .rows[VECTORS - 1] = BLOCKS_ROWS,                            \
  .tiles[VECTORS - 1] = {EACH_HEIGHT(BLOCKS_ENTRY, blocks, VECTORS)}
