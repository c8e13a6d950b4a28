// A *state* holds the values that last from one run of a graph to the next. A run's ports are the
// graph's inputs and then the values, and its outputs and then the values' updates.
//
// A state's *layout* is a program that only computes sizes. Those are the graph's dynamic sizes,
// its inputs are the values, and its outputs are the updates. A run's sizes are the same, and then
// the capacity of each size that is appended to.
#pragma once

#include "holders.h"

// A layout's code is a StateValue for each value, a StateSize for each size, and their names. A
// `name` is an offset among those.
//
// An update is `donated` if it is written to the value's own buffer, `swapped` if to a second one,
// and `open` if only the run finds its shape. `axis` has spare capacity, or is -1. A failed run
// spoils the state if it `overwrites` a value.
#define UPDATES(X) X(donated) X(swapped) X(open)
#define STATE_VALUE_FIELDS(I, F) I(name) I(update) I(axis) I(overwrites)
// A size `is_held` if some value has it, and `is_own` if no input has it too, which lets it change.
// `capacity` is a position among the run's sizes, or -1.
#define STATE_SIZE_FIELDS(I, F) I(name) I(is_held) I(is_own) I(capacity)
#define STATE_RECORDS(X) X(StateValue, STATE_VALUE_FIELDS) X(StateSize, STATE_SIZE_FIELDS)
STATE_RECORDS(DECLARE_RECORD)

#define UPDATE_ID(name) UPDATE_##name,
enum { UPDATES(UPDATE_ID) UPDATE_COUNT };
enum { LEAST_CAPACITY = 64 };

// A layout is loaded for this device, with the context of the one that the values are to live on.
XG_SHARED extern const Device xg_state_layout;

// One thread at a time may use it. A function that fails leaves every value as it was.
typedef struct State {
  Home home;
  Instance *instance;
  // For each of the layout's sizes. One that is not held, or not known yet, is -1.
  int64_t *sizes, *capacities;
  // Those of the run under way, and those that the state will have after it.
  int64_t *run_sizes, *next_sizes;
  // For each value. They are all empty while the values are zeros that no run has needed.
  Holder *values, *updates;
  bool is_spoiled;
} State;

// A value in host memory.
typedef struct HostValue {
  const char *data;
  const int64_t *shape;
} HostValue;

// Zeros, whose own sizes are 0. Returns NULL if there is no memory.
XG_SHARED State *xg_new_state(const Program *layout, const Device *device);
XG_SHARED void xg_free_state(State *state);
// Makes it as `xg_new_state` does.
void xg_clear_state(State *state);
// Gives a new state the values of another that has the same layout.
XG_SHARED const char *xg_copy_state(State *to, const State *from);
// Gives the state these sizes, where they are not -1. `values` may be NULL. One that has data is
// replaced, and has the shape that those sizes give it. Any other keeps its corner, or stays zeros.
XG_SHARED const char *xg_change_state(State *state, const int64_t *sizes, const HostValue *values);
// Returns false if one of the value's sizes is not known yet.
XG_SHARED bool xg_value_shape(const State *state, int64_t value, int64_t *shape);
XG_SHARED const char *xg_read_value(const State *state, int64_t value, char *to);

// A run takes these steps in order. The first reads the sizes of the inputs in `run_sizes`, where
// the others are -1, and adds the state's. The second may be skipped if the state `has_room`.
XG_SHARED const char *xg_plan_run(State *state, bool *has_room);
XG_SHARED const char *xg_make_room(State *state);
// Fills in the state's part of the ports. An open update's is NULL.
XG_SHARED const char *xg_connect_state(const State *state, const Instance *instance, char **ports,
                                       bool *on_device);
XG_SHARED void xg_start_update(State *state);
// After a run that succeeded. `open` has an item for each value, or is NULL if no update is open.
XG_SHARED const char *xg_finish_update(State *state, const HostValue *open);

static inline int64_t xg_value_count(const State *state) {
  return state->home.program->header->inputs;
}

static inline const StateValue *xg_state_values(const Program *layout) {
  return (const StateValue *)layout->code;
}

static inline const StateSize *xg_state_sizes(const Program *layout) {
  return (const StateSize *)(xg_state_values(layout) + layout->header->inputs);
}

static inline const char *xg_layout_names(const Program *layout) {
  return (const char *)(xg_state_sizes(layout) + layout->header->sizes);
}

static inline int64_t xg_run_size_count(const Program *layout) {
  int64_t count = layout->header->sizes;
  for (int64_t i = 0; i < layout->header->sizes; i++)
    count += xg_state_sizes(layout)[i].capacity >= 0;
  return count;
}

// Which of the layout's sizes a value has on an axis, or -1 for a fixed one.
static inline int64_t xg_size_on_axis(const Program *layout, int64_t value, int axis) {
  const int64_t size = xg_dim_register(&layout->ports[value], axis) - 1;
  return size < layout->header->sizes ? size : -1;
}

// The buffer that a run writes a value's update to, or NULL if that is open.
static inline const Holder *xg_update_holder(const State *state, int64_t value) {
  const int64_t update = xg_state_values(state->home.program)[value].update;
  if (update == UPDATE_open) return NULL;
  return &(update == UPDATE_donated ? state->values : state->updates)[value];
}
