// Float products with fewer multiplications, for processors whose adders work beside their
// multipliers. Two terms are crossed into one (Winograd, 1968):
//
//   (x0 + w1) * (x1 + w0) = x0 * w0 + x1 * w1 + x0 * x1 + w0 * w1
//
// The last two are the row's and the column's own *excess*, which is subtracted from the sum. Two
// terms in three are crossed, so that adders and multipliers are equally busy.
//
// A result still depends only on its own row and column, but its error follows their norms and not
// their terms. So both are scaled to a mean square of 1, and a row is multiplied directly unless
// its terms are sure to come near that size; see crossed_weights.py. A row that is mostly zeros, as
// many are after a ReLU, multiplies only its other terms.
#include "kernels.h"
#include "rows.h"

// A group is one vector of terms: the pairs, and then single terms.
enum { PAIRS = LANES / 3, SINGLES = LANES - 2 * PAIRS };
enum { WIDTH = 2, PANEL = WIDTH * LANES, PANEL_BYTES = 4 * PANEL };
enum { HEIGHT = REGISTERS / 4, DIRECT_HEIGHT = REGISTERS * 3 / 16 };
enum {
  // Rows that share one pass over the weights.
  CHUNK = 128,
  // With fewer rows the time goes into reading weights, and measuring the rows would only add to
  // it.
  FEWEST_ROWS = 4,
  // Rows that are measured together.
  AT_ONCE = 4,
  // For a row, over the root of its count of terms. Normal numbers reach 2.
  MOST_EXCESS = 8,
};
// A term of a sparse row takes about three times as long as a crossed one.
#define MOST_SPARSE_SHARE 0.33f
// Listed terms are multiplied by this. It is no less than any column's scale, so a product with a
// scaled weight underflows only if the real one does.
#define LIFT 0x1p60f
// One operand has two rows: the columns' scales and minus their excess. One has a gain for each
// term.
enum { COLUMNS = COLUMN_SUMS, GAINS = WEIGHT_ZEROS };

// Some terms of a sparse row, and where their weights are in a panel. They take a group's place,
// and are followed by an offset that no pass reaches.
enum { LISTED = LANES / 2 };
typedef struct Terms {
  float values[LISTED];
  int32_t offsets[LISTED];
} Terms;

// These lists hold the rows to be crossed, then the sparse ones, and then the direct ones.
typedef struct Chunk {
  int64_t count, crossed, first_direct, height;
  // Where each sparse row goes on in the next pass.
  const Terms *next[CHUNK];
  const char *residual[CHUNK];
  char *input[CHUNK + HEIGHT], *out[CHUNK], *partial[CHUNK];
  float scales[CHUNK], excess[CHUNK];
  Floats sums[CHUNK][WIDTH];
  // [tiles, groups, HEIGHT, LANES]. A tile uses `height` of its rows.
  _Alignas(64) char rows[];
} Chunk;
enum { ROOM = KERNEL_SCRATCH - sizeof(Chunk) };
_Static_assert(ROOM / (4 * MAX_CROSSED_TERMS) >= 32, "rows must repay reading the weights");

typedef struct Pixel {
  const char *input, *residual;
  char *out;
} Pixel;

// Up to LANES pixels.
typedef struct Pixels {
  Pixel list[LANES];
  int64_t count;
} Pixels;

INLINE const char *input_or_last(const Pixels *pixels, int64_t i) {
  return pixels->list[least(i, pixels->count - 1)].input;
}

// Each vector of terms is at `from` in a pixel and at `to` in the sum. `left` lanes or more remain.
#define EACH_VECTOR(call)                                                                          \
  for (int64_t y = 0, run = fields(call)->words; y < fields(call)->tap_rows; y++)                  \
    for (int64_t from = y * fields(call)->dilation_y * (call)->operands[INPUT].row,                \
                 to = 4 * y * run, left = run;                                                     \
         left > 0; from += VECTOR_BYTES, to += VECTOR_BYTES, left -= LANES)

INLINE const Crossed *fields(const Call *call) { return call->parameters; }

// Gives each pixel's root mean square. That is 0 if it is out of range, which NaN and infinities
// are, or if it comes mostly from terms whose weights are small. Also counts its nonzeros,
// as infinitely many if it is too large or NaN.
static Floats measure_rows(const Call *call, const Pixels *pixels, float terms, Floats *nonzeros) {
  Floats squares[LANES] = {0}, gained[LANES] = {0}, counts[LANES] = {0};
  const char *gains = call->data[GAINS];
  for (int64_t first = 0; first < pixels->count; first += AT_ONCE) {
    Floats plain[AT_ONCE] = {0}, weighed[AT_ONCE] = {0}, count[AT_ONCE] = {0};
    const char *input[AT_ONCE];
    UNROLLED(r, AT_ONCE) input[r] = input_or_last(pixels, first + r);
    EACH_VECTOR(call)
      UNROLLED(r, AT_ONCE) {
        const Floats x = load_up_to(input[r] + from, left), square = x * x;
        plain[r] += square, weighed[r] = multiply_add(square, load(gains + to), weighed[r]);
        count[r] = choose(x != 0, count[r] + 1, count[r]);
      }
    UNROLLED(r, AT_ONCE)
      squares[first + r] = plain[r], gained[first + r] = weighed[r], counts[first + r] = count[r];
  }
  const Floats total = across_each(plus, squares);
  *nonzeros = choose(total < 0x1p100f, across_each(plus, counts), splat(INFINITY));
  const Ints fits = (total > 0x1p-80f) & (total < 0x1p100f) & (across_each(plus, gained) >= total);
  return choose(fits, square_root(total / terms), splat(0));
}

// Both of a pair's first factors are negated in every other pair and group. Their product stays,
// but the excess of positive inputs then cancels instead of growing.
INLINE Ints flips_at(int64_t offset) {
  const Ints lanes = lane_numbers(), firsts = (lanes < 2 * PAIRS) & ((lanes & 1) == 0) & INT32_MIN;
  const Ints odd = firsts & ((lanes & 2) != 0);
  return offset & VECTOR_BYTES ? odd ^ firsts : odd;
}

// Copies the pixels times their factors. Gives each one's excess, and returns its fill, or 0 if
// the excess is so large that the sums would lose their last bits to it.
static Floats scale_rows(const Call *call, const Pixels *pixels, float terms, Floats factors,
                         char *const *copies, Floats *excess) {
  Floats products[LANES] = {0}, fills[LANES] = {0};
  for (int64_t first = 0; first < pixels->count; first += AT_ONCE) {
    Floats product[AT_ONCE] = {0}, fill[AT_ONCE] = {0}, factor[AT_ONCE];
    const char *input[AT_ONCE];
    char *copy[AT_ONCE];
    UNROLLED(r, AT_ONCE)
      factor[r] = splat(factors[least(first + r, pixels->count - 1)]),
      input[r] = input_or_last(pixels, first + r),
      copy[r] = copies[least(first + r, pixels->count - 1)];
    EACH_VECTOR(call)
      UNROLLED(r, AT_ONCE) {
        const Floats x =
            (Floats)((Ints)load_up_to(input[r] + from, left) ^ flips_at(to)) * factor[r];
        store(copy[r] + HEIGHT * to, x);
        product[r] = multiply_add(x, SHUFFLE(x, x, PARTNER, 1), product[r]);
        fill[r] += lower(absolute(x), splat(FULL_TERM));
      }
    UNROLLED(r, AT_ONCE)
      products[first + r] = first_lanes(product[r], 2 * PAIRS, 0), fills[first + r] = fill[r];
  }
  *excess = across_each(plus, products) / 2;
  UNROLLED(r, LANES) products[r] = absolute(products[r]);
  const Floats swing = across_each(plus, products) / (2 * MOST_EXCESS);
  return choose(swing * swing <= terms, across_each(plus, fills), splat(0));
}

static void copy_row(const Call *call, const char *input, float factor, char *copy) {
  EACH_VECTOR(call)
    store(copy + HEIGHT * to,
          (Floats)((Ints)load_up_to(input + from, left) ^ flips_at(to)) * factor);
}

// Appends the lanes of x that are not zero, and their offsets. It may write a whole vector of each.
INLINE int64_t append_nonzeros(float *values, int32_t *offsets, Floats x, Ints all) {
#ifdef USE_AVX512
  const __mmask16 kept = _mm512_cmpneq_ps_mask(x, splat(0));
  store(values, _mm512_mask_compress_ps(x, kept, x));
  store(offsets, _mm512_mask_compress_ps((Floats)all, kept, (Floats)all));
  return __builtin_popcount(kept);
#else
  int64_t count = 0;
  EACH_LANE(lane) values[count] = x[lane], offsets[count] = all[lane], count += x[lane] != 0;
  return count;
#endif
}

// The sizes keep it within its room even if another thread changes the input.
static void list_terms(const Call *call, const char *input, int64_t most, Terms *terms) {
  enum { ROOMY = MAX_CROSSED_TERMS / 2 + LANES };
  float values[ROOMY];
  int32_t offsets[ROOMY];
  int64_t count = 0;
  EACH_VECTOR(call)
    count = least(most,
                  count + append_nonzeros(
                              values + count, offsets + count,
                              (Floats)((Ints)load_up_to(input + from, left) ^ flips_at(to)) * LIFT,
                              (lane_numbers() + (int32_t)to / 4) * PANEL_BYTES));
  store(values + count, splat(0)), store(offsets + count, splat(0));
  for (int64_t i = 0; i < count; i += LISTED, terms += HEIGHT) {
    memcpy(terms->values, values + i, sizeof terms->values);
    memcpy(terms->offsets, offsets + i, sizeof terms->offsets);
  }
  terms->offsets[0] = INT32_MAX;
}

static void list_pixels(const Call *call, Pixels *pixels, int64_t first) {
  const Crossed *p = call->parameters;
  const int64_t width = call->task->width;
  for (int64_t i = 0, y = first / width, x = first % width; i < pixels->count; i++) {
    pixels->list[i] =
        (Pixel){at(call, INPUT, y * p->stride_y, x * p->stride_x, 0),
                call->data[RESIDUAL] ? at(call, RESIDUAL, y, x, 0) : NULL, at(call, OUT, y, x, 0)};
    if (++x == width) x = 0, y++;
  }
}

static void place_rows(Chunk *chunk, int64_t terms) {
  const int count = (int)chunk->count, tiles = (count + HEIGHT - 1) / HEIGHT;
  const int height = (count + tiles - 1) / tiles;
  for (int tile = 0; tile < tiles; tile++)
    list_evenly((const char **)chunk->input + tile * height,
                chunk->rows + tile * HEIGHT * 4 * terms, VECTOR_BYTES, HEIGHT);
  list_evenly((const char **)chunk->partial, (char *)chunk->sums, PANEL_BYTES, count);
  chunk->height = height;
}

// Rows are copied as if all will be crossed. Those that are not, or must move up, are copied again.
static void prepare_chunk(const Call *call, Chunk *chunk, int64_t first) {
  const Crossed *p = call->parameters;
  const bool crosses = call->task->rows * call->task->width >= FEWEST_ROWS;
  const float terms = (float)(p->words * p->tap_rows);
  const int64_t most_nonzeros =
      least((int64_t)(MOST_SPARSE_SHARE * terms), (call->operands[WEIGHTS].width - LANES) / 2);
  Pixel sparse[CHUNK];
  int64_t crossed = 0, listed = 0, direct = chunk->count;
  for (int64_t done = 0; done < chunk->count; done += LANES) {
    Pixels pixels;
    pixels.count = least(LANES, chunk->count - done);
    list_pixels(call, &pixels, first + done);
    Floats scales = {0}, factors = {0}, excess = {0}, fills = {0};
    if (crosses) {
      Floats nonzeros;
      scales = measure_rows(call, &pixels, terms, &nonzeros);
      if (any((nonzeros <= (float)most_nonzeros) & (lane_numbers() < (int)pixels.count))) {
        int64_t kept = 0;
        for (int64_t i = 0; i < pixels.count; i++)
          if (nonzeros[i] <= (float)most_nonzeros)
            sparse[listed++] = pixels.list[i];
          else
            scales[kept] = scales[i], pixels.list[kept++] = pixels.list[i];
        pixels.count = kept;
      }
      factors = choose(scales > 0, 1 / scales, splat(0));
      fills = scale_rows(call, &pixels, terms, factors, chunk->input + crossed, &excess);
    }
    for (int64_t i = 0, copied = crossed; i < pixels.count; i++, copied++) {
      const bool is_full = fills[i] >= p->least_fill && scales[i] > 0;
      const int64_t row = is_full ? crossed++ : --direct;
      if (!is_full || row != copied)
        copy_row(call, pixels.list[i].input, is_full ? factors[i] : 1, chunk->input[row]);
      chunk->out[row] = pixels.list[i].out, chunk->residual[row] = pixels.list[i].residual;
      chunk->scales[row] = scales[i], chunk->excess[row] = excess[i];
    }
  }
  for (int64_t i = 0, row = crossed; i < listed; i++, row++) {
    list_terms(call, sparse[i].input, most_nonzeros, (Terms *)chunk->input[row]);
    chunk->out[row] = sparse[i].out, chunk->residual[row] = sparse[i].residual;
  }
  chunk->crossed = crossed, chunk->first_direct = direct;
}

// One pass over a panel: bytes [begin, end) of each tile's input.
typedef struct Pass {
  // Holds the weights, those to read ahead, and the epilogue that runs in registers.
  Tiles tiles;
  Chunk *chunk;
  int64_t begin, end;
  bool is_last;
  Floats scales[WIDTH], less_excess[WIDTH], bias[WIDTH];
} Pass;

// Adds term `first`, or the pair that starts there.
INLINE void add_terms(Registers sums, const char *input, const char *weights, const int first,
                      const int count, const int rows, const int vectors) {
  Floats w[2][WIDTH], x[2];
  UNROLLED(k, count)
    UNROLLED(v, vectors)
      w[k][v] = in_register(load(weights + (first + k) * PANEL_BYTES + v * VECTOR_BYTES));
  UNROLLED(i, rows) {
    UNROLLED(k, count)
      x[k] = in_register(splat(load_float(input + i * VECTOR_BYTES + 4 * (first + k))));
    UNROLLED(v, vectors)
      sums[i][v] = count == 2 ? multiply_add(x[0] + w[1][v], x[1] + w[0][v], sums[i][v])
                              : multiply_add(x[0], w[0][v], sums[i][v]);
  }
}

INLINE const char *read_ahead(const char *upcoming, int64_t bytes) {
  for (const char *end = upcoming + bytes; upcoming < end; upcoming += 64)
    __builtin_prefetch(upcoming, 0, 2);
  return upcoming;
}

INLINE void cross_tile(Pass *pass, int64_t row, const int rows, const int vectors) {
  Tiles *t = &pass->tiles;
  Chunk *chunk = pass->chunk;
  if (pass->is_last) fetch_results(t, row, rows, vectors);
  Registers sums;
  if (pass->begin)
    EACH_REGISTER(rows, vectors) sums[i][v] = splat(0);
  else
    EACH_REGISTER(rows, vectors) sums[i][v] = pass->less_excess[v] - chunk->excess[row + i];
  const char *weights = t->weights, *upcoming = t->upcoming;
  const char *input = chunk->input[row] + pass->begin;
  const char *end = chunk->input[row] + pass->end;
  do {
    upcoming = read_ahead(upcoming, t->upcoming_stride);
    UNROLLED(k, SINGLES) {
      if (k < PAIRS) add_terms(sums, input, weights, 2 * k, 2, rows, vectors);
      add_terms(sums, input, weights, 2 * PAIRS + k, 1, rows, vectors);
    }
    weights += LANES * PANEL_BYTES;
  } while ((input += HEIGHT * VECTOR_BYTES) < end);
  t->upcoming = upcoming;
  OPAQUE(row);
  Floats(*earlier)[WIDTH] = pass->chunk->sums + row;
  if (pass->begin)
    EACH_REGISTER(rows, vectors) sums[i][v] += earlier[i][v];
  if (!pass->is_last) {
    EACH_REGISTER(rows, vectors) earlier[i][v] = sums[i][v];
    return;
  }
  const float *scales = pass->chunk->scales + row;
  EACH_REGISTER(rows, vectors)
    sums[i][v] = multiply_add(sums[i][v] * scales[i], pass->scales[v], pass->bias[v]);
  store_tile(t, row, sums, true, rows, vectors);
}

// The weights get their scales back, which is exact. Even and odd terms have sums of their own, so
// that a single row does not wait for each multiplication.
INLINE void direct_tile(Pass *pass, int64_t row, const int rows) {
  Tiles *t = &pass->tiles;
  Chunk *chunk = pass->chunk;
  const char *input[DIRECT_HEIGHT], *weights = t->weights;
  UNROLLED(i, rows) input[i] = chunk->input[row + i];
  Floats sums[2][DIRECT_HEIGHT][WIDTH] = {0};
  for (int64_t group = pass->begin; group < pass->end; group += HEIGHT * VECTOR_BYTES) {
    t->upcoming = read_ahead(t->upcoming, t->upcoming_stride);
    _Pragma("GCC unroll 1") for (int64_t offset = group; offset < group + VECTOR_BYTES;
                                 offset += 8) {
      UNROLLED(k, 2) UNROLL for (int v = 0; v < WIDTH; v++, weights += VECTOR_BYTES) {
          const Floats w = load(weights) * pass->scales[v];
          UNROLLED(i, rows)
            sums[k][i][v] =
                multiply_add(splat(load_float(input[i] + offset + 4 * k)), w, sums[k][i][v]);
        }
    }
  }
  EACH_REGISTER(rows, WIDTH)
    chunk->sums[row + i][v] =
        sums[0][i][v] + sums[1][i][v] + (pass->begin ? chunk->sums[row + i][v] : pass->bias[v]);
}

enum { NARROW = 1, WIDE = WIDTH, DIRECT };

// Four terms share one load, since the weights keep the load units busy.
INLINE Floats listed_value(const Terms *terms, const int k) {
#ifdef USE_AVX512
  const Floats four = _mm512_broadcast_f32x4(_mm_loadu_ps(terms->values + k / 4 * 4));
  return k % 4 == 0   ? _mm512_permute_ps(four, 0x00)
         : k % 4 == 1 ? _mm512_permute_ps(four, 0x55)
         : k % 4 == 2 ? _mm512_permute_ps(four, 0xaa)
                      : _mm512_permute_ps(four, 0xff);
#else
  return splat(terms->values[k]);
#endif
}

// Adds each sparse row's terms up to `end`, an offset in the panel.
INLINE void add_listed(Pass *pass, const char *panel, int64_t end, const int vectors) {
  Tiles *t = &pass->tiles;
  Chunk *chunk = pass->chunk;
  const int64_t ahead =
      (pass->end - pass->begin) / (HEIGHT * VECTOR_BYTES) * t->upcoming_stride / HEIGHT;
  for (int64_t row = chunk->crossed; row < chunk->first_direct; row++) {
    if (pass->is_last) fetch_results(t, row, 1, vectors);
    t->upcoming = read_ahead(t->upcoming, ahead);
    const Terms *terms = pass->begin ? chunk->next[row] : (const Terms *)chunk->input[row];
    Registers sums = {0};
    for (; terms->offsets[0] < end; terms += HEIGHT) {
      __builtin_prefetch(terms + 1);
      UNROLLED(k, LISTED) {
        const char *weights = panel + terms->offsets[k];
        OPAQUE(weights);
        const Floats x = listed_value(terms, k);
        UNROLLED(v, vectors)
          sums[k % 4][v] = multiply_add(x, load(weights + v * VECTOR_BYTES), sums[k % 4][v]);
      }
    }
    chunk->next[row] = terms;
    UNROLLED(v, vectors) {
      sums[0][v] = (sums[0][v] + sums[1][v]) + (sums[2][v] + sums[3][v]);
      if (pass->begin) sums[0][v] += chunk->sums[row][v];
      if (!pass->is_last) chunk->sums[row][v] = sums[0][v];
    }
    if (!pass->is_last) continue;
    // In this order, neither factor leaves the range unless the result does.
    UNROLLED(v, vectors)
      sums[0][v] = multiply_add(sums[0][v] * (higher(pass->scales[v], splat(1)) * (1 / LIFT)),
                                lower(pass->scales[v], splat(1)), pass->bias[v]);
    store_tile(t, row, sums, true, 1, vectors);
  }
}

static __attribute__((noinline)) void multiply_sparse(Pass *pass, const char *panel, int64_t end,
                                                      bool is_wide) {
  is_wide ? add_listed(pass, panel, end, WIDE) : add_listed(pass, panel, end, NARROW);
}

INLINE int height_of(const int kind) { return kind == DIRECT ? DIRECT_HEIGHT : HEIGHT; }

#define TILE(kind, rows)                                                                           \
  static void kind##_##rows(Pass *pass, int64_t row, int64_t end) {                                \
    for (; rows <= height_of(kind) && row < end; row += rows) {                                    \
      OPAQUE(pass);                                                                                \
      kind == DIRECT ? direct_tile(pass, row, rows) : cross_tile(pass, row, rows, kind);           \
    }                                                                                              \
  }
#define EACH_HEIGHT(X, kind)                                                                       \
  X(kind, 1) X(kind, 2) X(kind, 3) X(kind, 4) X(kind, 5) X(kind, 6) X(kind, 7) X(kind, 8)
#define EACH_TILE(X) EACH_HEIGHT(X, NARROW) EACH_HEIGHT(X, WIDE) EACH_HEIGHT(X, DIRECT)
EACH_TILE(TILE)
#define TILE_ENTRY(kind, rows) [kind][rows] = kind##_##rows,
static void (*const tile_functions[][9])(Pass *, int64_t, int64_t) = {EACH_TILE(TILE_ENTRY)};

// Runs a pass over rows [row, end).
INLINE void run_tiles(Pass *pass, int kind, int row, int end, int height) {
  if (row == end) return;
  const int rest = (end - row) % height;
  if (row < end - rest) tile_functions[kind][height](pass, row, end - rest);
  if (rest) tile_functions[kind][rest](pass, end - rest, end);
}

static void multiply_panel(const Call *call, Pass *pass, int64_t column, bool in_registers) {
  const int64_t columns = least(PANEL, call->c1 - column);
  const Chunk *chunk = pass->chunk;
  const int crossed = (int)chunk->crossed, direct = (int)chunk->first_direct,
            count = (int)chunk->count;
  Tiles *t = &pass->tiles;
  load_panel((char *)pass->bias, call->data[START], column, columns);
  memcpy(pass->scales, at(call, COLUMNS, 0, 0, column), PANEL_BYTES);
  memcpy(pass->less_excess, at(call, COLUMNS, 1, 0, column), PANEL_BYTES);
  if (in_registers) {
    t->columns = columns;
    t->out_offset = t->epilogue.size * column, t->residual_offset = t->residual_size * column;
  }
  const int terms = (int)call->operands[WEIGHTS].width;
  const int passes = (terms + CROSSED_PASS - 1) / CROSSED_PASS;
  const int step = (terms / LANES + passes - 1) / passes * LANES;
  for (int64_t term = 0; term < terms; term += step) {
    const int64_t end = least(term + step, terms);
    pass->begin = 4 * HEIGHT * term, pass->end = 4 * HEIGHT * end, pass->is_last = end == terms;
    t->weights = at(call, WEIGHTS, column / PANEL, term, 0);
    t->upcoming = t->weights + (end - term) * PANEL_BYTES;
    run_tiles(pass, columns > LANES ? WIDE : NARROW, 0, crossed, (int)chunk->height);
    if (crossed < direct)
      multiply_sparse(pass, at(call, WEIGHTS, column / PANEL, 0, 0), end * PANEL_BYTES,
                      columns > LANES);
    run_tiles(pass, DIRECT, direct, count, DIRECT_HEIGHT);
  }
  const int late = in_registers ? direct : 0;
  if (late < count)
    apply_epilogue(call, &(Sums){chunk->partial[late], PANEL_BYTES, count - late, column, columns,
                                 chunk->out + late, chunk->residual + late, NULL});
}

static void multiply_chunk(const Call *call, Chunk *chunk) {
  const bool in_registers = epilogue_runs_in_registers(call);
  Pass pass = {.tiles = {.out = chunk->partial, .columns = PANEL, .epilogue.size = 4},
               .chunk = chunk};
  Tiles *t = &pass.tiles;
  if (in_registers) {
    t->out = chunk->out, t->epilogue = unscaled_epilogue(call), t->fetches_out = is_far(call, OUT);
    if (call->data[RESIDUAL])
      t->residual = chunk->residual, t->residual_size = call->operands[RESIDUAL].size;
  }
  // A pass's tiles share the reading of the next one's weights. One tile is quicker without.
  const int64_t tiles = (chunk->count + HEIGHT - 1) / HEIGHT;
  t->upcoming_stride = tiles > 1 ? LANES * PANEL_BYTES / tiles : 0;
  for (int64_t column = call->c0; column < call->c1; column += PANEL)
    multiply_panel(call, &pass, column, in_registers);
}

// The weights operand is [panels, terms padded to whole vectors, columns].
KERNEL(crossed) {
  Chunk *chunk = (Chunk *)call->scratch;
  const int64_t terms = call->operands[WEIGHTS].width;
  const int64_t limit = least(CHUNK, ROOM / (4 * terms) / HEIGHT * HEIGHT);
  int64_t first = call->y0 * call->task->width, left = (call->y1 - call->y0) * call->task->width;
  for (int64_t chunks = (left + limit - 1) / limit; left; chunks--) {
    chunk->count = least(left, ((left + chunks - 1) / chunks + HEIGHT - 1) / HEIGHT * HEIGHT);
    place_rows(chunk, terms);
    prepare_chunk(call, chunk, first);
    multiply_chunk(call, chunk);
    first += chunk->count, left -= chunk->count;
  }
}
