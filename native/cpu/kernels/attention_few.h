// Attention for a few rows, as in decoding, where reading the cache takes most of the time. Lanes
// are channels, so keys and values are multiplied as they are loaded. Each row's sums end with a
// vector whose lanes add up to its total weight.
#pragma once

#include "attention.h"

enum {
  // The rows that share each load, and the keys or the vectors of channels that go with them.
  FEW_ROWS = 4,
  FEW_LOADS = REGISTERS / 8,
  ROUND_VECTORS = ROUND_KEYS / LANES,
};

// Runs `body` with `format` and `height` as constants.
#define WITH_HEIGHT(count, body)                                                                   \
  switch (count) {                                                                                 \
  case 1: { enum { height = 1 }; body; } break;                                                    \
  case 2: { enum { height = 2 }; body; } break;                                                    \
  case 3: { enum { height = 3 }; body; } break;                                                    \
  default: { enum { height = FEW_ROWS }; body; }                                                   \
  }
#define WITH_CONSTANTS(tokens, count, body)                                                        \
  switch ((tokens).format) {                                                                       \
  case FLOAT32: { const Format format = FLOAT32; WITH_HEIGHT(count, body) } break;                 \
  case FLOAT16: { const Format format = FLOAT16; WITH_HEIGHT(count, body) } break;                 \
  default: { const Format format = BFLOAT16; WITH_HEIGHT(count, body) }                            \
  }

INLINE Floats stream(const Format format, const char *from, int64_t stride) {
  fetch_ahead(from, stride);
  return widen(format, from);
}

INLINE Tokens in_whole_vectors(Block *block, Tokens tokens, int64_t channels) {
  return channels % LANES ? stage(block, tokens, channels) : tokens;
}

static int64_t few_count_sums(const Block *block) {
  return block->count * (vectors_for(block->channels) + 1);
}

static void few_load_queries(Block *block, int64_t channel, int64_t depth) {
  for (int64_t r = 0; r < block->count; r++)
    stage_as(FLOAT32, block->queries + r * vectors_for(depth),
             (Tokens){.data = block->rows[r].query + 4 * channel}, 1, depth);
}

INLINE void multiply_few(Block *block, Tokens keys, int64_t row, int64_t vectors, bool starts,
                         const Format format, const int height) {
  const Floats *queries = block->queries + row * vectors;
  const int64_t count = block->keys;
  for (int64_t first = 0; first < count; first += LANES) {
    Floats lanes[FEW_ROWS][LANES];
    for (int64_t k = 0; k < LANES; k += FEW_LOADS) {
      Floats sums[FEW_ROWS][FEW_LOADS];
      const char *from[FEW_LOADS];
      UNROLLED(j, FEW_LOADS) {
        from[j] = keys.data + least(first + k + j, count - 1) * keys.stride;
        UNROLLED(r, height) sums[r][j] = splat(0);
      }
      for (int64_t v = 0; v < vectors; v++)
        UNROLLED(j, FEW_LOADS) {
          const Floats key = stream(format, from[j] + v * LANES * format_size(format), keys.stride);
          UNROLLED(r, height) sums[r][j] = multiply_add(key, queries[r * vectors + v], sums[r][j]);
        }
      UNROLLED(r, height)
        UNROLLED(j, FEW_LOADS) lanes[r][k + j] = sums[r][j];
    }
    for (int r = 0; r < height; r++)
      accumulate(&block->scores[(row + r) * ROUND_VECTORS + first / LANES],
                 across_each(plus, lanes[r]), starts);
  }
}

static void few_multiply_keys(Block *block, int64_t channel, int64_t depth) {
  const Tokens keys =
      in_whole_vectors(block, tokens_at(block->call, KEY, block->key, channel), depth);
  for (int64_t row = 0; row < block->count; row += FEW_ROWS)
    WITH_CONSTANTS(keys, block->count - row,
                   multiply_few(block, keys, row, vectors_for(depth), !channel, format, height))
}

static void few_weigh(Block *block) {
  const Attention *p = block->call->parameters;
  const int64_t vectors = vectors_for(block->keys), width = vectors_for(block->channels) + 1;
  for (int64_t r = 0; r < block->count; r++) {
    const Row *row = &block->rows[r];
    const int32_t first = place_in_round(block, row->first), end = place_in_round(block, row->end);
    Floats *scores = block->scores + r * ROUND_VECTORS, highest = splat(-INFINITY);
    for (int64_t v = 0; v < vectors; v++) {
      const int64_t key = block->key + v * LANES, left = block->keys - v * LANES;
      const Ints places = lane_numbers() + (int32_t)v * LANES;
      const Floats score = masked_scores(p, row, key, left, scores[v]);
      scores[v] = choose((places >= first) & (places < end), score, splat(-INFINITY));
      highest = higher(scores[v], highest);
    }
    Floats top = splat(block->tops[r]), total = {0};
    if (any(highest > top + TOP_SLACK)) {
      highest = across(higher, highest);
      rescale(block, r * width, width, 1, weight_of(top, highest));
      top = highest, block->tops[r] = highest[0];
    }
    for (int64_t v = 0; v < vectors; v++) total += scores[v] = weight_of(scores[v], top);
    accumulate(&block->sums[(r + 1) * width - 1], total, block->is_first_round);
  }
}

INLINE void add_few(Block *block, Tokens values, int64_t row, int64_t vector, const int loads,
                    const Format format, const int height) {
  const float *weights = (const float *)block->scores + row * ROUND_KEYS;
  const int64_t step = LANES * format_size(format), width = vectors_for(block->channels) + 1;
  const char *from = values.data + vector * step;
  Floats sums[FEW_ROWS][FEW_LOADS];
  UNROLLED(r, height)
    UNROLLED(j, loads) sums[r][j] = splat(0);
  for (int64_t k = 0, count = block->keys; k < count; k++, from += values.stride)
    UNROLLED(j, loads) {
      const Floats value = stream(format, from + j * step, values.stride);
      UNROLLED(r, height)
        sums[r][j] = multiply_add(value, splat(weights[r * ROUND_KEYS + k]), sums[r][j]);
    }
  const bool starts = block->is_first_round;
  UNROLLED(r, height)
    UNROLLED(j, loads) accumulate(&block->sums[(row + r) * width + vector + j], sums[r][j], starts);
}

static void few_add_values(Block *block) {
  const Tokens values = in_whole_vectors(
      block, tokens_at(block->call, VALUE, block->key, block->channel), block->channels);
  const int64_t vectors = vectors_for(block->channels);
  for (int64_t row = 0; row < block->count; row += FEW_ROWS) {
    int64_t v = 0;
    for (; v + FEW_LOADS <= vectors; v += FEW_LOADS)
      WITH_CONSTANTS(values, block->count - row,
                     add_few(block, values, row, v, FEW_LOADS, format, height))
    for (; v < vectors; v++)
      WITH_CONSTANTS(values, block->count - row, add_few(block, values, row, v, 1, format, height))
  }
}

static void few_list_rows(Block *block) {
  const int64_t vectors = vectors_for(block->channels);
  for (int64_t r = 0; r < block->count; r++) {
    const Floats *sums = block->sums + r * (vectors + 1);
    for (int64_t v = 0; v < vectors; v++) block->staged[r * vectors + v] = sums[v];
    block->totals[r] = across(plus, sums[vectors])[0];
  }
}

static const Form FEW = {few_count_sums, few_load_queries, few_multiply_keys,
                         few_weigh,      few_add_values,   few_list_rows};
