// One run of a program, and how its host arrays reach the device and come back.
#pragma once

#include "executor.h"
#include "workspace.h"

// An instance's state. The ports and the staging area have one layout: the status words, the
// tables, the inputs that are host arrays, and then such outputs. An input that is on the device,
// and must be rounded, goes behind the program's part of the arena.
typedef struct {
  int64_t tables, inputs_end, end;
  // For each port.
  int64_t *offsets;
  const Rounding **roundings;
  char **addresses;
  // The program, the workspace's generation, the sizes, and the address of each port.
  size_t key_size;
  int64_t key[];
} Layout;

// One run, which has the workspace.
typedef struct {
  const Instance *instance;
  const Run *run;
  const Contents *contents;
  Layout *layout;
  xv_workspace *workspace;
  xv_recorder *recorder;
  char *areas[AREAS], *staged;
  // NULL, or where the host can write to the ports itself.
  char *mapped_ports;
  // Whether the outputs come back in chunks. Recordings then leave them out.
  bool streams_outputs;
} Job;

// Fills in the instance's layout, and the bytes that it needs in each area.
void xv_lay_out(const Instance *instance, const Run *run, int64_t sizes[AREAS]);
// Finds every port's address, using the ports and the staging area from `start` on. Then copies the
// host's data to where the device can read it.
const char *xv_stage(Job *job, int64_t start, bool may_stream);
// Before a program's dispatches come these two, and after them the third.
void xv_record_upload(const Job *job);
void xv_record_roundings(const Job *job);
void xv_record_download(const Job *job);
// Once the device has finished: what its shaders reported in a run's part of the staging area.
const char *xv_check_statuses(const Program *program, const char *staged);
// Likewise, but also fills the host's outputs.
const char *xv_collect(const Job *job);

static inline void push_address(xv_command *command, const char *address) {
  const uint64_t bits = (uintptr_t)address;
  command->words[command->word_count++] = (uint32_t)bits;
  command->words[command->word_count++] = (uint32_t)(bits >> 32);
}

static inline const void *constant(const Job *job, int64_t index) {
  return index == NO_CONSTANT ? NULL : job->instance->program->constants[index].data;
}
