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
enum {
  OUT,
  INPUT,
  WEIGHTS,
  START,
  RESIDUAL,
  SCALE,
  BIAS,
  COLUMN_SUMS,
  WEIGHT_ZEROS,
  ROW_PARAMETERS
};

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
  if (!finish->rounds) return !call->data[SCALE] && !finish->activation;
  return !call->data[RESIDUAL] && finish->unit == 1;
}

// Copies a panel's part of a vector that may be absent, and pads it with zeros.
INLINE void load_panel(char *panel, const char *vector, int64_t column, int64_t columns) {
  for (int64_t c = 0; c < columns; c += LANES)
    store(panel + 4 * c, vector ? load_up_to(vector + 4 * (column + c), columns - c) : splat(0));
}

// `scale` has room for a panel.
INLINE Ending ending_of(const Call *call, char *scale, int64_t column, int64_t columns) {
  const Finish *finish = call->parameters;
  if (finish->rounds) load_panel(scale, call->data[SCALE], column, columns);
  return (Ending){finish->rounds ? scale : NULL,
                  NULL,
                  clamps(finish),
                  (float)finish->low,
                  (float)finish->high,
                  (int)call->operands[OUT].size,
                  (int)finish->zero_point};
}

// Only a processor with the bfloat16 dot is asked to write that type.
#ifdef USE_AVX512
enum { WRITES_BFLOAT16 = true };
INLINE void store_bfloat16(char *to, Floats x, int64_t n) {
  __m256i halves;
  __asm__("vcvtneps2bf16 %1, %0" : "=v"(halves) : "v"(x));
  n >= LANES ? _mm256_storeu_si256((void *)to, halves)
             : _mm256_mask_storeu_epi16(to, lanes_below(n), halves);
}
#else
enum { WRITES_BFLOAT16 = false };
#define store_bfloat16(to, x, n) ((void)0)
#endif

INLINE void store_as(const int64_t size, char *to, Floats x, int64_t n, int32_t zero_point) {
  // Lanes past `n` may hold anything, so their sums must be free to wrap.
  if (size == 1)
    store_bytes(to, (Ints)((Words)round_to_ints(x) + (uint32_t)zero_point), n);
  else if (size == 2)
    store_bfloat16(to, x, n);
  else
    store_up_to(to, x, n);
}

#define store_tails PER_ISA(store_tails)
void store_tails(int size, char *const *to, const Floats *x, int count, int64_t n,
                 int32_t zero_point);

typedef Floats Registers[MAX_TILE_ROWS][MAX_TILE_VECTORS];
#define EACH_REGISTER(rows, vectors) UNROLLED(i, rows) UNROLLED(v, vectors)

INLINE void store_registers(const int size, int32_t zero_point, Registers sums, char *const *out,
                            int64_t offset, int64_t last, const int rows, const int vectors) {
  // Without masks, a partial store is much code: one loop does them all.
  const bool deferred = LANES < 16 && last < LANES;
  Floats tails[MAX_TILE_ROWS];
  char *ends[MAX_TILE_ROWS];
  UNROLLED(i, rows) {
    char *row = out[i] + offset;
    UNROLL for (int v = 0; v < vectors - 1; v++, row += size * LANES)
        store_as(size, row, sums[i][v], LANES, zero_point);
    if (deferred)
      tails[i] = sums[i][vectors - 1], ends[i] = row;
    else
      store_as(size, row, sums[i][vectors - 1], last, zero_point);
  }
  if (deferred) store_tails(size, ends, tails, rows, last, zero_point);
}

// The last vector of each row has `last` lanes. `rounds` is whether the ending has a scale.
INLINE void end_registers(const Ending *ending, const bool rounds, Registers sums, char *const *out,
                          int64_t offset, int64_t last, const int rows, const int vectors) {
  if (rounds)
    EACH_REGISTER(rows, vectors) sums[i][v] *= load(ending->scale + v * VECTOR_BYTES);
  if (rounds || ending->clamps) {
    const Floats low = splat(ending->low), high = splat(ending->high);
    EACH_REGISTER(rows, vectors) sums[i][v] = clamp(sums[i][v], low, high);
  }
#define STORE(size)                                                                                \
  (last >= LANES ? store_registers(size, ending->zero_point, sums, out, offset, LANES, rows,       \
      vectors)                                                                                     \
                 : store_registers(size, ending->zero_point, sums, out, offset, last, rows,        \
                     vectors))
  if (rounds && ending->size == 1) {
    STORE(1);
  } else if (!rounds && WRITES_BFLOAT16 && ending->size == 2) {
    STORE(2);
  } else {
    if (rounds)
      EACH_REGISTER(rows, vectors) sums[i][v] = round_even(sums[i][v]);
    STORE(4);
  }
#undef STORE
}

// Ends a tile of the matrix kernel, whose sums are floats if they are `real`.
INLINE void end_tile(const Tiles *t, int64_t row, Registers sums, const bool real, const int rows,
                     const int vectors) {
  const int64_t last = t->columns - (vectors - 1) * LANES;
  const Ending ending = t->ending;
  if (!real) {
    if (!ending.scale) {
      store_registers(4, 0, sums, t->out + row, 0, LANES, rows, vectors);
      return;
    }
    EACH_REGISTER(rows, vectors) sums[i][v] = to_floats((Ints)sums[i][v]);
    if (!ending.bias) {
      end_registers(&ending, true, sums, t->out + row, t->out_offset, last, rows, vectors);
      return;
    }
    EACH_REGISTER(rows, vectors)
      sums[i][v] =
          sums[i][v] * load(ending.scale + v * VECTOR_BYTES) + load(ending.bias + v * VECTOR_BYTES);
  }
  if (t->residual) {
    const char *const *residual = t->residual + row;
    const int64_t offset = t->residual_offset;
    if (last == LANES)
      EACH_REGISTER(rows, vectors) sums[i][v] += load(residual[i] + offset + v * VECTOR_BYTES);
    else
      EACH_REGISTER(rows, vectors)
        sums[i][v] +=
            load_up_to(residual[i] + offset + v * VECTOR_BYTES, v < vectors - 1 ? LANES : last);
  }
  end_registers(&ending, false, sums, t->out + row, t->out_offset, last, rows, vectors);
}

// Keeps the compiler from computing ahead what depends on x, which would overflow the registers.
#define OPAQUE(x) __asm__ volatile("" : "+r"(x))

#define finish_sums PER_ISA(finish_sums)
void finish_sums(const Call *call, const Sums *sums);

static const _Alignas(64) char no_start[4 * MAX_PANEL] = {0};

// Runs a dot's tiles over any count of rows, in tiles of nearly equal height.
INLINE void multiply_rows(const Dot *dot, Tiles *tiles, int64_t row, int64_t rows) {
  if (dot->whole) {
    dot->whole(tiles, row, rows);
    return;
  }
  int vectors = tiles->vectors - 1;
  int count = ((int)rows + dot->rows[vectors] - 1) / dot->rows[vectors];
  int height = (int)rows / count, taller = (int)rows % count;
  if (taller) dot->tiles[vectors][height](tiles, row, taller);
  dot->tiles[vectors][height - 1](tiles, row + taller * (height + 1), count - taller);
}
