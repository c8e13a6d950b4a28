#include "flow.h"

#include <stdlib.h>
#include <string.h>

#include "platform.h"
#include "slots.h"
#include "workspace.h"

// How many of a block's programs an instance keeps at hand.
enum { HELD = 8 };
// Reading the clock takes as long as a small kernel, so a loop does it after this many brief calls.
enum { BRIEF_CALLS = 256 };
// The first calls in a row that give the host nothing are not queued. A device repeats a single
// run faster than a queue, so only longer rows gain.
enum { UNQUEUED_CALLS = 2 };
static const char WRONG[] = "the flow's code is wrong";

// An instance's state.
typedef struct Machine {
  Slots slots;
  int64_t *variables;
  // For each block, the latest first.
  Instance *(*held)[HELD];
  // The arguments of one call.
  int64_t *sizes;
  char **ports;
  bool *on_device;
  // One block of memory serves all the calls of a run.
  Workspace workspace;
  Block *scratch;
  size_t scratch_used;
  // The work since the clock was read, in brief calls.
  int64_t unclocked;
  // How many calls in a row have given the host nothing, and how many are in the device's queue.
  int64_t silent_calls, queued_calls;
  // NULL, or the program that opened the queue.
  const Program *queue;
} Machine;

static const Command *code_of(const Flow *flow) { return (const Command *)(flow + 1); }

static bool is_valid(const Program *program, const Command *at, int64_t position) {
  const Flow *flow = xg_flow_of(program);
  const bool has_target = xg_within(at->b, flow->commands + 1);
  switch (at->kind) {
  case COMMAND_call:
    return xg_within(at->a, flow->blocks) && xg_within(at->b, flow->commands - position);
  case COMMAND_count: return xg_within(at->a, flow->variables) && xg_within(at->b, flow->variables);
  case COMMAND_size:
  case COMMAND_counter:
  case COMMAND_variable: return xg_within(at->a, flow->variables);
  case COMMAND_port: return xg_within(at->a, program->header->outputs);
  case COMMAND_share: return xg_within(at->a, flow->slots) && xg_within(at->b, flow->slots);
  case COMMAND_jump: return has_target;
  case COMMAND_jump_if:
  case COMMAND_jump_unless: return has_target && xg_within(at->a, flow->variables);
  default: return xg_within(at->kind, COMMAND_COUNT) && has_target && xg_within(at->a, flow->slots);
  }
}

static const char *check(const Program *program) {
  const Header *header = program->header;
  const Flow *flow = xg_flow_of(program);
  const int64_t room = header->code - (int64_t)sizeof *flow;
  REQUIRE(room >= 0 && header->fixed_code == header->code &&
              flow->commands == room / (int64_t)sizeof(Command),
          "its code is cut short");
  REQUIRE(xg_is_count(flow->blocks, flow->commands) && flow->slots >= header->inputs &&
              flow->variables >= header->sizes && flow->slots - header->inputs <= flow->commands &&
              flow->variables - header->sizes <= flow->commands,
          "its counts are wrong");
  for (int64_t i = 0; i < flow->commands; i++)
    REQUIRE(is_valid(program, &code_of(flow)[i], i), WRONG);
  return NULL;
}

static void forget(Instance *instance) {
  Machine *machine = instance->state;
  if (!machine) return;
  const BlockSource *source = instance->program->context;
  for (int64_t block = 0; machine->held && block < xg_flow_of(instance->program)->blocks; block++)
    for (int i = 0; i < HELD && machine->held[block][i]; i++)
      source->give_back(machine->held[block][i]);
  xg_free_slots(&machine->slots);
  xg_free_blocks(&machine->workspace);
  free(machine->variables), free(machine->held), free(machine->sizes);
  free(machine->ports), free(machine->on_device), free(machine);
  instance->state = NULL;
}

static const char *prepare(Instance *instance) {
  if (instance->state) return NULL;
  const Flow *flow = xg_flow_of(instance->program);
  Machine *machine = instance->state = calloc(1, sizeof *machine);
  REQUIRE(machine, "out of memory");
  machine->variables = calloc((size_t)flow->variables + 1, sizeof *machine->variables);
  machine->held = calloc((size_t)flow->blocks, sizeof *machine->held);
  machine->sizes = calloc((size_t)flow->commands, sizeof *machine->sizes);
  machine->ports = calloc((size_t)flow->commands, sizeof *machine->ports);
  machine->on_device = calloc((size_t)flow->commands, sizeof *machine->on_device);
  if (xg_make_slots(&machine->slots, flow->slots) && machine->variables && machine->held &&
      machine->sizes && machine->ports && machine->on_device)
    return NULL;
  forget(instance);
  return "out of memory";
}

// Waits for the calls in the device's queue.
static const char *close_queue(Machine *machine) {
  const Program *program = machine->queue;
  machine->queue = NULL, machine->queued_calls = 0;
  return program ? program->device->close_queue(program) : NULL;
}

static const char *enqueue(Machine *machine, Instance *block, const Run *run) {
  const Device *device = block->program->device;
  if (!machine->queue) {
    PROPAGATE(device->open_queue(block->program));
    machine->queue = block->program;
  }
  PROPAGATE(device->enqueue(block, run));
  return ++machine->queued_calls == XG_MOST_QUEUED ? close_queue(machine) : NULL;
}

// Whether all the outputs among a call's arguments stay on the device.
static bool is_silent(const Command *arguments, const Command *end) {
  for (; arguments < end; arguments++)
    if (arguments->kind == COMMAND_variable || arguments->kind == COMMAND_port) return false;
  return true;
}

// Makes the block's first held instance one that is ready for the machine's sizes.
static const char *select_program(Machine *machine, BlockSource *source, int64_t block,
                                  int64_t call, int64_t count) {
  Instance **held = machine->held[block];
  Instance *chosen = NULL;
  int found = 0;
  for (; !chosen && found < HELD && held[found]; found++) {
    REQUIRE(held[found]->program->header->sizes == count, WRONG);
    const char *problem = xg_has_sizes(held[found], machine->sizes)
                              ? NULL
                              : xg_set_sizes(held[found], machine->sizes);
    REQUIRE(!problem || problem == XG_OTHER_SIZES, problem);
    if (!problem) chosen = held[found];
  }
  if (!chosen) {
    // A program that is given back may be freed.
    PROPAGATE(close_queue(machine));
    REQUIRE(chosen = source->borrow(source, block, call, machine->sizes, count), XG_OTHER_SIZES);
    found == HELD ? source->give_back(held[HELD - 1]) : (void)found++;
  }
  while (--found) held[found] = held[found - 1];
  held[0] = chosen;
  return NULL;
}

// Finds the memory for one port of a block.
static const char *connect(const Instance *flow, const Run *run, const Command *argument,
                           const Instance *block, int64_t port, Slot *place) {
  Machine *machine = flow->state;
  const int64_t size = block->port_sizes[port], a = argument->a;
  REQUIRE(size >= 0, "out of memory: a value is too large to hold");
  const bool is_input = argument->kind == COMMAND_input || argument->kind == COMMAND_counter;
  REQUIRE(is_input == (port < block->program->header->inputs), WRONG);
  switch (argument->kind) {
  case COMMAND_new_slot:
    REQUIRE(!machine->slots.items[a].is_set, WRONG);
    PROPAGATE(xg_fill_slot(&machine->slots, a, block->program, size));
    // fall through
  case COMMAND_same_slot: REQUIRE(machine->slots.items[a].memory, WRONG); // fall through
  case COMMAND_input: *place = machine->slots.items[a]; break;
  case COMMAND_counter:
  case COMMAND_variable:
    *place = (Slot){(char *)&machine->variables[a], sizeof(int64_t), .is_set = true};
    break;
  case COMMAND_port: {
    const int64_t own = flow->program->header->inputs + a;
    const bool on_device = run->on_device && run->on_device[own];
    *place = (Slot){run->ports[own], flow->port_sizes[own], on_device, true, NULL};
    if (place->data) break;
    place->data = run->caller ? run->caller->new_output(run->caller, a, block, port) : NULL;
    place->size = size;
    REQUIRE(place->data, "out of memory: an output is too large to hold");
    break;
  }
  default: return WRONG;
  }
  REQUIRE(place->is_set, WRONG);
  REQUIRE(place->size == size, "a branch or a loop gave a value of another size than it declares");
  return NULL;
}

static const char *make_scratch(Machine *machine, const Instance *block) {
  if (block->workspace_size <= machine->scratch_used) return NULL;
  if (machine->scratch)
    xg_return_block(&machine->workspace, machine->scratch, machine->scratch_used);
  machine->scratch =
      xg_take_block(&machine->workspace, block->workspace_size, block->wants_huge_pages);
  machine->scratch_used = machine->scratch ? block->workspace_size : 0;
  return machine->scratch ? NULL : "out of memory: the intermediate values are too large to hold";
}

static const char *run_observed(Instance *block, Run *run, FlowCaller *caller, int64_t call) {
  run->stage_seconds = calloc((size_t)xg_most_stages(block->program) + 1, sizeof(double));
  REQUIRE(run->stage_seconds, "out of memory");
  const char *problem = block->program->device->run(block, run);
  if (!problem && !caller->observe(caller, call, block, run->stage_seconds)) problem = XG_STOPPED;
  free(run->stage_seconds);
  return problem;
}

static const char *call(const Instance *flow, const Run *run, const Command *at) {
  Machine *machine = flow->state;
  const Command *arguments = at + 1, *end = arguments + at->b;
  int64_t count = 0;
  for (; arguments < end && arguments->kind == COMMAND_size; arguments++)
    machine->sizes[count++] = machine->variables[arguments->a];
  machine->silent_calls = is_silent(arguments, end) ? machine->silent_calls + 1 : 0;
  if (!machine->silent_calls) PROPAGATE(close_queue(machine));
  const int64_t position = at - code_of(xg_flow_of(flow->program));
  PROPAGATE(select_program(machine, flow->program->context, at->a, position, count));
  Instance *block = machine->held[at->a][0];
  REQUIRE(block->program->port_count == end - arguments, WRONG);
  Run inner = {.ports = machine->ports, .should_stop = run->should_stop, .argument = run->argument};
  for (int64_t port = 0; port < block->program->port_count; port++) {
    Slot place;
    PROPAGATE(connect(flow, run, &arguments[port], block, port, &place));
    machine->ports[port] = place.data;
    if ((machine->on_device[port] = place.on_device)) inner.on_device = machine->on_device;
  }
  PROPAGATE(make_scratch(machine, block));
  machine->unclocked += block->is_brief ? 1 : BRIEF_CALLS;
  inner.workspace = machine->scratch ? machine->scratch->start : NULL;
  if (run->caller && run->caller->observe)
    return run_observed(block, &inner, run->caller, position);
  const Device *device = block->program->device;
  if (device->enqueue && machine->silent_calls > UNQUEUED_CALLS)
    return enqueue(machine, block, &inner);
  return device->run(block, &inner);
}

static const char *poll(const Instance *flow, const Run *run, double *next) {
  REQUIRE(!*((const BlockSource *)flow->program->context)->is_closed, "the session is closed");
  Machine *machine = flow->state;
  if (!run->should_stop || ++machine->unclocked < BRIEF_CALLS) return NULL;
  machine->unclocked = 0;
  const double now = xg_seconds();
  if (now < *next) return NULL;
  if (*next) PROPAGATE(close_queue(machine));
  REQUIRE(!*next || !run->should_stop(run->argument), XG_STOPPED);
  *next = now + XG_POLL_SECONDS;
  return NULL;
}

static const char *interpret(const Instance *flow, const Run *run) {
  Machine *machine = flow->state;
  const Command *code = code_of(xg_flow_of(flow->program));
  double next_poll = 0;
  for (int64_t i = 0, end = xg_flow_of(flow->program)->commands; i < end; i++) {
    const Command *at = &code[i];
    bool jumps = false;
    switch (at->kind) {
    case COMMAND_call:
      PROPAGATE(call(flow, run, at));
      i += at->b;
      break;
    case COMMAND_share: xg_share_slot(&machine->slots, at->a, at->b); break;
    case COMMAND_drop: xg_empty_slot(&machine->slots, at->a); break;
    case COMMAND_count: machine->variables[at->a]++, machine->variables[at->b]--; break;
    case COMMAND_jump: jumps = true; break;
    case COMMAND_jump_if: jumps = machine->variables[at->a]; break;
    case COMMAND_jump_unless: jumps = !machine->variables[at->a]; break;
    case COMMAND_jump_if_sole: jumps = xg_is_sole_slot(&machine->slots, at->a); break;
    default: return WRONG;
    }
    if (jumps && at->b <= i) PROPAGATE(poll(flow, run, &next_poll));
    if (jumps) i = at->b - 1;
  }
  return NULL;
}

static const char *run(Instance *flow, const Run *run) {
  Machine *machine = flow->state;
  const Header *header = flow->program->header;
  memcpy(machine->variables, flow->registers + 1, (size_t)header->sizes * sizeof(int64_t));
  for (int64_t i = 0; i < header->inputs; i++)
    machine->slots.items[i] =
        (Slot){run->ports[i], flow->port_sizes[i], run->on_device && run->on_device[i], true, NULL};
  machine->silent_calls = 0;
  const char *problem = interpret(flow, run), *earlier = close_queue(machine);
  if (earlier && problem != XG_STOPPED) problem = earlier;
  xg_end_run(&machine->slots);
  if (machine->scratch)
    xg_return_block(&machine->workspace, machine->scratch, machine->scratch_used);
  machine->scratch = NULL, machine->scratch_used = 0;
  return problem;
}

const Device xg_flow = {.check = check, .prepare = prepare, .run = run, .forget = forget};
