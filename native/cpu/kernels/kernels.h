// What kernels call in each other.
#pragma once

#include "ending.h"

#define DECLARE_KERNEL(name) KERNEL(name);
KERNELS(DECLARE_KERNEL)

// Strides of a matrix, in bytes.
typedef struct Strides {
  int64_t row, column;
} Strides;

#define copy_matrix PER_ISA(copy_matrix)
void copy_matrix(char *to, Strides to_strides, const char *from, Strides from_strides, int64_t rows,
                 int64_t columns, int64_t size);

#define PLACE(name) name,
enum { PLACES(PLACE) };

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

INLINE bool clamps(const Finish *finish) {
  return finish->low > -INFINITY || finish->high < INFINITY;
}

// Whether an `Ending`, after any float residual, is the whole finish.
INLINE bool ends_in_registers(const Call *call) {
  const Finish *finish = call->parameters;
  if (!finish->rounds) return !call->data[SCALE] && activates_in_registers(finish->activation);
  return (ADDS_IN_TILES || !call->data[RESIDUAL]) && call->operands[OUT].size == 1;
}

// Copies a panel's part of a vector that may be absent, and pads it with zeros.
INLINE void load_panel(char *panel, const char *vector, int64_t column, int64_t columns) {
  for (int64_t c = 0; c < columns; c += LANES)
    store(panel + 4 * c, vector ? load_up_to(vector + 4 * (column + c), columns - c) : splat(0));
}

INLINE Ending unscaled_ending(const Call *call) {
  const Finish *finish = call->parameters;
  return (Ending){.clamps = clamps(finish),
                  .low = (float)finish->low,
                  .high = (float)finish->high,
                  .activation = (int)finish->activation,
                  .size = (int)call->operands[OUT].size,
                  .zero_points = (int32_t)finish->zero_point * 0x10001,
                  .flip = (int32_t)finish->output_flip};
}

INLINE Addition addition_of(const Finish *finish) {
  return (Addition){(float)finish->first_low + ROUNDER,
                    (float)finish->first_high + ROUNDER,
                    (float)finish->residual_flip + ROUNDER,
                    (float)finish->residual_zero + ROUNDER,
                    (float)finish->first_scale,
                    (float)finish->residual_scale,
                    (float)finish->output_scale,
                    1 / (float)finish->output_scale};
}

// `scale` has room for a panel.
INLINE Ending ending_of(const Call *call, char *scale, int64_t column, int64_t columns) {
  Ending ending = unscaled_ending(call);
  if (!((const Finish *)call->parameters)->rounds) return ending;
  load_panel(scale, call->data[SCALE], column, columns);
  ending.scale = scale;
  return ending;
}

// Evenly spaced addresses. It may write a few more than `count`.
INLINE void list_evenly(const char **list, const char *first, int64_t step, int64_t count) {
  typedef uint64_t Addresses __attribute__((vector_size(VECTOR_BYTES)));
  Addresses addresses = {0};
  UNROLLED(i, LANES / 2) addresses[i] = (uint64_t)i;
  addresses = addresses * (uint64_t)step + (uintptr_t)first;
  for (int64_t i = 0; i < count; i += LANES / 2, addresses += (uint64_t)step * (LANES / 2))
    store(list + i, (Floats)addresses);
}

// Keeps the compiler from computing ahead what depends on x, which would overflow the registers.
#define OPAQUE(x) __asm__ volatile("" : "+r"(x))

#define finish_sums PER_ISA(finish_sums)
void finish_sums(const Call *call, const Sums *sums);

// After a short sum, whose weights stay in L1, fewer stores let the next tile start sooner.
INLINE int tile_height(const Dot *dot, int vectors, int64_t steps) {
  const int height = dot->rows[vectors - 1];
  return steps <= 128 && height * vectors == 24 ? 18 / vectors : height;
}

// Runs a dot's tiles over any count of rows, in tiles of nearly equal height.
INLINE void multiply_rows(const Dot *dot, Tiles *tiles, int64_t row, int64_t rows) {
  int vectors = tiles->vectors - 1;
  int count = ((int)rows + tiles->height - 1) / tiles->height;
  int height = (int)rows / count, taller = (int)rows % count;
  if (taller) dot->tiles[vectors][height](tiles, row, taller);
  dot->tiles[vectors][height - 1](tiles, row + taller * (height + 1), count - taller);
}
