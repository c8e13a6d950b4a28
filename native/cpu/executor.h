// Checks and runs plans.
#pragma once

#include "isa.h"

typedef struct Region {
  char *data;
  // Bytes [low, high) from `data` may be used.
  int64_t low, high;
} Region;

typedef struct Plan {
  const Isa *isa;
  int threads;
  // Starts with the stages.
  const char *code;
  int64_t code_size, stage_count;
  // The externals are the inputs, then the outputs. Their `data` is unused.
  const Region *constants, *externals;
  int64_t constant_count, input_count, external_count;
  int64_t arena_size, scratch_size;
} Plan;

// NULL if every operand stays within its region, or else what is wrong.
const char *xg_check_plan(const Plan *plan);

size_t xg_workspace_size(const Plan *plan);

// `workspace` is aligned to 64 bytes. `stage_seconds` may be NULL.
// Returns false if an index was out of range.
bool xg_run_plan(const Plan *plan, char *const *externals, char *workspace, double *stage_seconds);

static inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
