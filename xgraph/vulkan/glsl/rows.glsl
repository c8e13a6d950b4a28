// Finds statistics of each row, then rewrites it. SHARERS threads share a row, four lanes each.
#version 450
#include "library.h"
#include "extremes.h"

layout(constant_id = 0) const int THREADS = 1;
layout(constant_id = 1) const int SHARERS = 1;
layout(constant_id = 2) const int UNROLL = 1;
// Whether one round covers the row, which then stays in registers.
layout(constant_id = 3) const bool ONE_ROUND = false;
// The columns between a thread's lanes: 1, or SHARERS where they cannot load as one vector.
layout(constant_id = 4) const int LANE_STEP = 1;
layout(local_size_x_id = 0) in;

// Hooks. `load` gives zeros past the end of the row.
int row_count() { return 0; }
int row_length() { return 0; }
float epsilon() { return 0; }
vec4 load(Int row, Int column) { return vec4(0); }
void store(Int row, Int column, const vec4 values) {}
// For quantization: numbers with the same extremes as the row, and a pair of results.
int summary_length() { return 0; }
vec4 load_summary(Int row, Int column) { return vec4(0); }
void store_parameters(Int row, Float first, Float second) {}

shared vec2 partial[THREADS];

#define MERGE_ROW(name, merge)                                               \
  vec2 name(vec2 mine) {                                                     \
    int thread = int(gl_LocalInvocationID.x), sharer = leftover(thread, SHARERS); \
    [[unroll]] for (int span = 1; span < SHARERS; span *= 8) {               \
      int fan = min(8, SHARERS / span);                                      \
      barrier();                                                             \
      partial[thread] = mine;                                                \
      barrier();                                                             \
      int first = thread - leftover(quotient(sharer, span), fan) * span;     \
      mine = partial[first];                                                 \
      [[unroll]] for (int i = 1; i < fan; i++) mine = merge(mine, partial[first + i * span]); \
    }                                                                        \
    return mine;                                                             \
  }

vec2 sums(const vec2 a, const vec2 b) { return a + b; }
vec2 maxima(const vec2 a, const vec2 b) { return vec2(maximum_float(a.x, b.x), maximum_float(a.y, b.y)); }
MERGE_ROW(row_sums, sums)
MERGE_ROW(row_maxima, maxima)

float sum(const vec4 x) { return (x.x + x.y) + (x.z + x.w); }
float maximum(const vec4 x) { return maximum_float(maximum_float(x.x, x.y), maximum_float(x.z, x.w)); }
vec2 widened(const vec2 reach, const vec4 x) { return maxima(reach, vec2(maximum(x), maximum(-x))); }

// A thread's two running sums, and what rounding has added to them (Kahan's summation).
vec2 total = vec2(0), excess = vec2(0);

void add(const vec2 terms) {
  if (ONE_ROUND) {
    total += terms;
    return;
  }
  precise vec2 corrected = terms - excess, next = total + corrected, error = (next - total) - corrected;
  total = next, excess = mix(error, vec2(0), isinf(next));
}

// The whole row's sums. The thread's own start afresh.
vec2 take_sums() {
  vec2 all = row_sums(total);
  total = excess = vec2(0);
  return all;
}

int quantize(Float x, Int zero_point) {
  return nearest_integer(saturated(x, -128 - zero_point, 127 - zero_point)) + zero_point;
}

bvec4 lanes_below(Int first, Int step, Int limit) { return lessThan(first + step * ivec4(0, 1, 2, 3), ivec4(limit)); }

#define EACH_OF(source, count, lane_step, statement)                                 \
  [[dont_unroll]] for (int first = 0; first < count; first += 4 * SHARERS * UNROLL)  \
    EACH(i, UNROLL) {                                                                \
      int column = first + 4 * i * SHARERS + (lane_step == 1 ? 4 * sharer : sharer); \
      vec4 x = source;                                                               \
      bvec4 inside = lanes_below(column, lane_step, count);                          \
      statement;                                                                     \
    }
#define EACH_CHUNK(statement) EACH_OF(ONE_ROUND ? held[i] : load(row, column), size, LANE_STEP, statement)
#define EACH_SUMMARY(statement) EACH_OF(load_summary(row, column), summary_length(), 1, statement)
#define OR_ELSE(values, filler) mix(vec4(filler), values, inside)

void work() {
  int thread = int(gl_LocalInvocationID.x), sharer = leftover(thread, SHARERS);
  int mine = group_index() * (THREADS / SHARERS) + quotient(thread, SHARERS);
  int row = min(mine, row_count() - 1), size = row_length();
  vec4 held[UNROLL];
  if (ONE_ROUND) EACH_OF(load(row, column), 1, LANE_STEP, held[i] = x)

  $if KIND == "softmax":
    // Each thread sums against a score near its own greatest so far, which spares a long row one
    // pass. That score moves in steps of at least 1, since each move rounds the sum.
    float own = LOWEST;
    if (ONE_ROUND) EACH_CHUNK(own = maximum_float(own, maximum(OR_ELSE(x, LOWEST))))
    EACH_CHUNK(float high = maximum(OR_ELSE(x, LOWEST));
               if (!ONE_ROUND && high - own > 1) (total *= decay(own, high), excess *= decay(own, high), own = high);
               add(vec2(sum(OR_ELSE(fading4(x - own), 0)), 0)))
    float top = row_maxima(vec2(own, 0)).x, divisor = row_sums(total * decay(own, top)).x;
    float factor = divisor == 0 ? NAN : 1 / divisor;
    if (mine != row) return;
    if (ONE_ROUND) factor *= decay(own, top), top = own;
    EACH_CHUNK(store(row, column, fading4(x - top) * factor))
  $elif KIND == "log_softmax":
    float top = -INFINITY;
    EACH_CHUNK(top = maximum_float(top, maximum(OR_ELSE(x, -INFINITY))))
    top = row_maxima(vec2(top, 0)).x;
    // Maxima are counted apart, so that their 1 does not swallow a tiny rest.
    EACH_CHUNK(vec4 d = OR_ELSE(x - top, -INFINITY); bvec4 tops = equal(d, vec4(0));
               add(vec2(sum(mix(fading4(d), vec4(0), tops)), sum(vec4(tops)))))
    vec2 weights = take_sums();
    precise float rest = weights.x + (weights.y - 1);
    float logarithm = rest < 1 ? log_ratio(rest / (rest + 2)) : log_float(rest + 1);
    if (mine != row) return;
    EACH_CHUNK(precise vec4 y = (x - top) - logarithm; store(row, column, y))
  $elif "norm" in KIND:
    // Powers of two keep the squares in range. Tiny ones matter only beside a tinier epsilon.
    float scale = 1;
    if (epsilon() < two_to(-100)) {
      float size_seen = 0;
      EACH_CHUNK(size_seen = maximum_float(size_seen, maximum(abs(x))))
      if (row_maxima(vec2(size_seen, 0)).x < two_to(-30)) scale = two_to(90);
    }
    $if KIND == "layer_norm":
      EACH_CHUNK(precise vec4 small = x * (scale * two_to(-32)); add(vec2(sum(small), sum(abs(small)))))
      vec2 first_sums = take_sums();
      float shrink = two_to(-clamp(exponent(first_sums.y) - 127, 0, 126));
      precise float rough = first_sums.x * shrink / size * two_to(32);
      scale *= shrink;
      // The second mean takes up the rounding error of the first, exactly so if the row is constant.
      EACH_CHUNK(precise vec4 d = OR_ELSE(x * scale - rough, 0); add(vec2(sum(d), sum(d * d))))
      vec2 moments = take_sums();
      float drift = divide_by_count(moments.x, size), square = maximum_float(moments.y / size - drift * drift, 0);
    $else:
      EACH_CHUNK(precise vec4 a = x * scale; precise vec4 b = a * two_to(-90); add(vec2(sum(a * a), sum(b * b))))
      vec2 squares = take_sums();
      bool overflowed = !finite(squares.x);
      float rough = 0, drift = 0, square = (overflowed ? squares.y : squares.x) / size;
      if (overflowed) scale *= two_to(-90);
    precise float least = epsilon() == 0 ? 0 : max(epsilon() * scale * scale, two_to(-126));
    float factor = rough_rsqrt(square + least);
    if (mine != row) return;
    EACH_CHUNK(precise vec4 y = ((x * scale - rough) - drift) * factor; store(row, column, y))
  $elif KIND == "range":
    EACH_CHUNK(total = widened(total, x))
    total = row_maxima(total);
    if (mine == row && sharer == 0) store_parameters(row, total.x, -total.y);
  $else:
    if (SHARERS == THREADS) {
      clear_extremes();
      EACH_SUMMARY(EACH(j, 4) note(true, x[j]))
      total = abs(merged_extremes());
    } else {
      EACH_SUMMARY(total = widened(total, x))
      total = row_maxima(total);
    }
    float scale = divide_float(add_float(total.x, total.y), 255);
    if (scale < 1.17549435e-38) scale = 1;
    int zero_point = quantize(divide_float(total.y, scale), -128);
    if (mine != row) return;
    if (sharer == 0) store_parameters(row, scale, zero_point);
    EACH_CHUNK(EACH(j, 4) x[j] = quantize(divide_float(x[j], scale), zero_point);
               store(row, column, x))
}
