// Averages attention's results for each part of the keys, by their weight in the whole softmax.
// A workgroup takes ACROSS fours of channels in one row, and DOWN threads share the parts of each.
#version 450
#include "library.h"

layout(constant_id = 0) const int THREADS = 1;
layout(constant_id = 1) const int ACROSS = 1;
layout(constant_id = 2) const int PARTS = 1;
layout(local_size_x_id = 0) in;

const int DOWN = THREADS / ACROSS, HELD = (PARTS + DOWN - 1) / DOWN;

// Hooks. A softmax is a part's greatest score and total weight. Parts past the last give zeros.
int group_count() { return 0; }
vec2 load_softmax(Int group, Int part) { return vec2(0); }
vec4 load_mean(Int group, Int part, Int across) { return vec4(0); }
void store(Int group, Int across, const vec4 sums, Float total) {}

shared float tops[DOWN], totals[DOWN];
shared vec4 partial[DOWN][ACROSS];

void main() {
  int group = group_index(), thread = int(gl_LocalInvocationID.x);
  if (group >= group_count()) return;
  int across = leftover(thread, ACROSS), down = quotient(thread, ACROSS);
  vec2 softmaxes[HELD];
  vec4 means[HELD], sums = vec4(0);
  float top = -INFINITY, total = 0;
  EACH(i, HELD) softmaxes[i] = load_softmax(group, down + i * DOWN), means[i] = load_mean(group, down + i * DOWN, across);
  EACH(i, HELD) if (down + i * DOWN < PARTS) top = maximum_float(top, softmaxes[i].x);
  if (across == 0) tops[down] = top;
  barrier();
  EACH(d, DOWN) top = maximum_float(top, tops[d]);
  EACH(i, HELD) {
    float weight = part_weight(softmaxes[i].x, softmaxes[i].y, top);
    total += weight, sums = fma(vec4(weight), means[i], sums);
  }
  partial[down][across] = sums;
  if (across == 0) totals[down] = total;
  barrier();
  if (down > 0) return;
  EACH(d, DOWN - 1) sums += partial[d + 1][across], total += totals[d + 1];
  store(group, across, sums, total);
}
