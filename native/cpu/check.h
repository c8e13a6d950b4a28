// Proves, before code runs, that it stays in its memory.
#pragma once

#include "executor.h"

// Far above any tensor's, and low enough that tiling cannot overflow.
#define LARGEST_COUNT ((int64_t)1 << 46)

const char *xg_check_schedule(const Program *program);
// This comes before tiling, which follows the links between tasks and writes to their windows.
// The stage's tasks must lie after `*used` bytes of the code, which grows to include them.
const char *xg_check_links(const Instance *instance, const Stage *stage, int64_t *used);
const char *xg_check_tiled(const Instance *instance, const Stage *stage, const Isa *isa);

// A task, and how the executor will call its kernel.
typedef struct Use {
  const Task *task;
  const Isa *isa;
  // Each call's channels start at a multiple of this, and are at most this many.
  int64_t channel_tile;
  // The checks set these: a bit for each operand that the kernel writes, and how far it reaches
  // past the last element of every operand.
  unsigned written;
  int64_t overhang;
} Use;

// Whether the kernel keeps to the extents of its operands. Its parameters are whole if so.
const char *xg_check_parameters(Use *use);
const char *xg_check_formula(Use *use);

// The operands of `resample` after its input.
enum { RESAMPLE_TABLES = 2 };
