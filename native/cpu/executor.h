// The CPU as a device for programs.
#pragma once

#include "../runtime/program.h"
#include "custom.h"
#include "direct.h"
#include "isa.h"

XG_SHARED extern const Device xg_cpu;

// Returns NULL if this machine cannot run it.
XG_SHARED const Isa *xg_isa(int64_t id);

// What `prepare` decides for a whole instance.
typedef struct Setup {
  const Isa *isa;
  int threads;
  // Whether a run would be over before a sleeping thread woke.
  bool is_short;
  int64_t scratch_size;
  // Whether a run is long enough to ask if it should stop.
  bool polls;
  // Whether every other run takes the tiles of this stage in reverse, and whether the next does.
  const Stage *alternating;
  bool is_reversed;
  // NULL, unless the program is direct and is run by one thread that never polls.
  Direct *direct;
} Setup;

static inline const Target *target_of(const char *code) { return (const Target *)code; }
static inline Stage *stages_of(const char *code) { return (Stage *)(target_of(code) + 1); }
// The schedule has a Stage's number, then a buffer's number for each of its slots, and so on.
static inline const int64_t *schedule_of(const char *code) {
  return (const int64_t *)(stages_of(code) + target_of(code)->stages);
}

static inline int64_t xg_items(const Task *task) {
  int64_t items = 1;
  for (int axis = 0; axis < ITEM_RANK; axis++) items *= FIELD_AT(task, Task, items0, axis);
  return items;
}
static inline bool xg_is_empty(const Task *task) {
  return !(task->rows && task->width && task->channels);
}

// The estimate for a stage's tasks, on one core.
double xg_stage_cycles(const char *code, const Stage *stage);
// Sets the stage's tiles and windows. Returns the scratch that a thread needs, or -1 if too much.
// An alternating stage has several tiles even for one thread.
int64_t xg_tile_stage(char *code, Stage *stage, int threads, bool alternates);
// The stage that has nearly all of the weights, if those are a little too large for L2, or NULL.
// A run that starts where the last one ended finds part of them there, as a recurrent cell does.
const Stage *xg_alternating_stage(const char *code);
