#include "executor.h"

bool xg_is_direct(const char *code) {
  int64_t turns = 0;
  for (const Stage *stage = stages_of(code); stage < stages_of(code) + target_of(code)->stages;
       stage++) {
    const Task *task = (const Task *)(code + stage->task);
    if (stage->tiles != 1 || stage->items != 1 || task->source || task->sibling ||
        task->kernel == KERNEL_custom)
      return false;
    turns += stage->turns;
  }
  return turns <= MOST_DIRECT_CALLS;
}

static void list_calls(Direct *direct, const Instance *instance, const Run *run) {
  const Setup *setup = instance->state;
  char *scratch = run->workspace + instance->workspace_size - setup->scratch_size;
  direct->workspace = run->workspace, direct->count = direct->port_uses = 0;
  const int64_t *turn = schedule_of(instance->code),
                *end = turn + target_of(instance->code)->schedule;
  while (turn < end) {
    const Stage *stage = &stages_of(instance->code)[*turn++];
    const Task *task = (const Task *)(instance->code + stage->task);
    Call *call = &direct->calls[direct->count++];
    *call = (Call){
        setup->isa,     task,    task_operands(task), task_parameters(task), {0}, 0, task->rows, 0,
        task->channels, scratch, &direct->bad_index};
    for (int64_t i = 0; i < task->operands; i++) {
      const Operand *operand = &call->operands[i];
      if (operand->storage != STORAGE_buffer) continue;
      const Buffer *buffer = &instance->program->buffers[turn[operand->slot]];
      call->data[i] =
          xg_address(instance, buffer, run->ports, run->workspace, instance->tables.data) +
          operand->offset;
      if (buffer->space == SPACE_port)
        direct->uses[direct->port_uses++] =
            (PortUse){&call->data[i], buffer->index, operand->offset};
    }
    turn += stage->slots;
  }
}

void xg_run_direct(Direct *direct, const Instance *instance, const Run *run) {
  if (direct->workspace != run->workspace) list_calls(direct, instance, run);
  atomic_init(&direct->bad_index.is_found, false);
  for (const PortUse *use = direct->uses, *end = use + direct->port_uses; use < end; use++)
    *use->data = run->ports[use->port] + use->offset;
  for (const Call *call = direct->calls, *end = call + direct->count; call < end; call++)
    call->isa->set->kernels[call->task->kernel](call);
}
