// Reductions along the width of the input.
#include "kernels.h"
#include "rows.h"

// Float sums subtract this operand, which is like the output, from each term.
enum { CENTER = 2 };
// The most columns that are reduced together.
enum { COLUMNS = 1024 };

INLINE int64_t length_of(const Call *call, int64_t y) {
  const Reduce *p = call->parameters;
  return call->operands[INPUT].width - (y + 1 < call->task->rows ? p->overlap : 0);
}

// NaN only if both are.
INLINE Floats higher_number(Floats x, Floats y) { return choose((x > y) | (y != y), x, y); }
INLINE Floats lower_number(Floats x, Floats y) { return choose((x < y) | (y != y), x, y); }

static int64_t position_of(float extreme, const char *row, int64_t length) {
  for (int64_t i = 0; i < length; i += LANES) {
    Floats x = load_up_to(row + 4 * i, length - i);
    Ints found = (x == extreme) | (x != x);
    if (any(found))
      EACH_LANE(lane)
        if (found[lane]) return i + lane;
  }
  return 0; // Another thread changed the input during the run.
}

// Floats would lose digits over a long row, and could overflow halfway.
INLINE double row_product(const char *row, int64_t length) {
  typedef double Half __attribute__((vector_size(VECTOR_BYTES)));
  Half low = 1 + (Half){0}, high = low;
  ALONG_ROW(length, {
    Floats x = load_up_to(row + 4 * i, left);
    union {
      Doubles whole;
      Half halves[2];
    } wide = {__builtin_convertvector(left < LANES ? first_lanes(x, left, 1) : x, Doubles)};
    low *= wide.halves[0];
    high *= wide.halves[1];
  });
  double product = 1;
  UNROLLED(i, LANES / 2) product *= (low * high)[i];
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

INLINE Floats count_lanes(const bool wanted, const char *row, int64_t length) {
  typedef uint8_t Flags __attribute__((vector_size(VECTOR_BYTES)));
  typedef int64_t Longs __attribute__((vector_size(8 * LANES)));
  Longs totals = {0};
  for (int64_t i = 0; i < length;) {
    // The four bytes of a lane must add up to less than 256.
    const int64_t end = least(i + 62 * VECTOR_BYTES, length);
    Flags counts = {0};
    for (; i + VECTOR_BYTES <= end; i += VECTOR_BYTES)
      counts -= (Flags)(wanted ? (Flags)load(row + i) != 0 : (Flags)load(row + i) == 0);
    Ints sums = (Ints)((Words)counts * 0x01010101 >> 24);
    for (; i < end; i += LANES) {
      Ints flags = load_bytes(row + i, end - i);
      sums -= wanted ? flags != 0 : (flags == 0) & (lane_numbers() < (int32_t)(end - i));
    }
    if (length <= 62 * VECTOR_BYTES) return to_floats(sums);
    totals += __builtin_convertvector(sums, Longs);
  }
  return __builtin_convertvector(totals, Floats);
}

// Rows go in groups, with a lane of the result for each.
INLINE void reduce_rows(const Call *call, const int kind) {
  const bool finds = kind == REDUCE_argmax || kind == REDUCE_argmin;
  const bool highest = kind == REDUCE_max || kind == REDUCE_argmax;
  const bool lowest = kind == REDUCE_min || kind == REDUCE_argmin;
  const int64_t out_row = call->operands[OUT].row, stride = call->operands[INPUT].row;
  // A search reads its row again, which should still be in L1.
  const int64_t group = finds && call->operands[INPUT].width > 256 ? 1 : LANES;
  const float divisor = (float)((const Reduce *)call->parameters)->divisor;
  Floats parts[LANES];
  UNROLLED(r, LANES) parts[r] = splat(0);
  for (int64_t y = call->y0; y < call->y1; y += group) {
    const int64_t count = least(group, call->y1 - y);
    const char *input = at(call, INPUT, y, 0, 0);
    char *out = at(call, OUT, y, 0, 0);
    for (int64_t r = 0; r < count; r++) {
      const char *row = input + r * stride;
      const int64_t length = length_of(call, y + r);
      const Floats center =
          splat(call->data[CENTER] ? load_float(at(call, CENTER, y + r, 0, 0)) : 0);
      if (highest)
        parts[r] = fold_lanes(maximum, unchanged, center, -INFINITY, row, length);
      else if (lowest)
        parts[r] = fold_lanes(minimum, unchanged, center, INFINITY, row, length);
      else if (kind == REDUCE_nanmax)
        parts[r] = fold_lanes(higher_number, unchanged, center, NAN, row, length);
      else if (kind == REDUCE_nanmin)
        parts[r] = fold_lanes(lower_number, unchanged, center, NAN, row, length);
      else if (kind == REDUCE_sum)
        parts[r] = sum_lanes(difference, center, row, length);
      else if (kind == REDUCE_sum_squares)
        parts[r] = sum_lanes(squared_difference, center, row, length);
      else if (kind == REDUCE_cumsum)
        running_sums(out + r * out_row, row, length);
      else if (kind == REDUCE_prod)
        memcpy(out + r * out_row, &(float){(float)row_product(row, length)}, 4);
      else
        parts[r] = count_lanes(kind == REDUCE_count_true, row, length);
    }
    if (kind == REDUCE_cumsum || kind == REDUCE_prod) continue;
    const Floats results = highest                 ? across_each(maximum, parts)
                           : lowest                ? across_each(minimum, parts)
                           : kind == REDUCE_nanmax ? across_each(higher_number, parts)
                           : kind == REDUCE_nanmin ? across_each(lower_number, parts)
                                                   : across_each(plus, parts) / divisor;
    if (!finds) store_up_to(out, results, count);
    for (int64_t r = 0; finds && r < count; r++)
      memcpy(out + 8 * r,
             &(int64_t){position_of(results[r], input + r * stride, length_of(call, y + r))}, 8);
  }
}

enum { STRIP = REGISTERS / 4 };

// Folds `rows` rows into `totals`, for some vectors of columns. The last has `left` lanes or more.
INLINE void fold_columns(Binary *combine, Binary *map, Floats *totals, const char *center,
                         const char *input, int64_t stride, int64_t rows, int64_t left,
                         const int vectors) {
  Floats parts[STRIP], centers[STRIP];
  UNROLLED(v, vectors)
    parts[v] = totals[v],
    centers[v] =
        center ? load_up_to(center + v * VECTOR_BYTES, v + 1 < vectors ? LANES : left) : splat(0);
  for (; rows--; input += stride)
    UNROLLED(v, vectors)
      parts[v] = combine(
          map(load_up_to(input + v * VECTOR_BYTES, v + 1 < vectors ? LANES : left), centers[v]),
          parts[v]);
  UNROLLED(v, vectors) totals[v] = parts[v];
}

INLINE void reduce_columns(Binary *combine, Binary *map, float identity, const Call *call,
                           int64_t y, int64_t first, int64_t columns) {
  // Longer sums are added up as doubles, which keeps them accurate.
  enum { FLOAT_ROWS = 256 };
  // The cache lines that two strips share then stay in L1.
  const int64_t together = columns > STRIP * LANES ? 16 : FLOAT_ROWS;
  const int64_t length = length_of(call, y), stride = call->operands[INPUT].pixel;
  const int64_t vectors = (columns + LANES - 1) / LANES;
  const bool in_blocks = combine == plus && length > FLOAT_ROWS;
  const double divisor = ((const Reduce *)call->parameters)->divisor;
  const char *center = call->data[CENTER] ? at(call, CENTER, y, 0, first) : NULL;
  Floats parts[COLUMNS / LANES];
  Doubles totals[COLUMNS / LANES];
  for (int64_t v = 0; v < vectors; v++) {
    parts[v] = splat(identity);
    if (in_blocks) totals[v] = (Doubles){0};
    __asm__ volatile(""); // A call of memset would cost more.
  }
  for (int64_t done = 0; done < length;) {
    const char *input = at(call, INPUT, y, done, first);
    const int64_t rows = least(together, length - done);
    for (int64_t c = 0; c < columns; c += STRIP * LANES) {
      const int64_t count = least(vectors - c / LANES, STRIP);
      UNROLL for (int known = 1; known <= STRIP; known++) if (count == known)
          fold_columns(combine, map, parts + c / LANES, center ? center + 4 * c : NULL,
                       input + 4 * c, stride, rows, columns - c - (known - 1) * LANES, known);
    }
    done += rows;
    if (in_blocks && (done % FLOAT_ROWS == 0 || done == length))
      for (int64_t v = 0; v < vectors; v++)
        totals[v] += __builtin_convertvector(parts[v], Doubles), parts[v] = splat(0);
  }
  char *out = at(call, OUT, y, 0, first);
  for (int64_t v = 0; v < vectors; v++) {
    Floats result = in_blocks ? __builtin_convertvector(totals[v], Floats) : parts[v];
    store_up_to(out + v * VECTOR_BYTES, combine == plus ? result / (float)divisor : result,
                columns - v * LANES);
  }
}

// Any reduction of any type. Sums and products are kept in the type Total.
#define PLAIN_REDUCTION(name, T, Total)                                                            \
  INLINE void name##_kind(const int kind, char *out, int64_t out_stride, const char *input,        \
                          int64_t stride, int64_t length, int64_t columns) {                       \
    Total totals[COLUMNS];                                                                         \
    T best[COLUMNS], x;                                                                            \
    int64_t positions[COLUMNS];                                                                    \
    const bool finds = kind == REDUCE_argmax || kind == REDUCE_argmin;                             \
    const bool least = kind == REDUCE_min || kind == REDUCE_argmin || kind == REDUCE_cummin; \
    const bool compares = finds || least || kind == REDUCE_max || kind == REDUCE_cummax; \
 const bool multiplies = kind == REDUCE_prod || kind == REDUCE_cumprod;                                    \
    for (int64_t c = 0; c < columns; c++) totals[c] = multiplies, positions[c] = 0;       \
    if (compares) memcpy(best, input, (size_t)columns * sizeof x);                                 \
    for (int64_t i = 0; i < length; i++, input += stride)                                          \
      for (size_t c = 0; c < (size_t)columns; c++) {                                               \
        memcpy(&x, input + c * sizeof x, sizeof x);                                                \
        if (compares) {                                                                            \
          bool better = !(least ? x >= best[c] : x <= best[c]) & (best[c] == best[c]);             \
          best[c] = better ? x : best[c], positions[c] = better ? i : positions[c];                \
        } else {                                                                                   \
          totals[c] = multiplies ? totals[c] * (Total)x : totals[c] + (Total)x;           \
        } \
        x = compares ? best[c] : (T)totals[c]; \
        if (IS_RUNNING(kind)) memcpy(out + i * out_stride + c * sizeof x, &x, sizeof x); \
      }                                                                                            \
    for (int64_t c = 0; !compares && c < columns; c++) best[c] = (T)totals[c];                     \
    if (finds)                                                                                     \
      memcpy(out, positions, (size_t)columns * 8);                                                 \
    else if (!IS_RUNNING(kind))                                                                \
      memcpy(out, best, (size_t)columns * sizeof x);                                               \
  }                                                                                                \
  static void name(int64_t kind, char *out, int64_t out_stride, const char *input, int64_t stride, \
                   int64_t length, int64_t columns) {                                              \
    UNROLL for (int known = 0; known <= REDUCE_cummin; known++) {                                  \
      if (kind == known && columns == 1)                                                           \
        name##_kind(known, out, out_stride, input, stride, length, 1);                             \
      else if (kind == known)                                                                      \
        name##_kind(known, out, out_stride, input, stride, length, columns);                       \
    }                                                                                              \
  }
PLAIN_REDUCTION(reduce_floats, float, double)
PLAIN_REDUCTION(reduce_int32, int32_t, uint32_t)
PLAIN_REDUCTION(reduce_int64, int64_t, uint64_t)

KERNEL(reduce) {
  const Reduce *p = call->parameters;
  const Operand *source = &call->operands[INPUT];
  const bool in_vectors = p->is_float && (p->kind == REDUCE_cumsum || !IS_RUNNING(p->kind));
  const int64_t kind = in_vectors ? p->kind : -1;
  if (source->channels == 1) switch (kind) {
#define ROWS_CASE(name)                                                                            \
  case REDUCE_##name: reduce_rows(call, REDUCE_##name); return;
      REDUCTIONS(ROWS_CASE)
    }
  for (int64_t y = call->y0; y < call->y1; y++)
    for (int64_t c = call->c0; c < call->c1; c += COLUMNS) {
      const int64_t columns = least(COLUMNS, call->c1 - c);
      switch (kind) {
      case REDUCE_sum: reduce_columns(plus, difference, 0, call, y, c, columns); break;
      case REDUCE_sum_squares:
        reduce_columns(plus, squared_difference, 0, call, y, c, columns);
        break;
      case REDUCE_max: reduce_columns(maximum, unchanged, -INFINITY, call, y, c, columns); break;
      case REDUCE_min: reduce_columns(minimum, unchanged, INFINITY, call, y, c, columns); break;
      case REDUCE_nanmax: reduce_columns(higher_number, unchanged, NAN, call, y, c, columns); break;
      case REDUCE_nanmin: reduce_columns(lower_number, unchanged, NAN, call, y, c, columns); break;
      default:
        (p->is_float         ? reduce_floats
         : source->size == 4 ? reduce_int32
                             : reduce_int64)(p->kind, at(call, OUT, y, 0, c),
                                             call->operands[OUT].pixel, at(call, INPUT, y, 0, c),
                                             source->pixel, length_of(call, y), columns);
      }
    }
}
