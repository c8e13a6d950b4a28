// What an instruction set supplies: kernels, and dot steps for the matrix kernel.
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

#include "records.h"

// One kernel call: rows [y0, y1) and channels [c0, c1) of one item.
typedef struct Call {
  const struct Isa *isa;
  const Step *step;
  const Operand *operands;
  const void *parameters;
  // Where each operand's first element is, or would be; NULL if the operand is absent.
  char *data[MAX_OPERANDS];
  int64_t y0, y1, c0, c1;
  char *scratch;
  atomic_bool *index_out_of_range;
} Call;

typedef void Kernel(const Call *);

enum { MAX_TILE_ROWS = 8, MAX_TILE_VECTORS = 4, MAX_PANEL = 64, MAX_SEGMENTS = 32 };

// Bytes [begin, end) of every input row.
typedef struct Segment {
  int64_t begin, end;
} Segment;

// out = clamp(start + input * weights + residual), for one panel of columns.
typedef struct Tiles {
  const char *const *input;
  const Segment *segments;
  int64_t segment_count;
  const char *weights;
  int64_t weight_step;
  // Weights that are needed next, and how far to read ahead in them for each step.
  const char *upcoming;
  int64_t upcoming_step;
  const char *start;
  int64_t start_step;
  char *const *out;
  const char *const *residual;
  int64_t out_offset, residual_offset, columns;
  bool clamps, fetches_out;
  float low, high;
  // Flips the sign bits of input bytes.
  uint32_t flip;
} Tiles;

// Computes `count` register tiles from `row` on.
typedef void TileFunction(Tiles *, int64_t row, int64_t count);

// A way to multiply and accumulate 4 bytes of input in each lane.
typedef struct Dot {
  const char *dtype;
  int lanes, vectors;
  bool signed_input;
  // For each count of vectors: the most rows in a tile, and a function for each count of rows.
  int rows[MAX_TILE_VECTORS];
  TileFunction *tiles[MAX_TILE_VECTORS][MAX_TILE_ROWS];
  // Or one function for any count of rows. It needs them gathered, and the steps padded.
  TileFunction *whole;
  int step_multiple;
  // Does a fixed count of multiply-adds in registers alone, and returns that count.
  double (*spin)(void);
} Dot;

typedef struct KernelSet {
  int lanes;
  Kernel *kernels[KERNEL_COUNT];
  // The names of the ops of elementwise programs, each followed by a space.
  const char *ops;
} KernelSet;

enum { DOT_FLOAT32, DOT_INT8, DOT_BFLOAT16, DOT_KINDS };

typedef struct Isa {
  const char *name;
  const KernelSet *set;
  // NULL where the instruction set has nothing faster than float32.
  const Dot *dots[DOT_KINDS];
} Isa;

// The instruction sets that this machine can run, slowest first.
const Isa *xg_isas(int *count);
