#include "state.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int64_t size_count(const State *state) { return state->home.program->header->sizes; }
static size_t size_bytes(const State *state) { return (size_t)size_count(state) * sizeof(int64_t); }

static const char *size_name(const Program *layout, int64_t size) {
  return xg_layout_names(layout) + xg_state_sizes(layout)[size].name;
}

static const char *value_name(const Program *layout, int64_t value) {
  return xg_layout_names(layout) + xg_state_values(layout)[value].name;
}

void xg_clear_state(State *state) {
  for (int64_t i = 0; i < 2 * xg_value_count(state); i++) xg_empty_holder(&state->values[i]);
  for (int64_t i = 0; i < size_count(state); i++) {
    state->sizes[i] = xg_state_sizes(state->home.program)[i].is_own ? 0 : -1;
    state->capacities[i] = 0;
  }
  state->is_spoiled = false;
}

State *xg_new_state(const Program *layout, const Device *device) {
  const size_t sizes = (size_t)layout->header->sizes, values = (size_t)layout->header->inputs;
  State *state =
      calloc(1, sizeof *state + 2 * values * sizeof(Holder) + 6 * sizes * sizeof(int64_t));
  if (!state) return NULL;
  if (!(state->instance = xg_new_instance(layout))) return free(state), NULL;
  state->home = (Home){device, layout};
  state->values = (Holder *)(state + 1);
  state->updates = state->values + values;
  state->sizes = (int64_t *)(state->updates + values);
  // Room for the capacities that are being considered follows those that it has.
  state->capacities = state->sizes + sizes;
  state->next_sizes = state->capacities + 2 * sizes;
  state->run_sizes = state->next_sizes + sizes;
  xg_clear_state(state);
  return state;
}

void xg_free_state(State *state) {
  if (!state) return;
  xg_clear_state(state);
  xg_free_instance(state->instance);
  free(state);
}

// With `capacities`, the shape of the value's buffer.
static bool find_shape(const Program *layout, int64_t value, const int64_t *sizes,
                       const int64_t *capacities, int64_t *shape) {
  const Port *port = &layout->ports[value];
  for (int axis = 0; axis < port->rank; axis++) {
    const int64_t size = xg_size_on_axis(layout, value, axis);
    if (size < 0)
      shape[axis] = layout->numbers[xg_dim_register(port, axis) - 1 - layout->header->sizes];
    else if (capacities && axis == xg_state_values(layout)[value].axis)
      shape[axis] = capacities[size];
    else if ((shape[axis] = sizes[size]) < 0)
      return false;
  }
  return true;
}

bool xg_value_shape(const State *state, int64_t value, int64_t *shape) {
  return find_shape(state->home.program, value, state->sizes, NULL, shape);
}

static const char *lacks_size(const Program *layout, int64_t value) {
  return xg_problem("state '%s' has a size that is not known yet", value_name(layout, value));
}

const char *xg_read_value(const State *state, int64_t value, char *to) {
  const Port *type = &state->home.program->ports[value];
  int64_t shape[MAX_RANK];
  REQUIRE(xg_value_shape(state, value, shape), lacks_size(state->home.program, value));
  if (state->values[value].address)
    return xg_read_corner(state->home, &state->values[value], type, shape, to);
  memset(to, 0, (size_t)xg_tensor_bytes(type, shape));
  return NULL;
}

// The capacities for growing from `before` to `after`. An axis is never full before a run, so that
// no program needs to serve that case.
static int64_t *wanted_capacities(const State *state, const int64_t *before, const int64_t *after) {
  int64_t *wanted = state->capacities + size_count(state);
  for (int64_t i = 0; i < size_count(state); i++) {
    const int64_t most = before[i] > after[i] ? before[i] : after[i];
    wanted[i] = state->capacities[i];
    if (xg_state_sizes(state->home.program)[i].capacity >= 0 &&
        (wanted[i] <= before[i] || wanted[i] < after[i]))
      wanted[i] = 2 * most > LEAST_CAPACITY ? 2 * most : LEAST_CAPACITY;
  }
  return wanted;
}

// The renewals that one change needs, each with the corner that it fills.
typedef struct Plan {
  Renewal *renewals;
  int64_t (*corners)[MAX_RANK];
  int64_t count;
  const char *problem;
} Plan;

static bool start_plan(const State *state, Plan *plan) {
  const size_t count = (size_t)xg_value_count(state);
  *plan = (Plan){.renewals = calloc(count, sizeof *plan->renewals + sizeof *plan->corners)};
  if (plan->renewals) plan->corners = (void *)(plan->renewals + count);
  return plan->renewals;
}

// Carries the plan out, unless making it met a problem.
static const char *end_plan(const State *state, Plan *plan) {
  if (!plan->problem) plan->problem = xg_renew(state->home, plan->renewals, plan->count);
  free(plan->renewals);
  return plan->problem;
}

static Holder host_holder(const char *data, const int64_t *shape, int64_t rank) {
  Holder holder = {.address = (char *)data};
  memcpy(holder.shape, shape, (size_t)rank * sizeof *shape);
  return holder;
}

static const char *plan_value(Plan *plan, State *state, const State *from, int64_t value,
                              const int64_t *sizes, const int64_t *capacities, const char *data) {
  const Program *layout = state->home.program;
  const Port *type = &layout->ports[value];
  Renewal renewal = {&state->values[value], type, .source = from->values[value]};
  int64_t *used = plan->corners[value], held[MAX_RANK];
  REQUIRE(find_shape(layout, value, sizes, NULL, used), lacks_size(layout, value));
  find_shape(layout, value, sizes, capacities, renewal.shape);
  if (data) {
    renewal.source = host_holder(data, used, type->rank);
  } else if (renewal.source.address) {
    xg_value_shape(from, value, held);
    for (int axis = 0; axis < type->rank; axis++)
      REQUIRE(used[axis] <= held[axis],
              xg_problem("state '%s' has only %lld elements along '%s'; set every state that has"
                         " this size",
                         value_name(layout, value), (long long)held[axis],
                         size_name(layout, xg_size_on_axis(layout, value, axis))));
    if (from == state && !memcmp(renewal.shape, renewal.source.shape, sizeof renewal.shape))
      return NULL;
  }
  renewal.used = used;
  plan->renewals[plan->count++] = renewal;
  return NULL;
}

// Gives the state these sizes and capacities, and each of the `values` or else that of `from`.
static const char *move(State *state, const State *from, const int64_t *sizes,
                        const int64_t *capacities, const HostValue *values) {
  Plan plan;
  REQUIRE(start_plan(state, &plan), "out of memory");
  for (int64_t i = 0; !plan.problem && i < xg_value_count(state); i++)
    plan.problem =
        plan_value(&plan, state, from, i, sizes, capacities, values ? values[i].data : NULL);
  PROPAGATE(end_plan(state, &plan));
  for (int64_t i = 0; i < size_count(state); i++) {
    state->sizes[i] = xg_state_sizes(state->home.program)[i].is_held ? sizes[i] : -1;
    state->capacities[i] = capacities[i];
  }
  return NULL;
}

const char *xg_copy_state(State *to, const State *from) {
  if (from->values->address) return move(to, from, from->sizes, from->capacities, NULL);
  memcpy(to->sizes, from->sizes, size_bytes(to));
  return NULL;
}

const char *xg_change_state(State *state, const int64_t *sizes, const HostValue *values) {
  const Program *layout = state->home.program;
  int64_t *next = state->next_sizes, shape[MAX_RANK];
  for (int64_t i = 0; i < size_count(state); i++) {
    next[i] = sizes[i] < 0 || !xg_state_sizes(layout)[i].is_held ? state->sizes[i] : sizes[i];
    REQUIRE(next[i] <= MAX_ELEMENTS, "out of memory: the state is too large to hold");
  }
  bool has_data = state->values->address;
  for (int64_t i = 0; i < xg_value_count(state); i++) {
    has_data |= values && values[i].data;
    REQUIRE(!find_shape(layout, i, next, NULL, shape) ||
                xg_tensor_bytes(&layout->ports[i], shape) >= 0,
            "out of memory: the state is too large to hold");
  }
  if (has_data) return move(state, state, next, wanted_capacities(state, next, next), values);
  memcpy(state->sizes, next, size_bytes(state));
  return NULL;
}

// Notes in `next_sizes` how many elements an update has along an axis, or checks that.
static const char *note_update(State *state, int64_t value, int axis, int64_t count) {
  const Program *layout = state->home.program;
  const int64_t size = xg_size_on_axis(layout, value, axis);
  int64_t needed = state->instance->registers[xg_dim_register(&layout->ports[value], axis)];
  if (size >= 0 && xg_state_sizes(layout)[size].is_own) {
    REQUIRE(xg_within(count, MAX_ELEMENTS + 1), "out of memory: the state is too large to hold");
    if (state->next_sizes[size] < 0) state->next_sizes[size] = count;
    needed = state->next_sizes[size];
  }
  if (count == needed) return NULL;
  char along[80];
  size < 0 ? snprintf(along, sizeof along, "axis %d", axis)
           : snprintf(along, sizeof along, "'%.64s'", size_name(layout, size));
  return xg_problem("the update of state '%s' has %lld elements along %s, where %lld are needed",
                    value_name(layout, value), (long long)count, along, (long long)needed);
}

// Whether the buffer for a value's update suits the next run, once it is given `shape`.
static bool fits_update(State *state, int64_t value, int64_t *shape) {
  const Program *layout = state->home.program;
  Holder *update = &state->updates[value];
  find_shape(layout, value, state->next_sizes, NULL, shape);
  const int64_t size = xg_tensor_bytes(&layout->ports[value], shape);
  if (!update->address || !xg_within(size, update->room + 1) || size + 4096 < update->room / 4)
    return false;
  memcpy(update->shape, shape, (size_t)layout->ports[value].rank * sizeof *shape);
  return true;
}

const char *xg_plan_run(State *state, bool *has_room) {
  const Program *layout = state->home.program;
  const StateSize *roles = xg_state_sizes(layout);
  int64_t *sizes = state->run_sizes, shape[MAX_RANK];
  for (int64_t i = 0; i < size_count(state); i++) {
    if (sizes[i] < 0) sizes[i] = state->sizes[i];
    REQUIRE(state->sizes[i] < 0 || sizes[i] == state->sizes[i],
            xg_problem("the inputs make '%s' %lld, but the state has %lld", size_name(layout, i),
                       (long long)sizes[i], (long long)state->sizes[i]));
    REQUIRE(xg_within(sizes[i], MAX_ELEMENTS + 1), XG_OTHER_SIZES);
    state->next_sizes[i] = roles[i].is_held && !roles[i].is_own ? sizes[i] : -1;
  }
  if (!xg_has_sizes(state->instance, sizes)) PROPAGATE(xg_set_sizes(state->instance, sizes));
  *has_room = state->values->address;
  for (int64_t i = 0; i < xg_value_count(state); i++) {
    const Port *port = &layout->ports[xg_value_count(state) + i];
    const int64_t update = xg_state_values(layout)[i].update;
    for (int axis = 0; update != UPDATE_open && axis < port->rank; axis++)
      PROPAGATE(
          note_update(state, i, axis, state->instance->registers[xg_dim_register(port, axis)]));
    if (update == UPDATE_swapped) *has_room &= fits_update(state, i, shape);
    // It stays in its buffer, so only the axis with spare capacity may change.
    for (int axis = 0; update == UPDATE_donated && axis < port->rank; axis++) {
      const int64_t size = xg_size_on_axis(layout, i, axis);
      REQUIRE(size < 0 || axis == xg_state_values(layout)[i].axis ||
                  state->next_sizes[size] == sizes[size],
              "a state's update is wrong");
    }
  }
  const int64_t *capacities = wanted_capacities(state, sizes, state->next_sizes);
  for (int64_t i = 0; i < size_count(state); i++)
    if (roles[i].capacity >= 0) sizes[roles[i].capacity] = capacities[i];
  *has_room &= !memcmp(capacities, state->capacities, size_bytes(state));
  return NULL;
}

const char *xg_make_room(State *state) {
  const Program *layout = state->home.program;
  const int64_t *capacities = wanted_capacities(state, state->run_sizes, state->next_sizes);
  PROPAGATE(move(state, state, state->run_sizes, capacities, NULL));
  Plan plan;
  REQUIRE(start_plan(state, &plan), "out of memory");
  for (int64_t i = 0; i < xg_value_count(state); i++) {
    Renewal renewal = {.holder = &state->updates[i], .type = &layout->ports[i]};
    if (xg_state_values(layout)[i].update != UPDATE_swapped || fits_update(state, i, renewal.shape))
      continue;
    // A value that has outgrown one buffer is likely to go on growing.
    renewal.slack = renewal.holder->room < state->values[i].room * 2 ? renewal.holder->room / 2 : 0;
    plan.renewals[plan.count++] = renewal;
  }
  return end_plan(state, &plan);
}

const char *xg_connect_state(const State *state, const Instance *instance, char **ports,
                             bool *on_device) {
  const Program *program = instance->program;
  const int64_t count = xg_value_count(state);
  for (int64_t i = 0; i < 2 * count; i++) {
    const int64_t value = i % count;
    const int64_t port =
        (i < count ? program->header->inputs : program->port_count) - count + value;
    const Holder *holder = i < count ? &state->values[value] : xg_update_holder(state, value);
    REQUIRE(!holder || instance->port_sizes[port] ==
                           xg_tensor_bytes(&state->home.program->ports[value], holder->shape),
            "the state does not fit the program");
    ports[port] = holder ? holder->address : NULL;
    on_device[port] = holder && state->home.device->release;
  }
  return NULL;
}

void xg_start_update(State *state) {
  for (int64_t i = 0; i < xg_value_count(state); i++)
    state->is_spoiled |= xg_state_values(state->home.program)[i].overwrites != 0;
}

static const char *plan_open_update(Plan *plan, State *state, int64_t value, HostValue update) {
  const Port *type = &state->home.program->ports[value];
  REQUIRE(update.data, "the run gave a state no update");
  for (int axis = 0; axis < type->rank; axis++)
    PROPAGATE(note_update(state, value, axis, update.shape[axis]));
  Renewal *renewal = &plan->renewals[plan->count++];
  *renewal = (Renewal){&state->updates[value], type, .used = update.shape,
                       .source = host_holder(update.data, update.shape, type->rank)};
  memcpy(renewal->shape, renewal->source.shape, sizeof renewal->shape);
  return NULL;
}

const char *xg_finish_update(State *state, const HostValue *open) {
  const StateValue *values = xg_state_values(state->home.program);
  if (open) {
    Plan plan;
    REQUIRE(start_plan(state, &plan), "out of memory");
    for (int64_t i = 0; !plan.problem && i < xg_value_count(state); i++)
      if (values[i].update == UPDATE_open)
        plan.problem = plan_open_update(&plan, state, i, open[i]);
    PROPAGATE(end_plan(state, &plan));
  }
  for (int64_t i = 0; i < xg_value_count(state); i++) {
    if (values[i].update == UPDATE_donated) continue;
    const Holder old = state->values[i];
    state->values[i] = state->updates[i];
    state->updates[i] = old;
    if (values[i].update == UPDATE_open) xg_empty_holder(&state->updates[i]);
  }
  for (int64_t i = 0; i < size_count(state); i++)
    if (state->next_sizes[i] >= 0) state->sizes[i] = state->next_sizes[i];
  state->is_spoiled = false;
  return NULL;
}
