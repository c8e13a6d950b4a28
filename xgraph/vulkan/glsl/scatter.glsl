// A thread applies, in order, all the updates to a few neighbouring elements. It holds them as the
// words that are stored, so they round after each update.
#version 450
#include "library.h"

layout(constant_id = 0) const int THREADS = 1;
layout(local_size_x_id = 0) in;

// Hooks. Of the items that update the same elements, only one has any turns: the first, or for a
// scatter that sets them, the last.
int item_count() { return 0; }
bool has_turn(Int item, Int turn) { return false; }
ivec4 load(Int item) { return ivec4(0); }
ivec4 updated(Int item, Int turn, const ivec4 words) { return words; }
void store(Int item, const ivec4 words) {}

void main() {
  int item = group_index() * THREADS + int(gl_LocalInvocationID.x);
  if (!below(item, item_count()) || !has_turn(item, 0)) return;
  ivec4 words = load(item);
  for (int turn = 0; has_turn(item, turn); turn++) words = updated(item, turn, words);
  store(item, words);
}
