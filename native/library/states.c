// The functions on states.
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "library.h"

static xgraph_status hold_even_if_spoiled(xgraph_state *self) {
  EXPECT(self, XGRAPH_BAD_ARGUMENT, "the state is NULL");
  EXPECT(!atomic_exchange(&self->is_in_use, true), XGRAPH_BAD_ARGUMENT,
         "the state is in use by another call; give each thread its own");
  return XGRAPH_OK;
}

xgraph_status xg_hold_state(xgraph_state *self) {
  TRY(hold_even_if_spoiled(self));
  if (!self->state->is_spoiled) return XGRAPH_OK;
  return xg_leave_state(self, xg_fail(XGRAPH_BAD_ARGUMENT, "a run failed while it was writing over"
                                                           " this state; reset it"));
}

xgraph_status xg_leave_state(xgraph_state *self, xgraph_status status) {
  atomic_store_explicit(&self->is_in_use, false, memory_order_release);
  return status;
}

xgraph_status xgraph_new_state(xgraph_program *program, xgraph_state **state) {
  if (state) *state = NULL;
  EXPECT(program && state, XGRAPH_BAD_ARGUMENT,
         "xgraph_new_state needs a program and a place for the result");
  EXPECT(program->description.state_count, XGRAPH_BAD_ARGUMENT, "the program has no state");
  xgraph_state *self = malloc(sizeof *self);
  EXPECT_MEMORY(self);
  *self = (xgraph_state){program, xg_new_state(&program->layout, program->device), false};
  if (!self->state) return free(self), xg_fail(XGRAPH_OUT_OF_MEMORY, "out of memory");
  program->references++;
  *state = self;
  return XGRAPH_OK;
}

void xgraph_free_state(xgraph_state *self) {
  if (!self) return;
  xg_free_state(self->state);
  xgraph_free(self->program);
  free(self);
}

xgraph_status xgraph_copy_state(xgraph_state *self, xgraph_state **copy) {
  EXPECT(copy, XGRAPH_BAD_ARGUMENT, "xgraph_copy_state needs a place for the result");
  *copy = NULL;
  TRY(xg_hold_state(self));
  xgraph_status status = xgraph_new_state(self->program, copy);
  if (!status) status = xg_status_of(xg_copy_state((*copy)->state, self->state), XGRAPH_RUN_FAILED);
  if (status) xgraph_free_state(*copy), *copy = NULL;
  return xg_leave_state(self, status);
}

xgraph_status xgraph_reset_state(xgraph_state *self) {
  TRY(hold_even_if_spoiled(self));
  xg_clear_state(self->state);
  return xg_leave_state(self, XGRAPH_OK);
}

// Holds the state, if it has a size with this name.
static xgraph_status hold_for_size(xgraph_state *self, const char *name, size_t *position) {
  TRY(xg_hold_state(self));
  const xgraph_description *about = &self->program->description;
  const StateSize *roles = xg_state_sizes(&self->program->layout);
  for (*position = 0; name && *position < about->range_count; ++*position)
    if (roles[*position].is_held && !strcmp(about->ranges[*position].name, name)) return XGRAPH_OK;
  return xg_leave_state(
      self, xg_fail(XGRAPH_BAD_ARGUMENT, "the state has no size '%.64s'", name ? name : "NULL"));
}

xgraph_status xgraph_state_size(xgraph_state *self, const char *name, int64_t *size) {
  EXPECT(size, XGRAPH_BAD_ARGUMENT, "xgraph_state_size needs a place for the result");
  size_t position;
  TRY(hold_for_size(self, name, &position));
  *size = self->state->sizes[position];
  return xg_leave_state(self, XGRAPH_OK);
}

// Between runs, nothing else uses the sizes of a run.
static int64_t *unknown_sizes(const xgraph_state *self) {
  for (size_t i = 0; i < self->program->description.range_count; i++)
    self->state->run_sizes[i] = -1;
  return self->state->run_sizes;
}

static xgraph_status truncate_held(xgraph_state *self, size_t position, int64_t size) {
  const int64_t now = self->state->sizes[position];
  EXPECT(xg_within(size, now + 1), XGRAPH_BAD_SIZE, "cannot truncate '%s' to %lld: it is %lld",
         self->program->description.ranges[position].name, (long long)size, (long long)now);
  int64_t *sizes = unknown_sizes(self);
  sizes[position] = size;
  return xg_status_of(xg_change_state(self->state, sizes, NULL), XGRAPH_BAD_SIZE);
}

xgraph_status xgraph_truncate_state(xgraph_state *self, const char *name, int64_t size) {
  size_t position;
  TRY(hold_for_size(self, name, &position));
  return xg_leave_state(self, truncate_held(self, position, size));
}

static xgraph_status check_count(const xgraph_state *self, const void *values, size_t count) {
  const size_t needed = self->program->description.state_count;
  EXPECT(values && count == needed, XGRAPH_BAD_ARGUMENT,
         "give a tensor for each of the state's %d values", (int)needed);
  return XGRAPH_OK;
}

static xgraph_status read_held(xgraph_state *self, xgraph_tensor *values, size_t count) {
  TRY(check_count(self, values, count));
  for (int64_t i = 0; i < (int64_t)count; i++) {
    const xgraph_port *info = &self->program->description.states[i];
    int64_t shape[MAX_RANK];
    EXPECT(xg_value_shape(self->state, i, shape), XGRAPH_BAD_SIZE,
           "state '%s' has a size that only its first run gives", info->name);
    TRY(xg_shape_tensor(&values[i], "state", info, shape));
    TRY(xg_status_of(xg_read_value(self->state, i, values[i].data), XGRAPH_RUN_FAILED));
  }
  return XGRAPH_OK;
}

xgraph_status xgraph_read_state(xgraph_state *self, xgraph_tensor *values, size_t count) {
  TRY(xg_hold_state(self));
  return xg_leave_state(self, read_held(self, values, count));
}

static xgraph_status write_held(xgraph_state *self, const xgraph_tensor *values, HostValue *data) {
  const xgraph_description *about = &self->program->description;
  const Program *layout = &self->program->layout;
  int64_t *sizes = unknown_sizes(self);
  for (size_t i = 0; i < about->state_count; i++) {
    if (!values[i].dtype) continue;
    TRY(xg_match_tensor(&values[i], "state", &about->states[i], layout, (int64_t)i, sizes));
    data[i].data = xg_tensor_data(&values[i]);
  }
  for (size_t i = 0; i < about->state_count; i++) {
    for (int axis = 0; !data[i].data && axis < about->states[i].rank; axis++) {
      const int64_t size = xg_size_on_axis(layout, (int64_t)i, axis);
      EXPECT(size < 0 || sizes[size] < 0 || self->state->sizes[size] < 0 ||
                 sizes[size] == self->state->sizes[size],
             XGRAPH_BAD_SIZE, "'%s' changes, so state '%s' must be written too",
             about->ranges[size].name, about->states[i].name);
    }
  }
  return xg_status_of(xg_change_state(self->state, sizes, data), XGRAPH_BAD_SIZE);
}

xgraph_status xgraph_write_state(xgraph_state *self, const xgraph_tensor *values, size_t count) {
  TRY(xg_hold_state(self));
  xgraph_status status = check_count(self, values, count);
  HostValue *data = status ? NULL : calloc(count, sizeof *data);
  if (!status)
    status = data ? write_held(self, values, data) : xg_fail(XGRAPH_OUT_OF_MEMORY, "out of memory");
  free(data);
  return xg_leave_state(self, status);
}
