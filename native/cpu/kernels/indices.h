// Reads an index that a caller's data chose.
#pragma once

#include "vector.h"

// The index, from 0 on. One that is out of range is noted, and counts as 0.
INLINE int64_t read_index(const Call *call, int64_t limit, const char *position, const bool wide) {
  int64_t index = load_int(position);
  if (wide) memcpy(&index, position, 8);
  if (__builtin_expect((uint64_t)index < (uint64_t)limit, true)) return index;
  if (index < 0 && index >= -limit) return index + limit;
  BadIndex *bad = call->bad_index;
  if (!atomic_exchange(&bad->is_found, true)) bad->index = index, bad->limit = limit;
  return 0;
}
