// The CPU as a device for programs.
#pragma once

#include "../runtime/program.h"
#include "isa.h"

extern const Device xg_cpu;

// What `prepare` decides for a whole instance.
typedef struct Setup {
  const Isa *isa;
  int threads;
  int64_t scratch_size;
  // Whether a run is long enough to ask if it should stop.
  bool polls;
} Setup;

static inline const Target *target_of(const char *code) { return (const Target *)code; }
static inline Stage *stages_of(const char *code) { return (Stage *)(target_of(code) + 1); }
// The schedule has a Stage's number, then a buffer's number for each of its slots, and so on.
static inline const int64_t *schedule_of(const char *code) {
  return (const int64_t *)(stages_of(code) + target_of(code)->stages);
}

const char *xg_check_schedule(const Program *program);
// The first comes before tiling, which follows the links between tasks, and the second after it.
const char *xg_check_links(const Instance *instance, const Stage *stage);
const char *xg_check_bounds(const Instance *instance, const Stage *stage);

// The estimate for a stage's tasks, on one core.
double xg_stage_cycles(const char *code, const Stage *stage);
// Sets the stage's tiles and windows. Returns the scratch that a thread needs, or -1 if too much.
int64_t xg_tile_stage(char *code, Stage *stage, int threads);
