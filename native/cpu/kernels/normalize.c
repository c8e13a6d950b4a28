// Softmax, normalization and dynamic quantization, each along the channels of a pixel.
#include "functions.h"
#include "kernels.h"
#include "rows.h"

enum { WEIGHT = 2, OFFSET, MASK = 2, PARAMETERS = 2, EXTREMES };

// Rows go pass by pass in groups that fit in L1. Each row's statistics have a lane of a vector.
typedef struct Group {
  int64_t y, x, count, length;
  char *out;
  const char *input;
  int64_t out_row, row;
} Group;

#define EACH_ROW(r, group) for (int r = 0; r < (group).count; r++)

// `parts` has room for a vector from each row.
INLINE void each_group(const Call *call, void (*work)(const Call *, Group, Floats *parts)) {
  const Operand *out = &call->operands[OUT], *input = &call->operands[INPUT];
  int64_t size = LANES;
  while (size > 1 && size * input->channels > 3072) size /= 2;
  Floats parts[LANES];
  UNROLL EACH_LANE(r) parts[r] = splat(1);
  for (int64_t y = call->y0; y < call->y1; y += size)
    for (int64_t x = 0; x < call->step->width; x++) {
      Group group = {y,
                     x,
                     least(size, call->y1 - y),
                     input->channels,
                     at(call, OUT, y, x, 0),
                     at(call, INPUT, y, x, 0),
                     out->row,
                     input->row};
      work(call, group, parts);
    }
}

// A NaN that this misses still reaches the sum, and from there every result.
INLINE Floats top_lanes(const char *row, int64_t length) {
  return fold_lanes(higher, unchanged, splat(0), -INFINITY, row, length);
}

// Writes 2^((x - top) * rate), and returns the sums of that.
INLINE Floats exponentiate(char *out, const char *row, int64_t length, float top, float rate) {
  Floats total = {0}, lost = {0};
  for (; length > 0; length -= SUM_BLOCK, out += 4 * SUM_BLOCK, row += 4 * SUM_BLOCK) {
    // Each block starts with what rounding took from the total, as in Kahan's sum.
    Floats sum = lost;
    int64_t i = 0;
    for (; i + TOGETHER * LANES <= least(length, SUM_BLOCK); i += TOGETHER * LANES) {
      Floats x[TOGETHER];
      UNROLL for (int v = 0; v < TOGETHER; v++) x[v] =
          power_of_two((load(row + 4 * (i + v * LANES)) - top) * rate);
      UNROLL for (int v = 0; v < TOGETHER; v++) store(out + 4 * (i + v * LANES), x[v]), sum += x[v];
    }
    for (; i < least(length, SUM_BLOCK); i += LANES) {
      Floats x = power_of_two((load_up_to(row + 4 * i, length - i) - top) * rate);
      store_up_to(out + 4 * i, x, length - i);
      sum += first_lanes(x, length - i, 0);
    }
    lost = sum - ((total + sum) - total);
    total += sum;
  }
  return total;
}

// Writes row * scale + mask, and returns the tops of that.
INLINE Floats score(char *out, const char *row, const char *mask, int64_t length, float scale) {
  Floats tops = splat(-INFINITY);
  ALONG_ROW(length, {
    Floats x = multiply_add(load_up_to(row + 4 * i, left), splat(scale),
                            mask ? load_up_to(mask + 4 * i, left) : splat(0));
    store_up_to(out + 4 * i, x, left);
    tops = higher(left < LANES ? first_lanes(x, left, -INFINITY) : x, tops);
  });
  return tops;
}

INLINE void softmax(const Call *call, Group g, Floats *parts) {
  const Normalize *p = call->parameters;
  const bool attends = p->kind >= NORM_attention;
  const float scale = attends ? (float)p->scale : 1;
  // A positive scale keeps the order of the scores, and can wait for the exponent.
  const bool scores = attends && (call->data[MASK] || !(scale > 0x1p-60f && scale < 0x1p60f));
  // Row r sees this many elements, and r more.
  const int64_t seen = p->kind == NORM_causal_attention ? g.y + 1 : g.length;
  EACH_ROW(r, g) {
    const char *row = g.input + r * g.row;
    const int64_t length = least(seen + r, g.length);
    parts[r] =
        !scores ? top_lanes(row, length)
                : score(g.out + r * g.out_row, row,
                        call->data[MASK] ? at(call, MASK, g.y + r, g.x, 0) : NULL, length, scale);
  }
  if (scores) g.input = g.out, g.row = g.out_row;
  Floats tops = across_each(higher, parts);
  if (attends) tops = choose(tops == -INFINITY, splat(0), tops);
  const float rate = scores ? LOG2_E : LOG2_E * scale;
  EACH_ROW(r, g)
    parts[r] = exponentiate(g.out + r * g.out_row, g.input + r * g.row, least(seen + r, g.length),
                            tops[r], rate);
  const Floats sums = across_each(plus, parts), factors = choose(sums == 0, splat(0), 1 / sums);
  EACH_ROW(r, g) {
    char *out = g.out + r * g.out_row;
    const int64_t length = least(seen + r, g.length);
    const float factor = factors[r];
    ALONG_ROW(length, { store_up_to(out + 4 * i, load_up_to(out + 4 * i, left) * factor, left); });
    if (length < g.length) memset(out + 4 * length, 0, 4 * (size_t)(g.length - length));
  }
}

// The largest element gives exactly 1. Summing the rest apart keeps their digits.
INLINE Floats exp_below_top(Floats x, Floats top) {
  return choose(x - top == 0, splat(0), power_of_two((x - top) * LOG2_E));
}
INLINE Floats is_top(Floats x, Floats top) { return choose(x == top, splat(1), splat(0)); }

INLINE void log_softmax(const Call *call, Group g, Floats *parts) {
  (void)call;
  EACH_ROW(r, g) parts[r] = top_lanes(g.input + r * g.row, g.length);
  const Floats tops = across_each(higher, parts);
  EACH_ROW(r, g) parts[r] = sum_lanes(exp_below_top, splat(tops[r]), g.input + r * g.row, g.length);
  Floats rest = across_each(plus, parts);
  EACH_ROW(r, g) parts[r] = sum_lanes(is_top, splat(tops[r]), g.input + r * g.row, g.length);
  rest += across_each(plus, parts) - 1;
  // log(1 + rest), with what the sum rounds away.
  const Floats sums = 1 + rest, shifts = logarithm(sums) + (rest - (sums - 1)) / sums;
  EACH_ROW(r, g) {
    const char *row = g.input + r * g.row;
    char *out = g.out + r * g.out_row;
    const float top = tops[r], shift = shifts[r];
    ALONG_ROW(g.length,
              { store_up_to(out + 4 * i, load_up_to(row + 4 * i, left) - top - shift, left); });
  }
}

INLINE void normalize(const Call *call, Group g, Floats *parts) {
  const Normalize *p = call->parameters;
  const float share = 1 / (float)g.length;
  const char *weight = call->data[WEIGHT], *offset = call->data[OFFSET];
  // The mean in two parts, which keeps it exact when it dwarfs the spread.
  Floats means = {0}, rests = {0};
  if (p->kind == NORM_layer_norm) {
    Floats firsts = {0};
    EACH_ROW(r, g) {
      const Floats first = splat(load_float(g.input + r * g.row));
      firsts = choose(lane_numbers() == r, first, firsts);
      parts[r] = sum_lanes(difference, first, g.input + r * g.row, g.length);
    }
    const Floats beyond = across_each(plus, parts) * share;
    means = firsts + beyond, rests = firsts - means + beyond;
  }
  EACH_ROW(r, g)
    parts[r] = sum_lanes(squared_difference, splat(means[r]), g.input + r * g.row, g.length);
  const Floats variances = absolute(across_each(plus, parts) * share - rests * rests);
  const Floats factors = reciprocal_root(variances + (float)p->eps), shifts = -rests * factors;
  EACH_ROW(r, g) {
    const char *row = g.input + r * g.row;
    char *out = g.out + r * g.out_row;
    const Floats mean = splat(means[r]), factor = splat(factors[r]), shift = splat(shifts[r]);
    ALONG_ROW(g.length, {
      Floats result = multiply_add(load_up_to(row + 4 * i, left) - mean, factor, shift);
      if (offset)
        result = multiply_add(result, load_up_to(weight + 4 * i, left),
                              load_up_to(offset + 4 * i, left));
      else if (weight)
        result *= load_up_to(weight + 4 * i, left);
      store_up_to(out + 4 * i, result, left);
    });
  }
}

KERNEL(normalize) {
  const Normalize *p = call->parameters;
  if (p->kind >= NORM_layer_norm)
    each_group(call, normalize);
  else if (p->kind == NORM_log_softmax)
    each_group(call, log_softmax);
  else
    each_group(call, softmax);
}

INLINE Ints quantize(Floats x, Floats scale, float zero_point) {
  x /= scale;
  Floats inside =
      clamp(choose(x == x, x, splat(0)), splat(-128 - zero_point), splat(127 - zero_point));
  return round_to_ints(inside) + (int32_t)zero_point;
}

// A row that threads share goes in pieces, twice. Without parameters, the output is each piece's
// extremes. Then all of those stand in for the row.
INLINE void quantize_group(const Call *call, Group g, Floats *parts) {
  const bool shared = call->data[EXTREMES];
  const char *values = shared ? call->data[EXTREMES] : g.input;
  const int64_t count = shared ? call->operands[EXTREMES].channels : g.length,
                step = shared ? 0 : g.row;
  EACH_ROW(r, g) parts[r] = fold_lanes(maximum, unchanged, splat(0), 0, values + r * step, count);
  const Floats highs = maximum(across_each(maximum, parts), splat(0));
  EACH_ROW(r, g) parts[r] = fold_lanes(lower, unchanged, splat(0), 0, values + r * step, count);
  const Floats lows = lower(across_each(lower, parts), splat(0));
  if (!call->data[PARAMETERS]) {
    EACH_ROW(r, g) memcpy(g.out + r * g.out_row, (float[]){lows[r], highs[r]}, 8);
    return;
  }
  const Floats steps = (highs - lows) / 255, scales = choose(steps < 0x1p-126f, splat(1), steps);
  const Floats zero_points = to_floats(quantize(-lows, scales, -128));
  EACH_ROW(r, g) {
    const char *row = g.input + r * g.row;
    char *out = g.out + r * g.out_row;
    const float scale = scales[r], zero_point = zero_points[r];
    if (!shared || g.y + r == 0)
      memcpy(at(call, PARAMETERS, g.y + r, 0, 0), (float[]){scale, zero_point}, 8);
    ALONG_ROW(g.length, {
      store_bytes(out + i, quantize(load_up_to(row + 4 * i, left), splat(scale), zero_point), left);
    });
  }
}

KERNEL(quantize_rows) { each_group(call, quantize_group); }
