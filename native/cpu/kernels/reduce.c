// Reductions along the width of the input.
#include "kernels.h"
#include "rows.h"

typedef double Doubles __attribute__((vector_size(8 * LANES)));

static int64_t position_of(float extreme, const char *row, int64_t length) {
  for (int64_t i = 0;; i += LANES) {
    Floats x = load_up_to(row + 4 * i, length - i);
    Ints found = (x == extreme) | (x != x);
    if (any(found)) EACH_LANE(lane) if (found[lane]) return i + lane;
  }
}

// Floats would lose digits over a long row, and could overflow halfway.
INLINE double row_product(const char *row, int64_t length) {
  typedef double Half __attribute__((vector_size(VECTOR_BYTES)));
  Half low = 1 + (Half){0}, high = low;
  ALONG_ROW(length, {
    Floats x = load_up_to(row + 4 * i, left);
    union { Doubles whole; Half halves[2]; } wide = {__builtin_convertvector(left < LANES ? first_lanes(x, left, 1) : x, Doubles)};
    low *= wide.halves[0];
    high *= wide.halves[1];
  });
  double product = 1;
  UNROLL for (int i = 0; i < LANES / 2; i++) product *= (low * high)[i];
  if (product == product) return product;
  // One lane may have overflowed while another held the zero that comes first.
  product = 1;
  for (int64_t i = 0; i < length; i++) product *= load_float(row + 4 * i);
  return product;
}

#define SHIFTED(i, distance) (i < distance ? LANES : i - distance)
INLINE void running_sums(char *out, const char *row, int64_t length) {
  const Floats zeros = {0};
  double before = 0;
  ALONG_ROW(length, {
    Floats x = load_up_to(row + 4 * i, left);
    x += SHUFFLE(x, zeros, SHIFTED, 1);
    x += SHUFFLE(x, zeros, SHIFTED, 2);
    if (LANES > 4) x += SHUFFLE(x, zeros, SHIFTED, 4);
    if (LANES > 8) x += SHUFFLE(x, zeros, SHIFTED, 8);
    store_up_to(out + 4 * i, x + (float)before, left);
    before += x[LANES - 1];
  });
}

INLINE double count_true(const char *row, int64_t length) {
  typedef uint8_t Flags __attribute__((vector_size(VECTOR_BYTES)));
  double count = 0;
  for (int64_t i = 0; i < length;) {
    // The four bytes of a lane must add up to less than 256.
    const int64_t end = least(i + 62 * VECTOR_BYTES, length);
    Flags counts = {0};
    for (; i + VECTOR_BYTES <= end; i += VECTOR_BYTES) counts -= (Flags)((Flags)load(row + i) != 0);
    Ints sums = (Ints)((Words)counts * 0x01010101 >> 24);
    for (; i < end; i += LANES) sums -= load_bytes(row + i, end - i) != 0;
    count += across(plus, to_floats(sums))[0];
  }
  return count;
}

INLINE void reduce_row(const int kind, double share, char *out, const char *row, int64_t length) {
  float result = 0;
  switch (kind) {
  case REDUCE_cumsum: running_sums(out, row, length); return;
  case REDUCE_sum: result = (float)(sum_row(unchanged, splat(0), row, length) * share); break;
  case REDUCE_sum_squares: result = (float)(sum_row(squared, splat(0), row, length) * share); break;
  case REDUCE_count_true: result = (float)(count_true(row, length) * share); break;
  case REDUCE_count_false: result = (float)(((double)length - count_true(row, length)) * share); break;
  case REDUCE_prod: result = (float)row_product(row, length); break;
  case REDUCE_max:
  case REDUCE_argmax: result = fold_row(maximum, unchanged, splat(0), -INFINITY, row, length); break;
  default: result = fold_row(minimum, unchanged, splat(0), INFINITY, row, length); break;
  }
  if (kind == REDUCE_argmax || kind == REDUCE_argmin) memcpy(out, &(int64_t){position_of(result, row, length)}, 8);
  else memcpy(out, &result, 4);
}

static void reduce_rows(const Call *call) {
  const Reduce *p = call->parameters;
  const int64_t length = call->operands[INPUT].width, rows = call->y1 - call->y0;
  const int64_t out_row = call->operands[OUT].row, row = call->operands[INPUT].row;
  const double share = 1 / p->divisor;
  char *out = at(call, OUT, call->y0, 0, 0);
  const char *input = at(call, INPUT, call->y0, 0, 0);
  switch (p->kind) {
#define ROWS_CASE(name)                                                                            \
  case REDUCE_##name:                                                                              \
    for (int64_t y = 0; y < rows; y++) reduce_row(REDUCE_##name, share, out + y * out_row, input + y * row, length); \
    break;
    REDUCTIONS(ROWS_CASE)
  }
}

INLINE void fold_columns(Floats (*combine)(Floats, Floats), Floats (*map)(Floats, Floats), float identity, const Reduce *p, char *out,
                         const char *input, int64_t stride, int64_t length, int64_t left, const int vectors) {
  enum { ROWS = 256 };
  const bool in_blocks = combine == plus && length > ROWS;
  Doubles totals[8] = {0};
  Floats parts[8];
  int64_t done = 0;
  do {
    UNROLL for (int v = 0; v < vectors; v++) parts[v] = splat(identity);
    for (int64_t end = in_blocks ? least(done + ROWS, length) : length; done < end; done++, input += stride)
      UNROLL for (int v = 0; v < vectors; v++)
        parts[v] = combine(map(load_up_to(input + v * VECTOR_BYTES, vectors > 1 ? LANES : left), splat(0)), parts[v]);
    if (in_blocks) UNROLL for (int v = 0; v < vectors; v++) totals[v] += __builtin_convertvector(parts[v], Doubles);
  } while (done < length);
  UNROLL for (int v = 0; v < vectors; v++) {
    if (in_blocks) parts[v] = __builtin_convertvector(totals[v] / p->divisor, Floats);
    else if (combine == plus) parts[v] /= (float)p->divisor;
    store_up_to(out + v * VECTOR_BYTES, parts[v], left - v * LANES);
  }
}

INLINE void reduce_columns(Floats (*combine)(Floats, Floats), Floats (*map)(Floats, Floats), float identity, const Reduce *p, char *out,
                           const char *input, int64_t stride, int64_t length, int64_t columns) {
  int64_t c = 0;
  UNROLL for (int vectors = 8; vectors > 1; vectors /= 2)
    for (; c + vectors * LANES <= columns; c += vectors * LANES)
      fold_columns(combine, map, identity, p, out + 4 * c, input + 4 * c, stride, length, columns - c, vectors);
  for (; c < columns; c += LANES)
    fold_columns(combine, map, identity, p, out + 4 * c, input + 4 * c, stride, length, columns - c, 1);
}

// Any reduction of any type. Sums and products are kept in the type Total.
#define PLAIN_REDUCTION(name, T, Total)                                                            \
  INLINE void name##_kind(const int kind, char *out, int64_t out_stride, const char *input,        \
                          int64_t stride, int64_t length, int64_t columns) {                       \
    Total totals[BLOCK];                                                                           \
    T best[BLOCK], x;                                                                              \
    int64_t positions[BLOCK];                                                                      \
    const bool finds = kind == REDUCE_argmax || kind == REDUCE_argmin;                             \
    const bool least = kind == REDUCE_min || kind == REDUCE_argmin;                                \
    const bool compares = finds || least || kind == REDUCE_max;                                    \
    for (int64_t c = 0; c < columns; c++) totals[c] = kind == REDUCE_prod, positions[c] = 0;       \
    if (compares) memcpy(best, input, (size_t)columns * sizeof x);                                 \
    for (int64_t i = 0; i < length; i++, input += stride)                                          \
      for (size_t c = 0; c < (size_t)columns; c++) {                                               \
        memcpy(&x, input + c * sizeof x, sizeof x);                                                \
        if (compares) {                                                                            \
          bool better = !(least ? x >= best[c] : x <= best[c]) & (best[c] == best[c]);             \
          best[c] = better ? x : best[c], positions[c] = better ? i : positions[c];                \
        } else {                                                                                   \
          totals[c] = kind == REDUCE_prod ? totals[c] * (Total)x : totals[c] + (Total)x;           \
          if (kind == REDUCE_cumsum) memcpy(out + i * out_stride + c * sizeof x, &(T){(T)totals[c]}, sizeof x); \
        }                                                                                          \
      }                                                                                            \
    for (int64_t c = 0; !compares && c < columns; c++) best[c] = (T)totals[c];                     \
    if (finds) memcpy(out, positions, (size_t)columns * 8);                                        \
    else if (kind != REDUCE_cumsum) memcpy(out, best, (size_t)columns * sizeof x);                 \
  }                                                                                                \
  static void name(int64_t kind, char *out, int64_t out_stride, const char *input, int64_t stride, \
                   int64_t length, int64_t columns) {                                              \
    UNROLL for (int known = 0; known <= REDUCE_cumsum; known++) {                                  \
      if (kind == known && columns == 1) name##_kind(known, out, out_stride, input, stride, length, 1); \
      else if (kind == known) name##_kind(known, out, out_stride, input, stride, length, columns); \
    }                                                                                              \
  }
PLAIN_REDUCTION(reduce_floats, float, double)
PLAIN_REDUCTION(reduce_int32, int32_t, uint32_t)
PLAIN_REDUCTION(reduce_int64, int64_t, uint64_t)

KERNEL(reduce) {
  const Reduce *p = call->parameters;
  const Operand *source = &call->operands[INPUT];
  const int64_t length = source->width, stride = source->pixel;
  if (p->is_float && source->channels == 1) {
    reduce_rows(call);
    return;
  }
  const int64_t kind = p->is_float ? p->kind : -1;
  for (int64_t y = call->y0; y < call->y1; y++)
    for (int64_t c = call->c0; c < call->c1; c += BLOCK) {
      char *out = at(call, OUT, y, 0, c);
      const char *input = at(call, INPUT, y, 0, c);
      int64_t columns = least(BLOCK, call->c1 - c);
      if (kind == REDUCE_sum) reduce_columns(plus, unchanged, 0, p, out, input, stride, length, columns);
      else if (kind == REDUCE_sum_squares) reduce_columns(plus, squared, 0, p, out, input, stride, length, columns);
      else if (kind == REDUCE_max) reduce_columns(maximum, unchanged, -INFINITY, p, out, input, stride, length, columns);
      else if (kind == REDUCE_min) reduce_columns(minimum, unchanged, INFINITY, p, out, input, stride, length, columns);
      else
        (p->is_float ? reduce_floats : source->size == 4 ? reduce_int32 : reduce_int64)(
            p->kind, out, call->operands[OUT].pixel, input, stride, length, columns);
    }
}
