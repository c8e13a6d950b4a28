#include "slots.h"

#include <stdlib.h>

#include "platform.h"
#include "workspace.h"

// Enough for any device's buffers.
enum { ALIGNMENT = 256 };

typedef struct Memory {
  struct Memory *next;
  char *data;
  int64_t capacity;
  void *handle;
  void (*release)(void *);
  int references, idle_runs;
} Memory;

// Four capacities for each doubling, so that sizes which are close reuse one another's memory.
static int64_t capacity_for(int64_t size) {
  int64_t unit = ALIGNMENT;
  while (unit * 8 < size) unit *= 2;
  return size ? divide_up(size, unit) * unit : unit;
}

static const char *allocate(Memory *memory, const Program *program) {
  if ((memory->release = program->device->release))
    return program->device->allocate(program, memory->capacity, &memory->data, &memory->handle);
  memory->release = xg_free_aligned;
  memory->handle = memory->data = xg_allocate_aligned(ALIGNMENT, (size_t)memory->capacity);
  return memory->data ? NULL : "out of memory: a value is too large to hold";
}

const char *xg_fill_slot(Slots *slots, int64_t slot, const Program *program, int64_t size) {
  REQUIRE(size < (int64_t)1 << 48, "out of memory: a value is too large to hold");
  const int64_t capacity = capacity_for(size);
  Memory **link = &slots->spare, *memory;
  while ((memory = *link) && memory->capacity != capacity) link = &memory->next;
  if (memory) {
    *link = memory->next;
  } else {
    REQUIRE(memory = malloc(sizeof *memory), "out of memory");
    memory->capacity = capacity;
    const char *problem = allocate(memory, program);
    if (problem) return free(memory), problem;
  }
  memory->references = 1, memory->idle_runs = 0;
  slots->items[slot] = (Slot){memory->data, size, program->device->release, true, memory};
  return NULL;
}

void xg_empty_slot(Slots *slots, int64_t slot) {
  Memory *memory = slots->items[slot].memory;
  if (memory && !--memory->references) memory->next = slots->spare, slots->spare = memory;
  slots->items[slot] = (Slot){0};
}

void xg_share_slot(Slots *slots, int64_t to, int64_t from) {
  const Slot shared = slots->items[from];
  if (shared.memory) shared.memory->references++;
  xg_empty_slot(slots, to);
  slots->items[to] = shared;
}

bool xg_is_sole_slot(const Slots *slots, int64_t slot) {
  const Memory *memory = slots->items[slot].memory;
  return memory && memory->references == 1;
}

static void free_idle(Slots *slots, int patience) {
  for (Memory **link = &slots->spare, *memory; (memory = *link);) {
    if (memory->idle_runs++ < patience) {
      link = &memory->next;
    } else {
      *link = memory->next;
      memory->release(memory->handle);
      free(memory);
    }
  }
}

void xg_end_run(Slots *slots) {
  for (int64_t i = 0; i < slots->count; i++)
    if (slots->items[i].is_set) xg_empty_slot(slots, i);
  free_idle(slots, XG_IDLE_RUNS);
}

bool xg_make_slots(Slots *slots, int64_t count) {
  *slots = (Slots){calloc((size_t)count + 1, sizeof(Slot)), count, NULL};
  return slots->items;
}

void xg_free_slots(Slots *slots) {
  free_idle(slots, 0);
  free(slots->items);
}
