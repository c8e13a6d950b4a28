// Checks the layout of a state.
#include "state.h"

static const char *check_value(const Program *layout, int64_t index) {
  const StateValue *value = &xg_state_values(layout)[index];
  const Port *port = &layout->ports[index], *update = port + layout->header->inputs;
  const StateSize *sizes = xg_state_sizes(layout);
  REQUIRE(xg_within(value->update, UPDATE_COUNT) && port->rank == update->rank &&
              port->element_size == update->element_size && value->axis >= -1 &&
              value->axis < (value->update == UPDATE_donated ? port->rank : 0),
          "a state's update is wrong");
  for (int axis = 0; axis < port->rank; axis++) {
    const int64_t size = xg_size_on_axis(layout, index, axis);
    const int64_t number = xg_dim_register(port, axis) - 1 - layout->header->sizes;
    REQUIRE(size >= 0 ? sizes[size].is_held
                      : number < layout->header->numbers && layout->numbers[number] >= 0,
            "a state's shape is wrong");
    REQUIRE(axis != value->axis || (size >= 0 && sizes[size].capacity >= 0),
            "a state's capacity is wrong");
  }
  return NULL;
}

static const char *check(const Program *layout) {
  const Header *header = layout->header;
  const int64_t names = header->code - header->inputs * (int64_t)sizeof(StateValue) -
                        header->sizes * (int64_t)sizeof(StateSize);
  REQUIRE(header->inputs == header->outputs && header->fixed_code == header->code && names > 0 &&
              !layout->code[header->code - 1] && !header->tables,
          "a state's layout is cut short");
  const StateSize *size = xg_state_sizes(layout);
  for (int64_t i = 0, capacities = 0; i < header->sizes; i++, size++)
    REQUIRE(xg_within(size->name, names) && (size->is_held || !size->is_own) &&
                (size->capacity == -1 ||
                 (size->is_own && size->capacity == header->sizes + capacities++)),
            "a state's size is wrong");
  for (int64_t i = 0; i < header->inputs; i++) {
    REQUIRE(xg_within(xg_state_values(layout)[i].name, names), "a state has no name");
    PROPAGATE(check_value(layout, i));
  }
  return NULL;
}

static const char *prepare(Instance *instance) { return (void)instance, NULL; }
static const char *run(Instance *instance, const Run *run) {
  return (void)instance, (void)run, "a state's layout cannot run";
}
static void forget(Instance *instance) { (void)instance; }

const Device xg_state_layout = {.check = check, .prepare = prepare, .run = run, .forget = forget};
