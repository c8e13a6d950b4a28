// Intel's tile registers, for int8 and bfloat16. A block is two bands of up to 16 rows, by 32
// columns. Registers 0 to 3 hold its sums, 4 and 5 its input, and 6 and 7 the weights.
#include "kernels.h"

enum { SIDE = 16, ROW_BYTES = 64, SUMS_ROW = 2 * ROW_BYTES, BAND_BYTES = SIDE * SUMS_ROW };
typedef enum Kind { UNSIGNED, SIGNED, REAL } Kind;

static void configure_tiles(uint8_t rows, uint8_t words) {
  const uint16_t input = (uint16_t)(4 * words);
  const _Alignas(64) struct {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  } wanted = {1,
              {0},
              {64, 64, 64, 64, input, input, 64, 64},
              {rows, rows, rows, rows, rows, rows, words, words}};
  // Another library on this thread may have set other shapes. Looking is cheaper than loading.
  _Alignas(64) char current[64];
  __asm__ volatile("sttilecfg %0" : "=m"(current));
  if (memcmp(current, &wanted, 64)) __asm__ volatile("ldtilecfg %0" : : "m"(wanted));
}

// Tiles that stay in use are saved at each switch of threads, and keep a core from sleeping deeply.
void xg_release_tiles(void) { _tile_release(); }

#define MULTIPLY(sums, input, weights)                                                             \
  do {                                                                                             \
    if (kind == REAL) _tile_dpbf16ps(sums, input, weights);                                        \
    else if (kind == SIGNED) _tile_dpbssd(sums, input, weights);                                   \
    else _tile_dpbusd(sums, input, weights);                                                       \
  } while (0)
// GCC does not know that tile loads and stores touch memory.
#define FENCE() __asm__ volatile("" : : : "memory")

INLINE void end_rows(const Tiles *t, int64_t row, const char *values, const bool real,
                     const int rows, const int vectors) {
  Registers sums;
  EACH_REGISTER(rows, vectors) sums[i][v] = load(values + (2 * i + v) * ROW_BYTES);
  store_tile(t, row, sums, real, rows, vectors);
}

INLINE void end_band(const Tiles *t, const Band *band, const char *sums, const bool real,
                     const int vectors) {
  int64_t row = band->row + band->skipped, left = t->bands->height - band->skipped;
  sums += band->skipped * SUMS_ROW;
  if (t->late_epilogue) {
    t->late_epilogue(t, sums, SUMS_ROW, row, left);
    return;
  }
#define END_ROWS(rows)                                                                             \
  for (; left >= rows; left -= rows, row += rows, sums += rows * SUMS_ROW)                         \
    end_rows(t, row, sums, real, rows, vectors);
  END_ROWS(8) END_ROWS(4) END_ROWS(2) END_ROWS(1)
}

// Bands whose sums have left the tile registers. Their epilogue overlaps the next block.
typedef struct Waiting {
  const Band *next, *end;
  const char *sums;
} Waiting;

static __attribute__((noinline)) void end_next(const Tiles *t, Waiting *waiting, bool real) {
  const Band *band = waiting->next++;
  if (real)
    t->vectors > 1 ? end_band(t, band, waiting->sums, true, 2)
                   : end_band(t, band, waiting->sums, true, 1);
  else
    t->vectors > 1 ? end_band(t, band, waiting->sums, false, 2)
                   : end_band(t, band, waiting->sums, false, 1);
  waiting->sums += BAND_BYTES;
}

// Brings the next panel's part of the residual, or else of the output, as far as L2.
INLINE void fetch_band(const Tiles *t, const Band *band) {
  const char *const *rows = t->residual ? t->residual : (const char *const *)t->out;
  const int64_t size = t->residual ? t->residual_size : t->epilogue.size;
  const int64_t offset = (t->residual ? t->residual_offset : t->out_offset) + 2 * LANES * size;
  for (int64_t row = band->row; row < band->row + t->bands->height; row++) {
    __builtin_prefetch(rows[row] + offset, 0, 2);
    if (size == 4) __builtin_prefetch(rows[row] + offset + 64, 0, 2);
  }
}

INLINE void multiply_block(Tiles *t, const Band *band, Waiting *waiting, char *sums,
                           const Kind kind, const bool tall, const bool wide) {
  const Bands *bands = t->bands;
  const char *start = t->start_stride ? t->start + (band - bands->list) * BAND_BYTES : t->start;
  const int64_t start_row = t->start_stride ? SUMS_ROW : 0;
  FENCE();
  _tile_loadd(0, start, start_row);
  if (wide) _tile_loadd(1, start + ROW_BYTES, start_row);
  if (tall) _tile_loadd(2, start + SIDE * start_row, start_row);
  if (tall && wide) _tile_loadd(3, start + SIDE * start_row + ROW_BYTES, start_row);
  const char *upper = band[0].input, *lower = band[tall].input;
  const char *weights = t->weights, *upcoming = t->upcoming;
  const int64_t weight_stride = t->weight_stride, stride = bands->stride, depth = bands->depth;
  // The waiting bands get their epilogue at the start of the sum, and half way through it.
  int64_t turn = 0, gap = t->pass_words / (int)depth / 2, due = 1;
  for (const Segment *segment = t->segments; segment < t->segments_end; segment++)
    for (int64_t offset = segment->begin; offset < segment->end;
         offset += 4 * depth, weights += depth * weight_stride) {
      _tile_loadd(4, upper + offset, stride);
      _tile_loadd(6, weights, weight_stride);
      MULTIPLY(0, 4, 6);
      if (wide) _tile_loadd(7, weights + ROW_BYTES, weight_stride);
      if (wide) MULTIPLY(1, 4, 7);
      if (tall) _tile_loadd(5, lower + offset, stride);
      if (tall) MULTIPLY(2, 5, 6);
      if (tall && wide) MULTIPLY(3, 5, 7);
      for (const char *end = upcoming + depth * t->upcoming_stride; upcoming < end; upcoming += 64)
        __builtin_prefetch(upcoming, 0, 2);
      if (++turn == due && waiting->next < waiting->end)
        end_next(t, waiting, kind == REAL), due += gap;
    }
  t->upcoming = upcoming;
  while (waiting->next < waiting->end) end_next(t, waiting, kind == REAL);
  FENCE();
  _tile_stored(0, sums, SUMS_ROW);
  if (wide) _tile_stored(1, sums + ROW_BYTES, SUMS_ROW);
  if (tall) _tile_stored(2, sums + BAND_BYTES, SUMS_ROW);
  if (tall && wide) _tile_stored(3, sums + BAND_BYTES + ROW_BYTES, SUMS_ROW);
  __asm__ volatile("" : : "r"(sums) : "memory");
}

// Sums that go on in a later pass are kept by band, at `partial`.
INLINE void multiply(Tiles *t, char *partial, const Kind kind) {
  const Bands *bands = t->bands;
  configure_tiles((uint8_t)bands->height, (uint8_t)bands->depth);
  _Alignas(64) char last[2 * BAND_BYTES];
  Waiting waiting = {0};
  for (int64_t number = 0; number < bands->count; number += 2) {
    const Band *band = bands->list + number;
    const bool tall = number + 1 < bands->count, wide = t->vectors > 1;
    char *sums = partial ? partial + number * BAND_BYTES : last;
    for (int i = 0; !partial && t->fetches_out && i <= tall; i++) fetch_band(t, band + i);
    tall &&wide ? multiply_block(t, band, &waiting, sums, kind, true, true)
                : multiply_block(t, band, &waiting, sums, kind, tall, wide);
    if (!partial) waiting = (Waiting){band, band + 1 + tall, last};
  }
  while (waiting.next < waiting.end) end_next(t, &waiting, kind == REAL);
}

INLINE double spin(const Kind kind) {
  enum { ROUNDS = 20000 };
  configure_tiles(SIDE, SIDE);
  for (int round = 0; round < ROUNDS; round++) {
    MULTIPLY(0, 4, 6);
    MULTIPLY(1, 4, 7);
    MULTIPLY(2, 5, 6);
    MULTIPLY(3, 5, 7);
  }
  xg_release_tiles();
  return (double)ROUNDS * 4 * SIDE * SIDE * (kind == REAL ? ROW_BYTES / 2 : ROW_BYTES);
}

#define AMX_DOT(name, type, kind)                                                                  \
  static void multiply_##name(Tiles *t, char *partial) { multiply(t, partial, kind); }             \
  static double spin_##name(void) { return spin(kind); }                                           \
  const Dot PER_ISA(dot_##name) = {.dtype = type, .form = FORM_matrix, .lanes = LANES,             \
                                   .vectors = 2, .signed_input = kind != UNSIGNED,                 \
                                   .rows = {2 * SIDE, 2 * SIDE}, .bands = multiply_##name,         \
                                   .spin = spin_##name};
AMX_DOT(uint8, "int8", UNSIGNED)
AMX_DOT(int8, "int8", SIGNED)
AMX_DOT(bfloat16, "bfloat16", REAL)
