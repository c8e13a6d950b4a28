// Attention that reads keys and values where they lie, and never stores more than a few scores.
// An item is one head of keys. Its rows are the queries, each with all the heads that share it.
#include "attention_few.h"
#include "attention_many.h"

enum {
  // With more rows than this, leaving lanes empty costs less than adding up across them.
  MOST_FEW_ROWS = LANES > 4 ? LANES * 3 / 4 : 4,
  // So few rows after the last whole vector, as in a window of 7x7, take the other form.
  MOST_STRAY_ROWS = LANES / 4,
  // Rounds whose sums are simply added up. More are carried, so that errors do not grow.
  PLAIN_ROUNDS = 64,
};

INLINE int64_t row_count(const Call *call) {
  return call->operands[OUT].rows * call->operands[OUT].width;
}

INLINE Row row_at(const Call *call, int64_t query, int64_t head) {
  const Attention *p = call->parameters;
  const int64_t end = query + 1 + p->diagonal;
  return (Row){at(call, QUERY, query, head, 0),
               call->data[MASK] ? at(call, MASK, query, head, 0) : NULL,
               call->data[KEEP] ? at(call, KEEP, query, head, 0) : NULL,
               at(call, OUT, query, head, 0),
               p->window ? most(end - p->window, 0) : 0,
               least(end, call->operands[KEY].rows)};
}

INLINE bool is_hidden(const Attention *p, const Row *row, int64_t key) {
  return p->hides && row->mask && load_float(row->mask + 4 * key) == -INFINITY;
}

static float score_alone(const Call *call, const Row *row, int64_t key) {
  const Tokens keys = tokens_at(call, KEY, key, 0);
  Floats sums = {0};
  for (int64_t c = 0, depth = call->operands[KEY].channels; c < depth; c += LANES) {
    const Floats x = widen_up_to(keys.format, keys.data + c * format_size(keys.format), depth - c);
    sums = multiply_add(x, load_up_to(row->query + 4 * c, depth - c), sums);
  }
  return masked_scores(call->parameters, row, key, 1, across(plus, sums))[0];
}

// The op's own rules, key by key, for some channels of a row whose result was not finite. The cause
// may be a value that the row does not see, or a sum that only overflows before it is divided.
static __attribute__((cold)) void attend_exactly(const Call *call, const Row *row, int64_t channel,
                                                 int64_t channels) {
  const Attention *p = call->parameters;
  float top = -INFINITY;
  for (int64_t key = row->first; key < row->end && top == top; key++) {
    const float score = is_hidden(p, row, key) ? -INFINITY : score_alone(call, row, key);
    if (!(score <= top)) top = score;
  }
  // Without a finite top, all the weights are alike.
  const double same = p->blind_is_nan || !(top == -INFINITY || p->clears_nan) ? NAN : 0;
  Doubles sums[MOST_CHANNELS / LANES] = {0};
  double total = !isfinite(top);
  for (int64_t key = row->first; key < row->end && total == total; key++) {
    if (is_hidden(p, row, key)) continue;
    const double weight = isfinite(top) ? exp((double)score_alone(call, row, key) - top) : same;
    const Tokens values = tokens_at(call, VALUE, key, channel);
    total += weight;
    for (int64_t c = 0; c < channels; c += LANES) {
      const char *from = values.data + c * format_size(values.format);
      sums[c / LANES] +=
          weight * __builtin_convertvector(widen_up_to(values.format, from, channels - c), Doubles);
    }
  }
  for (int64_t c = 0; c < channels; c += LANES)
    store_up_to(row->out + 4 * (channel + c),
                __builtin_convertvector(sums[c / LANES] / total, Floats), channels - c);
}

INLINE void store_mean(const Call *call, const Row *row, const Floats *sums, float total,
                       int64_t channel, int64_t channels) {
  const Attention *p = call->parameters;
  const float factor = total == 0 && !p->blind_is_nan ? 0 : 1 / total;
  Floats spoiled = {0};
  ALONG_ROW(channels, {
    const Floats mean = sums[i / LANES] * factor;
    store_up_to(row->out + 4 * (channel + i), mean, left);
    spoiled += mean - mean;
  });
  if (any(spoiled != 0)) attend_exactly(call, row, channel, channels);
}

static bool mask_hides_round(const Block *block) {
  const Attention *p = block->call->parameters;
  if (!p->hides || !block->call->data[MASK]) return false;
  for (int64_t r = block->count - 1; r >= 0; r--)
    for (int64_t k = 0; k < block->keys; k += LANES) {
      const Floats mask = load_mask(&block->rows[r], block->key + k, block->keys - k);
      if (any(first_lanes(mask, block->keys - k, -INFINITY) != -INFINITY)) return false;
    }
  return true;
}

static void carry_sums(Block *block) {
  if (!block->has_carried) memset(block->carried, 0, (size_t)block->used * sizeof(Floats));
  for (int64_t i = 0; i < block->used; i++) carry(&block->carried[i], &block->sums[i]);
  block->has_carried = true;
}

// Sums over keys [first, end), and leaves the block with each row's top, total and staged sums.
static void sum_rounds(Block *block, int64_t first, int64_t end) {
  const Form *form = block->count <= MOST_FEW_ROWS ? &FEW : &MANY;
  const int64_t depth = block->call->operands[KEY].channels;
  block->used = form->count_sums(block), block->is_first_round = true, block->has_carried = false;
  for (int r = 0; r < ROWS; r++) block->tops[r] = -FLT_MAX;
  int64_t rounds = 0;
  for (block->key = first; block->key < end; block->key += ROUND_KEYS) {
    block->keys = least(end - block->key, ROUND_KEYS);
    if (mask_hides_round(block)) continue;
    if (++rounds % PLAIN_ROUNDS == 0) carry_sums(block);
    for (int64_t channel = 0; !channel || channel < depth; channel += MOST_CHANNELS) {
      const int64_t count = least(depth - channel, MOST_CHANNELS);
      if (block->is_first_round || count < depth) form->load_queries(block, channel, count);
      form->multiply_keys(block, channel, count);
    }
    form->weigh(block);
    form->add_values(block);
    block->is_first_round = false;
  }
  if (!rounds) memset(block->sums, 0, (size_t)block->used * sizeof(Floats));
  for (int64_t i = 0; block->has_carried && i < block->used; i++)
    block->sums[i] += block->carried[i];
  form->list_rows(block);
}

// What a part of the keys gives for a row: its top and its total, and then its sums.
enum { PARTIAL_TOP, PARTIAL_TOTAL, PARTIAL_SUMS };

static void attend(Block *block, int64_t first_row, int64_t count, int64_t part) {
  const Call *call = block->call;
  const int64_t parts = ((const Attention *)call->parameters)->parts;
  const int64_t heads = call->operands[OUT].width, channels = call->task->channels;
  block->count = count;
  for (int64_t r = 0, query = first_row / heads, head = first_row % heads; r < block->count; r++) {
    block->rows[r] = row_at(call, query, head);
    if (++head == heads) head = 0, query++;
  }
  for (int64_t r = block->count; r % LANES; r++) block->rows[r] = block->rows[r - 1];
  const int64_t first = block->rows[0].first, end = block->rows[block->count - 1].end;
  const int64_t share = vectors_for((most(end - first, 0) + parts - 1) / parts) * LANES;
  for (int64_t channel = 0; channel < channels; channel += MOST_CHANNELS) {
    block->channel = channel, block->channels = least(channels - channel, MOST_CHANNELS);
    sum_rounds(block, first + part * share, least(first + (part + 1) * share, end));
    for (int64_t r = 0; r < block->count; r++) {
      const Floats *sums = block->staged + r * vectors_for(block->channels);
      if (parts == 1) {
        store_mean(call, &block->rows[r], sums, block->totals[r], channel, block->channels);
        continue;
      }
      char *partial = at(call, PARTIALS, part, first_row + r, 0);
      memcpy(partial, (float[]){block->tops[r], block->totals[r]}, 4 * PARTIAL_SUMS);
      memcpy(partial + 4 * (PARTIAL_SUMS + channel), sums, 4 * (size_t)block->channels);
    }
  }
}

// Each of the task's rows is one part of the keys for one block.
KERNEL(attention) {
  const int64_t parts = ((const Attention *)call->parameters)->parts;
  Block *block = (Block *)call->scratch;
  block->call = call;
  for (int64_t y = call->y0; y < call->y1; y++) {
    const int64_t first = y / parts * ROWS, count = least(row_count(call) - first, ROWS);
    const int64_t stray = count > LANES && count % LANES <= MOST_STRAY_ROWS ? count % LANES : 0;
    attend(block, first, count - stray, y % parts);
    if (stray) attend(block, first + count - stray, stray, y % parts);
  }
}

// Joins the parts of each row, by their weight in the whole softmax.
KERNEL(merge_attention) {
  const int64_t parts = ((const Attention *)call->parameters)->parts;
  const int64_t heads = call->operands[OUT].width;
  Floats *sums = (Floats *)call->scratch;
  for (int64_t y = call->y0; y < call->y1; y++) {
    const Row row = row_at(call, y / heads, y % heads);
    Floats top = splat(-FLT_MAX);
    for (int64_t part = 0; part < parts; part++)
      top = higher(splat(load_float(at(call, PARTIALS, part, y, PARTIAL_TOP))), top);
    for (int64_t channel = 0; channel < call->task->channels; channel += MOST_CHANNELS) {
      const int64_t channels = least(call->task->channels - channel, MOST_CHANNELS);
      float total = 0;
      for (int64_t part = 0; part < parts; part++) {
        const char *partial = at(call, PARTIALS, part, y, 0);
        const Floats weight = weight_of(splat(load_float(partial + 4 * PARTIAL_TOP)), top);
        total += weight[0] * load_float(partial + 4 * PARTIAL_TOTAL);
        partial += 4 * (PARTIAL_SUMS + channel);
        ALONG_ROW(channels, {
          accumulate(&sums[i / LANES], weight * load_up_to(partial + 4 * i, left), !part);
        });
      }
      store_mean(call, &row, sums, total, channel, channels);
    }
  }
}
