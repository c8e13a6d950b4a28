// For each kernel: what it assumes of its parameters, and which elements of its operands it
// touches.
#include "check_operands.h"

static const char *check_copy(Use *use) {
  const Task *task = use->task;
  const Operand *operands = task_operands(task);
  REQUIRE(task->operands % 2 == 0, EXTENTS);
  if (task->operands == 2) {
    REQUIRE(covers(use, OUT, ANY_SIZE | BY_TILES) &&
                covers(use, INPUT, (int)operands->size | BY_TILES),
            EXTENTS);
    return NULL;
  }
  for (int place = 0; place < task->operands; place++) {
    const Operand *target = &operands[place & ~1];
    REQUIRE(target->channels > 0 && holds(use, place, (int)target->size | DENSE, task->rows,
                                          task->width, target->channels),
            EXTENTS);
    use->written |= 1u << (place & ~1);
  }
  return NULL;
}

static const char *check_map(Use *use) {
  for (int place = 0; place < use->task->operands; place++)
    REQUIRE(covers(use, place, ANY_SIZE | BY_TILES), EXTENTS);
  return xg_check_formula(use);
}

// It may write one element more than a pixel has, which only a window has room for.
static const char *check_to_bfloat16(Use *use) {
  PROPAGATE(find_dot(use, DOT_bfloat16, &(const Dot *){NULL}));
  // Only a window has room for the zero that follows an odd count of channels.
  const bool is_even = use->task->channels % 2 == 0 && is_cut_at(use, 2);
  REQUIRE((is_even || operand_at(use, OUT)->storage == STORAGE_window) &&
              covers(use, OUT, 2 | DENSE | BY_TILES) && covers(use, INPUT, FLOATS | BY_TILES),
          EXTENTS);
  return NULL;
}

static const char *check_look_up(Use *use) {
  REQUIRE(covers(use, OUT, 1 | DENSE | BY_TILES) && covers(use, INPUT, 1 | DENSE | BY_TILES),
          EXTENTS);
  return NULL;
}

static const char *check_pool(Use *use) {
  enum { ROW_COUNTS = 2, COLUMN_COUNTS };
  const Task *task = use->task;
  const Pool *p = task_parameters(task);
  REQUIRE(span(task->rows, p->stride_y, p->kernel_y, p->dilation_y) < LARGEST_COUNT &&
              span(task->width, p->stride_x, p->kernel_x, p->dilation_x) < LARGEST_COUNT &&
              p->dilation_y > 0 && p->dilation_x > 0 && is_offset(p->top) && is_offset(p->left) &&
              xg_within(p->rows, LARGEST_COUNT) && xg_within(p->width, LARGEST_COUNT),
          FIELDS);
  REQUIRE(covers(use, OUT, 1 | 4 | DENSE | BY_TILES) &&
              slides_with(task, p->stride_y, p->kernel_y, p->dilation_y) &&
              holds(use, INPUT, (int)operand_at(use, OUT)->size | DENSE | BY_TILES | SLIDES,
                    p->rows, p->width, task->channels) &&
              (!has(use, ROW_COUNTS) || (is_vector(use, ROW_COUNTS, 0, task->rows) &&
                                         is_vector(use, COLUMN_COUNTS, 0, task->width))),
          EXTENTS);
  return NULL;
}

static const char *check_reduce(Use *use) {
  enum { CENTER = 2 };
  const Task *task = use->task;
  const Reduce *p = task_parameters(task);
  const Operand *out = operand_at(use, OUT), *input = operand_at(use, INPUT);
  const int64_t kind = p->kind, length = input->width;
  const bool finds = kind == REDUCE_argmax || kind == REDUCE_argmin, scans = IS_RUNNING(kind),
             counts = kind == REDUCE_count_true || kind == REDUCE_count_false,
             needs_a_term = finds || kind == REDUCE_cummax || kind == REDUCE_cummin ||
                            (!p->is_float && (kind == REDUCE_max || kind == REDUCE_min));
  REQUIRE(xg_within(kind, REDUCTION_COUNT) && xg_within(length, LARGEST_COUNT) &&
              xg_within(p->overlap, length + !needs_a_term),
          FIELDS);
  REQUIRE(input->channels == task->channels &&
              holds(use, INPUT,
                    (counts        ? 1
                     : p->is_float ? 4
                                   : 4 | 8) |
                        DENSE,
                    task->rows, length, task->channels) &&
              holds(use, OUT,
                    (finds    ? 8
                     : counts ? 4
                              : (int)input->size) |
                        DENSE,
                    task->rows, scans ? length : 1, task->channels) &&
              holds(use, CENTER, FLOATS | OPTIONAL, task->rows, 1, task->channels),
          EXTENTS);
  // With one channel, vectors run along the terms, and along the results.
  REQUIRE(!p->is_float || task->channels > 1 ||
              ((length <= 1 || input->pixel == input->size) &&
               (scans ? length <= 1 || out->pixel == out->size
                      : task->rows == 1 || out->row == out->size)),
          EXTENTS);
  return NULL;
}

static const char *check_normalize(Use *use) {
  enum { WEIGHT = 2, OFFSET };
  const Normalize *p = task_parameters(use->task);
  const int64_t length = use->task->channels;
  REQUIRE(xg_within(p->kind, NORM_COUNT), FIELDS);
  REQUIRE(is_whole(use), TILES);
  REQUIRE(operand_at(use, INPUT)->channels == length && covers(use, OUT, FLOATS | BY_TILES) &&
              covers(use, INPUT, FLOATS | BY_TILES),
          EXTENTS);
  REQUIRE(is_vector(use, WEIGHT, has(use, OFFSET) ? 0 : OPTIONAL, length) &&
              is_vector(use, OFFSET, OPTIONAL, length),
          EXTENTS);
  return NULL;
}

static const char *check_quantize_rows(Use *use) {
  enum { PARAMETERS = 2, EXTREMES };
  const int64_t rows = use->task->rows, width = use->task->width,
                length = operand_at(use, INPUT)->channels;
  use->written |= 1u << PARAMETERS;
  REQUIRE(xg_within(length, LARGEST_COUNT) && holds(use, INPUT, FLOATS, rows, width, length) &&
              (has(use, PARAMETERS) ? holds(use, OUT, 1 | DENSE, rows, width, length)
                                    : holds(use, OUT, FLOATS, rows, width, 2)) &&
              holds(use, PARAMETERS, FLOATS | OPTIONAL, rows, 1, 2) &&
              is_vector(use, EXTREMES, OPTIONAL, operand_at(use, EXTREMES)->channels),
          EXTENTS);
  return NULL;
}

static const char *check_quantize_blocks(Use *use) {
  const Task *task = use->task;
  const QuantizeBlocks *p = task_parameters(task);
  REQUIRE(is_panel(p->block, 8, MAX_BLOCK) && task->channels % (p->block + BLOCK_TAIL) == 0 &&
              xg_is_count(p->weight_format, FORMAT_int8),
          FIELDS);
  REQUIRE(is_whole(use), TILES);
  REQUIRE(covers(use, OUT, 1 | DENSE) &&
              holds(use, INPUT, 1 | FLOATS | BY_ROWS, task->rows, task->width,
                    task->channels / (p->block + BLOCK_TAIL) * p->block),
          EXTENTS);
  return NULL;
}

// The input's bounds include every index below the limit.
static const char *check_gather(Use *use) {
  enum { INDICES = 2 };
  REQUIRE(((const Gather *)task_parameters(use->task))->limit > 0, FIELDS);
  REQUIRE(covers(use, OUT, ANY_SIZE) && covers(use, INPUT, (int)operand_at(use, OUT)->size) &&
              covers(use, INDICES, 4 | 8),
          EXTENTS);
  return NULL;
}

// The positions in its tables are checked with the buffers that hold them.
static const char *check_resample(Use *use) {
  const Task *task = use->task;
  const Operand *image = operand_at(use, INPUT);
  REQUIRE(covers(use, OUT, FLOATS | BY_TILES) &&
              holds(use, INPUT, FLOATS, image->rows, image->width, task->channels),
          EXTENTS);
  for (int i = 0; i < 4; i++)
    REQUIRE(is_vector(use, RESAMPLE_TABLES + i, 0, i < 2 ? task->rows : task->width), EXTENTS);
  return NULL;
}

// Whether each row has this much room to work in: in an operand, or else in scratch.
static bool has_room(Use *use, int place, int size, int64_t count) {
  use->written |= 1u << place;
  return has(use, place) ? holds(use, place, size | DENSE, use->task->rows, 1, count)
                         : count * size <= KERNEL_SCRATCH;
}

static const char *check_sort(Use *use) {
  enum { WORK = 2 };
  const Sort *p = task_parameters(use->task);
  const int64_t length = operand_at(use, INPUT)->channels, count = use->task->channels;
  const int size = (int)operand_at(use, INPUT)->size;
  const bool ranks = operand_at(use, OUT)->size > size;
  REQUIRE(is_whole(use), TILES);
  REQUIRE(xg_is_count(length, INT32_MAX) &&
              holds(use, INPUT, 4 | 8 | DENSE, use->task->rows, 1, length) &&
              covers(use, OUT, size | 8 | DENSE) && (ranks ? count <= length : count == length),
          EXTENTS);
  REQUIRE(xg_within(p->descending, 2) &&
              (p->held == length || (count + lanes_of(use) <= p->held && p->held < length)),
          FIELDS);
  REQUIRE(count == length || has_room(use, WORK, 8, p->held), EXTENTS);
  return NULL;
}

static const char *check_fourier(Use *use) {
  enum { ROOTS = 2, WORK };
  const int64_t length = operand_at(use, ROOTS)->channels / 2, bins = length / 2 + 1;
  const int64_t written = use->task->channels, read = written == length ? 2 * bins : length;
  REQUIRE(is_whole(use), TILES);
  REQUIRE(is_count(length), FIELDS);
  REQUIRE(has_room(use, WORK, 4, 4 * ((length % 2 ? length : length / 2) + 1 + FOURIER_SLACK)),
          EXTENTS);
  REQUIRE(read + written == length + 2 * bins && is_vector(use, ROOTS, 0, 2 * length) &&
              covers(use, OUT, FLOATS) && holds(use, INPUT, FLOATS, use->task->rows, 1, read),
          EXTENTS);
  return NULL;
}

static const char *check_nonzero(Use *use) {
  REQUIRE(is_whole(use), TILES);
  REQUIRE(covers(use, OUT, 8 | DENSE) &&
              holds(use, INPUT, 1 | DENSE, 1, 1, operand_at(use, INPUT)->channels),
          EXTENTS);
  return NULL;
}

static const char *check_suppress(Use *use) {
  enum { SETTINGS = 2, WORK, BOXES };
  const int64_t rows = use->task->rows, length = operand_at(use, INPUT)->channels;
  REQUIRE(is_whole(use), TILES);
  REQUIRE(xg_is_count(length, INT32_MAX) && covers(use, OUT, 4) &&
              holds(use, INPUT, FLOATS, rows, 1, length) && is_vector(use, SETTINGS, 0, 3) &&
              holds(use, BOXES, 4, rows, length, 4) &&
              has_room(use, WORK, 4, CANDIDATE_FIELDS * (length + CANDIDATE_SLACK)),
          EXTENTS);
  return NULL;
}

// The input's bounds include every image below the limit.
static const char *check_roi_align(Use *use) {
  enum { IMAGES = 2, ROWS, COLUMNS };
  const Task *task = use->task;
  const RoiAlign *p = task_parameters(task);
  const Operand *image = operand_at(use, INPUT);
  REQUIRE(p->limit > 0 && is_count(p->most_rows) && is_count(p->most_columns), FIELDS);
  REQUIRE(is_whole(use), TILES);
  REQUIRE(covers(use, OUT, FLOATS) && is_count(image->rows) && is_count(image->width) &&
              holds(use, INPUT, FLOATS, image->rows, image->width, task->channels) &&
              holds(use, IMAGES, 4 | 8, 1, 1, 1) && holds(use, ROWS, FLOATS, 1, task->rows, 4) &&
              holds(use, COLUMNS, FLOATS, 1, task->width, 4),
          EXTENTS);
  return NULL;
}

// The kernels keep each tap within the input's rows or its width, whatever the starts are.
static const char *check_taps(Use *use, int64_t results) {
  enum { STARTS = 2, TAP_WEIGHTS };
  REQUIRE(covers(use, OUT, FLOATS | BY_ROWS) && is_vector(use, STARTS, 0, results) &&
              holds(use, TAP_WEIGHTS, FLOATS, 1, results, operand_at(use, TAP_WEIGHTS)->channels),
          EXTENTS);
  REQUIRE(is_whole(use), TILES);
  return NULL;
}

static const char *check_interpolate_rows(Use *use) {
  REQUIRE(holds(use, INPUT, 1 | FLOATS, 1, use->task->width, use->task->channels), EXTENTS);
  return check_taps(use, use->task->rows);
}

static const char *check_interpolate_columns(Use *use) {
  REQUIRE(holds(use, INPUT, 1 | FLOATS | BY_ROWS, use->task->rows, 1, use->task->channels),
          EXTENTS);
  return check_taps(use, use->task->width);
}

// The bounds of the output and of the updates include every index and every update.
static const char *check_scatter(Use *use) {
  enum { FIRST_INDICES = 2 };
  const Task *task = use->task;
  const Scatter *p = task_parameters(task);
  const int64_t count = task->operands - FIRST_INDICES;
  REQUIRE(count >= 0 &&
              task->parameter_bytes == (int64_t)sizeof *p + count * (int64_t)sizeof(Indexed),
          RECORDS_DIFFER);
  REQUIRE(xg_within(p->combine, COMBINE_COUNT) && xg_within(p->element, ELEMENT_COUNT) &&
              xg_within(p->count, LARGEST_COUNT),
          FIELDS);
  const int size = (int)element_size(p->element);
  REQUIRE(covers(use, OUT, size) && covers(use, INPUT, size), EXTENTS);
  for (int i = 0; i < count; i++) {
    REQUIRE(((const Indexed *)(p + 1))[i].limit > 0 || !p->count, FIELDS);
    REQUIRE(holds(use, FIRST_INDICES + i, 4 | 8, 1, 1, p->count), EXTENTS);
  }
  return NULL;
}

// Both kernels take the count of queries and heads from the output, and that of keys from the keys.
static const char *check_attention(Use *use) {
  enum { KEY = 2, VALUE, MASK, KEEP, PARTIALS, MOST_PARTS = 1 << 15 };
  const bool merges = use->task->kernel == KERNEL_merge_attention;
  const Attention *p = task_parameters(use->task);
  const Operand *out = operand_at(use, OUT), *key = operand_at(use, KEY);
  const int64_t queries = out->rows, heads = out->width, channels = use->task->channels;
  REQUIRE(is_offset(p->diagonal) && xg_within(p->window, LARGEST_COUNT) &&
              xg_is_count(p->parts, MOST_PARTS),
          FIELDS);
  REQUIRE(is_whole(use), TILES);
  REQUIRE(queries > 0 && heads > 0 && (double)queries * (double)heads < (double)LARGEST_COUNT &&
              is_count(key->rows) && xg_within(key->channels, LARGEST_COUNT),
          EXTENTS);
  const int64_t rows = queries * heads;
  use->written |= 1u << PARTIALS;
  REQUIRE(use->task->rows <= (merges ? rows : divide_up(rows, ATTENTION_ROWS) * p->parts), EXTENTS);
  REQUIRE(holds(use, OUT, FLOATS, queries, heads, channels) &&
              holds(use, INPUT, FLOATS, queries, heads, key->channels) &&
              holds(use, KEY, 2 | FLOATS, key->rows, 1, key->channels) &&
              holds(use, VALUE, 2 | FLOATS, key->rows, 1, channels) &&
              holds(use, MASK, FLOATS | OPTIONAL, queries, heads, key->rows) &&
              holds(use, KEEP, 1 | DENSE | OPTIONAL, queries, heads, key->rows) &&
              ((p->parts == 1 && !merges) ||
               holds(use, PARTIALS, FLOATS, p->parts, rows, channels + 2)),
          EXTENTS);
  return NULL;
}

#define check_merge_attention check_attention

const char *xg_check_parameters(Use *use) {
  enum { ANY_BYTES = -1 };
#define RULE(name, bytes, operands) [KERNEL_##name] = {check_##name, bytes, operands}
  static const struct Rule {
    const char *(*check)(Use *);
    int parameter_bytes, most_operands;
  } rules[] = {
      RULE(copy, 0, MAX_OPERANDS),
      RULE(map, ANY_BYTES, MAX_OPERANDS),
      RULE(to_bfloat16, 0, 2),
      RULE(look_up, 256, 2),
      RULE(gemm, sizeof(Gemm), ROW_PARAMETERS + 1),
      RULE(crossed, sizeof(Crossed), WEIGHT_ZEROS + 1),
      RULE(inner_products, sizeof(Epilogue), RESIDUAL + 1),
      RULE(small_products, sizeof(Epilogue), RESIDUAL + 1),
      RULE(permuted_products, sizeof(Gemm), RESIDUAL + 1),
      RULE(few_outputs, sizeof(Gemm), RESIDUAL + 1),
      RULE(depthwise, sizeof(Depthwise), COLUMN_SUMS + 1),
      RULE(winograd_input, sizeof(WinogradInput), 3),
      RULE(winograd, sizeof(Winograd), COLUMN_SUMS + 1),
      RULE(winograd_weights, 0, 2),
      RULE(pool, sizeof(Pool), 4),
      RULE(reduce, sizeof(Reduce), 3),
      RULE(normalize, sizeof(Normalize), 4),
      RULE(quantize_rows, 0, 4),
      RULE(quantize_blocks, sizeof(QuantizeBlocks), 2),
      RULE(sort, sizeof(Sort), 3),
      RULE(nonzero, 0, 2),
      RULE(fourier, 0, 4),
      RULE(suppress, 0, 5),
      RULE(roi_align, sizeof(RoiAlign), 5),
      RULE(gather, sizeof(Gather), 3),
      RULE(resample, 0, 6),
      RULE(interpolate_rows, 0, 4),
      RULE(interpolate_columns, 0, 4),
      RULE(scatter, ANY_BYTES, MAX_OPERANDS),
      RULE(attention, sizeof(Attention), 7),
      RULE(merge_attention, sizeof(Attention), 7),
  };
  _Static_assert(sizeof rules / sizeof *rules == KERNEL_COUNT, "each kernel needs a rule");
  const Task *task = use->task;
  const struct Rule *rule = &rules[task->kernel];
  REQUIRE((rule->parameter_bytes == ANY_BYTES || rule->parameter_bytes == task->parameter_bytes) &&
              task->operands <= rule->most_operands,
          RECORDS_DIFFER);
  use->written = 1u << OUT, use->overhang = 0;
  return rule->check(use);
}
