// Runs programs on a Vulkan device. A program's context is an xv_workspace.
#pragma once

#include "../runtime/program.h"
#include "records.h"

extern const Device xv_executor;

const char *xv_check_code(const Program *program);

static inline const int64_t *xv_arguments(const Dispatch *dispatch) {
  return (const int64_t *)(dispatch + 1);
}

static inline const Dispatch *xv_first_dispatch(const Contents *contents) {
  return (const Dispatch *)(contents + 1);
}

static inline const Dispatch *xv_next_dispatch(const Dispatch *dispatch) {
  return (const Dispatch *)(xv_arguments(dispatch) + dispatch->arguments);
}
