// Host memory for runs, which the programs of one session share. Its owner serializes the calls.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "platform.h"

typedef struct Block {
  struct Block *next;
  char *mapping, *start;
  size_t size;
  // How many runs in a row have had no need of it.
  int idle_runs;
} Block;

typedef struct Workspace {
  Block *spare;
} Workspace;

// Memory is given back once this many runs in a row needed under a quarter of it.
enum { XG_IDLE_RUNS = 16, XG_WORTH_RETURNING = 16 << 20 };

// Returns NULL if there is no memory.
XG_SHARED Block *xg_take_block(Workspace *workspace, size_t size, bool wants_huge_pages);
// `used` is the size that was asked for.
XG_SHARED void xg_return_block(Workspace *workspace, Block *block, size_t used);
XG_SHARED void xg_free_blocks(Workspace *workspace);
