// What the checks of kernels share. Products of fields are taken as doubles, which cannot overflow.
#pragma once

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
static inline bool is_packed(const Use *use, int place, int64_t panels, double words,
                             double columns) {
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

static inline const char *find_dot(const Use *use, int64_t id, const Dot **dot) {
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

// In check_products.c.
const char *check_gemm(Use *use);
const char *check_crossed(Use *use);
const char *check_inner_products(Use *use);
const char *check_small_products(Use *use);
const char *check_permuted_products(Use *use);
const char *check_few_outputs(Use *use);
const char *check_depthwise(Use *use);
const char *check_winograd_input(Use *use);
const char *check_winograd(Use *use);
const char *check_winograd_weights(Use *use);
