// What an x86 processor and its system support. `__builtin_cpu_supports` needs a library that Clang
// does not link on every system.
#pragma once

#include <cpuid.h>
#include <stdbool.h>

typedef struct {
  unsigned a, b, c, d;
} Leaf;

static inline Leaf cpuid(unsigned number, unsigned part) {
  Leaf leaf = {0};
  __get_cpuid_count(number, part, &leaf.a, &leaf.b, &leaf.c, &leaf.d);
  return leaf;
}

static inline bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// The groups of registers that the system saves when it switches threads.
enum { YMM_STATE = 0x6, ZMM_STATE = 0xe0, TILE_STATE = 0x60000 };

static inline bool saves(unsigned state) {
  unsigned low, high;
  __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return has_all(low, state);
}

// With FMA and F16C.
static inline bool has_avx2(void) {
  return has_all(cpuid(1, 0).c, bit_OSXSAVE | bit_FMA | bit_F16C) && cpuid(7, 0).b & bit_AVX2 &&
         saves(YMM_STATE);
}
