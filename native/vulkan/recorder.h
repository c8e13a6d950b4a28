// Records dispatches, and submits them as it goes.
#pragma once

#include "../runtime/program.h"
#include "internal.h"

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

// The command buffers of one run, which can be submitted again.
typedef struct {
  VkCommandBuffer *buffers;
  // Whether each buffer ends a submission.
  bool *ends_submission;
  uint32_t count, capacity;
} xv_recording;

typedef struct {
  const xv_pipeline *pipeline;
  const xv_texture *texture;
  int64_t groups;
  double seconds;
  uint32_t word_count, words[PUSH_WORDS];
} xv_command;

// One thread at a time may use it.
typedef struct {
  xv_device *device;
  int64_t max_groups;
  VkCommandPool pool;
  // Submissions use these in turn, so that one can wait in the queue while another runs.
  VkFence fences[2];
  bool is_pending[2];
  int turn;
  // The run under way. After a problem, nothing more is recorded.
  const Run *run;
  const char *problem;
  double last_asked;
  xv_recording *recording;
  // The buffer being recorded, if any, and its state.
  VkCommandBuffer commands;
  const xv_pipeline *bound;
  int64_t dispatches, quota;
  bool needs_barrier;
  // The estimated time of this submission so far.
  double seconds;
} xv_recorder;

// With `in_chunks`, the device starts on the first few commands while the rest are recorded.
void xv_start_recording(xv_recorder *recorder, xv_recording *recording, const Run *run,
                        bool in_chunks);
// What follows waits for what came before.
void xv_record_barrier(xv_recorder *recorder);
void xv_record(xv_recorder *recorder, const xv_command *command);
// Reads the clock once everything before is done.
void xv_record_timestamp(xv_recorder *recorder, VkQueryPool clock, uint32_t index);

// Submits what has been recorded, and waits for the part before it. Returns NULL or the problem.
const char *xv_submit_part(xv_recorder *recorder);

// These return once the device has finished, with NULL or the problem.
const char *xv_settle(xv_recorder *recorder);
const char *xv_finish_recording(xv_recorder *recorder);
const char *xv_replay(xv_recorder *recorder, const xv_recording *recording, const Run *run);

// Whether the caller wants the run to end. It is asked only now and then.
bool xv_should_stop(xv_recorder *recorder);
// Frees the command buffers of all its recordings too. Their lists need `xv_clear_recording`.
void xv_clear_recorder(xv_recorder *recorder);
void xv_clear_recording(xv_recording *recording);
