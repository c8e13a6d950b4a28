// What kernels call in each other.
#pragma once

#include "vector.h"

#define DECLARE_KERNEL(name) KERNEL(name);
KERNELS(DECLARE_KERNEL)

// Strides of a matrix, in bytes.
typedef struct Strides {
  int64_t row, column;
} Strides;

#define copy_matrix PER_ISA(copy_matrix)
void copy_matrix(char *to, Strides to_strides, const char *from, Strides from_strides, int64_t rows,
                 int64_t columns, int64_t size);

// The operands of the kernels that end in a `Finish`. Vectors have one element for each channel.
enum { OUT, INPUT, WEIGHTS, START, RESIDUAL, SCALE, BIAS, COLUMN_SUMS, WEIGHT_ZEROS, ROW_PARAMETERS };

// Sums for some pixels and for `columns` channels from `column` on, and where they go.
typedef struct Sums {
  const char *values;
  int64_t stride, rows, column, columns;
  // For each row, the address of channel 0.
  char *const *out;
  const char *const *residual;
  // NULL, or each row's own scale.
  const float *row_scales;
} Sums;

// Whether a kernel can do all of the finish itself: add a residual, clamp, and store.
INLINE bool finishes_simply(const Call *call) {
  const Finish *finish = call->parameters;
  return !call->data[SCALE] && !finish->activation;
}

INLINE bool clamps(const Finish *finish) {
  return finish->low > -INFINITY || finish->high < INFINITY;
}

#define finish_sums PER_ISA(finish_sums)
void finish_sums(const Call *call, const Sums *sums);

// Runs a dot's tiles over any count of rows, in tiles of nearly equal height.
INLINE void multiply_rows(const Dot *dot, Tiles *tiles, int64_t row, int64_t rows) {
  if (dot->whole) {
    dot->whole(tiles, row, rows);
    return;
  }
  int vectors = (int)((tiles->columns - 1) / LANES);
  int count = ((int)rows + dot->rows[vectors] - 1) / dot->rows[vectors];
  int height = (int)rows / count, taller = (int)rows % count;
  if (taller) dot->tiles[vectors][height](tiles, row, taller);
  dot->tiles[vectors][height - 1](tiles, row + taller * (height + 1), count - taller);
}
