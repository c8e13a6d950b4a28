// Intel's tile registers, for int8 and bfloat16: 32 rows by 32 columns, 16 steps at a time.
#include "kernels.h"

enum { SIDE = 16, ROWS = 2 * SIDE, ROW_BYTES = 64 };

static void configure_tiles(void) {
  static const _Alignas(64) struct {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  } wanted = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  // Another library on this thread may have set other shapes. Looking is cheaper than loading.
  _Alignas(64) char current[64];
  __asm__ volatile("sttilecfg %0" : "=m"(current));
  if (memcmp(current, &wanted, 64)) __asm__ volatile("ldtilecfg %0" : : "m"(wanted));
}

#define MULTIPLY(sums, input, weights)                                                             \
  do {                                                                                             \
    if (real) _tile_dpbf16ps(sums, input, weights);                                                \
    else _tile_dpbusd(sums, input, weights);                                                       \
  } while (0)

// `input` is `ROWS` rows that are `stride` bytes apart.
INLINE void multiply_block(Tiles *t, const char *input, int64_t stride, int64_t bytes,
                           const char *start, char *sums, const bool real, const bool tall,
                           const bool wide) {
  _tile_loadd(0, start, t->start_step);
  if (wide) _tile_loadd(1, start + ROW_BYTES, t->start_step);
  if (tall) _tile_loadd(2, start + SIDE * t->start_step, t->start_step);
  if (tall && wide) _tile_loadd(3, start + SIDE * t->start_step + ROW_BYTES, t->start_step);
  const char *weights = t->weights, *upcoming = t->upcoming;
  const int64_t step = t->weight_step, ahead = t->upcoming_step * SIDE;
  for (int64_t offset = 0; offset < bytes; offset += ROW_BYTES, weights += SIDE * step) {
    _tile_loadd(4, input + offset, stride);
    _tile_loadd(6, weights, step);
    MULTIPLY(0, 4, 6);
    if (wide) _tile_loadd(7, weights + ROW_BYTES, step);
    if (wide) MULTIPLY(1, 4, 7);
    if (tall) _tile_loadd(5, input + SIDE * stride + offset, stride);
    if (tall) MULTIPLY(2, 5, 6);
    if (tall && wide) MULTIPLY(3, 5, 7);
    for (const char *end = upcoming + ahead; upcoming < end; upcoming += 64)
      __builtin_prefetch(upcoming, 0, 2);
  }
  t->upcoming = upcoming;
  _tile_stored(0, sums, 2 * ROW_BYTES);
  if (wide) _tile_stored(1, sums + ROW_BYTES, 2 * ROW_BYTES);
  if (tall) _tile_stored(2, sums + SIDE * 2 * ROW_BYTES, 2 * ROW_BYTES);
  if (tall && wide) _tile_stored(3, sums + SIDE * 2 * ROW_BYTES + ROW_BYTES, 2 * ROW_BYTES);
}

INLINE void end_rows(const Tiles *t, int64_t row, const char *values, const bool real,
                     const int rows, const int vectors) {
  Registers sums;
  EACH_REGISTER(rows, vectors) sums[i][v] = load(values + (2 * i + v) * ROW_BYTES);
  end_tile(t, row, sums, real, rows, vectors);
}

// The matrix kernel has gathered the rows: they are evenly spaced, and padded to whole tiles.
INLINE void multiply(Tiles *t, int64_t row, int64_t count, const bool real) {
  configure_tiles();
  _Alignas(64) char sums[ROWS * 2 * ROW_BYTES];
  const int64_t bytes = t->segments->end - t->segments->begin,
                stride = count > 1 ? t->input[1] - t->input[0] : 0;
  for (int64_t end = row + count; row < end; row += ROWS) {
    const char *input = t->input[row] + t->segments->begin, *start = t->start + row * t->start_step;
    __asm__ volatile("" : : : "memory"); // GCC does not know that tile loads read memory.
    if (end - row > SIDE && t->columns > SIDE)
      multiply_block(t, input, stride, bytes, start, sums, real, true, true);
    else
      multiply_block(t, input, stride, bytes, start, sums, real, end - row > SIDE,
                     t->columns > SIDE);
    __asm__ volatile("" : : "r"(sums) : "memory");
    for (int64_t i = 0, left; (left = least(ROWS, end - row) - i) > 0; i += left >= 8 ? 8 : 1) {
      const char *values = sums + i * 2 * ROW_BYTES;
      if (left >= 8)
        t->columns > SIDE ? end_rows(t, row + i, values, real, 8, 2)
                          : end_rows(t, row + i, values, real, 8, 1);
      else
        t->columns > SIDE ? end_rows(t, row + i, values, real, 1, 2)
                          : end_rows(t, row + i, values, real, 1, 1);
    }
  }
}

INLINE double spin(const bool real) {
  enum { ROUNDS = 20000 };
  configure_tiles();
  for (int round = 0; round < ROUNDS; round++) {
    MULTIPLY(0, 4, 6);
    MULTIPLY(1, 4, 7);
    MULTIPLY(2, 5, 6);
    MULTIPLY(3, 5, 7);
  }
  return (double)ROUNDS * ROWS * ROWS * (real ? ROW_BYTES / 2 : ROW_BYTES);
}

#define AMX_DOT(name, real)                                                                        \
  static void multiply_##name(Tiles *t, int64_t row, int64_t count) {                              \
    multiply(t, row, count, real);                                                                 \
  }                                                                                                \
  static double spin_##name(void) { return spin(real); }                                           \
  const Dot PER_ISA(dot_##name) = {.dtype = #name, .lanes = LANES, .vectors = 2, .rows = {ROWS,    \
      ROWS},                                                                                       \
                                   .whole = multiply_##name, .form = FORM_gathered,                \
                                   .spin = spin_##name};
AMX_DOT(int8, false)
AMX_DOT(bfloat16, true)
