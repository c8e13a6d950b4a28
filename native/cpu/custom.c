#include "custom.h"

typedef int32_t Function(void *const *tensors, const int64_t *integers, const double *floats,
                         int64_t first, int64_t end);

static const Region *function_of(const Program *program, const Custom *custom) {
  return &program->constants[program->header->constants - 1 - custom->function];
}

const char *xg_check_custom(const Program *program, const Task *task, unsigned *written) {
  const Custom *custom = task_parameters(task);
  const int64_t words = (task->parameter_bytes - (int64_t)sizeof *custom) / 8;
  REQUIRE(words > 0 && xg_within(custom->integers, words) &&
              xg_within(custom->floats, words - custom->integers) &&
              !((const char *)custom)[task->parameter_bytes - 1] &&
              xg_is_count(custom->outputs, task->operands),
          "a custom task's records are wrong");
  REQUIRE(xg_within(custom->function, program->header->constants) &&
              function_of(program, custom)->size == FUNCTION_SIZE,
          "a custom task names no function");
  for (int64_t i = 0; i < task->operands; i++)
    REQUIRE(task_operands(task)[i].storage == STORAGE_buffer, "an operand's storage is wrong");
  *written = (1u << custom->outputs) - 1;
  return NULL;
}

void xg_call_custom(const Program *program, const Call *call, Failure *failure) {
  // After a failure the operands mean nothing, and a user's kernel need not be ready for that.
  if (failure->status || call->bad_index->is_found) return;
  const Custom *custom = call->parameters;
  const int64_t *integers = (const int64_t *)(custom + 1), count = call->task->operands;
  const double *floats = (const double *)(integers + custom->integers);
  void *tensors[MAX_OPERANDS];
  for (int64_t i = 0; i < count; i++)
    tensors[i < custom->outputs ? i + count - custom->outputs : i - custom->outputs] =
        call->data[i];
  Function *function = (Function *)(uintptr_t)function_of(program, custom)->data;
  int32_t none = 0, status = function(tensors, integers, floats, call->y0, call->y1);
  if (status && atomic_compare_exchange_strong(&failure->status, &none, status))
    failure->name = (const char *)(floats + custom->floats);
}
