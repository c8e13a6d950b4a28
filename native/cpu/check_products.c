// `check_parameters.c` for the kernels of products.
#include "check_operands.h"

// The output and the residual have `rows` by `width` pixels. Vectors are checked up to `last`.
static const char *check_epilogue(const Use *use, int how, int64_t rows, int64_t width, int last) {
  const Epilogue *p = task_parameters(use->task);
  const int64_t channels = use->task->channels;
  const int reals = 4 | 2 * has_bfloat16(use);
  REQUIRE(xg_within(p->activation, ACTIVATION_COUNT) && (p->integer || !p->rounds), FIELDS);
  REQUIRE(
      use->task->operands > RESIDUAL && (!p->integer || (has(use, SCALE) && last >= SCALE)) &&
          holds(use, OUT, (p->rounds ? 1 | 4 : reals) | DENSE | how, rows, width, channels) &&
          holds(use, RESIDUAL, (p->rounds ? 1 : reals) | DENSE | OPTIONAL, rows, width, channels),
      EXTENTS);
  for (int place = START; place <= last; place++)
    REQUIRE(place == RESIDUAL || is_vector(use, place, OPTIONAL, channels), EXTENTS);
  return NULL;
}

// Such a kernel finds out itself which taps lie in the input, whatever its size.
static const char *check_skipping(const Use *use, int64_t images, int64_t top, int64_t left,
                                  int size, int64_t channels) {
  const Operand *input = operand_at(use, INPUT);
  REQUIRE(is_count(images) && use->task->rows % images == 0 && xg_within(top, LARGEST_COUNT) &&
              xg_within(left, LARGEST_COUNT),
          FIELDS);
  REQUIRE(is_count(input->rows) && is_count(input->width) &&
              holds(use, INPUT, size | DENSE, 1, 1, channels) &&
              (images == 1 || operand_at(use, OUT)->storage == STORAGE_buffer),
          EXTENTS);
  return NULL;
}

// Its column sums are for each tap, and its passes start at taps.
static const char *check_skipping_gemm(const Use *use, const Gemm *p, const Dot *dot) {
  const Operand *input = operand_at(use, INPUT);
  const double taps = (double)p->tap_rows * (double)p->tap_columns;
  REQUIRE(p->stride_y && p->stride_x && p->dilation_y && p->dilation_x && taps > 1 &&
              taps < (double)LARGEST_COUNT && (!dot->bands || p->words % 16 == 0),
          FIELDS);
  REQUIRE(input->channels > 0 && !has(use, ROW_PARAMETERS) &&
              (double)(p->groups - 1) * (double)p->group_bytes + 4 * (double)p->words <=
                  (double)input->channels * input_size(dot) &&
              holds(use, COLUMN_SUMS, FLOATS | OPTIONAL, 1, (int64_t)taps, use->task->channels),
          EXTENTS);
  return check_skipping(use, p->images, p->top, p->left, input_size(dot), input->channels);
}

// A run may go on into the next pixels of its row, and into a window's slack.
static const char *check_gemm_input(const Use *use, const Gemm *p, const Dot *dot) {
  const Task *task = use->task;
  const int size = input_size(dot);
  const Operand *input = operand_at(use, INPUT);
  const int64_t rows = span(task->rows, p->stride_y, p->tap_rows, p->dilation_y),
                width = span(task->width, p->stride_x, p->tap_columns, p->dilation_x);
  REQUIRE(rows < LARGEST_COUNT && width < LARGEST_COUNT && xg_within(p->group_bytes, LARGEST_COUNT),
          FIELDS);
  if (p->images) return check_skipping_gemm(use, p, dot);
  REQUIRE(!p->top && !p->left, FIELDS);
  REQUIRE(slides_with(task, p->stride_y, p->tap_rows, p->dilation_y) && input->channels > 0 &&
              holds(use, INPUT, size | DENSE | BY_ROWS | SLIDES, rows, width, input->channels),
          EXTENTS);
  const double room =
      (double)(input->width - width) * (double)(input->pixel > 0 ? input->pixel : 0) +
      (double)input->channels * size + (task->source ? WINDOW_SLACK : 0);
  REQUIRE((double)(p->groups - 1) * (double)p->group_bytes + 4 * (double)p->words <= room, EXTENTS);
  return NULL;
}

// block_tile.h describes the layout. The index of an expert is in the place of the weights' zeros.
static const char *check_blocks(const Use *use, const Gemm *p, const Dot *dot, int64_t panels) {
  const Operand *weights = operand_at(use, WEIGHTS);
  const bool is_real = input_size(dot) == 4;
  const double taps = (double)p->tap_rows * (double)p->tap_columns;
  REQUIRE((taps == 1 || (is_real && p->words % 8 == 0)) && p->groups == 1 &&
              p->panel == dot->vectors * dot->lanes && is_panel(p->block, 8, MAX_BLOCK) &&
              p->run_bytes == 4 * p->words && xg_within(p->experts, LARGEST_COUNT) &&
              xg_is_count(p->weight_format, is_real ? FORMAT_float32 : FORMAT_int8) &&
              xg_within(p->scale_format, FORMAT_COUNT) &&
              (!p->scale_format || p->scale_format > FORMAT_int8),
          FIELDS);
  const int64_t matrices = p->experts ? p->experts : 1,
                input_bytes = is_real ? 4 * p->block : p->block + BLOCK_TAIL,
                column_bits = p->block * format_bits(p->weight_format) +
                              format_bits(p->scale_format) + 8 * !!p->has_zeros;
  REQUIRE(
      (double)weights->rows == (double)panels * (double)matrices &&
          (double)weights->width * (double)input_bytes == (double)p->run_bytes * taps &&
          holds(use, WEIGHTS, 1 | DENSE, weights->rows, weights->width, p->panel * column_bits / 8),
      EXTENTS);
  REQUIRE(is_vector(use, SCALE, OPTIONAL, matrices * use->task->channels) &&
              is_vector(use, COLUMN_SUMS, OPTIONAL, matrices * use->task->channels) &&
              (p->experts ? holds(use, WEIGHT_ZEROS, 4 | 8, 1, 1, 1) : !has(use, WEIGHT_ZEROS)),
          EXTENTS);
  return NULL;
}

static const char *check_gemm_weights(const Use *use, const Gemm *p, const Dot *dot,
                                      int64_t columns) {
  const Operand *weights = operand_at(use, WEIGHTS);
  const int64_t lanes = dot->lanes;
  REQUIRE(dot->form == FORM_pairs
              ? p->panel == padded(columns, lanes / 2) && p->panel < 2 * lanes && p->words % 2 == 0
              : is_panel(p->panel, lanes, dot->vectors * lanes),
          FIELDS);
  REQUIRE(is_cut_at(use, p->groups > 1 ? columns : p->panel), TILES);
  const int64_t panels = p->groups * divide_up(columns, p->panel);
  if (dot->form == FORM_blocks) return check_blocks(use, p, dot, panels);
  REQUIRE(!p->block && !p->experts, FIELDS);
  REQUIRE(weights->rows == panels, EXTENTS);
  const double terms = (double)p->words * (double)p->tap_rows * (double)p->tap_columns;
  REQUIRE(terms <= (double)(dot->bands ? GATHERED_BYTES / 4 : LARGEST_COUNT), FIELDS);
  const int64_t words = padded((int64_t)terms, dot->bands ? 16 : 1);
  REQUIRE(weights->width == words &&
              (dot->form == FORM_pairs ? is_packed(use, WEIGHTS, panels, terms, (double)p->panel)
                                       : holds(use, WEIGHTS, FLOATS, panels, words, p->panel)),
          EXTENTS);
  return NULL;
}

const char *check_gemm(Use *use) {
  const Task *task = use->task;
  const Gemm *p = task_parameters(task);
  const Dot *dot;
  PROPAGATE(find_dot(use, p->dot, &dot));
  const int size = input_size(dot);
  REQUIRE(is_count(p->groups) && is_count(p->words) && is_count(p->run_bytes) &&
              divide_up(p->run_bytes, 4) == p->words &&
              p->integer == (size == 1 && dot->form != FORM_blocks),
          FIELDS);
  const int64_t columns = p->groups > 1 ? task->channels / p->groups : task->channels;
  REQUIRE(columns * p->groups == task->channels, FIELDS);
  PROPAGATE(check_epilogue(use, BY_TILES, task->rows, task->width,
                           p->experts ? COLUMN_SUMS : WEIGHT_ZEROS));
  PROPAGATE(check_gemm_input(use, p, dot));
  PROPAGATE(check_gemm_weights(use, p, dot, columns));
  const int64_t pixels = operand_at(use, ROW_PARAMETERS)->row ? task->rows * task->width : 1;
  REQUIRE(!has(use, ROW_PARAMETERS) ||
              (has(use, COLUMN_SUMS) && holds(use, ROW_PARAMETERS, 4, pixels, 1, 2)),
          EXTENTS);
  return NULL;
}

const char *check_crossed(Use *use) {
  enum { COLUMNS = COLUMN_SUMS, GAINS = WEIGHT_ZEROS };
  const Task *task = use->task;
  const Crossed *p = task_parameters(task);
  const int64_t lanes = lanes_of(use), panel = 2 * lanes;
  REQUIRE(!p->integer && is_count(p->words) && is_count(p->tap_rows) &&
              (double)p->words * (double)p->tap_rows <= MAX_CROSSED_TERMS &&
              (p->tap_rows == 1 || p->words % lanes == 0),
          FIELDS);
  REQUIRE(is_cut_at(use, panel), TILES);
  const int64_t terms = padded(p->words * p->tap_rows, lanes);
  REQUIRE(
      operand_at(use, WEIGHTS)->width == terms && !has(use, SCALE) &&
          is_packed(use, WEIGHTS, divide_up(task->channels, panel), (double)terms, (double)panel) &&
          holds(use, COLUMNS, FLOATS, 2, 1, padded(task->channels, panel)) &&
          is_vector(use, GAINS, 0, terms),
      EXTENTS);
  PROPAGATE(check_epilogue(use, BY_TILES, task->rows, task->width, BIAS));
  const Gemm reads = {.groups = 1,
                      .stride_y = p->stride_y,
                      .stride_x = p->stride_x,
                      .tap_rows = p->tap_rows,
                      .tap_columns = 1,
                      .dilation_y = p->dilation_y,
                      .words = p->words};
  return check_gemm_input(use, &reads, use->isa->dots[DOT_float32]);
}

const char *check_inner_products(Use *use) {
  const Task *task = use->task;
  const Operand *weights = operand_at(use, WEIGHTS);
  const bool by_pixels = weights->width > 1;
  const int64_t depth = by_pixels ? weights->width : weights->channels;
  REQUIRE(holds(use, INPUT, FLOATS | BY_ROWS, task->rows, 1, depth) &&
              (by_pixels ? holds(use, WEIGHTS, FLOATS, 1, depth, task->channels)
                         : holds(use, WEIGHTS, FLOATS, task->channels, 1, depth)),
          EXTENTS);
  return check_epilogue(use, BY_TILES, task->rows, task->width, BIAS);
}

const char *check_small_products(Use *use) {
  const Task *task = use->task;
  const int64_t depth = operand_at(use, WEIGHTS)->width;
  REQUIRE(holds(use, INPUT, FLOATS | BY_ROWS, task->rows, task->width, depth) &&
              holds(use, WEIGHTS, FLOATS, task->rows, depth, task->channels),
          EXTENTS);
  return check_epilogue(use, BY_TILES, task->rows, task->width, BIAS);
}

// What the kernels of few_channels.c share. Their weights are in panels of `panel` columns.
static const char *check_few_channels(Use *use, int64_t panel) {
  const Task *task = use->task;
  const Gemm *p = task_parameters(task);
  REQUIRE(is_count(p->groups) && is_count(p->words) && task->channels % p->groups == 0 &&
              !p->images && p->group_bytes == 4 * p->words,
          FIELDS);
  PROPAGATE(check_gemm_input(use, p, use->isa->dots[DOT_float32]));
  REQUIRE(is_packed(use, WEIGHTS, divide_up(task->channels, panel),
                    (double)p->words * (double)p->tap_rows * (double)p->tap_columns, (double)panel),
          EXTENTS);
  return check_epilogue(use, BY_TILES, task->rows, task->width, BIAS);
}

// A vector holds whole groups, and all of their input.
const char *check_permuted_products(Use *use) {
  const Gemm *p = task_parameters(use->task);
  const int64_t lanes = lanes_of(use), channels = use->task->channels;
  PROPAGATE(check_few_channels(use, lanes));
  const int64_t per_group = channels / p->groups, columns = channels < lanes ? channels : lanes;
  REQUIRE(columns % per_group == 0 && p->words <= lanes / (columns / per_group), FIELDS);
  REQUIRE(is_cut_at(use, lanes), TILES);
  return NULL;
}

const char *check_few_outputs(Use *use) {
  REQUIRE(use->task->channels <= MOST_FEW_OUTPUTS, FIELDS);
  REQUIRE(is_whole(use), TILES);
  return check_few_channels(use, 1);
}

// Its weights are one panel of all the channels.
static const char *check_skipping_depthwise(const Use *use, const Depthwise *p) {
  const Task *task = use->task;
  REQUIRE(p->images == 1 && p->stride_y && p->stride_x && p->dilation_y && p->dilation_x &&
              span(task->rows, p->stride_y, p->kernel_y, p->dilation_y) < LARGEST_COUNT,
          FIELDS);
  REQUIRE(!p->integer && holds(use, WEIGHTS, FLOATS, 1, p->kernel_y * p->kernel_x, task->channels),
          EXTENTS);
  return check_skipping(use, 1, p->top, p->left, 4, task->channels);
}

// It reads whole vectors, which only a window has room for.
const char *check_depthwise(Use *use) {
#define SHAPE_ENTRY(width, stride) {width, stride},
  static const struct {
    int width, stride;
  } shapes[] = {STRIP_SHAPES(SHAPE_ENTRY)};
  const Task *task = use->task;
  const Depthwise *p = task_parameters(task);
  const Dot *dot;
  PROPAGATE(find_dot(use, p->dot, &dot));
  const int size = input_size(dot);
  const int64_t width = span(task->width, p->stride_x, p->kernel_x, p->dilation_x);
  REQUIRE(dot->taps && p->integer == (size == 1) &&
              xg_within(p->shape, STRIP_SHAPES(COUNT_SHAPE)) &&
              (!p->shape ||
               (p->kernel_x == shapes[p->shape].width && p->stride_x == shapes[p->shape].stride &&
                (p->dilation_x == 1 || (p->dilation_x && p->stride_x == 1)))) &&
              p->layers > 0 && p->kernel_y > 0 && width < LARGEST_COUNT &&
              (double)p->layers * (double)p->kernel_y * (double)p->kernel_x <= MAX_DEPTHWISE_TAPS,
          FIELDS);
  PROPAGATE(check_epilogue(use, BY_TILES, task->rows, task->width, BIAS));
  if (p->images) return check_skipping_depthwise(use, p);
  const int64_t unit = dot->lanes * dot->taps, panel = operand_at(use, WEIGHTS)->channels;
  const int64_t across = p->shape ? p->kernel_x : 1,
                taps = p->layers * p->kernel_y * (p->shape ? 1 : p->kernel_x);
  REQUIRE(is_cut_at(use, unit), TILES);
  REQUIRE(task->source && slides_with(task, p->stride_y, p->kernel_y, p->dilation_y) &&
              holds(use, INPUT, size | BY_TILES | SLIDES, 1, width, task->channels) &&
              is_panel(panel, unit, p->integer ? unit : MAX_PANEL) &&
              is_packed(use, WEIGHTS, divide_up(task->channels, panel),
                        (double)(padded(taps, dot->taps) / dot->taps * across), (double)panel) &&
              (!p->integer || (is_vector(use, START, 0, padded(task->channels, unit)) &&
                               is_vector(use, COLUMN_SUMS, 0, padded(task->channels, unit)))),
          EXTENTS);
  return NULL;
}

enum { POINTS = 36, TAPS = 9 };

// Whether this many channels have room for a tile's points and its flag.
static bool holds_points(const Use *use, int64_t channels, int64_t depth) {
  return is_count(depth) && channels % POINTS > 0 &&
         channels / POINTS >= padded(depth, lanes_of(use));
}

const char *check_winograd_input(Use *use) {
  enum { GAINS = 2 };
  const WinogradInput *p = task_parameters(use->task);
  const Operand *image = operand_at(use, INPUT);
  REQUIRE(is_offset(p->top) && is_offset(p->left) && is_count(p->rows) && is_count(p->width),
          FIELDS);
  REQUIRE(is_whole(use), TILES);
  REQUIRE(covers(use, OUT, FLOATS | BY_ROWS) &&
              holds_points(use, use->task->channels, image->channels) &&
              holds(use, INPUT, FLOATS, image->rows, image->width, image->channels) &&
              holds(use, GAINS, FLOATS, 1, 2, padded(image->channels, lanes_of(use))),
          EXTENTS);
  return NULL;
}

const char *check_winograd(Use *use) {
  const Task *task = use->task;
  const Winograd *p = task_parameters(task);
  const Operand *image = operand_at(use, OUT);
  const int64_t lanes = lanes_of(use), points = operand_at(use, INPUT)->channels;
  const bool is_transformed = p->dot == DOT_float32;
  REQUIRE((is_transformed || p->dot == -1) && !p->integer &&
              is_panel(p->panel, lanes,
                       is_transformed ? use->isa->dots[DOT_float32]->vectors * lanes : lanes),
          FIELDS);
  REQUIRE(is_cut_at(use, p->panel), TILES);
  REQUIRE(holds_points(use, points, p->depth) &&
              holds(use, INPUT, FLOATS | BY_ROWS, task->rows, task->width, points) &&
              is_packed(use, WEIGHTS, divide_up(task->channels, p->panel),
                        is_transformed ? POINTS : TAPS, (double)(p->depth * p->panel)) &&
              is_packed(use, COLUMN_SUMS, divide_up(task->channels, lanes), TAPS,
                        (double)(p->depth * lanes)) &&
              image->rows > 4 * (task->rows - 1) && image->width > 4 * (task->width - 1),
          EXTENTS);
  return check_epilogue(use, 0, image->rows, image->width, BIAS);
}

// An element stands for a vector.
const char *check_winograd_weights(Use *use) {
  const Task *task = use->task;
  const int64_t points = operand_at(use, OUT)->channels == POINTS ? POINTS : TAPS;
  use->overhang = 4 * (lanes_of(use) - 1);
  REQUIRE(holds(use, OUT, 4, task->rows, task->width, points) &&
              holds(use, INPUT, 4, task->rows, task->width, TAPS),
          EXTENTS);
  return NULL;
}
