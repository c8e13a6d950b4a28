// What the files behind xgraph.h share.
#pragma once

#include "../runtime/platform.h"

#define XGRAPH_API XG_EXPORTED
#include "../include/xgraph.h"

#include "../runtime/flow.h"
#include "../runtime/state.h"
#include "../runtime/workspace.h"
#include "records.h"

// A private copy of a file whose checksum is right.
typedef struct FileCopy {
  Block *block;
  int64_t size;
} FileCopy;

// The sections of a file's index.
typedef struct Index {
  const FileHeader *header;
  const Range *ranges;
  const PortInfo *ports;
  const StoredProgram *programs;
  const StoredConstant *constants;
  const int64_t *uses;
  const GpuNeeds *gpu;
  const char *layout, *code, *text;
} Index;

// The programs that serve all the sizes of a graph or of a block.
typedef struct ProgramSet {
  Program *programs;
  // Which of them ran last.
  int64_t count, recent;
} ProgramSet;

struct xgraph_program {
  // One for the caller, and one for each state.
  _Atomic int64_t references;
  xgraph_options options;
  xgraph_description description;
  char device_text[300];
  // The constants lie in the file's copy on the CPU. For a GPU, that is freed once they are there.
  FileCopy file;
  Index index;
  struct Gpu *gpu;
  const Device *device;
  void *context;
  // For each constant, and for each use of one.
  Region *constants, *uses;
  Program *programs, layout;
  ProgramSet *sets;
  BlockSource blocks;
  _Atomic int64_t run_count;
  _Atomic bool is_closed;
  // It guards the sets, the programs' spare instances and the workspace.
  Lock lock;
  Workspace workspace;
};

struct xgraph_state {
  xgraph_program *program;
  State *state;
  _Atomic bool is_in_use;
};

// errors.c. Both set the text of `xgraph_error`, and return the status.
xgraph_status xg_fail(xgraph_status status, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
// For a problem from the runtime, or NULL. `status` is for one that is of no known kind.
xgraph_status xg_status_of(const char *problem, xgraph_status status);

#define TRY(call)                                                                                  \
  for (xgraph_status failure = (call); failure;) return failure
#define EXPECT(condition, ...)                                                                     \
  if (!(condition)) return xg_fail(__VA_ARGS__)
#define EXPECT_MEMORY(pointer) EXPECT(pointer, XGRAPH_OUT_OF_MEMORY, "out of memory")
#define DAMAGE "the program is damaged: "

// file.c. It reads from `file`, or else from `bytes`.
typedef struct Source {
  FILE *file;
  const char *bytes;
  int64_t size;
} Source;
xgraph_status xg_copy_file(Source source, int threads, FileCopy *copy);
void xg_free_file(FileCopy *copy);

// index.c. It fills in the program's `index`, and its description but for the device.
xgraph_status xg_read_index(xgraph_program *program);
void xg_free_index(xgraph_program *program);

// gpu.c. It sets the program's `gpu`, `device`, `context`, `device_text` and `constants`.
xgraph_status xg_open_gpu(xgraph_program *program);
void xg_close_gpu(struct Gpu *gpu);

// run.c
void xg_serve_blocks(xgraph_program *program);

// states.c. Unless the first fails, the caller has the state until the second.
xgraph_status xg_hold_state(xgraph_state *state);
xgraph_status xg_leave_state(xgraph_state *state, xgraph_status status);

// tensors.c. `kind` is such as "input".
// Checks a caller's tensor against port `port` of a program, and notes its sizes as `xg_match_dim`.
xgraph_status xg_match_tensor(const xgraph_tensor *tensor, const char *kind,
                              const xgraph_port *info, const Program *program, int64_t port,
                              int64_t *sizes);
// Gives a tensor this shape, and memory for it.
xgraph_status xg_shape_tensor(xgraph_tensor *tensor, const char *kind, const xgraph_port *info,
                              const int64_t *shape);
static inline bool xg_has_type(const Port *port, const xgraph_port *info) {
  return port->rank == info->rank && port->element_size == (int64_t)xgraph_dtype_size(info->dtype);
}
// Never NULL, which would ask a flow to make an output.
char *xg_tensor_data(const xgraph_tensor *tensor);
