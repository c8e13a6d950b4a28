// Copies a dense run, without a call where it is short.
#pragma once

#include "vector.h"

INLINE void copy_bytes(char *to, const char *from, int64_t bytes) {
#ifdef USE_AVX512
  if (bytes < VECTOR_BYTES && bytes % 4 == 0)
    return store_part(to, load_part(from, bytes / 4), bytes / 4);
#else
  if (bytes < VECTOR_BYTES) return copy_few(to, from, bytes);
#endif
  if (bytes < VECTOR_BYTES || bytes >= 8192) {
    memcpy(to, from, (size_t)bytes);
  } else {
    // The first and last vectors overlap the others, whose stores do not straddle cache lines.
    store(to, load(from));
    for (int64_t i = VECTOR_BYTES - (int64_t)((uintptr_t)to % VECTOR_BYTES);
         i < bytes - VECTOR_BYTES; i += VECTOR_BYTES) {
      store(to + i, load(from + i));
      __asm__ volatile(""); // Keeps the compiler from turning the loop back into a call.
    }
    store(to + bytes - VECTOR_BYTES, load(from + bytes - VECTOR_BYTES));
  }
}
