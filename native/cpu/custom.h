// Calls users' own kernels. docs/custom-ops.md describes their side.
#pragma once

#include "../runtime/program.h"
#include "isa.h"

enum {
  // It is the same for every instruction set, so it follows those of `KERNELS`.
  KERNEL_custom = KERNEL_COUNT,
  // The size of a constant whose address is that of a kernel. No array from a file has this size.
  FUNCTION_SIZE = -1,
};

// The task's rows are the kernel's items, and its operands are `outputs` and then the inputs.
// `function` counts back from the program's last constant. After this record come that many
// `integers` and `floats`, and then the op's name, which ends with a zero.
#define CUSTOM_FIELDS(I, F) I(function) I(outputs) I(integers) I(floats)
#define CUSTOM_RECORDS(X) X(Custom, CUSTOM_FIELDS)
CUSTOM_RECORDS(DECLARE_RECORD)

// The first custom kernel that failed in a run.
typedef struct Failure {
  _Atomic int32_t status;
  const char *name;
} Failure;

const char *xg_check_custom(const Program *program, const Task *task, unsigned *written);
void xg_call_custom(const Program *program, const Call *call, Failure *failure);
