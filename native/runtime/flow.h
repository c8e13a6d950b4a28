// A *flow* is the program of a graph that has branches, loops or sizes found at run time. Its code
// calls *blocks*, which are the parts of the graph between those. Each block has ordinary programs.
//
// Tensors pass between blocks in *slots*, and stay on the blocks' device. Sizes and predicates come
// back to the host, in *variables*. The first slots are the graph's inputs, and the first variables
// its dynamic sizes. An output with a dimension of -1 is *open*: its block decides its shape.
#pragma once

#include "program.h"

// The code is a Flow, and then its Commands.
#define FLOW_FIELDS(I, F) I(slots) I(variables) I(blocks) I(commands)
#define COMMAND_FIELDS(I, F) I(kind) I(a) I(b)
#define FLOW_RECORDS(X) X(Flow, FLOW_FIELDS) X(Command, COMMAND_FIELDS)
FLOW_RECORDS(DECLARE_RECORD)

// `call` runs block a. The b commands after it give the block's sizes, inputs and outputs:
//   size         is variable a
//   input        is slot a
//   counter      is an input that comes from variable a
//   new_slot     is an output, for which the empty slot a gets memory
//   same_slot    is an output that is written over slot a
//   variable     is an output that goes to variable a
//   port         is an output that goes to the flow's own output number a
// `share` makes slot a refer to the memory of slot b, and `drop` empties slot a.
// `count` adds 1 to variable a, and takes 1 from variable b.
// The jumps go to command b: always, if variable a is or is not 0, or if only slot a refers to
// its memory.
#define COMMANDS(X)                                                                            \
  X(call) X(size) X(input) X(counter) X(new_slot) X(same_slot) X(variable) X(port) X(share) X(drop) X(count) X(jump)   \
  X(jump_if) X(jump_unless) X(jump_if_sole)
#define COMMAND_ID(name) COMMAND_##name,
enum { COMMANDS(COMMAND_ID) COMMAND_COUNT };

// A flow's context: where it gets the programs of its blocks.
typedef struct BlockSource {
  // An instance of the block that is ready for the sizes, or NULL. `call` is a position in the
  // code.
  Instance *(*borrow)(struct BlockSource *, int64_t block, int64_t call, const int64_t *sizes,
                      int64_t count);
  void (*give_back)(Instance *);
  // Once it is set, runs end.
  const _Atomic bool *is_closed;
} BlockSource;

// What a run of a flow asks of its caller.
typedef struct FlowCaller {
  // Host memory for an output whose address in the run is NULL. Returns NULL if there is none.
  char *(*new_output)(struct FlowCaller *, int64_t output, const Instance *block, int64_t port);
  // NULL, or it gets the seconds of each stage after every call. Returns false to end the run.
  bool (*observe)(struct FlowCaller *, int64_t call, const Instance *block, const double *seconds);
} FlowCaller;

XG_SHARED extern const Device xg_flow;

static inline const Flow *xg_flow_of(const Program *program) { return (const Flow *)program->code; }
