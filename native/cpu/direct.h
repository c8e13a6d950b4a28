// A program of a few small kernels, such as a loop's body, spends as long finding their operands as
// in the kernels. So its calls are kept from run to run, and only the ports are filled in again.
#pragma once

#include "../runtime/program.h"
#include "isa.h"

enum { MOST_DIRECT_CALLS = 16 };

typedef struct PortUse {
  char **data;
  int64_t port, offset;
} PortUse;

typedef struct Direct {
  // The workspace that the calls refer to, or NULL if they have not been listed.
  const char *workspace;
  int count, port_uses;
  BadIndex bad_index;
  Call calls[MOST_DIRECT_CALLS];
  PortUse uses[MOST_DIRECT_CALLS * MAX_OPERANDS];
} Direct;

// Whether the tiled code has few turns, and each is one call of a built-in kernel.
bool xg_is_direct(const char *code);
void xg_run_direct(Direct *direct, const Instance *instance, const Run *run);
