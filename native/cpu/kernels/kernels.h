// What kernels call in each other.
#pragma once

#include "register_epilogue.h"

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

INLINE bool clamps(const Epilogue *epilogue) {
  return epilogue->low > -INFINITY || epilogue->high < INFINITY;
}

// Whether the whole epilogue can run while the sums are still in registers.
INLINE bool epilogue_runs_in_registers(const Call *call) {
  const Epilogue *epilogue = call->parameters;
  if (!epilogue->rounds) return !call->data[SCALE] && activates_in_registers(epilogue->activation);
  return (ADDS_IN_TILES || !call->data[RESIDUAL]) && call->operands[OUT].size == 1;
}

// Copies a panel's part of a vector that may be absent, and pads it with zeros.
INLINE void load_panel(char *panel, const char *vector, int64_t column, int64_t columns) {
  for (int64_t c = 0; c < columns; c += LANES)
    store(panel + 4 * c, vector ? load_up_to(vector + 4 * (column + c), columns - c) : splat(0));
}

INLINE RegisterEpilogue unscaled_epilogue(const Call *call) {
  const Epilogue *epilogue = call->parameters;
  return (RegisterEpilogue){.clamps = clamps(epilogue),
                            .low = (float)epilogue->low,
                            .high = (float)epilogue->high,
                            .activation = (int)epilogue->activation,
                            .size = (int)call->operands[OUT].size,
                            .zero_points = (int32_t)epilogue->zero_point * 0x10001,
                            .flip = (int32_t)epilogue->output_flip};
}

INLINE Addition addition_of(const Epilogue *epilogue) {
  return (Addition){(float)epilogue->first_low + ROUNDER,
                    (float)epilogue->first_high + ROUNDER,
                    (float)epilogue->residual_flip + ROUNDER,
                    (float)epilogue->residual_zero + ROUNDER,
                    (float)epilogue->first_scale,
                    (float)epilogue->residual_scale,
                    (float)epilogue->output_scale,
                    1 / (float)epilogue->output_scale};
}

// `scale` has room for a panel.
INLINE RegisterEpilogue register_epilogue(const Call *call, char *scale, int64_t column,
                                          int64_t columns) {
  RegisterEpilogue epilogue = unscaled_epilogue(call);
  if (!((const Epilogue *)call->parameters)->rounds) return epilogue;
  load_panel(scale, call->data[SCALE], column, columns);
  epilogue.scale = scale;
  return epilogue;
}

// Evenly spaced addresses. It may write a few more than `count`.
INLINE void list_evenly(const char **list, const char *first, int64_t stride, int64_t count) {
  typedef uint64_t Addresses __attribute__((vector_size(VECTOR_BYTES)));
  Addresses addresses = {0};
  UNROLLED(i, LANES / 2) addresses[i] = (uint64_t)i;
  addresses = addresses * (uint64_t)stride + (uintptr_t)first;
  for (int64_t i = 0; i < count; i += LANES / 2, addresses += (uint64_t)stride * (LANES / 2))
    store(list + i, (Floats)addresses);
}

// Keeps the compiler from computing ahead what depends on x, which would overflow the registers.
#define OPAQUE(x) __asm__ volatile("" : "+r"(x))

#define apply_epilogue PER_ISA(apply_epilogue)
void apply_epilogue(const Call *call, const Sums *sums);

// Whether an operand is too large to still be in cache, so that prefetching it pays.
INLINE bool is_far(const Call *call, int index) {
  const Operand *operand = &call->operands[index];
  return operand->storage != STORAGE_window && operand->rows * operand->row > 64 << 10;
}

INLINE void fetch_row(const char *row, int64_t size, const int vectors) {
  UNROLL for (int offset = 0; offset < vectors * VECTOR_BYTES;
              offset += 64) if (!offset || offset < size * vectors * LANES)
      __builtin_prefetch(row + offset);
}

INLINE void fetch_results(const Tiles *t, int64_t row, const int rows, const int vectors) {
  if (!t->fetches_out) return;
  UNROLLED(i, rows) fetch_row(t->out[row + i] + t->out_offset, t->epilogue.size, vectors);
  if (t->residual)
    UNROLLED(i, rows)
      fetch_row(t->residual[row + i] + t->residual_offset, t->residual_size, vectors);
}

// After a short sum, whose weights stay in L1, fewer stores let the next tile start sooner.
INLINE int tile_height(const Dot *dot, int vectors, int64_t words) {
  const int height = dot->rows[vectors - 1];
  return words <= 128 && height * vectors == 24 ? 18 / vectors : height;
}

// Runs a dot's tiles over any count of rows, in tiles of nearly equal height.
INLINE void multiply_rows(const Dot *dot, Tiles *tiles, int64_t row, int64_t rows) {
  int vectors = tiles->vectors - 1;
  int count = ((int)rows + tiles->height - 1) / tiles->height;
  int height = (int)rows / count, taller = (int)rows % count;
  if (taller) dot->tiles[vectors][height](tiles, row, taller);
  dot->tiles[vectors][height - 1](tiles, row + taller * (height + 1), count - taller);
}
