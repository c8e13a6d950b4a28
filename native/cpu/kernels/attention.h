// What attention's two forms share. A block of queries meets the keys a round at a time, and keeps
// a running softmax: each row has a `top`, and sums of exp(score - top) and of that times the
// values.
#pragma once

#include <float.h>

#include "functions.h"
#include "kernels.h"
#include "rows.h"

enum { QUERY = INPUT, KEY, VALUE, MASK, KEEP, PARTIALS };

enum {
  ROWS = ATTENTION_ROWS,
  ROUND_KEYS = 64,
  // Wider heads are taken this many channels at a time.
  MOST_CHANNELS = 512,
};

// A row's top is raised only by a score this far above it, so that sums are seldom scaled again.
#define TOP_SLACK 4.f

typedef enum Format { FLOAT32, FLOAT16, BFLOAT16 } Format;

// Keys or values, from some token and channel on.
typedef struct Tokens {
  const char *data;
  int64_t stride;
  Format format;
} Tokens;

// One query of one head, which sees keys [first, end) unless its mask hides them.
typedef struct Row {
  const char *query, *mask, *keep;
  char *out;
  int64_t first, end;
} Row;

typedef struct Block {
  const Call *call;
  // The rows in use, and the channels of the values.
  int64_t count, channel, channels;
  // The round has `keys` keys from `key` on. In the first one, `sums` hold nothing yet.
  int64_t key, keys;
  bool is_first_round;
  // The first `used` vectors of `sums` count. `carried` has those of much earlier rounds, if any.
  int64_t used;
  bool has_carried;
  // The last row is repeated to fill a vector.
  Row rows[ROWS];
  _Alignas(64) float tops[ROWS];
  float totals[ROWS];
  // Each form lays these out in its own way.
  Floats scores[ROUND_KEYS * ROWS / LANES], queries[MOST_CHANNELS * ROWS / LANES];
  Floats sums[(MOST_CHANNELS + 1) * ROWS / LANES], carried[(MOST_CHANNELS + 1) * ROWS / LANES];
  // A round's keys or values as float32, and at the end each row's sums.
  Floats staged[MOST_CHANNELS * ROUND_KEYS / LANES];
} Block;
_Static_assert(sizeof(Block) <= KERNEL_SCRATCH && ROWS <= ROUND_KEYS, "a block fits in scratch");

INLINE int64_t vectors_for(int64_t count) { return (count + LANES - 1) / LANES; }
INLINE int64_t format_size(Format format) { return format == FLOAT32 ? 4 : 2; }

INLINE Floats widen(const Format format, const char *from) {
  return format == FLOAT32   ? load(from)
         : format == FLOAT16 ? load_float16(from)
                             : (Floats)((Words)load_halves(from) << 16);
}

INLINE Floats widen_up_to(Format format, const char *from, int64_t n) {
  if (n >= LANES) return widen(format, from);
  if (format == FLOAT32) return load_part(from, n);
  char padded[2 * LANES] = {0};
  memcpy(padded, from, 2 * (size_t)n);
  return widen(format, padded);
}

// Asks for the same channels in the next round, so that memory is busy during the arithmetic.
INLINE void fetch_ahead(const char *from, int64_t stride) {
  __builtin_prefetch(from + ROUND_KEYS * stride, 0, 2);
}

INLINE Tokens tokens_at(const Call *call, int index, int64_t token, int64_t channel) {
  const Attention *p = call->parameters;
  const Operand *operand = &call->operands[index];
  const bool is_bfloat16 = index == KEY ? p->key_is_bfloat16 : p->value_is_bfloat16;
  const Format format = operand->size == 4 ? FLOAT32 : is_bfloat16 ? BFLOAT16 : FLOAT16;
  return (Tokens){call->data[index] + token * operand->row + channel * operand->size, operand->row,
                  format};
}

INLINE void stage_as(const Format format, Floats *to, Tokens from, int64_t count,
                     int64_t channels) {
  for (int64_t token = 0; token < count; token++, from.data += from.stride)
    ALONG_ROW(channels,
              { *to++ = widen_up_to(format, from.data + i * format_size(format), left); });
}

// The round's tokens as float32, padded with zeros to whole vectors.
static Tokens stage(Block *block, Tokens from, int64_t channels) {
  from.format == FLOAT32   ? stage_as(FLOAT32, block->staged, from, block->keys, channels)
  : from.format == FLOAT16 ? stage_as(FLOAT16, block->staged, from, block->keys, channels)
                           : stage_as(BFLOAT16, block->staged, from, block->keys, channels);
  return (Tokens){(const char *)block->staged, VECTOR_BYTES * vectors_for(channels), FLOAT32};
}

INLINE Floats load_mask(const Row *row, int64_t key, int64_t n) {
  return row->mask ? load_up_to(row->mask + 4 * key, n) : splat(0);
}

// The scores of up to n keys. One that -inf fails to hide spoils the row, which is then done again.
INLINE Floats masked_scores(const Attention *p, const Row *row, int64_t key, int64_t n,
                            Floats products) {
  const Floats mask = load_mask(row, key, n);
  const Floats scores = multiply_add(products, splat((float)p->scale), mask);
  return row->keep ? choose(load_bytes(row->keep + key, n) != 0, scores, mask) : scores;
}

// For a key of the round: its place in it, kept within the range of a lane.
INLINE int32_t place_in_round(const Block *block, int64_t key) {
  return (int32_t)most(least(key - block->key, block->keys), 0);
}

INLINE Floats weight_of(Floats score, Floats top) {
  return quick_power_plus((score - top) * LOG2_E, 0);
}

// Scales `count` of the sums, which are `step` apart, to a new top.
INLINE void rescale(Block *block, int64_t first, int64_t count, int64_t step, Floats factor) {
  for (int64_t i = 0; !block->is_first_round && i < count; i++) {
    block->sums[first + i * step] *= factor;
    if (block->has_carried) block->carried[first + i * step] *= factor;
  }
}

INLINE void accumulate(Floats *sum, Floats term, bool starts) {
  *sum = starts ? term : *sum + term;
}

// A way to lay a block out in vectors.
typedef struct Form {
  // The vectors of sums that it needs.
  int64_t (*count_sums)(const Block *);
  // Takes the queries' channels [channel, channel + depth).
  void (*load_queries)(Block *, int64_t channel, int64_t depth);
  // Adds those channels' products to the scores, or starts them if `channel` is 0.
  void (*multiply_keys)(Block *, int64_t channel, int64_t depth);
  // Turns the products into weights.
  void (*weigh)(Block *);
  void (*add_values)(Block *);
  // Sets `totals`, and stages each row's sums.
  void (*list_rows)(Block *);
} Form;
