// Runs programs on a Vulkan device. A program's context is an xv_workspace.
#pragma once

#include "../runtime/program.h"
#include "records.h"

extern const Device xv_executor;

const char *xv_check_code(const Program *program);

static inline const int64_t *xv_arguments(const Dispatch *dispatch) {
  return (const int64_t *)(dispatch + 1);
}

static inline const Rounding *xv_roundings(const Contents *contents) {
  return (const Rounding *)(contents + 1);
}

static inline const Dispatch *xv_first_dispatch(const Contents *contents) {
  return (const Dispatch *)(xv_roundings(contents) + contents->roundings);
}

static inline const Dispatch *xv_next_dispatch(const Dispatch *dispatch) {
  return (const Dispatch *)(xv_arguments(dispatch) + dispatch->arguments);
}

// Those of the custom ops that have status words.
static inline const char *xv_names(const Program *program) {
  const int64_t words = ((const Contents *)program->code)->status_words;
  return program->code + program->header->fixed_code - (words ? words - 1 : 0) * NAME_BYTES;
}
