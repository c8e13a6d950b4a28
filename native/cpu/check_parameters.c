// For each kernel: what it assumes of its parameters, and which elements of its operands it
// touches. Products of fields are taken as doubles, which cannot overflow.
#include "check.h"

#define PLACE(name) name,
enum { PLACES(PLACE) };

// How a kernel uses an operand. The low bits are the element sizes that it takes.
enum {
  ANY_SIZE = 1 | 2 | 4 | 8,
  // It takes the channels to follow each other.
  DENSE = 16,
  OPTIONAL = 32,
  // It may be a window, since a call touches only its own rows.
  BY_ROWS = 64,
  // The window may be channelwise, since a call touches only its own channels.
  BY_CHANNELS = 128,
  // The caller has checked the rows that a call reaches, with `slides_with`.
  SLIDES = 256,
  FLOATS = 4 | DENSE,
  BY_TILES = BY_ROWS | BY_CHANNELS,
};

#define EXTENTS "an operand does not fit its kernel"
#define FIELDS "a kernel's parameter is out of range"
#define RECORDS_DIFFER "a task's records are not its kernel's"
#define TILES "a tile does not fit its kernel"

static inline const Operand *operand_at(const Use *use, int place) {
  static const Operand absent;
  return place < use->task->operands ? task_operands(use->task) + place : &absent;
}

static inline bool has(const Use *use, int place) {
  return operand_at(use, place)->storage != STORAGE_absent;
}

// A window holds a tile's channels at a time.
static inline int64_t channels_of(const Use *use, int place) {
  const Operand *operand = operand_at(use, place);
  const bool is_tiled =
      operand->storage == STORAGE_window && (place == OUT || use->task->channelwise);
  return is_tiled ? use->task->channels : operand->channels;
}

// Whether the operand has these extents at least.
static inline bool holds(const Use *use, int place, int how, int64_t rows, int64_t width,
                         int64_t channels) {
  const Operand *operand = operand_at(use, place);
  if (operand->storage == STORAGE_absent) return how & OPTIONAL;
  if (!(operand->size & how)) return false;
  if (operand->storage == STORAGE_window) {
    const Task *task = use->task;
    return how & BY_ROWS && (place == OUT || how & BY_CHANNELS || !task->channelwise) &&
           (place == OUT || task->row_stride == 1 || how & SLIDES) &&
           width <= (place == OUT ? task->width : operand->width) &&
           channels <= channels_of(use, place);
  }
  if (rows <= 0 || width <= 0 || channels <= 0) return true;
  return rows <= operand->rows && width <= operand->width && channels <= operand->channels &&
         (!(how & DENSE) || channels == 1 || operand->channel == operand->size);
}

// Whether it has an element for each of the task's.
static inline bool covers(const Use *use, int place, int how) {
  return holds(use, place, how, use->task->rows, use->task->width, use->task->channels);
}

static inline bool is_vector(const Use *use, int place, int how, int64_t length) {
  return holds(use, place, FLOATS | how, 1, 1, length);
}

// Whether it is [panels, words, columns], with no gaps in a panel.
static bool is_packed(const Use *use, int place, int64_t panels, double words, double columns) {
  const Operand *operand = operand_at(use, place);
  return (double)operand->width >= words && (double)operand->channels == columns &&
         holds(use, place, FLOATS, panels, operand->width, operand->channels) &&
         (operand->width == 1 || (double)operand->pixel == 4 * columns);
}

static inline bool is_count(int64_t n) { return xg_is_count(n, LARGEST_COUNT); }
static inline bool is_offset(int64_t n) { return -LARGEST_COUNT < n && n < LARGEST_COUNT; }
static inline bool is_whole(const Use *use) { return use->channel_tile >= use->task->channels; }
static inline bool is_cut_at(const Use *use, int64_t unit) {
  return is_whole(use) || use->channel_tile % unit == 0;
}
static inline int64_t lanes_of(const Use *use) { return use->isa->set->lanes; }
// For a multiple that is a power of two.
static inline int64_t padded(int64_t n, int64_t multiple) { return (n + multiple - 1) & -multiple; }
static inline bool is_panel(int64_t panel, int64_t unit, int64_t widest) {
  return xg_is_count(panel, widest) && !(panel & (unit - 1));
}
static inline bool has_bfloat16(const Use *use) { return use->isa->dots[DOT_bfloat16]; }

// The bytes in an element of "float32", "bfloat16" or "int8".
static inline int input_size(const Dot *dot) {
  return *dot->dtype == 'f' ? 4 : *dot->dtype == 'b' ? 2 : 1;
}

static const char *find_dot(const Use *use, int64_t id, const Dot **dot) {
#define LACKS_DOT(name) "the program needs the dot " #name ", which this processor lacks",
  static const char *const lacks[] = {DOTS(LACKS_DOT)};
  REQUIRE(xg_within(id, DOT_COUNT), "a dot is unknown");
  REQUIRE(*dot = use->isa->dots[id], lacks[id]);
  return NULL;
}

// The input pixels that `count` output pixels span along an axis, or LARGEST_COUNT if that is
// wrong.
static inline int64_t span(int64_t count, int64_t stride, int64_t taps, int64_t dilation) {
  const double pixels =
      (double)(count - 1) * (double)stride + ((double)taps - 1) * (double)dilation + 1;
  return taps > 0 && stride >= 0 && dilation >= 0 && pixels < (double)LARGEST_COUNT
             ? (int64_t)pixels
             : LARGEST_COUNT;
}

// Whether a window, if the input is one, has the rows that these taps reach.
static inline bool slides_with(const Task *task, int64_t stride, int64_t taps, int64_t dilation) {
  return !task->source ||
         (task->row_stride == stride && task->window_rows >= span(1, 0, taps, dilation));
}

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
  REQUIRE(operand_at(use, OUT)->storage == STORAGE_window && covers(use, OUT, 2 | BY_TILES) &&
              covers(use, INPUT, FLOATS | BY_TILES),
          EXTENTS);
  return NULL;
}

static const char *check_look_up(Use *use) {
  REQUIRE(covers(use, OUT, 1 | DENSE | BY_TILES) && covers(use, INPUT, 1 | DENSE | BY_TILES),
          EXTENTS);
  return NULL;
}

// A run may go on into the next pixels of its row, and into a window's slack.
static const char *check_gemm_input(const Use *use, const Gemm *p, int size) {
  const Task *task = use->task;
  const Operand *input = operand_at(use, INPUT);
  const int64_t rows = span(task->rows, p->stride_y, p->tap_rows, p->dilation_y),
                width = span(task->width, p->stride_x, p->tap_columns, p->dilation_x);
  REQUIRE(rows < LARGEST_COUNT && width < LARGEST_COUNT && xg_within(p->group_bytes, LARGEST_COUNT),
          FIELDS);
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

static const char *check_gemm(Use *use) {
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
  PROPAGATE(check_gemm_input(use, p, size));
  PROPAGATE(check_gemm_weights(use, p, dot, columns));
  const int64_t pixels = operand_at(use, ROW_PARAMETERS)->row ? task->rows * task->width : 1;
  REQUIRE(!has(use, ROW_PARAMETERS) ||
              (has(use, COLUMN_SUMS) && holds(use, ROW_PARAMETERS, 4, pixels, 1, 2)),
          EXTENTS);
  return NULL;
}

static const char *check_inner_products(Use *use) {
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

// It reads whole vectors, which only a window has room for.
static const char *check_depthwise(Use *use) {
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
              (!p->shape || (p->kernel_x == shapes[p->shape].width &&
                             p->stride_x == shapes[p->shape].stride && p->dilation_x == 1)) &&
              p->layers > 0 && p->kernel_y > 0 && width < LARGEST_COUNT &&
              (double)p->layers * (double)p->kernel_y * (double)p->kernel_x <= MAX_DEPTHWISE_TAPS,
          FIELDS);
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
  return check_epilogue(use, BY_TILES, task->rows, task->width, BIAS);
}

enum { POINTS = 36, TAPS = 9 };

// Whether this many channels have room for a tile's points and its flag.
static bool holds_points(const Use *use, int64_t channels, int64_t depth) {
  return is_count(depth) && channels % POINTS > 0 &&
         channels / POINTS >= padded(depth, lanes_of(use));
}

static const char *check_winograd_input(Use *use) {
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

static const char *check_winograd(Use *use) {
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
static const char *check_winograd_weights(Use *use) {
  const Task *task = use->task;
  const int64_t points = operand_at(use, OUT)->channels == POINTS ? POINTS : TAPS;
  use->overhang = 4 * (lanes_of(use) - 1);
  REQUIRE(holds(use, OUT, 4, task->rows, task->width, points) &&
              holds(use, INPUT, 4, task->rows, task->width, TAPS),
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
  const bool finds = kind == REDUCE_argmax || kind == REDUCE_argmin, scans = kind == REDUCE_cumsum,
             counts = kind == REDUCE_count_true || kind == REDUCE_count_false,
             needs_a_term = finds || (!p->is_float && (kind == REDUCE_max || kind == REDUCE_min));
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
  const int size = (int)operand_at(use, OUT)->size;
  REQUIRE(is_whole(use), TILES);
  REQUIRE(xg_is_count(length, INT32_MAX) && covers(use, OUT, 4 | 8 | DENSE) &&
              (size == 8 ? count <= length : count == length) &&
              holds(use, INPUT, FLOATS, use->task->rows, 1, length),
          EXTENTS);
  REQUIRE(xg_within(p->descending, 2) &&
              (p->held == length || (count + lanes_of(use) <= p->held && p->held < length)),
          FIELDS);
  REQUIRE(count == length || has_room(use, WORK, 8, p->held), EXTENTS);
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
      RULE(inner_products, sizeof(Epilogue), RESIDUAL + 1),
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
