// Proves, before code runs, that its records are whole and its operands lie in their buffers.
#include "check.h"

#include <stdlib.h>
#include <string.h>

#include "../runtime/threads.h"

static const char *check_target(const Program *program) {
  const Target *target = target_of(program->code);
  int64_t room = program->header->fixed_code - (int64_t)sizeof *target;
  REQUIRE(room >= 0 && xg_within(target->stages, room / (int64_t)sizeof(Stage) + 1),
          "the stages are cut short");
  room -= target->stages * (int64_t)sizeof(Stage);
  REQUIRE(xg_within(target->schedule, room / 8 + 1), "the schedule is cut short");
#define LACKS_ISA(name) "it needs the instruction set " #name ", which this processor lacks",
  static const char *const lacks[] = {ISAS(LACKS_ISA)};
  REQUIRE(xg_within(target->isa, ISA_COUNT), "the instruction set is unknown");
  REQUIRE(xg_isa(target->isa), lacks[target->isa]);
  REQUIRE(xg_is_count(target->threads, MAX_THREADS), "the thread count is out of range");
  const int64_t limit = 1 << 30;
  REQUIRE(xg_is_count(target->l2_size, limit) && xg_within(target->tile_pixels, limit) &&
              xg_is_count(target->tiles_per_thread, 1 << 10) &&
              xg_is_count(target->sibling_bytes, limit) && target->cycles_per_thread >= 1 &&
              target->cycles_per_tile >= 1,
          "a cost is out of range");
  return NULL;
}

// A stage is checked once for all its turns, so their buffers must be alike.
static const char *check_turns(const Program *program, int64_t *turns) {
  const Target *target = target_of(program->code);
  const Stage *stages = stages_of(program->code);
  const int64_t *schedule = schedule_of(program->code);
  for (const Stage *stage = stages; stage < stages + target->stages; stage++)
    REQUIRE(xg_within(stage->first_turn, target->schedule) &&
                xg_within(stage->slots, target->schedule - stage->first_turn),
            "a stage has no turn");
  for (int64_t position = 0; position < target->schedule;) {
    REQUIRE(xg_within(schedule[position], target->stages), "a turn names no stage");
    const Stage *stage = &stages[schedule[position]];
    REQUIRE(turns[stage - stages]++ || stage->first_turn == position, "a first turn is misplaced");
    position++;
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
  for (int64_t i = 0; i < target->stages; i++)
    REQUIRE(turns[i] && turns[i] == stages[i].turns, "a stage's turns are miscounted");
  return NULL;
}

const char *xg_check_schedule(const Program *program) {
  PROPAGATE(check_target(program));
  int64_t *turns = calloc((size_t)target_of(program->code)->stages + 1, sizeof *turns);
  const char *problem = turns ? check_turns(program, turns) : "out of memory";
  free(turns);
  return problem;
}

static bool has_sane_extents(const Task *task) {
  double count = 1;
  const int64_t *extents = &FIELD_AT(task, Task, rows, 0);
  for (int axis = 0; axis < 3 + ITEM_RANK; axis++) {
    if (extents[axis] < 0) return false;
    count *= (double)(extents[axis] | !extents[axis]);
  }
  const int64_t small = 1 << 20;
  return count < (double)LARGEST_COUNT && task->cycles >= 0 && task->shared_cycles >= 0 &&
         xg_within(task->weight_bytes, LARGEST_COUNT) && task->most_rows > 0 &&
         xg_within(task->channel_unit, LARGEST_COUNT) &&
         xg_within(task->window_rows, LARGEST_COUNT) &&
         xg_within(task->row_stride, LARGEST_COUNT) &&
         (!task->source ||
          (task->row_stride && task->window_rows &&
           (double)(task->rows - 1) * (double)task->row_stride < (double)LARGEST_COUNT &&
           xg_within(task->top, LARGEST_COUNT) && xg_within(task->left, LARGEST_COUNT) &&
           xg_within(task->padded_width, LARGEST_COUNT) && xg_is_count(task->alignment, small)));
}

static bool is_same_for_all_items(const Operand *operand) {
  int64_t strides = 0;
  for (int axis = 0; axis < ITEM_RANK; axis++) strides |= FIELD_AT(operand, Operand, item0, axis);
  return !strides;
}

static const char *check_storages(const Task *task, bool fills_window) {
  const Operand *operand = task_operands(task);
  for (int64_t i = 0; i < task->operands; i++, operand++) {
    const bool is_window = i ? i == 1 && task->source : fills_window;
    REQUIRE(xg_within(operand->storage, STORAGE_window + 1) &&
                (operand->storage == STORAGE_window) == is_window &&
                (operand->storage == STORAGE_buffer || is_same_for_all_items(operand)),
            "an operand's storage is wrong");
    REQUIRE(xg_within(operand->size, 9) && !(operand->size & (operand->size - 1)) &&
                !operand->size == (operand->storage == STORAGE_absent),
            "an element's size is wrong");
  }
  return NULL;
}

const char *xg_check_links(const Instance *instance, const Stage *stage, int64_t *used) {
  const Task *reader = NULL, *before = NULL;
  const int64_t start = *used;
  int64_t offset = stage->task, end = instance->program->header->code;
  for (int depth = 0; depth < MAX_CHAIN; depth++) {
    REQUIRE(offset >= start && offset % 8 == 0 && offset <= end - (int64_t)sizeof(Task),
            "a task is outside its place in the code");
    const Task *task = (const Task *)(instance->code + offset);
    REQUIRE(xg_is_count(task->operands, MAX_OPERANDS), "a task has too many operands, or none");
    const int64_t parameters =
        offset + (int64_t)sizeof(Task) + task->operands * (int64_t)sizeof(Operand);
    REQUIRE(xg_within(task->parameter_bytes, end - parameters + 1), "a task is cut short");
    if (!depth) *used = parameters + task->parameter_bytes;
    REQUIRE(xg_within(task->kernel, KERNEL_custom + 1), "a kernel is unknown");
    REQUIRE(has_sane_extents(task) && (!task->window_rows || task->operands > 1),
            "a task's extents are out of range");
    PROPAGATE(check_storages(task, reader));
    REQUIRE(!before || (!task->source && task->rows == before->rows &&
                        !memcmp(&task->items0, &before->items0, ITEM_RANK * sizeof task->items0)),
            "siblings differ in shape");
    REQUIRE(!reader || (xg_items(task) == xg_items(reader) &&
                        (!reader->channelwise || task->channels == reader->channels)),
            "a task differs in shape from its source");
    REQUIRE(!task->sibling || !(reader || task->source), "a chain has a sibling");
    if (!task->sibling && !task->source) return NULL;
    *(task->sibling ? &before : &reader) = task;
    end = offset, offset = task->sibling ? task->sibling : task->source;
  }
  return "a chain is too long";
}

typedef struct Extent {
  int64_t low, high;
  bool is_empty, overflows, repeats;
} Extent;

static void stretch(Extent *extent, int64_t size, int64_t stride) {
  if (size == 1) return;
  int64_t reach, *end = stride < 0 ? &extent->low : &extent->high;
  extent->is_empty |= size <= 0;
  extent->repeats |= !stride;
  extent->overflows |= size > 0 && (__builtin_mul_overflow(size - 1, stride, &reach) ||
                                    __builtin_add_overflow(*end, reach, end));
}

// `turn` points into the schedule.
static const Buffer *buffer_of(const Program *program, const int64_t *turn,
                               const Operand *operand) {
  return &program->buffers[turn[1 + operand->slot]];
}

static const char *check_operand(const Instance *instance, const Stage *stage, const Use *use,
                                 int64_t position) {
  const Task *task = use->task;
  const Operand *operand = task_operands(task) + position;
  if (operand->storage != STORAGE_buffer) return NULL;
  REQUIRE(xg_within(operand->slot, stage->slots), "an operand names no buffer");
  const Program *program = instance->program;
  const Buffer *buffer =
      buffer_of(program, schedule_of(program->code) + stage->first_turn, operand);
  REQUIRE(!(use->written >> position & 1) || xg_is_writable(program, buffer),
          "an output is in a read-only buffer");
  Extent extent = {.low = operand->offset, .high = operand->offset};
  for (int axis = 0; axis < ITEM_RANK; axis++)
    stretch(&extent, FIELD_AT(task, Task, items0, axis), FIELD_AT(operand, Operand, item0, axis));
  stretch(&extent, operand->rows, operand->row);
  stretch(&extent, operand->width, operand->pixel);
  stretch(&extent, operand->channels, operand->channel);
  if ((task->kernel == KERNEL_gather || task->kernel == KERNEL_roi_align) && position == 1) {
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
  if (extent.is_empty) return NULL;
  const int64_t size = instance->registers[buffer->size];
  REQUIRE(!extent.overflows && extent.low >= 0 && size > 0 &&
              extent.high <= size - operand->size - use->overhang,
          "an operand leaves its buffer");
  REQUIRE(position || !extent.repeats, "an output repeats an element");
  return NULL;
}

// Whether the pixels that `resample` blends along an axis are among the first `size`.
static bool blends_within(const Instance *instance, const int64_t *turn, const Operand *tables,
                          int64_t count, int64_t size) {
  const char *data[2];
  for (int i = 0; i < 2; i++) {
    const Buffer *buffer = buffer_of(instance->program, turn, &tables[i]);
    if ((buffer->space != SPACE_table && buffer->space != SPACE_constant) ||
        !is_same_for_all_items(&tables[i]))
      return false;
    data[i] = xg_address(instance, buffer, NULL, NULL, instance->tables.data) + tables[i].offset;
  }
  const int32_t last = size <= 0 ? -1 : size > INT32_MAX ? INT32_MAX : (int32_t)size - 1;
  int outside = 0;
  for (int64_t i = 0; i < count; i++) {
    int32_t position;
    float weight;
    memcpy(&position, data[0] + 4 * i, 4);
    memcpy(&weight, data[1] + 4 * i, 4);
    outside |= (position < 0) | (position > last - (1 - weight != 1));
  }
  return !outside;
}

static const char *check_resample_tables(const Instance *instance, const Stage *stage,
                                         const Task *task) {
  const Stage *stages = stages_of(instance->code);
  const Operand *image = task_operands(task) + 1, *tables = task_operands(task) + RESAMPLE_TABLES;
  const int64_t *turn = schedule_of(instance->code) + stage->first_turn;
  for (int64_t left = stage->turns; left; turn += 1 + stages[*turn].slots) {
    if (&stages[*turn] != stage) continue;
    REQUIRE(blends_within(instance, turn, tables, task->rows, image->rows) &&
                blends_within(instance, turn, tables + 2, task->width, image->width),
            "a table leaves its image");
    left--;
  }
  return NULL;
}

const char *xg_check_tiled(const Instance *instance, const Stage *stage, const Isa *isa) {
  Use use = {.isa = isa, .channel_tile = stage->channel_tile};
  for (int64_t offset = stage->tiles ? stage->task : 0; offset;) {
    const Task *task = use.task = (const Task *)(instance->code + offset);
    if (xg_is_empty(task)) {
      // Its reader may see nothing but padding.
      REQUIRE(task_operands(task)->storage == STORAGE_window, "a part of a stage is empty");
      break;
    }
    PROPAGATE(task->kernel == KERNEL_custom ? xg_check_custom(instance->program, task, &use.written)
                                            : xg_check_parameters(&use));
    for (int64_t position = 0; position < task->operands; position++)
      PROPAGATE(check_operand(instance, stage, &use, position));
    if (task->kernel == KERNEL_resample) PROPAGATE(check_resample_tables(instance, stage, task));
    if (!task->source || !task->channelwise) use.channel_tile = LARGEST_COUNT;
    offset = task->source ? task->source : task->sibling;
  }
  return NULL;
}
