// For each item, folds a run of terms into four lanes. SHARERS threads share one item.
#version 450
#include "library.h"

layout(constant_id = 0) const int THREADS = 1;
layout(constant_id = 1) const int SHARERS = 1;
layout(constant_id = 2) const int UNROLL = 1;
// Whether neighbouring threads take neighbouring terms, and not neighbouring items.
layout(constant_id = 3) const bool ALONG_TERMS = false;
// Whether the term count is a multiple of SHARERS * UNROLL.
layout(constant_id = 4) const bool WHOLE_ROUNDS = false;
// If not 0, the terms are folded in blocks of this many rounds, so that a long sum keeps its digits.
layout(constant_id = 5) const int BLOCK_ROUNDS = 0;
layout(local_size_x_id = 0) in;

const int ITEMS = THREADS / SHARERS;
#define Lanes ${LANES}

// For the split product of gemm_registers.glsl. From the greatest `weight_measures` of a column come
// the bits of its scale, a power of two. The last bit is set if a weight is so small that it loses
// bits. The scale is negative if the column needs float32 itself, as whole numbers do to stay exact.
vec4 weight_measures(Float x) { return vec4(abs(x), abs(x - roundEven(x)), x == 0 ? -INFINITY : -abs(x), 0); }
int column_scale(const vec4 greatest) {
  if (greatest.x == 0) return 0;
  if (!finite(greatest.x) || greatest.y == 0) return floatBitsToInt(-1.0);
  float scale = two_to(max(exponent(greatest.x), 14) - 127);
  return floatBitsToInt(scale) | int(-greatest.z < scale * two_to(-26));
}

// Hooks.
int item_count() { return 0; }
int term_count() { return 0; }
Lanes initial() { return Lanes(0); }
Lanes accumulate(const Lanes total, Int item, Int term) { return total; }
Lanes combine(const Lanes x, const Lanes y) { return x; }
void finish(Int item, const Lanes total) {}

shared Lanes totals[SHARERS > 1 ? THREADS : 1];

void main() {
  int thread = int(gl_LocalInvocationID.x);
  int sharer = SHARERS == 1 ? 0 : ALONG_TERMS ? leftover(thread, SHARERS) : quotient(thread, ITEMS);
  int mine = group_index() * ITEMS + (ALONG_TERMS ? quotient(thread, SHARERS) : leftover(thread, ITEMS));
  if (SHARERS == 1 && mine >= item_count()) return;

  // Spare threads repeat the last item or term, so that no branch stands between two loads.
  int item = min(mine, item_count() - 1), count = term_count();
  Lanes total = initial(), earlier = initial();
  int rounds = 0;
  [[dont_unroll]] for (int first = 0; first < count; first += SHARERS * UNROLL) {
    [[unroll]] for (int i = 0; i < UNROLL; i++) {
      int term = first + i * SHARERS + sharer;
      Lanes next = accumulate(total, item, WHOLE_ROUNDS ? term : min(term, count - 1));
      total = WHOLE_ROUNDS || term < count ? next : total;
    }
    if (BLOCK_ROUNDS > 0 && ++rounds == BLOCK_ROUNDS) earlier = combine(earlier, total), total = initial(), rounds = 0;
  }
  if (BLOCK_ROUNDS > 0) total = combine(earlier, total);

  if (SHARERS > 1) {
    [[unroll]] for (int left = SHARERS; left > 1; left /= min(left, 4)) {
      int fan = min(left, 4), kept = left / fan;
      if (sharer >= kept && sharer < left) totals[thread] = total;
      barrier();
      if (sharer < kept)
        [[unroll]] for (int i = 1; i < fan; i++)
          total = combine(total, totals[thread + i * kept * (ALONG_TERMS ? 1 : ITEMS)]);
    }
  }
  if (sharer == 0 && mine == item) finish(item, total);
}
