// One thread for each item.
#version 450
#include "library.h"
#include "extremes.h"

layout(constant_id = 0) const int THREADS = 1;
layout(local_size_x_id = 0) in;

// Hooks.
int item_count() { return 0; }
void compute(Int item) {}

void work() {
  int item = group_index() * THREADS + int(gl_LocalInvocationID.x);
  if (below(item, item_count())) compute(item);
}
