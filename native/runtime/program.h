// Programs, which threads share, and instances, which are programs filled in for a run's sizes.
// A function that returns a string gives NULL on success, or else says what is wrong.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "platform.h"
#include "records.h"

// No tensor has more elements, so no size is larger.
#define MAX_ELEMENTS ((int64_t)1 << 40)

typedef struct Region {
  char *data;
  int64_t size;
} Region;

typedef struct Program {
  const struct Device *device;
  // The device's state for all the programs of a session, if it has any.
  void *context;
  // For `xg_number_run`. The programs of a session share it, and their owner sets it.
  _Atomic int64_t *run_count;
  const Header *header;
  const int64_t *numbers, *guards;
  const Operation *operations;
  const Port *ports;
  const Buffer *buffers;
  const Table *tables;
  const Patch *patches;
  const char *code;
  const Region *constants;
  int64_t first_result, registers, port_count;
  // Instances that no run is using, the latest first. The owner serializes access to them.
  struct Instance *spare;
} Program;

// One run at a time may use an instance.
typedef struct Instance {
  const Program *program;
  // Whether everything below is filled in for the sizes in the registers.
  bool is_ready;
  int64_t *registers;
  // What `xg_port_size` gives for each port.
  int64_t *port_sizes;
  char *code;
  Region tables;
  bool numbers_runs;
  // The device sets these: the host memory that a run needs, whether that is enough to be worth
  // huge pages, and whether a run is over in about a microsecond.
  size_t workspace_size;
  bool wants_huge_pages, is_brief;
  // The device's own, which it frees in `forget`.
  void *state;
  // For the program's list of spare instances.
  struct Instance *next;
} Instance;

typedef struct Run {
  // The address of each input, then of each output.
  char *const *ports;
  // NULL, or for each port whether its address is on the device.
  const bool *on_device;
  // Aligned to 64 bytes.
  char *workspace;
  // NULL, or where to write how long each stage took.
  double *stage_seconds;
  // NULL, or a function that a long run calls now and then, on the caller's thread.
  bool (*should_stop)(void *);
  void *argument;
  // For a flow; see flow.h.
  struct FlowCaller *caller;
} Run;

// Without a handle from `allocate`, the address is the host's.
typedef struct Location {
  void *handle;
  char *address;
} Location;

// One side at least is on a device. If `from` has no address it writes zeros, a multiple of 4.
typedef struct Copy {
  Location to, from;
  int64_t size;
} Copy;

typedef struct Device {
  // Checks what does not depend on sizes.
  const char *(*check)(const Program *);
  // Completes and checks the patched code.
  const char *(*prepare)(Instance *);
  const char *(*run)(Instance *, const Run *);
  void (*forget)(Instance *);
  // NULL, or for a device with a clock of its own: runs that many times, and gives the seconds.
  const char *(*time)(Instance *, const Run *, long runs, double *seconds);
  // NULL, or for a device with memory of its own: gives the address and a handle for `release`.
  const char *(*allocate)(const Program *, int64_t size, char **address, void **handle);
  void (*release)(void *handle);
  const char *(*copy)(const Program *, const Copy *copies, int64_t count);
  // NULL, or for a device that can work while the host goes on. Once `open_queue` has succeeded,
  // the thread has the program's context to itself until `close_queue`, which waits for the work.
  // Meanwhile it may enqueue up to XG_MOST_QUEUED runs whose outputs are all on the device. A run
  // reads its host inputs at once. Its failure may be reported by any later one of these calls.
  const char *(*open_queue)(const Program *);
  const char *(*enqueue)(Instance *, const Run *);
  const char *(*close_queue)(const Program *);
} Device;

enum { XG_MOST_QUEUED = 256 };

// Results that callers tell apart by their address.
XG_SHARED extern const char XG_OTHER_SIZES[], XG_STOPPED[];
#define XG_OUT_OF_RANGE "an index is out of range for the axis that it gathers from or scatters to"
// The text lasts until this thread's next such call.
const char *xg_problem(const char *format, ...) __attribute__((format(printf, 1, 2)));
// For a custom op's kernel.
const char *xg_describe_failure(const char *name, int32_t status);
// How often a long run asks whether it should stop.
#define XG_POLL_SECONDS 0.05

// The bytes, which are aligned to 8, and the constants must outlive the program.
XG_SHARED const char *xg_load(Program *program, const Device *device, void *context, Region bytes,
                              const Region *constants, int64_t constant_count);
// Takes `count` items from the front of `rest`. Sets its size to -1 if they are not all there.
const void *xg_take(Region *rest, int64_t count, size_t item);

// Returns NULL if there is no memory.
XG_SHARED Instance *xg_new_instance(const Program *program);
XG_SHARED void xg_free_instance(Instance *instance);
XG_SHARED void xg_free_spare_instances(Program *program);

// Afterwards the instance is not ready.
XG_SHARED bool xg_passes_guards(Instance *instance, const int64_t *sizes);
// Returns XG_OTHER_SIZES if a guard fails.
XG_SHARED const char *xg_set_sizes(Instance *instance, const int64_t *sizes);

// Runs operations [first, end). Returns false if one overflows or divides by zero.
bool xg_evaluate(const Program *program, int64_t *registers, int64_t first, int64_t end);
const char *xg_fill_tables(Instance *instance);
// Fills in the tables that change with each run. A device calls it as a run starts.
void xg_number_run(Instance *instance);

static inline bool xg_has_sizes(const Instance *instance, const int64_t *sizes) {
  for (int64_t i = 0; i < instance->program->header->sizes; i++)
    if (instance->registers[1 + i] != sizes[i]) return false;
  return instance->is_ready;
}

static inline void xg_return_instance(Instance *instance) {
  Program *program = (Program *)instance->program;
  instance->next = program->spare;
  program->spare = instance;
}

// Gives a spare or new instance that is ready for the sizes. It may return XG_OTHER_SIZES.
static inline const char *xg_take_instance(Program *program, const int64_t *sizes,
                                           Instance **taken) {
  Instance *instance = program->spare;
  if (instance)
    program->spare = instance->next;
  else if (!(instance = xg_new_instance(program)))
    return "out of memory";
  const char *problem = xg_has_sizes(instance, sizes) ? NULL : xg_set_sizes(instance, sizes);
  problem ? xg_return_instance(instance) : (void)(*taken = instance);
  return problem;
}

static inline int64_t xg_dim_register(const Port *port, int axis) {
  return FIELD_AT(port, Port, dim0, axis);
}

static inline void xg_port_shape(const Instance *instance, int64_t index, int64_t *shape) {
  const Port *port = &instance->program->ports[index];
  for (int axis = 0; axis < port->rank; axis++)
    shape[axis] = instance->registers[xg_dim_register(port, axis)];
}

// Whether an input may have this size on an axis. Notes it in `sizes`, which start at -1.
static inline bool xg_match_dim(const Program *program, const Port *port, int axis, int64_t size,
                                int64_t *sizes) {
  const int64_t index = xg_dim_register(port, axis) - 1, named = program->header->sizes;
  if (index >= named)
    return index - named < program->header->numbers && size == program->numbers[index - named];
  if (sizes[index] < 0) sizes[index] = size;
  return sizes[index] == size;
}

// A stage takes at least a word of code.
static inline int64_t xg_most_stages(const Program *program) { return program->header->code / 8; }

// In bytes, or -1 if that overflows.
int64_t xg_port_size(const Instance *instance, int64_t port);

static inline char *xg_address(const Instance *instance, const Buffer *buffer, char *const *ports,
                               char *arena, char *tables) {
  switch (buffer->space) {
  case SPACE_port: return ports[buffer->index];
  case SPACE_constant: return instance->program->constants[buffer->index].data;
  default:
    return (buffer->space == SPACE_arena ? arena : tables) + instance->registers[buffer->offset];
  }
}

static inline bool xg_is_writable(const Program *program, const Buffer *buffer) {
  return buffer->space == SPACE_arena ||
         (buffer->space == SPACE_port && buffer->index >= program->header->inputs);
}

static inline bool xg_within(int64_t index, int64_t count) { return index >= 0 && index < count; }
static inline bool xg_is_count(int64_t count, int64_t most) { return count > 0 && count <= most; }

// The structure that a pointer is to a field of.
#define OWNER(pointer, type, field) ((type *)((char *)(pointer) - offsetof(type, field)))

#define REQUIRE(condition, problem)                                                                \
  if (!(condition)) return problem
#define PROPAGATE(call)                                                                            \
  for (const char *problem = (call); problem;) return problem
