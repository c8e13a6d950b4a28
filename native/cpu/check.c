// Proves, before code runs, that its records are whole and its operands lie in their buffers.
#include <string.h>

#include "../runtime/threads.h"
#include "executor.h"

// Far above any tensor's, and low enough that tiling cannot overflow.
#define LARGEST_COUNT ((int64_t)1 << 46)

static const char *check_target(const Program *program) {
  const Target *target = target_of(program->code);
  int64_t room = program->header->fixed_code - (int64_t)sizeof *target;
  REQUIRE(room >= 0 && xg_within(target->stages, room / (int64_t)sizeof(Stage) + 1),
          "the stages are cut short");
  room -= target->stages * (int64_t)sizeof(Stage);
  REQUIRE(xg_within(target->schedule, room / 8 + 1), "the schedule is cut short");
  int isas;
  xg_isas(&isas);
  REQUIRE(xg_within(target->isa, isas), "the instruction set is unknown");
  REQUIRE(xg_within(target->threads - 1, MAX_THREADS), "the thread count is out of range");
  const int64_t limit = 1 << 30;
  REQUIRE(xg_within(target->l2_size - 1, limit) && xg_within(target->tile_pixels, limit) &&
              xg_within(target->tiles_per_thread - 1, 1 << 10) &&
              xg_within(target->sibling_bytes - 1, limit) && target->cycles_per_thread >= 1 &&
              target->cycles_per_tile >= 1,
          "a cost is out of range");
  return NULL;
}

// A stage is checked once for all its turns, so their buffers must be alike.
const char *xg_check_schedule(const Program *program) {
  PROPAGATE(check_target(program));
  const Target *target = target_of(program->code);
  const Stage *stages = stages_of(program->code);
  const int64_t *schedule = schedule_of(program->code);
  for (const Stage *stage = stages; stage < stages + target->stages; stage++)
    REQUIRE(xg_within(stage->first_turn, target->schedule) &&
                xg_within(stage->slots, target->schedule - stage->first_turn),
            "a stage has no turn");
  for (int64_t position = 0; position < target->schedule;) {
    REQUIRE(xg_within(schedule[position], target->stages), "a turn names no stage");
    const Stage *stage = &stages[schedule[position++]];
    REQUIRE(stage->slots <= target->schedule - position, "the schedule is cut short");
    for (int64_t slot = 0; slot < stage->slots; slot++) {
      const int64_t own = schedule[position++], first = schedule[stage->first_turn + 1 + slot];
      REQUIRE(xg_within(own, program->header->buffers) &&
                  xg_within(first, program->header->buffers),
              "a turn names no buffer");
      const Buffer *a = &program->buffers[own], *b = &program->buffers[first];
      REQUIRE(a->size == b->size && xg_is_writable(program, a) == xg_is_writable(program, b),
              "the turns of a stage differ in their buffers");
    }
  }
  return NULL;
}

static bool has_sane_extents(const Task *task) {
  double count = 1;
  const int64_t *extents = &FIELD_AT(task, Task, rows, 0);
  for (int axis = 0; axis < 3 + ITEM_RANK; axis++) {
    if (extents[axis] < 0) return false;
    count *= (double)(extents[axis] | !extents[axis]);
  }
  const int64_t small = 1 << 20;
  return count < (double)LARGEST_COUNT && task->cycles >= 0 &&
         xg_within(task->weight_bytes, LARGEST_COUNT) && task->most_rows > 0 &&
         xg_within(task->channel_unit, LARGEST_COUNT) &&
         (!task->source ||
          (xg_within(task->row_stride - 1, LARGEST_COUNT) && task->window_rows > 0 &&
           task->top >= 0 && xg_within(task->left, LARGEST_COUNT) &&
           xg_within(task->alignment - 1, small)));
}

const char *xg_check_links(const Instance *instance, const Stage *stage) {
  const Header *header = instance->program->header;
  const Task *reader = NULL, *before = NULL;
  int64_t offset = stage->task;
  for (int depth = 0; depth < MAX_CHAIN; depth++) {
    const int64_t room = header->code - offset - (int64_t)sizeof(Task);
    REQUIRE(offset >= header->fixed_code && offset % 8 == 0 && room >= 0,
            "a task is outside the code");
    const Task *task = (const Task *)(instance->code + offset);
    const Operand *operands = task_operands(task);
    REQUIRE(
        xg_within(task->operands - 1, MAX_OPERANDS) &&
            xg_within(task->parameter_bytes, room - task->operands * (int64_t)sizeof(Operand) + 1),
        "a task is cut short");
    REQUIRE(xg_within(task->kernel, KERNEL_COUNT), "a kernel is unknown");
    REQUIRE(has_sane_extents(task) && (!task->window_rows || task->operands > 1),
            "a task's extents are out of range");
    for (int64_t i = 0; i < task->operands; i++) {
      const bool is_window = i ? i == 1 && task->source : reader != NULL;
      REQUIRE(xg_within(operands[i].storage, STORAGE_window + 1) &&
                  (operands[i].storage == STORAGE_window) == is_window,
              "a window is misplaced");
      REQUIRE(xg_within(operands[i].size, 9), "an element is too large");
    }
    REQUIRE(!before || (!task->source && task->rows == before->rows &&
                        !memcmp(&task->items0, &before->items0, ITEM_RANK * sizeof task->items0)),
            "siblings differ in shape");
    REQUIRE(!task->sibling || !(reader || task->source), "a chain has a sibling");
    if (!task->sibling && !task->source) return NULL;
    *(task->sibling ? &before : &reader) = task;
    offset = task->sibling ? task->sibling : task->source;
  }
  return "a chain is too long";
}

typedef struct Extent {
  int64_t low, high;
  bool is_empty, overflows;
} Extent;

static void stretch(Extent *extent, int64_t size, int64_t stride) {
  if (size == 1) return;
  int64_t reach, *end = stride < 0 ? &extent->low : &extent->high;
  extent->is_empty |= size <= 0;
  extent->overflows |= size > 0 && (__builtin_mul_overflow(size - 1, stride, &reach) ||
                                    __builtin_add_overflow(*end, reach, end));
}

static const char *check_operand(const Instance *instance, const Stage *stage, const Task *task,
                                 int64_t position) {
  const Operand *operand = task_operands(task) + position;
  if (operand->storage != STORAGE_buffer) return NULL;
  REQUIRE(xg_within(operand->slot, stage->slots), "an operand names no buffer");
  const Program *program = instance->program;
  const Buffer *buffer =
      &program->buffers[schedule_of(program->code)[stage->first_turn + 1 + operand->slot]];
  REQUIRE(position || xg_is_writable(program, buffer), "an output is in a read-only buffer");
  Extent extent = {operand->offset, operand->offset, false, false};
  for (int axis = 0; axis < ITEM_RANK; axis++)
    stretch(&extent, FIELD_AT(task, Task, items0, axis), FIELD_AT(operand, Operand, item0, axis));
  stretch(&extent, operand->rows, operand->row);
  stretch(&extent, operand->width, operand->pixel);
  stretch(&extent, operand->channels, operand->channel);
  if (task->kernel == KERNEL_gather && position == 1) {
    const Gather *gather = task_parameters(task);
    stretch(&extent, gather->limit, gather->stride);
  }
  if (task->kernel == KERNEL_scatter) {
    const Scatter *scatter = task_parameters(task);
    const Indexed *axes = (const Indexed *)(scatter + 1);
    if (position == 1) stretch(&extent, scatter->count, scatter->stride);
    for (int64_t i = 0; !position && i < task->operands - 2; i++)
      stretch(&extent, axes[i].limit, axes[i].stride);
  }
  REQUIRE(extent.is_empty || (!extent.overflows && extent.low >= 0 &&
                              extent.high <= instance->registers[buffer->size] - operand->size),
          "an operand leaves its buffer");
  return NULL;
}

const char *xg_check_bounds(const Instance *instance, const Stage *stage) {
  for (int64_t offset = stage->tiles ? stage->task : 0; offset;) {
    const Task *task = (const Task *)(instance->code + offset);
    REQUIRE(task->rows && task->width && task->channels, "a part of a stage is empty");
    for (int64_t position = 0; position < task->operands; position++)
      PROPAGATE(check_operand(instance, stage, task, position));
    offset = task->source ? task->source : task->sibling;
  }
  return NULL;
}
