// Running sums, products or extremes over a tile of THREADS * RUN slots, which start afresh every `row_length` slots.
// The tile passes through shared memory, so that neighbouring threads load and store neighbours.
#version 450
#include "library.h"

layout(constant_id = 0) const int THREADS = 1;
// The slots that one thread sums. An odd number spreads the threads over the banks.
layout(constant_id = 1) const int RUN = 1;
layout(local_size_x_id = 0) in;

#define Number ${NUMBER}

// Hooks. `carried` is the sum of what precedes the tile in its row.
Number identity() { return Number(0); }
Number combine(const Number x, const Number y) { return x; }
int group_count() { return 0; }
int row_length() { return 0; }
Number carried(Int group) { return Number(0); }
Number load(Int group, Int slot) { return Number(0); }
void store(Int group, Int slot, const Number sum) {}

shared Number slots[THREADS * RUN], totals[THREADS];

void main() {
  int group = group_index(), thread = int(gl_LocalInvocationID.x), size = row_length();
  if (group >= group_count()) return;
  Number start = carried(group), sums[RUN];
  EACH(i, RUN) sums[i] = load(group, i * THREADS + thread);
  EACH(i, RUN) slots[i * THREADS + thread] = sums[i];
  barrier();

  int first_column = leftover(thread * RUN, size), column = first_column;
  Number total = identity();
  EACH(i, RUN) {
    total = sums[i] = combine(column == 0 ? start : total, slots[thread * RUN + i]);
    if (i + 1 < RUN) column = column + 1 == size ? 0 : column + 1;
  }

  // Adds up the threads that share this thread's last row, twice as many in each step.
  int sharers_before = quotient(column, RUN);
  for (int span = 1; span < THREADS && span * RUN < size; span *= 2) {
    totals[thread] = total;
    barrier();
    if (span <= sharers_before) total = combine(totals[thread - span], total);
    barrier();
  }
  totals[thread] = total;
  barrier();

  Number before = totals[max(thread - 1, 0)];
  EACH(i, RUN) slots[thread * RUN + i] = first_column > 0 && first_column + i < size ? combine(before, sums[i]) : sums[i];
  barrier();
  EACH(i, RUN) store(group, i * THREADS + thread, slots[i * THREADS + thread]);
}
