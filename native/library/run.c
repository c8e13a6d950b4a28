// Runs a program: finds the sizes, picks an instance, and connects its ports.
#include <stdlib.h>
#include <string.h>

#include "library.h"

// Unless it succeeds, `*instance` is NULL.
static const char *take_instance(xgraph_program *self, ProgramSet *set, const int64_t *sizes,
                                 int64_t size_count, Instance **instance) {
  const char *problem = XG_OTHER_SIZES;
  *instance = NULL;
  xg_lock(&self->lock);
  for (int64_t tried = 0; problem == XG_OTHER_SIZES && tried < set->count; tried++) {
    if (tried) set->recent = (set->recent + 1) % set->count;
    Program *program = &set->programs[set->recent];
    if (program->header->sizes == size_count) problem = xg_take_instance(program, sizes, instance);
  }
  xg_unlock(&self->lock);
  return problem;
}

static void return_instance(xgraph_program *self, Instance *instance) {
  xg_lock(&self->lock);
  xg_return_instance(instance);
  xg_unlock(&self->lock);
}

// The numbers as text, each with its name if there are `ranges`.
static const char *list_sizes(char *text, size_t room, const int64_t *sizes, size_t count,
                              const xgraph_range *ranges) {
  *text = 0;
  for (size_t i = 0, used = 0; i < count && used < room; i++)
    used +=
        (size_t)snprintf(text + used, room - used, "%s%s%s%lld", i ? ", " : "",
                         ranges ? ranges[i].name : "", ranges ? " = " : "", (long long)sizes[i]);
  return text;
}

// One call of `xgraph_run`.
typedef struct Call {
  FlowCaller caller;
  xgraph_program *program;
  State *state;
  xgraph_tensor *outputs;
  int64_t *sizes;
  char **ports;
  bool *on_device;
  // For each value of the state: its update, if that is open.
  xgraph_tensor *updates;
  HostValue *open;
  // What has gone wrong in a function that the flow called.
  xgraph_status status;
} Call;

// The innermost call on this thread. `should_stop` may make another.
static _Thread_local Call *current;

static Instance *borrow(BlockSource *source, int64_t block, int64_t call, const int64_t *sizes,
                        int64_t count) {
  (void)call;
  xgraph_program *self = OWNER(source, xgraph_program, blocks);
  Instance *instance;
  const char *problem = take_instance(self, &self->sets[1 + block], sizes, count, &instance);
  char text[256];
  current->status =
      problem != XG_OTHER_SIZES
          ? xg_status_of(problem, XGRAPH_RUN_FAILED)
          : xg_fail(XGRAPH_BAD_SIZE,
                    "a part of the graph has no code for the sizes (%s) that it met during the"
                    " run; it does not take them, or they are over --most-found",
                    list_sizes(text, sizeof text, sizes, (size_t)count, NULL));
  return instance;
}

static void give_back(Instance *instance) {
  return_instance(OWNER(instance->program->run_count, xgraph_program, run_count), instance);
}

void xg_serve_blocks(xgraph_program *self) {
  self->blocks = (BlockSource){borrow, give_back, &self->is_closed};
}

// Gives memory to one of the graph's outputs, or to an open update, for a port of an instance.
static xgraph_status make_output(Call *call, size_t output, const Instance *instance, int64_t index,
                                 char **data) {
  const xgraph_description *about = &call->program->description;
  const bool is_update = output >= about->output_count;
  const size_t value = output - about->output_count;
  xgraph_tensor *tensor = is_update ? &call->updates[value] : &call->outputs[output];
  // The states' descriptions follow the outputs'.
  const xgraph_port *info = &about->outputs[output];
  const Port *port = &instance->program->ports[index];
  EXPECT(xg_has_type(port, info), XGRAPH_DAMAGED, DAMAGE "an output is of another type");
  int64_t shape[MAX_RANK];
  xg_port_shape(instance, index, shape);
  TRY(xg_shape_tensor(tensor, is_update ? "state" : "output", info, shape));
  *data = tensor->data;
  if (is_update) call->open[value] = (HostValue){tensor->data, tensor->shape};
  return XGRAPH_OK;
}

static char *new_output(FlowCaller *caller, int64_t output, const Instance *block, int64_t port) {
  Call *call = (Call *)caller;
  char *data = NULL;
  call->status = make_output(call, (size_t)output, block, port, &data);
  return data;
}

static bool overlap(const xgraph_tensor *a, const xgraph_tensor *b) {
  const uintptr_t x = (uintptr_t)a->data, y = (uintptr_t)b->data;
  return x && y && a->size && b->size && (x < y ? y - x < a->size : x - y < b->size);
}

static xgraph_status read_arguments(Call *call, const xgraph_tensor *inputs) {
  const xgraph_description *about = &call->program->description;
  for (size_t i = 0; i < about->range_count; i++) call->sizes[i] = -1;
  for (size_t i = 0; i < about->input_count; i++) {
    TRY(xg_match_tensor(&inputs[i], "input", &about->inputs[i], call->program->programs, (int64_t)i,
                        call->sizes));
    call->ports[i] = xg_tensor_data(&inputs[i]);
  }
  for (size_t i = 0; i < about->output_count; i++)
    for (size_t j = 0; call->outputs[i].data && j < about->input_count + i; j++)
      EXPECT(!overlap(&call->outputs[i],
                      j < about->input_count ? &inputs[j] : &call->outputs[j - about->input_count]),
             XGRAPH_BAD_ARGUMENT, "output '%s' overlaps '%s'", about->outputs[i].name,
             about->inputs[j].name);
  for (size_t i = 0; i < about->range_count; i++) {
    const xgraph_range *range = &about->ranges[i];
    const int64_t size = call->sizes[i] < 0 && call->state ? call->state->sizes[i] : call->sizes[i];
    EXPECT(range->least <= size && size <= range->greatest, XGRAPH_BAD_SIZE,
           "'%s' is %lld, but the program was compiled for %lld to %lld", range->name,
           (long long)size, (long long)range->least, (long long)range->greatest);
  }
  return XGRAPH_OK;
}

static xgraph_status connect(Call *call, const xgraph_tensor *inputs, const Instance *instance) {
  const xgraph_description *about = &call->program->description;
  for (size_t i = 0; i < about->input_count; i++)
    EXPECT((uint64_t)instance->port_sizes[i] <= (inputs[i].data ? inputs[i].size : 0),
           XGRAPH_DAMAGED, DAMAGE "its programs differ in their inputs");
  for (size_t i = 0; i < about->output_count; i++) {
    const int64_t port = instance->program->header->inputs + (int64_t)i;
    // A flow asks for an open output once it knows the shape.
    if (instance->program->device != &xg_flow || instance->port_sizes[port] >= 0)
      TRY(make_output(call, i, instance, port, &call->ports[port]));
  }
  if (!call->state) return XGRAPH_OK;
  return xg_status_of(xg_connect_state(call->state, instance, call->ports, call->on_device),
                      XGRAPH_DAMAGED);
}

static xgraph_status execute(Call *call, Instance *instance) {
  xgraph_program *self = call->program;
  const size_t size = instance->workspace_size;
  xg_lock(&self->lock);
  Block *block = size ? xg_take_block(&self->workspace, size, instance->wants_huge_pages) : NULL;
  xg_unlock(&self->lock);
  EXPECT(block || !size, XGRAPH_OUT_OF_MEMORY,
         "out of memory: the run needs %llu bytes for intermediate values",
         (unsigned long long)size);
  const Run run = {.ports = call->ports,
                   .on_device = call->state && self->gpu ? call->on_device : NULL,
                   .workspace = block ? block->start : NULL,
                   .should_stop = self->options.should_stop,
                   .argument = self->options.argument,
                   .caller = &call->caller};
  if (call->state) xg_start_update(call->state);
  Call *outer = current;
  current = call;
  const char *problem = instance->program->device->run(instance, &run);
  current = outer;
  xg_lock(&self->lock);
  if (block) xg_return_block(&self->workspace, block, size);
  xg_unlock(&self->lock);
  TRY(call->status ? call->status : xg_status_of(problem, XGRAPH_RUN_FAILED));
  return call->state ? xg_status_of(xg_finish_update(call->state, call->open), XGRAPH_RUN_FAILED)
                     : XGRAPH_OK;
}

static xgraph_status refuse_sizes(const Call *call, const char *problem) {
  if (problem != XG_OTHER_SIZES) return xg_status_of(problem, XGRAPH_BAD_SIZE);
  const xgraph_description *about = &call->program->description;
  char text[256];
  return xg_fail(XGRAPH_BAD_SIZE, "the graph does not take %s; a Session in Python says why",
                 list_sizes(text, sizeof text, call->sizes, about->range_count, about->ranges));
}

static xgraph_status run(Call *call, const xgraph_tensor *inputs) {
  xgraph_program *self = call->program;
  TRY(read_arguments(call, inputs));
  bool has_room = true;
  if (call->state) TRY(refuse_sizes(call, xg_plan_run(call->state, &has_room)));
  Instance *instance;
  TRY(refuse_sizes(call, take_instance(self, self->sets, call->sizes, self->programs->header->sizes,
                                       &instance)));
  xgraph_status status =
      has_room ? XGRAPH_OK : xg_status_of(xg_make_room(call->state), XGRAPH_RUN_FAILED);
  if (!status) status = connect(call, inputs, instance);
  if (!status) status = execute(call, instance);
  return_instance(self, instance);
  return status;
}

static xgraph_status call_with(xgraph_program *self, State *state, const xgraph_tensor *inputs,
                               xgraph_tensor *outputs) {
  const size_t ports = (size_t)self->programs->port_count, sizes = self->description.range_count;
  const size_t open = self->index.header->is_flow ? self->description.state_count : 0;
  Call call = {{new_output, NULL}, self, state, .outputs = outputs};
  EXPECT_MEMORY(call.updates = calloc(1, open * (sizeof(xgraph_tensor) + sizeof(HostValue)) +
                                             sizes * sizeof(int64_t) +
                                             ports * (sizeof(char *) + sizeof(bool))));
  HostValue *values = (HostValue *)(call.updates + open);
  call.open = open ? values : NULL;
  call.ports = (char **)((int64_t *)(values + open) + sizes);
  call.sizes = state ? state->run_sizes : (int64_t *)(values + open);
  call.on_device = (bool *)(call.ports + ports);
  const xgraph_status status = run(&call, inputs);
  for (size_t i = 0; i < open; i++) xgraph_free_tensor(&call.updates[i]);
  free(call.updates);
  return status;
}

xgraph_status xgraph_run(xgraph_program *self, xgraph_state *state, const xgraph_tensor *inputs,
                         size_t input_count, xgraph_tensor *outputs, size_t output_count) {
  EXPECT(self && (inputs || !input_count) && (outputs || !output_count), XGRAPH_BAD_ARGUMENT,
         "xgraph_run needs a program, and its tensors");
  const xgraph_description *about = &self->description;
  EXPECT(input_count == about->input_count && output_count == about->output_count,
         XGRAPH_BAD_ARGUMENT, "the program has %d inputs and %d outputs, not %llu and %llu",
         (int)about->input_count, (int)about->output_count, (unsigned long long)input_count,
         (unsigned long long)output_count);
  EXPECT(state || !about->state_count, XGRAPH_BAD_ARGUMENT,
         "the program has state; pass one from xgraph_new_state");
  if (!state) return call_with(self, NULL, inputs, outputs);
  EXPECT(state->program == self, XGRAPH_BAD_ARGUMENT, "the state belongs to another program");
  TRY(xg_hold_state(state));
  return xg_leave_state(state, call_with(self, state->state, inputs, outputs));
}
