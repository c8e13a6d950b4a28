// Softmax, normalization and dynamic quantization, each along the channels of a pixel.
#include "functions.h"
#include "kernels.h"
#include "rows.h"

enum { WEIGHT = 2, OFFSET, MASK = 2, PARAMETERS = 2, EXTREMES };

INLINE Floats difference(Floats x, Floats center) { return x - center; }
INLINE Floats squared_difference(Floats x, Floats center) { return (x - center) * (x - center); }
INLINE Floats exp_of_difference(Floats x, Floats top) { return power_of_two((x - top) * LOG2_E); }

// The largest element gives exactly 1. Summing the rest apart keeps their digits.
INLINE Floats exp_below_top(Floats x, Floats top) { return choose(x - top == 0, splat(0), exp_of_difference(x, top)); }
INLINE Floats is_top(Floats x, Floats top) { return choose(x == top, splat(1), splat(0)); }

// A NaN that this misses still reaches the sum, and from there every result.
INLINE float top_of(const char *row, int64_t length) {
  return fold_row(higher, unchanged, splat(0), -INFINITY, row, length);
}

// Writes exp(x - top), and returns the sum of that.
INLINE float exponentiate(char *out, const char *row, int64_t length, float top) {
  double total = 0;
  for (; length > 0; length -= SUM_BLOCK, out += 4 * SUM_BLOCK, row += 4 * SUM_BLOCK) {
    Floats sum = {0};
    ALONG_ROW(least(length, SUM_BLOCK), {
      Floats x = exp_of_difference(load_up_to(row + 4 * i, left), splat(top));
      store_up_to(out + 4 * i, x, left);
      sum += left < LANES ? first_lanes(x, left, 0) : x;
    });
    total += across(plus, sum)[0];
  }
  return (float)total;
}

// Rows go in groups, pass by pass, so that the waits of one overlap the work of the others.
enum { GROUP = 8 };

static void softmax(const Call *call, int64_t y, int64_t x, int64_t count) {
  const Normalize *p = call->parameters;
  const int64_t length = call->step->channels;
  const bool attends = p->kind >= NORM_attention;
  const float scale = (float)p->scale;
  char *out[GROUP];
  const char *rows[GROUP];
  int64_t seen[GROUP];
  float tops[GROUP], sums[GROUP];
  for (int64_t r = 0; r < count; r++) {
    out[r] = at(call, OUT, y + r, x, 0), rows[r] = at(call, INPUT, y + r, x, 0);
    seen[r] = p->kind == NORM_causal_attention ? least(y + r + 1, length) : length;
    if (attends) {
      const char *mask = call->data[MASK] ? at(call, MASK, y + r, x, 0) : NULL, *row = rows[r];
      char *scores = out[r];
      const int64_t visible = seen[r];
      ALONG_ROW(visible, {
        Floats score = load_up_to(row + 4 * i, left) * scale;
        store_up_to(scores + 4 * i, mask ? score + load_up_to(mask + 4 * i, left) : score, left);
      });
      if (visible < length) memset(scores + 4 * visible, 0, 4 * (size_t)(length - visible));
      rows[r] = scores;
    }
  }
  for (int64_t r = 0; r < count; r++) {
    tops[r] = top_of(rows[r], seen[r]);
    if (attends && tops[r] == -INFINITY) tops[r] = 0;
  }
  for (int64_t r = 0; r < count; r++)
    sums[r] = p->kind == NORM_log_softmax ? (float)(sum_row(is_top, splat(tops[r]), rows[r], length) - 1 + sum_row(exp_below_top, splat(tops[r]), rows[r], length))
                                          : exponentiate(out[r], rows[r], seen[r], tops[r]);
  for (int64_t r = 0; r < count; r++) {
    char *result = out[r];
    const char *row = rows[r];
    const int64_t visible = seen[r];
    if (p->kind == NORM_log_softmax) {
      const float top = tops[r], shift = log1pf(sums[r]);
      ALONG_ROW(visible, { store_up_to(result + 4 * i, load_up_to(row + 4 * i, left) - top - shift, left); });
    } else {
      const float factor = attends && sums[r] == 0 ? 0 : 1 / sums[r];
      ALONG_ROW(visible, { store_up_to(result + 4 * i, load_up_to(result + 4 * i, left) * factor, left); });
    }
  }
}

static void normalize(const Call *call, int64_t y, int64_t x, int64_t count) {
  const Normalize *p = call->parameters;
  const int64_t length = call->step->channels;
  const double share = 1.0 / (double)length;
  const char *weight = call->data[WEIGHT], *offset = call->data[OFFSET];
  // The mean in two parts, which keeps it exact when it dwarfs the spread.
  float means[GROUP] = {0}, rests[GROUP] = {0}, factors[GROUP];
  for (int64_t r = 0; p->kind == NORM_layer_norm && r < count; r++) {
    const char *row = at(call, INPUT, y + r, x, 0);
    double mean = load_float(row) + sum_row(difference, splat(load_float(row)), row, length) * share;
    means[r] = (float)mean, rests[r] = (float)(mean - means[r]);
  }
  for (int64_t r = 0; r < count; r++) {
    double squares = sum_row(squared_difference, splat(means[r]), at(call, INPUT, y + r, x, 0), length);
    factors[r] = 1 / sqrtf((float)(fabs(squares * share - (double)rests[r] * rests[r]) + p->eps));
  }
  for (int64_t r = 0; r < count; r++) {
    const char *row = at(call, INPUT, y + r, x, 0);
    char *out = at(call, OUT, y + r, x, 0);
    const Floats mean = splat(means[r]), factor = splat(factors[r]), shift = splat(-rests[r] * factors[r]);
    ALONG_ROW(length, {
      Floats result = multiply_add(load_up_to(row + 4 * i, left) - mean, factor, shift);
      if (offset) result = multiply_add(result, load_up_to(weight + 4 * i, left), load_up_to(offset + 4 * i, left));
      else if (weight) result *= load_up_to(weight + 4 * i, left);
      store_up_to(out + 4 * i, result, left);
    });
  }
}

KERNEL(normalize) {
  const Normalize *p = call->parameters;
  int64_t group = call->step->channels <= 512 ? GROUP : call->step->channels <= 2048 ? 2 : 1;
  for (int64_t y = call->y0; y < call->y1; y += group)
    for (int64_t x = 0; x < call->step->width; x++)
      (p->kind >= NORM_layer_norm ? normalize : softmax)(call, y, x, least(group, call->y1 - y));
}

INLINE Ints quantize(Floats x, float scale, float zero_point) {
  x /= scale;
  Floats inside = clamp(choose(x == x, x, splat(0)), splat(-128 - zero_point), splat(127 - zero_point));
  return round_to_ints(inside) + (int32_t)zero_point;
}

// A row that threads share goes in pieces, twice. Without parameters, the output is each piece's
// extremes. Then all of those stand in for the row.
KERNEL(quantize_rows) {
  const int ranged = call->data[EXTREMES] ? EXTREMES : INPUT;
  const int64_t length = call->operands[INPUT].channels, count = call->operands[ranged].channels;
  for (int64_t y = call->y0; y < call->y1; y++) {
    const char *row = at(call, INPUT, y, 0, 0), *values = at(call, ranged, y, 0, 0);
    Floats lows = {0}, highs = {0};
    ALONG_ROW(count, {
      Floats x = load_up_to(values + 4 * i, left);
      lows = lower(x, lows);
      highs = maximum(x, highs);
    });
    const float low = across(lower, lows)[0], high = across(maximum, highs)[0];
    if (!call->data[PARAMETERS]) {
      memcpy(at(call, OUT, y, 0, 0), (float[]){low, high}, 8);
      continue;
    }
    const float scale = (high - low) / 255 < 0x1p-126f ? 1 : (high - low) / 255;
    const float zero_point = (float)quantize(splat(-low), scale, -128)[0];
    if (ranged == INPUT || y == 0) memcpy(at(call, PARAMETERS, y, 0, 0), (float[]){scale, zero_point}, 8);
    char *out = at(call, OUT, y, 0, 0);
    ALONG_ROW(length, { store_bytes(out + i, quantize(load_up_to(row + 4 * i, left), scale, zero_point), left); });
  }
}
