// Matrix products and convolutions. Each output pixel is a row of the product, and each output
// channel a column. A row's input is read where it lies, one filter position (a tap) after another.
// Weights are packed in panels of a few vectors of columns, and a long sum takes several passes.
#include "chunk.h"
#include "indices.h"
#include "one_row.h"

enum {
  // With this many rows, narrow weights are turned into floats once and not in every tile.
  ROWS_WORTH_EXPANDING = 24,
  // See byte_pairs.h.
  ROWS_WORTH_SORTING = 16,
  // Small images whose regions are multiplied together.
  IMAGES_IN_CACHE = 96,
};

// sums[row][column] -= rows[row] * columns[column], in floats for a dot of blocks.
INLINE void subtract_outer(const Sums *sums, const int32_t *rows, const char *columns,
                           const bool real) {
  for (int64_t c = 0; c < sums->columns; c += LANES) {
    Floats factors = load_up_to(columns + 4 * (sums->column + c), sums->columns - c);
    char *values = (char *)sums->values + 4 * c;
    for (int64_t i = 0, count = sums->rows, stride = sums->stride; i < count; i++, values += stride)
      store(values, real ? multiply_add(factors, splat((float)-rows[i]), load(values))
                         : (Floats)((Words)load(values) - (Words)factors * (uint32_t)rows[i]));
  }
}

INLINE void fetch_rows(const char *const *rows, int64_t count, int64_t size, int64_t column,
                       int64_t columns) {
  for (int64_t i = 0; i < count; i++)
    for (int64_t offset = size * column; offset < size * (column + columns); offset += 64)
      __builtin_prefetch(rows[i] + offset);
}

// A convolution that skips taps has column sums for each.
INLINE Words column_sums(const Call *call, const Region *region, int64_t column, int64_t count) {
  const Gemm *gemm = call->parameters;
  if (!gemm->images) return (Words)load_up_to(call->data[COLUMN_SUMS] + 4 * column, count);
  Words sums = {0};
  EACH_TAP(y, x, region)
    sums += (Words)load_up_to(at(call, COLUMN_SUMS, 0, y * gemm->tap_columns + x, column), count);
  return sums;
}

static void load_start(const Call *call, const Chunk *chunk, char *start, int64_t column,
                       int64_t columns) {
  const Gemm *gemm = call->parameters;
  for (int64_t c = 0; c < columns; c += LANES) {
    int64_t offset = 4 * (column + c);
    // The next panel's values were last used in the previous run, and have left the cache.
    UNROLL for (int vector = START; vector <= COLUMN_SUMS;
                vector++) if (vector != RESIDUAL && call->data[vector])
        __builtin_prefetch(call->data[vector] + offset + 4 * gemm->panel);
    Floats x = call->data[START] ? load_up_to(call->data[START] + offset, columns - c) : splat(0);
    if (call->data[COLUMN_SUMS])
      x = (Floats)((Words)x - column_sums(call, chunk->region, column + c, columns - c) *
                                  (uint32_t)chunk->zero);
    store(start + 4 * c, x);
  }
}

// The work on one panel of columns. A dot's functions get only `tiles`.
typedef struct Panel {
  Tiles tiles;
  const Call *call;
  const Chunk *chunk;
  int64_t column, columns;
} Panel;

static void apply_panel_epilogue(const Tiles *tiles, const char *raw, int64_t stride, int64_t row,
                                 int64_t rows) {
  const Panel *panel = (const Panel *)tiles;
  const Call *call = panel->call;
  const Chunk *chunk = panel->chunk;
  Sums sums = {
      raw, stride, rows, panel->column, panel->columns, chunk->out + row, chunk->residual + row,
      NULL};
  if (call->data[ROW_PARAMETERS]) sums.row_scales = chunk->row_scales + row;
  if (chunk->rows_differ)
    subtract_outer(&sums, chunk->row_zeros + row, call->data[COLUMN_SUMS], tiles->gemm->block);
  if (call->data[WEIGHT_ZEROS])
    subtract_outer(&sums, chunk->row_sums + row, call->data[WEIGHT_ZEROS], false);
  apply_epilogue(call, &sums);
}

// The last pass over a panel, when the tiles cannot apply the epilogue in registers.
static void multiply_and_apply_epilogue(Panel *panel, const Dot *dot, Chunk *chunk) {
  const Call *call = panel->call;
  Tiles *tiles = &panel->tiles;
  char *raw = call->scratch + RAW_OFFSET;
  const int64_t column = panel->column, columns = panel->columns, stride = 4 * tiles->columns;
  tiles->out = chunk->raw;
  list_evenly((const char **)chunk->raw, raw, stride, 2 * BATCH);
  for (int64_t row = 0, rows; row < chunk->count; row += rows) {
    // A short remainder joins the batch before it, so that no tile is very low.
    rows = chunk->count - row < BATCH * 3 / 2 ? chunk->count - row : BATCH;
    if (is_far(call, OUT))
      fetch_rows((const char *const *)chunk->out + row, rows, call->operands[OUT].size, column,
                 columns);
    if (is_far(call, RESIDUAL))
      fetch_rows(chunk->residual + row, rows, call->operands[RESIDUAL].size, column, columns);
    multiply_rows(dot, tiles, 0, rows);
    tiles->input += rows, tiles->start += rows * tiles->start_stride;
    apply_panel_epilogue(tiles, raw, stride, row, rows);
  }
}

// Lets the tiles apply the epilogue in registers, if they can. They will read `vectors`.
static bool set_register_epilogue(Panel *panel, char vectors[3][SUM_BYTES]) {
  char *scale = vectors[0], *bias = vectors[1], *zeros = vectors[2];
  const Call *call = panel->call;
  const Gemm *gemm = call->parameters;
  const Chunk *chunk = panel->chunk;
  const int64_t column = panel->column, columns = panel->columns;
  Tiles *tiles = &panel->tiles;
  bool scales = gemm->integer && !gemm->rounds && activates_in_registers(gemm->activation) &&
                !chunk->rows_differ;
  if (!scales && !epilogue_runs_in_registers(call)) return false;
  if (call->data[WEIGHT_ZEROS]) {
    load_panel(zeros, call->data[WEIGHT_ZEROS], column, columns);
    tiles->weight_zeros = zeros, tiles->row_sums = chunk->row_sums;
  }
  tiles->columns = columns;
  tiles->out = chunk->out;
  tiles->epilogue = register_epilogue(call, scale, column, columns);
  if (scales) {
    load_panel(scale, call->data[SCALE], column, columns);
    load_panel(bias, call->data[BIAS], column, columns);
    for (int64_t c = 0; c < 4 * columns; c += VECTOR_BYTES)
      store(scale + c, chunk->scale * load(scale + c));
    tiles->epilogue.scale = scale, tiles->epilogue.bias = bias;
  }
  tiles->out_offset = tiles->epilogue.size * column;
  tiles->fetches_out = is_far(call, OUT);
  if (!call->data[RESIDUAL]) return true;
  tiles->residual = chunk->residual;
  tiles->residual_size = call->operands[RESIDUAL].size;
  tiles->residual_offset = tiles->residual_size * column;
  if (gemm->rounds) tiles->addition = addition_of(call->parameters);
  return true;
}

static TileFunction *lean_tiles_for(const Call *call, const Dot *dot, int64_t columns) {
  const Gemm *gemm = call->parameters;
  if (!gemm->rounds || call->data[RESIDUAL] || clamps(call->parameters) || columns % LANES)
    return NULL;
  // Those that add a zero point also flip every input, which a long sum would pay for.
  if (!gemm->flip && (gemm->zero_point || gemm->output_flip)) return NULL;
  return dot->lean_tiles[gemm->flip != 0][columns / LANES - 1];
}

// Plain tiles take the remainder, with more rows if they would be very low.
INLINE void multiply_lean_rows(const Dot *dot, TileFunction *lean, Tiles *tiles, int rows) {
  int count = rows / tiles->height, rest = rows % tiles->height;
  if (count && rest && rest < 3) count--, rest += tiles->height;
  lean(tiles, 0, count);
  if (rest) multiply_rows(dot, tiles, rows - rest, rest);
}

// Carries the sums of the passes so far into the totals, or brings those back for the last pass.
static void carry_partial(Floats *totals, Floats *partial, int64_t vectors, int64_t passes,
                          bool ends) {
  if (passes == PLAIN_PASSES) memset(totals, 0, (size_t)vectors * sizeof *totals);
  for (int64_t v = 0; ends && v < vectors; v++) partial[v] += totals[v];
  for (int64_t v = 0; !ends && v < vectors; v++) carry(&totals[v], &partial[v]);
}

// The words of a panel that a region's taps have: runs of `length`, which start `pitch` apart.
typedef struct Runs {
  int64_t first, end, length, pitch;
} Runs;

INLINE Runs runs_of(const Gemm *gemm, const Region *region, int64_t total) {
  if (!gemm->images) return (Runs){0, total, total, total};
  const Span y = region->y, x = region->x;
  const int64_t pitch = gemm->tap_columns * gemm->words,
                length = (x.end_tap - x.first_tap) * gemm->words,
                first = y.first_tap * pitch + x.first_tap * gemm->words,
                end = (y.end_tap - 1) * pitch + x.end_tap * gemm->words;
  return (Runs){first, end, length == pitch ? end - first : length, pitch};
}

static void multiply_panel(const Call *call, const Dot *dot, Chunk *chunk, const char *weights,
                           int64_t base, int64_t column, int64_t columns) {
  const Gemm *gemm = call->parameters;
  _Alignas(64) char start[SUM_BYTES], epilogue_vectors[3][SUM_BYTES];
  // How many rows a window lacks depends on which thread ran the tile before.
  const bool slides = call->operands[OUT].storage == STORAGE_window;
  const int64_t rows = slides ? call->task->rows * call->task->width : chunk->count;
  // The tiles of a dot of blocks read only one tap.
  const int64_t taps = gemm->tap_rows * gemm->tap_columns;
  const Dot *expander = dot->expand && (rows >= ROWS_WORTH_EXPANDING || taps > 1) ? dot : NULL;
  if (expander) dot = call->isa->dots[0];
  const bool in_blocks = dot->form == FORM_blocks;
  if (in_blocks) memset(start, 0, sizeof start);
  load_start(call, chunk, start, column, columns);
  Segment segments[MAX_SEGMENTS];
  int64_t weight_stride = call->operands[WEIGHTS].pixel, total = call->operands[WEIGHTS].width;
  if (dot->bands && !chunk->gathered) total = gemm->words * taps;
  if (expander) weight_stride = 4 * gemm->panel, total = gemm->words * taps;
  const int64_t computed = in_blocks ? gemm->panel : (columns + LANES - 1) / LANES * LANES;
  const int vectors = (int)(dot->form == FORM_pairs ? 2 * gemm->panel : computed) / LANES;
  const Runs runs = runs_of(gemm, chunk->region, total);
  TileFunction *const lean = lean_tiles_for(call, dot, columns);
  const int height =
      in_blocks || lean ? dot->rows[vectors - 1] : tile_height(dot, vectors, runs.length);
  const int passes = ((int)chunk->count + height - 1) / height;
  Panel panel = {
      .call = call,
      .chunk = chunk,
      .column = column,
      .columns = columns,
      .tiles = {.input = chunk->input,
                .segments = segments,
                .segments_end = segments + 1,
                .weight_stride = weight_stride,
                .upcoming_stride = (int)(least(weight_stride, 64 * passes) + passes - 1) / passes,
                .start = start,
                .out = chunk->partial,
                .columns = computed,
                .vectors = vectors,
                .height = height,
                .epilogue.size = 4,
                .flip = (uint32_t)gemm->flip,
                .gemm = gemm,
                .is_scaled_by_row = call->data[ROW_PARAMETERS],
                .bands = &chunk->bands}};
  Tiles *tiles = &panel.tiles;
  if (!taps_in(chunk->region)) {
    apply_panel_epilogue(tiles, start, 0, 0, chunk->count);
    return;
  }
  if (in_blocks) tiles->upcoming_stride = passes > 1 ? weight_stride / passes : 0;
  const int64_t block = words_in_pass(runs.length, dot->bands ? chunk->bands.depth : 8);
  char *partial = call->scratch + PARTIAL_OFFSET;
  for (int64_t word = runs.first, run_end = word + runs.length, done = 0;; done++) {
    int64_t end = least(word + block, run_end);
    if (in_blocks)
      end = total;
    else if (dot->bands && chunk->gathered)
      segments[0] = (Segment){4 * word, 4 * end};
    else
      end = list_segments(call, tiles, segments, base, word, end);
    tiles->pass_words = (int)(end - word);
    const bool ends = end == runs.end;
    int64_t next = ends ? total + runs.first : end;
    if (end == run_end && !ends) run_end += runs.pitch, next = run_end - runs.length;
    if (expander) {
      tiles->weights = call->scratch + GATHER_OFFSET;
      tiles->upcoming = expander->expand(tiles, weights, call->operands[WEIGHTS].pixel, word, end);
    } else {
      tiles->weights = weights + word * weight_stride;
      tiles->upcoming = weights + next * weight_stride;
    }
    if (dot->sort_words && chunk->count >= ROWS_WORTH_SORTING)
      dot->sort_words(tiles, (Word *)(call->scratch + GATHER_OFFSET));
    if (done >= PLAIN_PASSES && !gemm->integer && !dot->bands && (ends || done % PLAIN_PASSES == 0))
      carry_partial((Floats *)(call->scratch + TOTALS_OFFSET), (Floats *)partial,
                    chunk->count * tiles->columns / LANES, done, ends);
    if (ends) break;
    if (!done)
      list_evenly((const char **)chunk->partial, partial, 4 * tiles->columns, chunk->count);
    dot->bands ? dot->bands(tiles, partial) : multiply_rows(dot, tiles, 0, chunk->count);
    tiles->start = partial;
    tiles->start_stride = 4 * tiles->columns;
    word = next;
  }
  const bool in_registers = !in_blocks && set_register_epilogue(&panel, epilogue_vectors);
  if (dot->bands) {
    tiles->late_epilogue = in_registers ? NULL : apply_panel_epilogue;
    dot->bands(tiles, NULL);
  } else if (lean && in_registers && !tiles->start_stride) {
    multiply_lean_rows(dot, lean, tiles, (int)chunk->count);
  } else {
    in_registers ? multiply_rows(dot, tiles, 0, chunk->count)
                 : multiply_and_apply_epilogue(&panel, dot, chunk);
  }
}

// The weights operand is [panels, words, columns]. Each group has panels of its own.
static void multiply_region(const Call *call, const Region *region) {
  const Gemm *gemm = call->parameters;
  const Dot *dot = call->isa->dots[gemm->dot];
  Chunk *chunk = (Chunk *)call->scratch;
  chunk->region = region;
  int64_t first = 0, left = region->images * pixels_in_image(region);
  int64_t group_columns = call->task->channels / gemm->groups;
  int64_t group_panels = call->operands[WEIGHTS].rows / gemm->groups;
  const Chunking chunking = choose_chunking(call, dot);
  for (int64_t chunks = (left + chunking.limit - 1) / chunking.limit; left; chunks--) {
    const int64_t even =
        ((left + chunks - 1) / chunks + chunking.unit - 1) / chunking.unit * chunking.unit;
    chunk->count = least(left, least(even, chunking.limit));
    list_chunk(call, chunk, first);
    chunk->gathered = !chunking.run;
    if (dot->bands && chunking.run)
      list_bands(&chunk->bands, chunk->input, chunk->count, least(chunking.run, chunk->count),
                 depth_in_place((int)gemm->words));
    for (int64_t column = call->c0, columns; column < call->c1; column += columns) {
      int64_t group = gemm->groups > 1 ? column / group_columns : 0,
              within = column - group * group_columns;
      int64_t base = group * gemm->group_bytes;
      columns = least(gemm->panel, group_columns - within);
      if (group != chunk->group) {
        if (chunk->gathered) gather_rows(call, chunk, base);
        if (call->data[WEIGHT_ZEROS]) sum_rows(call, dot, chunk, base);
        chunk->group = group;
      }
      const char *weights = at(call, WEIGHTS, group * group_panels + within / gemm->panel, 0, 0);
      multiply_panel(call, dot, chunk, weights, base, column, columns);
    }
    first += chunk->count, left -= chunk->count;
  }
}

// Of several images, a call takes those whose first row it has.
static void multiply_skipping(const Call *call) {
  const Gemm *gemm = call->parameters;
  const Operand *input = &call->operands[INPUT];
  const Axis down = {input->rows / gemm->images, gemm->top, gemm->tap_rows, gemm->stride_y,
                     gemm->dilation_y},
             across = {input->width, gemm->left, gemm->tap_columns, gemm->stride_x,
                       gemm->dilation_x};
  const bool several = gemm->images > 1;
  const int64_t rows = call->task->rows / gemm->images, top = several ? 0 : call->y0,
                bottom = several ? rows : call->y1, end = divide_up(call->y1, rows);
  for (int64_t image = several ? divide_up(call->y0, rows) : 0, count; image < end;
       image += count) {
    count = divide_up(end - image, divide_up(end - image, IMAGES_IN_CACHE));
    EACH_SPAN(y, &down, top, bottom)
      EACH_SPAN(x, &across, 0, call->task->width)
        multiply_region(call, &(Region){image, count, y, x});
  }
}

static void multiply(const Call *call) {
  const Gemm *gemm = call->parameters;
  const Span y = {call->y0, call->y1, 0, gemm->tap_rows},
             x = {0, call->task->width, 0, gemm->tap_columns};
  gemm->images ? multiply_skipping(call) : multiply_region(call, &(Region){0, 1, y, x});
}

// The index of an item's expert, in the place of something that blocks do not need.
enum { EXPERT = WEIGHT_ZEROS };

// The experts' panels follow each other, and so do their scales and their sums.
static void multiply_by_expert(const Call *call) {
  const int64_t experts = ((const Gemm *)call->parameters)->experts,
                expert =
                    read_index(call, experts, call->data[EXPERT], call->operands[EXPERT].size == 8),
                column = expert * call->task->channels;
  Call product = *call;
  product.data[EXPERT] = NULL;
  product.data[WEIGHTS] = at(call, WEIGHTS, call->operands[WEIGHTS].rows / experts * expert, 0, 0);
  if (call->data[SCALE]) product.data[SCALE] += 4 * column;
  if (call->data[COLUMN_SUMS]) product.data[COLUMN_SUMS] += 4 * column;
  multiply(&product);
}

KERNEL(gemm) {
  if (is_one_row(call)) return multiply_one_row(call);
  ((const Gemm *)call->parameters)->experts ? multiply_by_expert(call) : multiply(call);
}
