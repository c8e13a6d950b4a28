#include "recorder.h"

#include <stdlib.h>

// Drivers reset a GPU that spends from 0.5 to 5 s on one submission.
static const double SUBMISSION_SECONDS = 0.1;
// A dispatch takes at least twice as long to run as to record, so chunks may grow that fast.
enum { FIRST_CHUNK = 8, CHUNK_GROWTH = 2 };

static bool succeeds(xv_recorder *self, VkResult result, const char *doing) {
  if (!xv_check(self->device, result, doing) && !self->problem) self->problem = xv_error();
  return !self->problem;
}

static void await(xv_recorder *self, int turn) {
  if (self->is_pending[turn]) succeeds(self, xv_await(self->device, self->fences[turn]), "running");
  self->is_pending[turn] = false;
}

// Then waits for the submission before this one.
static void submit_with_fence(xv_recorder *self, const VkCommandBuffer *buffers, uint32_t count) {
  VkResult result = xv_submit(self->device, buffers, count, self->fences[self->turn]);
  self->is_pending[self->turn] = !result;
  succeeds(self, result, "running");
  await(self, self->turn ^= 1);
}

bool xv_should_stop(xv_recorder *self) {
  if (!self->run->should_stop || xg_seconds() < self->last_asked + XG_POLL_SECONDS) return false;
  self->last_asked = xg_seconds();
  return self->run->should_stop(self->run->argument);
}

static void ask_to_go_on(xv_recorder *self) {
  if (!self->problem && xv_should_stop(self)) self->problem = XG_STOPPED;
}

const char *xv_settle(xv_recorder *self) {
  // The last chunks may have gone without a fence.
  if (self->problem && self->fences[1] && !self->device->lost) submit_with_fence(self, NULL, 0);
  await(self, self->turn ^ 1);
  return self->problem;
}

static VkResult create_pool_and_fences(xv_recorder *self) {
  xv_device *device = self->device;
  VkCommandPoolCreateInfo pool = {.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                  .flags = VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
                                  .queueFamilyIndex = device->adapter->queue_family};
  VkFenceCreateInfo fence = {.sType = VK_STRUCTURE_TYPE_FENCE_CREATE_INFO};
  VkResult result = self->pool ? VK_SUCCESS : XV_CREATE(device, CommandPool, pool, self->pool);
  for (int i = 0; i < 2 && !result; i++)
    if (!self->fences[i]) result = XV_CREATE(device, Fence, fence, self->fences[i]);
  return result;
}

static VkResult add_buffer(xv_recorder *self, xv_recording *recording) {
  const size_t count = recording->capacity + 1;
  void *buffers = realloc(recording->buffers, count * sizeof *recording->buffers);
  if (buffers) recording->buffers = buffers;
  void *ends = realloc(recording->ends_submission, count * sizeof(bool));
  if (ends) recording->ends_submission = ends;
  if (!buffers || !ends) return VK_ERROR_OUT_OF_HOST_MEMORY;
  VkResult result = xv_new_commands(self->device, self->pool, &recording->buffers[count - 1]);
  recording->capacity += !result;
  return result;
}

// Makes sure that a buffer is being recorded, and that it has the barrier that was asked for.
static bool is_open(xv_recorder *self) {
  xv_recording *recording = self->recording;
  if (self->problem) return false;
  if (!self->commands) {
    VkResult result = create_pool_and_fences(self);
    if (!result && recording->count == recording->capacity) result = add_buffer(self, recording);
    if (!result) result = xv_begin_commands(self->device, recording->buffers[recording->count]);
    if (!result) self->commands = recording->buffers[recording->count++];
    self->bound = NULL, self->dispatches = 0;
    if (!succeeds(self, result, "recording commands")) return false;
  }
  if (self->needs_barrier) xv_barrier(self->device, self->commands, false);
  self->needs_barrier = false;
  return true;
}

static void submit_buffer(xv_recorder *self, bool ends_submission) {
  const VkCommandBuffer commands = self->commands;
  self->commands = NULL;
  if (!commands || !succeeds(self, self->device->EndCommandBuffer(commands), "recording commands"))
    return;
  self->recording->ends_submission[self->recording->count - 1] = ends_submission;
  if (ends_submission)
    submit_with_fence(self, &commands, 1);
  else
    succeeds(self, xv_submit(self->device, &commands, 1, VK_NULL_HANDLE), "running");
}

static void start(xv_recorder *self, const Run *run) {
  if (run->should_stop && !self->last_asked) self->last_asked = xg_seconds();
  self->run = run, self->problem = NULL;
}

void xv_start_recording(xv_recorder *self, xv_recording *recording, const Run *run,
                        bool in_chunks) {
  start(self, run);
  self->recording = recording, recording->count = 0;
  self->quota = in_chunks ? FIRST_CHUNK : INT64_MAX;
  self->seconds = 0, self->needs_barrier = false;
}

// The run before ended with one.
void xv_record_barrier(xv_recorder *self) { self->needs_barrier = self->recording->count > 0; }

// Rows [first, first + rows) of the grid of workgroups.
static void record_rows(xv_recorder *self, const xv_command *command, uint32_t width,
                        uint32_t first, uint32_t rows, double seconds) {
  xv_device *device = self->device;
  if (self->commands && self->seconds + seconds > SUBMISSION_SECONDS) {
    submit_buffer(self, true);
    ask_to_go_on(self);
    self->seconds = 0;
  } else if (self->commands && self->dispatches == self->quota) {
    submit_buffer(self, false);
    self->quota *= CHUNK_GROWTH;
  }
  if (!is_open(self)) return;
  const VkCommandBuffer commands = self->commands;
  if (command->pipeline != self->bound)
    device->CmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, command->pipeline->handle);
  if (command->texture)
    device->CmdBindDescriptorSets(commands, VK_PIPELINE_BIND_POINT_COMPUTE, device->layout, 0, 1,
                                  &command->texture->set, 0, NULL);
  // Shaders declare every word, so a buffer's first dispatch sets them all.
  const uint32_t words = self->bound ? command->word_count : PUSH_WORDS;
  if (words)
    device->CmdPushConstants(commands, device->layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, 4 * words,
                             command->words);
  if (first)
    device->CmdDispatchBase(commands, 0, first, 0, width, rows, 1);
  else
    device->CmdDispatch(commands, width, rows, 1);
  self->bound = command->pipeline, self->dispatches++, self->seconds += seconds;
}

// Shaders number their workgroups along the rows of the grid, and leave out those past the end.
void xv_record(xv_recorder *self, const xv_command *command) {
  const int64_t groups = command->groups, limit = self->max_groups;
  if (groups <= 0 || self->problem) return;
  if (groups > limit * limit) {
    self->problem = "Vulkan: a step needs more workgroups than the device allows";
    return;
  }
  const int64_t parts = command->seconds < 2 * SUBMISSION_SECONDS
                            ? 1
                            : smaller((int64_t)(command->seconds / SUBMISSION_SECONDS), groups);
  const int64_t height = smaller(divide_up(divide_up(groups, limit), parts) * parts, limit);
  const int64_t width = divide_up(groups, height), step = divide_up(height, parts);
  for (int64_t first = 0; first < height && first * width < groups; first += step)
    record_rows(self, command, (uint32_t)width, (uint32_t)first,
                (uint32_t)smaller(step, height - first), command->seconds / (double)parts);
}

void xv_record_timestamp(xv_recorder *self, VkQueryPool clock, uint32_t index) {
  xv_record_barrier(self);
  if (!is_open(self)) return;
  self->device->CmdWriteTimestamp(self->commands, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, clock,
                                  index);
}

const char *xv_submit_part(xv_recorder *self) {
  self->needs_barrier = false;
  if (is_open(self)) xv_barrier(self->device, self->commands, true);
  submit_buffer(self, true);
  return self->problem;
}

const char *xv_finish_recording(xv_recorder *self) {
  xv_submit_part(self);
  return xv_settle(self);
}

const char *xv_replay(xv_recorder *self, const xv_recording *recording, const Run *run) {
  start(self, run);
  for (uint32_t first = 0, end = 1; end <= recording->count && !self->problem; end++) {
    if (!recording->ends_submission[end - 1]) continue;
    submit_with_fence(self, recording->buffers + first, end - first);
    if ((first = end) < recording->count) ask_to_go_on(self);
  }
  return xv_settle(self);
}

void xv_clear_recorder(xv_recorder *self) {
  xv_device *device = self->device;
  device->DestroyCommandPool(device->handle, self->pool, NULL);
  for (int i = 0; i < 2; i++) device->DestroyFence(device->handle, self->fences[i], NULL);
  *self = (xv_recorder){.device = device, .max_groups = self->max_groups};
}

void xv_clear_recording(xv_recording *recording) {
  free(recording->buffers);
  free(recording->ends_submission);
  *recording = (xv_recording){0};
}
