// Softmax, normalization and dynamic quantization, each along the channels of a pixel.
#include "functions.h"
#include "kernels.h"
#include "rows.h"

enum { WEIGHT = 2, OFFSET, PARAMETERS = 2, EXTREMES };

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
  UNROLLED(r, LANES) parts[r] = splat(1);
  for (int64_t y = call->y0; y < call->y1; y += size)
    for (int64_t x = 0; x < call->task->width; x++) {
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

// Writes exp(x - top), and returns the sums of that.
INLINE Floats exponentiate(char *out, const char *row, int64_t length, float top) {
  Floats total = {0}, sum = {0};
  int64_t i = 0;
  for (; i + TOGETHER * LANES <= length; i += TOGETHER * LANES) {
    Floats x[TOGETHER];
    UNROLLED(v, TOGETHER)
      x[v] = quick_power_plus((load(row + 4 * (i + v * LANES)) - top) * LOG2_E, 0);
    UNROLLED(v, TOGETHER) store(out + 4 * (i + v * LANES), x[v]), sum += x[v];
    if (__builtin_expect((i + TOGETHER * LANES) % SUM_BLOCK == 0, false)) carry(&total, &sum);
  }
  for (; i < length; i += LANES) {
    Floats x = quick_power_plus((load_up_to(row + 4 * i, length - i) - top) * LOG2_E, 0);
    store_up_to(out + 4 * i, x, length - i);
    sum += first_lanes(x, length - i, 0);
  }
  return total + sum;
}

INLINE void softmax(const Call *call, Group g, Floats *parts) {
  (void)call;
  EACH_ROW(r, g) parts[r] = top_lanes(g.input + r * g.row, g.length);
  const Floats tops = across_each(higher, parts);
  EACH_ROW(r, g)
    parts[r] = exponentiate(g.out + r * g.out_row, g.input + r * g.row, g.length, tops[r]);
  const Floats factors = 1 / across_each(plus, parts);
  EACH_ROW(r, g) {
    char *out = g.out + r * g.out_row;
    const float factor = factors[r];
    ALONG_ROW(g.length,
              { store_up_to(out + 4 * i, load_up_to(out + 4 * i, left) * factor, left); });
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

// The mean is in two parts, which keeps it exact when it dwarfs the spread.
typedef struct Moments {
  Floats means, rests, variances;
} Moments;

// The mean is summed as distances from a pivot. Without `centers`, it is taken to be 0.
INLINE Moments moments_of(Group g, Floats *parts, bool centers, Floats pivots) {
  const float share = 1 / (float)g.length;
  Floats means = {0}, rests = {0};
  if (centers) {
    EACH_ROW(r, g)
      parts[r] = sum_lanes(difference, splat(pivots[r]), g.input + r * g.row, g.length);
    const Floats beyond = across_each(plus, parts) * share;
    means = pivots + beyond, rests = pivots - means + beyond;
  }
  EACH_ROW(r, g)
    parts[r] = sum_lanes(squared_difference, splat(means[r]), g.input + r * g.row, g.length);
  return (Moments){means, rests, absolute(across_each(plus, parts) * share - rests * rests)};
}

// For a row whose first element is too far out to be a pivot.
static __attribute__((noinline)) Moments moments_again(Group g, Floats *parts, Floats pivots) {
  return moments_of(g, parts, true, pivots);
}

// For a row whose squares leave the range of floats.
static __attribute__((cold)) void normalize_in_doubles(const Call *call, const char *row, char *out,
                                                       int64_t length) {
  const Normalize *p = call->parameters;
  const char *weight = call->data[WEIGHT], *offset = call->data[OFFSET];
  double sum = 0, squares = 0;
  for (int64_t i = 0; p->kind == NORM_layer_norm && i < length; i++) sum += load_float(row + 4 * i);
  const double mean = sum / (double)length;
  for (int64_t i = 0; i < length; i++)
    squares += (load_float(row + 4 * i) - mean) * (load_float(row + 4 * i) - mean);
  const double factor = 1 / sqrt(squares / (double)length + p->eps);
  for (int64_t i = 0; i < length; i++) {
    double result = (load_float(row + 4 * i) - mean) * factor;
    if (weight) result *= load_float(weight + 4 * i);
    if (offset) result += load_float(offset + 4 * i);
    memcpy(out + 4 * i, &(float){(float)result}, 4);
  }
}

INLINE void normalize(const Call *call, Group g, Floats *parts) {
  const Normalize *p = call->parameters;
  const char *weight = call->data[WEIGHT], *offset = call->data[OFFSET];
  const bool centers = p->kind == NORM_layer_norm;
  const Ints present = lane_numbers() < (int32_t)g.count;
  Floats firsts = {0};
  if (centers)
    EACH_ROW(r, g)
      firsts = choose(lane_numbers() == r, splat(load_float(g.input + r * g.row)), firsts);
  Moments m = moments_of(g, parts, centers, firsts);
  const Ints outlying = present & (squared_difference(firsts, m.means) > 16 * m.variances);
  if (any(outlying)) m = moments_again(g, parts, choose(outlying, m.means, firsts));
  const Floats means = m.means, spreads = m.variances + (float)p->eps;
  const Floats factors = reciprocal_root(spreads), shifts = -m.rests * factors;
  const Ints ordinary = (spreads > 0x1p-100f) & (spreads < INFINITY);
  EACH_ROW(r, g) {
    const char *row = g.input + r * g.row;
    char *out = g.out + r * g.out_row;
    if (!ordinary[r]) {
      normalize_in_doubles(call, row, out, g.length);
      continue;
    }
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

// The extremes of a row and 0, lane by lane. A NaN reaches the high ones.
INLINE void find_range(const char *row, int64_t length, Floats *low, Floats *high) {
  Floats lows = {0}, highs = {0};
  int64_t i = 0;
  for (; i + 4 * LANES <= length; i += 4 * LANES) {
    Floats x[4];
    UNROLLED(v, 4) x[v] = in_register(load(row + 4 * (i + v * LANES)));
    lows = lower(lower(lower(x[0], x[1]), lower(x[2], x[3])), lows);
    highs = maximum(maximum(maximum(x[0], x[1]), maximum(x[2], x[3])), highs);
  }
  for (; i < length; i += LANES) {
    Floats x = load_up_to(row + 4 * i, length - i);
    lows = lower(x, lows), highs = maximum(x, highs);
  }
  *low = lows, *high = highs;
}

INLINE void quantize_row(char *out, const char *row, int64_t length, float scale,
                         float zero_point) {
  const RegisterEpilogue epilogue = {.zero_points = ((int32_t)zero_point + 128) * 0x10001,
                                     .flip = (int32_t)0x80808080};
  int64_t done = 0;
  // A finite scale means a row of finite numbers, which need only saturate.
  for (; scale < INFINITY && done + 4 * LANES <= length; done += 4 * LANES) {
    Registers x;
    UNROLLED(v, 4) x[0][v] = load(row + 4 * (done + v * LANES)) / scale;
    store_quantized(&epilogue, x, &out, done, LANES, 1, 4);
  }
  ALONG_ROW(length - done, {
    const Floats x = load_up_to(row + 4 * (done + i), left);
    store_bytes(out + done + i, quantize(x, splat(scale), zero_point), left);
  });
}

// A row that threads share goes in pieces, twice. Without parameters, the output is each piece's
// extremes. Then all of those stand in for the row.
INLINE void quantize_group(const Call *call, Group g, Floats *parts) {
  const bool shared = call->data[EXTREMES];
  const char *values = shared ? call->data[EXTREMES] : g.input;
  const int64_t count = shared ? call->operands[EXTREMES].channels : g.length,
                stride = shared ? 0 : g.row;
  Floats lowest[LANES];
  UNROLLED(r, LANES) lowest[r] = splat(0);
  EACH_ROW(r, g) find_range(values + r * stride, count, &lowest[r], &parts[r]);
  const Floats lows = across_each(lower, lowest), highs = across_each(maximum, parts);
  if (!call->data[PARAMETERS]) {
    EACH_ROW(r, g) memcpy(g.out + r * g.out_row, (float[]){lows[r], highs[r]}, 8);
    return;
  }
  const Floats units = (highs - lows) / 255, scales = choose(units < 0x1p-126f, splat(1), units);
  const Floats zero_points = to_floats(quantize(-lows, scales, -128));
  EACH_ROW(r, g) {
    const char *row = g.input + r * g.row;
    char *out = g.out + r * g.out_row;
    const float scale = scales[r], zero_point = zero_points[r];
    // A row of zeros gets a scale of 0, which hides what a product's rounding leaves of its offset.
    const float parameters[] = {units[r] < 0x1p-126f ? 0 : scale, zero_point};
    if (!shared || g.y + r == 0) memcpy(at(call, PARAMETERS, g.y + r, 0, 0), parameters, 8);
    quantize_row(out, row, g.length, scale, zero_point);
  }
}

KERNEL(quantize_rows) { each_group(call, quantize_group); }
