// Proves, before a plan runs, that its records are whole and its operands lie in their regions.
#include <string.h>

#include "executor.h"
#include "threads.h"

#define REQUIRE(condition, problem)                                                                \
  if (!(condition)) return problem

typedef struct Extent {
  __int128 low, high;
  bool empty;
} Extent;

static void stretch(Extent *extent, int64_t size, int64_t stride) {
  __int128 reach = (__int128)(size - 1) * stride;
  *(reach < 0 ? &extent->low : &extent->high) += reach;
  extent->empty |= size <= 0;
}

static const char *check_operand(const Plan *plan, const Step *step, int64_t position) {
  const Operand *operand = step_operands(step) + position;
  Extent extent = {operand->offset, (__int128)operand->offset + operand->size, false};
  int64_t sizes[ITEM_RANK], strides[ITEM_RANK];
  memcpy(sizes, (const char *)step + offsetof(Step, items0), sizeof sizes);
  memcpy(strides, (const char *)operand + offsetof(Operand, item0), sizeof strides);
  for (int axis = 0; axis < ITEM_RANK; axis++) stretch(&extent, sizes[axis], strides[axis]);
  stretch(&extent, operand->rows, operand->row);
  stretch(&extent, operand->width, operand->pixel);
  stretch(&extent, operand->channels, operand->channel);
  if (step->kernel == KERNEL_gather && position == 1) {
    const Gather *gather = step_parameters(step);
    stretch(&extent, gather->limit, gather->stride);
  }
  Region region = {NULL, 0, plan->arena_size};
  switch (operand->space) {
  case SPACE_absent: return NULL;
  case SPACE_arena: break;
  case SPACE_window:
    REQUIRE(position == 0 || (position == 1 && step->source), "a window has no source");
    region = (Region){NULL, KERNEL_SCRATCH, plan->scratch_size - WINDOW_SLACK};
    break;
  case SPACE_external:
    REQUIRE(operand->index >= (position ? 0 : plan->input_count) &&
                operand->index < plan->external_count,
            "an operand names no input or output that it may use");
    region = plan->externals[operand->index];
    break;
  case SPACE_constant:
    REQUIRE(position && operand->index >= 0 && operand->index < plan->constant_count,
            "an operand names no constant that it may use");
    region = plan->constants[operand->index];
    break;
  default: return "an operand is in an unknown space";
  }
  REQUIRE(extent.empty || (extent.low >= region.low && extent.high <= region.high),
          "an operand leaves its region");
  return NULL;
}

// `rows` and `channels` bound the boxes that the step is asked for.
static const char *check_chain(const Plan *plan, int64_t offset, int64_t rows, int64_t channels) {
  const Step *reader = NULL, *elder = NULL;
  for (int depth = 0; depth < MAX_CHAIN; depth++) {
    int64_t room = plan->code_size - offset - (int64_t)sizeof(Step);
    REQUIRE(offset > 0 && offset % 8 == 0 && room >= 0, "a step is outside the plan");
    const Step *step = (const Step *)(plan->code + offset);
    REQUIRE(step->operands > 0 && step->operands <= MAX_OPERANDS && step->parameter_bytes >= 0 &&
                step->parameter_bytes <= room - step->operands * (int64_t)sizeof(Operand),
            "a step is cut short");
    REQUIRE(step->kernel >= 0 && step->kernel < KERNEL_COUNT, "a kernel is unknown");
    REQUIRE(step->rows > 0 && step->width > 0 && step->channels > 0, "a step is empty");
    REQUIRE((step_operands(step)->space == SPACE_window) == (reader != NULL),
            "a chain's output is misplaced");
    for (int64_t position = 0; position < step->operands; position++) {
      const char *problem = check_operand(plan, step, position);
      REQUIRE(!problem, problem);
    }
    if (elder)
      REQUIRE(!step->source && step->rows == elder->rows &&
                  !memcmp(&step->items0, &elder->items0, ITEM_RANK * sizeof step->items0),
              "siblings differ in shape");
    if (step->sibling) {
      REQUIRE(!reader && !step->source, "a chain has a sibling");
      offset = step->sibling, elder = step;
      continue;
    }
    if (reader) {
      const Operand *window = step_operands(reader) + 1;
      rows = (rows - 1) * reader->row_step + reader->reach;
      channels = reader->channelwise && channels < step->channels ? channels : step->channels;
      REQUIRE(rows <= window->rows && reader->left + step->width <= window->width &&
                  channels <= window->channels,
              "a window is too small");
    } else {
      rows = divide_up(step->rows, rows);
    }
    if (!step->source) return NULL;
    offset = step->source;
    reader = step;
  }
  return "a chain is too long";
}

const char *xg_check_plan(const Plan *plan) {
  REQUIRE(plan->threads > 0 && plan->threads <= MAX_THREADS, "the thread count is out of range");
  REQUIRE(plan->arena_size >= 0 && plan->scratch_size >= KERNEL_SCRATCH &&
              plan->arena_size % 64 == 0 && plan->scratch_size % 64 == 0 &&
              plan->scratch_size < (int64_t)1 << 52,
          "the workspace's size is wrong");
  REQUIRE(plan->stage_count >= 0 && plan->stage_count <= plan->code_size / (int64_t)sizeof(Stage),
          "the stages are cut short");
  for (int64_t number = 0; number < plan->stage_count; number++) {
    const Stage *stage = (const Stage *)plan->code + number;
    REQUIRE(stage->items > 0 && stage->item_tile > 0 && stage->row_parts > 0 &&
                stage->channel_tile > 0,
            "a tile is empty");
    const char *problem = check_chain(plan, stage->step, stage->row_parts, stage->channel_tile);
    REQUIRE(!problem, problem);
    const Step *step = (const Step *)(plan->code + stage->step);
    REQUIRE(stage->row_parts <= step->rows && stage->items == step->items0 * step->items1 *
                                                                  step->items2 * step->items3 *
                                                                  step->items4 * step->items5,
            "a stage's tiles do not cover its step");
  }
  return NULL;
}
