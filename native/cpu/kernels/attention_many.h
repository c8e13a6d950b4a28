// Attention for many rows, as in a prompt, where arithmetic takes most of the time. Lanes are rows,
// so keys and values need no packing, and the softmax never looks across a vector. Queries are
// [channel][row], scores [key][row] and sums [channel][row], with the total weight as a last
// channel.
#pragma once

#include "attention.h"

enum { ROW_VECTORS = ROWS / LANES, TILE_HEIGHT = 4, TILE_VECTORS = REGISTERS == 32 ? 4 : 3 };

// Tokens that are needed next, and so are asked for during a product.
typedef struct Upcoming {
  const char *data;
  int64_t stride, bytes, count;
} Upcoming;

INLINE Upcoming upcoming(const Call *call, int index, int64_t key, int64_t channel) {
  const Operand *operand = &call->operands[index];
  return (Upcoming){at(call, index, key, 0, channel), operand->row,
                    least(operand->channels - channel, MOST_CHANNELS) * operand->size,
                    least(operand->rows - key, ROUND_KEYS)};
}

// out[i][row] is the sum over k of factors[i][k] * lanes[k][row].
typedef struct Product {
  Floats *out;
  const Floats *lanes;
  const char *factors;
  Strides strides;
  int64_t count, depth;
  bool starts;
  Upcoming upcoming;
} Product;

INLINE void fetch_some(Upcoming *upcoming, int64_t count) {
  for (; count > 0 && upcoming->count > 0; count--, upcoming->count--) {
    for (int64_t i = 0; i < upcoming->bytes; i += 64) __builtin_prefetch(upcoming->data + i);
    upcoming->data += upcoming->stride;
  }
}

INLINE void multiply_tile(Product p, int64_t first, const int height, const int vectors) {
  Floats sums[2 * TILE_HEIGHT][TILE_VECTORS];
  UNROLLED(i, height)
    UNROLLED(v, vectors) sums[i][v] = splat(0);
  const char *factors = p.factors + first * p.strides.row;
  const Floats *lanes = p.lanes;
  for (int64_t k = 0; k < p.depth; k++, factors += p.strides.column, lanes += ROW_VECTORS) {
    Floats x[TILE_VECTORS];
    UNROLLED(v, vectors) x[v] = in_register(lanes[v]);
    UNROLLED(i, height) {
      const Floats factor = splat(load_float(factors + i * p.strides.row));
      UNROLLED(v, vectors) sums[i][v] = multiply_add(factor, x[v], sums[i][v]);
    }
  }
  UNROLLED(i, height)
    UNROLLED(v, vectors) accumulate(&p.out[(first + i) * ROW_VECTORS + v], sums[i][v], p.starts);
}

INLINE void multiply_strip(Product p, const int vectors) {
  // A narrow tile must be taller, to have enough sums in flight.
  const int height = 2 * vectors <= TILE_VECTORS ? 2 * TILE_HEIGHT : TILE_HEIGHT;
  const int64_t fetches = ROUND_KEYS * height / p.count + 1;
  int64_t i = 0;
  for (; i + height <= p.count; i += height) {
    fetch_some(&p.upcoming, fetches);
    multiply_tile(p, i, height, vectors);
  }
  if (height > TILE_HEIGHT && i + TILE_HEIGHT <= p.count)
    multiply_tile(p, i, TILE_HEIGHT, vectors), i += TILE_HEIGHT;
  for (; i < p.count; i++) multiply_tile(p, i, 1, vectors);
}

static void multiply_many(Product p, int64_t rows) {
  for (int64_t left = vectors_for(rows); left > 0; left -= TILE_VECTORS) {
    left >= TILE_VECTORS ? multiply_strip(p, TILE_VECTORS)
    : left == 3          ? multiply_strip(p, 3)
    : left == 2          ? multiply_strip(p, 2)
                         : multiply_strip(p, 1);
    p.out += TILE_VECTORS, p.lanes += TILE_VECTORS, p.upcoming.count = 0;
  }
}

INLINE Tokens as_floats(Block *block, Tokens tokens, int64_t channels) {
  return tokens.format == FLOAT32 ? tokens : stage(block, tokens, channels);
}

static int64_t many_count_sums(const Block *block) { return (block->channels + 1) * ROW_VECTORS; }

static void many_load_queries(Block *block, int64_t channel, int64_t depth) {
  Upcoming keys = upcoming(block->call, KEY, block->key, channel);
  fetch_some(&keys, ROUND_KEYS);
  for (int64_t v = 0; v < vectors_for(block->count); v++)
    for (int64_t c = 0; c < depth; c += LANES) {
      const Row *rows = block->rows + v * LANES;
      Floats square[LANES];
      UNROLLED(r, LANES) square[r] = load_up_to(rows[r].query + 4 * (channel + c), depth - c);
      transpose(square);
      UNROLLED(i, LANES) block->queries[(c + i) * ROW_VECTORS + v] = square[i];
    }
}

INLINE bool rows_share_mask(const Call *call) {
  const Operand *mask = &call->operands[MASK];
  return !mask->row && !(mask->pixel && mask->width > 1);
}

// Each row's part of a mask is too short for the processor to read it ahead.
INLINE void fetch_masks(const Block *block) {
  if (!block->rows->mask || rows_share_mask(block->call)) return;
  for (int64_t r = 0; r < block->count; r++)
    for (int64_t i = 0; i < 4 * block->keys + 60; i += 64)
      __builtin_prefetch(block->rows[r].mask + 4 * block->key + i, 0, 2);
}

static void many_multiply_keys(Block *block, int64_t channel, int64_t depth) {
  if (!channel) fetch_masks(block);
  const Tokens keys = as_floats(block, tokens_at(block->call, KEY, block->key, channel), depth);
  const Strides strides = {keys.stride, 4};
  multiply_many((Product){block->scores, block->queries, keys.data, strides, block->keys, depth,
                          !channel, upcoming(block->call, VALUE, block->key, block->channel)},
                block->count);
}

// The scores of one vector of rows: what lies in memory, times `scale`, plus a float for each key.
typedef struct Scores {
  Floats *stored;
  float scale;
  const char *offsets;
} Scores;

INLINE Floats score_at(Scores s, int64_t k) {
  return multiply_add(s.stored[k * ROW_VECTORS], splat(s.scale),
                      splat(load_float(s.offsets + 4 * k)));
}

INLINE Scores as_stored(Floats *stored) {
  static const float zeros[ROUND_KEYS];
  return (Scores){stored, 1, (const char *)zeros};
}

static Scores with_masks(const Block *block, const Row *rows, Scores s) {
  for (int64_t k = 0; k < block->keys; k += LANES) {
    const int64_t key = block->key + k, left = block->keys - k;
    Floats square[LANES], *stored = s.stored + k * ROW_VECTORS;
    if (rows->keep) {
      UNROLLED(r, LANES) square[r] = (Floats)load_bytes(rows[r].keep + key, left);
      transpose(square);
      UNROLLED(i, LANES)
        stored[i * ROW_VECTORS] = choose((Ints)square[i] != 0, stored[i * ROW_VECTORS], splat(0));
    }
    UNROLLED(r, LANES) square[r] = load_mask(rows + r, key, left);
    transpose(square);
    UNROLLED(i, LANES)
      stored[i * ROW_VECTORS] = multiply_add(stored[i * ROW_VECTORS], splat(s.scale), square[i]);
  }
  return as_stored(s.stored);
}

static Scores within_ranges(const Block *block, const Row *rows, Scores s) {
  Ints firsts = {0}, ends = {0};
  EACH_LANE(r)
    firsts[r] = place_in_round(block, rows[r].first), ends[r] = place_in_round(block, rows[r].end);
  for (int32_t k = 0, keys = (int32_t)block->keys; k < keys; k++)
    s.stored[k * ROW_VECTORS] =
        choose((firsts <= k) & (ends > k), score_at(s, k), splat(-INFINITY));
  return as_stored(s.stored);
}

INLINE Scores scores_of(Block *block, int64_t v) {
  const Row *rows = block->rows + v * LANES;
  Scores s = as_stored(block->scores + v);
  s.scale = (float)((const Attention *)block->call->parameters)->scale;
  if (rows->keep || (rows->mask && !rows_share_mask(block->call)))
    s = with_masks(block, rows, s);
  else if (rows->mask)
    s.offsets = rows->mask + 4 * block->key;
  const bool sees_all =
      rows[LANES - 1].first <= block->key && rows->end >= block->key + block->keys;
  return sees_all ? s : within_ranges(block, rows, s);
}

INLINE Floats highest_of(Scores s, int64_t keys) {
  Floats highests[TOGETHER];
  UNROLLED(j, TOGETHER) highests[j] = splat(-INFINITY);
  int64_t k = 0;
  for (; k + TOGETHER <= keys; k += TOGETHER)
    UNROLLED(j, TOGETHER) highests[j] = higher(score_at(s, k + j), highests[j]);
  for (; k < keys; k++) highests[0] = higher(score_at(s, k), highests[0]);
  UNROLLED(j, TOGETHER - 1) highests[0] = higher(highests[j + 1], highests[0]);
  return highests[0];
}

// Replaces the scores with their weights, and returns the sum of those.
INLINE Floats store_weights(Scores s, int64_t keys, Floats top) {
  Floats total = {0};
  int64_t k = 0;
  for (; k + TOGETHER <= keys; k += TOGETHER) {
    Floats weights[TOGETHER];
    UNROLLED(j, TOGETHER) weights[j] = weight_of(score_at(s, k + j), top);
    UNROLLED(j, TOGETHER) s.stored[(k + j) * ROW_VECTORS] = weights[j];
    UNROLLED(j, TOGETHER - 1) weights[0] += weights[j + 1];
    total += weights[0];
  }
  for (; k < keys; k++) total += s.stored[k * ROW_VECTORS] = weight_of(score_at(s, k), top);
  return total;
}

static void many_weigh(Block *block) {
  for (int64_t v = 0; v < vectors_for(block->count); v++) {
    const Scores scores = scores_of(block, v);
    const Floats highest = highest_of(scores, block->keys), before = load(block->tops + v * LANES);
    const Floats top = choose(highest > before + TOP_SLACK, highest, before);
    if (any(top != before))
      rescale(block, v, block->channels + 1, ROW_VECTORS, weight_of(before, top));
    store(block->tops + v * LANES, top);
    accumulate(&block->sums[block->channels * ROW_VECTORS + v],
               store_weights(scores, block->keys, top), block->is_first_round);
  }
}

static void many_add_values(Block *block) {
  const Tokens values =
      as_floats(block, tokens_at(block->call, VALUE, block->key, block->channel), block->channels);
  const Strides strides = {4, values.stride};
  multiply_many((Product){block->sums, block->scores, values.data, strides, block->channels,
                          block->keys, block->is_first_round,
                          upcoming(block->call, KEY, block->key + ROUND_KEYS, 0)},
                block->count);
}

static void many_list_rows(Block *block) {
  const int64_t channels = block->channels, vectors = vectors_for(channels);
  for (int64_t v = 0; v < vectors_for(block->count); v++) {
    store(block->totals + v * LANES, block->sums[channels * ROW_VECTORS + v]);
    for (int64_t c = 0; c < vectors; c++) {
      Floats square[LANES];
      UNROLLED(i, LANES)
        square[i] = block->sums[least(c * LANES + i, channels - 1) * ROW_VECTORS + v];
      transpose(square);
      UNROLLED(r, LANES) block->staged[(v * LANES + r) * vectors + c] = square[r];
    }
  }
}

static const Form MANY = {many_count_sums, many_load_queries, many_multiply_keys,
                          many_weigh,      many_add_values,   many_list_rows};
