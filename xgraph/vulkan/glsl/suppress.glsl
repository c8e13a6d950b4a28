// Non-maximum suppression. A workgroup takes one row of scores. In each turn it applies the box that
// it kept last to the others, and finds the best of those. A box that is out scores -infinity.
#version 450
#include "library.h"

layout(constant_id = 0) const int THREADS = 1;
layout(local_size_x_id = 0) in;

// Hooks. A thread loads only the scores that it stored itself, or in turn 0 those that are given.
int row_count() { return 0; }
int box_count() { return 0; }
int first_turn() { return 0; }
int turn_count() { return 0; }
vec4 settings() { return vec4(0); }
vec4 load_box(Int row, Int box) { return vec4(0); }
float given_score(Int row, Int box) { return 0; }
int load_kept(Int row, Int turn) { return 0; }
int64_t scores_of(Int row) { return 0; }
void store_kept(Int row, Int turn, Int box) {}

// The library's loads take memory not to change while a shader runs.
layout(buffer_reference, buffer_reference_align = 4) buffer Scores { float scores[]; };

shared int64_t ranks[THREADS];

float overlap_of(const vec4 a, const vec4 b) {
  precise vec2 sides = max(min(a.zw, b.zw) - max(a.xy, b.xy), 0);
  precise float common_area = sides.x * sides.y;
  precise float all_area = (a.z - a.x) * (a.w - a.y) + (b.z - b.x) * (b.w - b.y) - common_area;
  return common_area > 0 && all_area > 0 ? divide_float(common_area, all_area) : 0;
}

void main() {
  int row = group_index(), thread = int(gl_LocalInvocationID.x), first = first_turn();
  if (row >= row_count() || turn_count() == 0) return;
  Scores left = Scores(uint64_t(scores_of(row)));
  float most_overlap = settings().x, least_score = settings().y, rate = settings().z;
  int kept = first == 0 ? 0 : load_kept(row, first - 1), turn = first, end = first + turn_count();
  const int64_t none = ranked_float(-INFINITY, 1, 0);
  for (; turn < end && kept >= 0; turn++) {
    vec4 own = load_box(row, kept);
    int64_t best = none;
    for (int box = thread; box < box_count(); box += THREADS) {
      float score = turn == 0 ? given_score(row, box) : left.scores[box];
      if (turn > 0 && score > least_score) {
        float overlap = overlap_of(own, load_box(row, box));
        if (rate > 0) score *= exp_float(-rate * overlap * overlap);
        if (box == kept || overlap > most_overlap) score = -INFINITY;
      }
      left.scores[box] = score = score > least_score ? score : -INFINITY;
      best = max(best, ranked_float(score, 1, box));
    }
    ranks[thread] = best;
    barrier();
    for (int span = THREADS / 2; span > 0; span /= 2) {
      if (thread < span) ranks[thread] = max(ranks[thread], ranks[thread + span]);
      barrier();
    }
    kept = ranks[0] == none ? -1 : int(ranked_position(ranks[0]));
    barrier();
    if (thread == 0) store_kept(row, turn, kept);
  }
  for (turn += thread; turn < end; turn += THREADS) store_kept(row, turn, -1);
}
