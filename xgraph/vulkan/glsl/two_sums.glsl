// A workgroup sums vectors, multiplies the result by a matrix, and hands that to each of some rows.
// Both results are counted in fours, and the threads share out the terms of each four.
#version 450
#include "library.h"

layout(constant_id = 0) const int THREADS = 1;
layout(constant_id = 1) const int FIRST_FOURS = 1;
layout(constant_id = 2) const int FIRST_SHARERS = 1;
layout(constant_id = 3) const int SECOND_FOURS = 1;
layout(constant_id = 4) const int SECOND_SHARERS = 1;
layout(constant_id = 5) const int SECOND_TERMS = 1;
// How many of its vectors, and of its rows, a thread takes at a time.
layout(constant_id = 6) const int VECTORS_EACH = 1;
layout(constant_id = 7) const int ROWS_EACH = 1;
layout(local_size_x_id = 0) in;

const int HELD = (SECOND_TERMS + SECOND_SHARERS - 1) / SECOND_SHARERS, DOWN = THREADS / SECOND_FOURS;

// Hooks. Loads give zeros out of range, and `apply` must check its row.
int group_count() { return 0; }
int vector_count() { return 0; }
int row_count() { return 0; }
vec4 load_vector(Int group, Int term, Int four) { return vec4(0); }
vec4 load_weights(Int group, Int term, Int four) { return vec4(0); }
vec4 first_bias(Int group, Int four) { return vec4(0); }
vec4 second_bias(Int group, Int four) { return vec4(0); }
vec4 first_result(const vec4 sums) { return sums; }
vec4 second_result(const vec4 sums) { return sums; }
void apply(Int group, Int row, Int four, const vec4 result) {}

shared vec4 partial[THREADS], results[FIRST_FOURS > SECOND_FOURS ? FIRST_FOURS : SECOND_FOURS];

#define MERGE(fours, sharers, bias, finish)                     \
  partial[thread] = sum;                                        \
  barrier();                                                    \
  if (thread < fours) {                                         \
    EACH(i, sharers - 1) sum += partial[thread + (i + 1) * fours]; \
    results[thread] = finish(sum + bias);                       \
  }                                                             \
  barrier();

void main() {
  int group = group_index(), thread = int(gl_LocalInvocationID.x);
  if (group >= group_count()) return;
  int four = leftover(thread, SECOND_FOURS), down = quotient(thread, SECOND_FOURS);
  // The time goes to waiting for memory, so these loads start before they are needed.
  vec4 weights[HELD], sum = vec4(0);
  EACH(i, HELD) weights[i] = load_weights(group, down + i * SECOND_SHARERS, four);
  vec4 early = first_bias(group, thread), late = second_bias(group, four);

  int sharer = quotient(thread, FIRST_FOURS), count = sharer < FIRST_SHARERS ? vector_count() : 0;
  [[dont_unroll]] for (int term = sharer; term < count; term += VECTORS_EACH * FIRST_SHARERS)
    EACH(i, VECTORS_EACH) sum += load_vector(group, term + i * FIRST_SHARERS, leftover(thread, FIRST_FOURS));
  MERGE(FIRST_FOURS, FIRST_SHARERS, early, first_result)

  sum = vec4(0);
  EACH(i, HELD) {
    int term = down + i * SECOND_SHARERS;
    if (term < SECOND_TERMS) sum = fma(vec4(results[term >> 2][term & 3]), weights[i], sum);
  }
  MERGE(SECOND_FOURS, SECOND_SHARERS, late, second_result)

  vec4 result = results[four];
  [[dont_unroll]] for (int row = down, end = down < DOWN ? row_count() : 0; row < end; row += ROWS_EACH * DOWN)
    EACH(i, ROWS_EACH) apply(group, row + i * DOWN, four, result);
}
