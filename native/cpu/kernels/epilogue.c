// Applies an epilogue to sums of products that wait in L1, and writes the kernel's output.
#include "functions.h"
#include "kernels.h"
#include "rows.h"

void store_tails(char *const *to, const Floats *x, int count, int64_t n) {
  for (int i = 0; i < count; i++) store_up_to(to[i], x[i], n);
}

// A few rows go through each operation together. One long chain of dependent instructions at a time
// would fill the processor's queues and leave its units idle.
enum { GROUP = REGISTERS == 32 ? 6 : 4 };
#define EACH_ROW(i) UNROLLED(i, height)

typedef struct Group {
  const char *values[GROUP], *residual[GROUP];
  char *out[GROUP];
} Group;

// A group that passes the last row repeats it.
INLINE int64_t row_in_group(const Sums *sums, int64_t first, int i) {
  return least(first + i, sums->rows - 1);
}

INLINE Group group_at(const Sums *sums, int64_t first, bool adds, const int height) {
  Group group;
  EACH_ROW(i) {
    int64_t row = row_in_group(sums, first, i);
    group.values[i] = sums->values + row * sums->stride - 4 * sums->column;
    group.out[i] = sums->out[row];
    group.residual[i] = adds ? sums->residual[row] : NULL;
  }
  return group;
}

// Whole vectors get instructions without masks.
#define ALL_OR_PART(statement)                                                                     \
  do {                                                                                             \
    if (end - c >= LANES) {                                                                        \
      const int64_t left = LANES;                                                                  \
      EACH_ROW(i) statement;                                                                       \
    } else {                                                                                       \
      const int64_t left = end - c;                                                                \
      EACH_ROW(i) statement;                                                                       \
    }                                                                                              \
  } while (0)

INLINE void apply_real_epilogue(const Call *call, const Sums *sums, const int height) {
  const Epilogue *epilogue = call->parameters;
  const char *scales = call->data[SCALE], *biases = call->data[BIAS];
  const bool adds = call->data[RESIDUAL], limits = clamps(epilogue);
  const bool narrows = WRITES_BFLOAT16 && call->operands[OUT].size == 2;
  const int64_t end = sums->column + sums->columns, activation = epilogue->activation;
  const Floats low = splat((float)epilogue->low), high = splat((float)epilogue->high);
  for (int64_t first = 0; first < sums->rows; first += height) {
    const Group g = group_at(sums, first, adds, height);
    for (int64_t c = sums->column; c < end; c += LANES) {
      Floats x[GROUP];
      EACH_ROW(i) x[i] = load(g.values[i] + 4 * c);
      if (scales) {
        Floats scale = load_up_to(scales + 4 * c, end - c),
               bias = biases ? load_up_to(biases + 4 * c, end - c) : splat(0);
        if (epilogue->integer)
          EACH_ROW(i) x[i] = to_floats((Ints)x[i]);
        if (sums->row_scales)
          EACH_ROW(i) x[i] = x[i] * (sums->row_scales[row_in_group(sums, first, i)] * scale) + bias;
        else
          EACH_ROW(i) x[i] = x[i] * scale + bias;
      }
      if (adds && WRITES_BFLOAT16 && call->operands[RESIDUAL].size == 2)
        ALL_OR_PART(x[i] += load_bfloat16(g.residual[i] + 2 * c, left));
      else if (adds)
        ALL_OR_PART(x[i] += load_up_to(g.residual[i] + 4 * c, left));
      if (limits)
        EACH_ROW(i) x[i] = clamp(x[i], low, high);
      switch (activation) {
#define ACTIVATION_CASE(name)                                                                      \
  case ACTIVATION_##name: EACH_ROW(i) x[i] = activate(ACTIVATION_##name, x[i]); break;
        ACTIVATIONS(ACTIVATION_CASE)
      }
      if (narrows)
        ALL_OR_PART(store_bfloat16(g.out[i] + 2 * c, x[i], left));
      else
        ALL_OR_PART(store_up_to(g.out[i] + 4 * c, x[i], left));
    }
  }
}

// The usual epilogue, of an activation alone, has a tight loop over two rows at a time.
INLINE void activate_rows(const Sums *sums, const int activation, const int size) {
  const Sums s = *sums;
  for (int64_t first = 0; first < s.rows; first += 2) {
    const int64_t second = row_in_group(&s, first, 1);
    const char *values[] = {s.values + first * s.stride, s.values + second * s.stride};
    char *out[] = {s.out[first] + size * s.column, s.out[second] + size * s.column};
    ALONG_ROW(s.columns, {
      Floats x[2];
      UNROLLED(r, 2) x[r] = activate(activation, load(values[r] + 4 * i));
      UNROLLED(r, 2) store_as(size, out[r] + size * i, x[r], left);
    });
  }
}

static void apply_activation(const Call *call, const Sums *sums) {
  const bool narrows = WRITES_BFLOAT16 && call->operands[OUT].size == 2;
  switch (((const Epilogue *)call->parameters)->activation) {
#define ROWS_CASE(name)                                                                            \
  case ACTIVATION_##name:                                                                          \
    narrows ? activate_rows(sums, ACTIVATION_##name, 2)                                            \
            : activate_rows(sums, ACTIVATION_##name, 4);                                           \
    break;
    ACTIVATIONS(ROWS_CASE)
  }
}

static void apply_rounding_epilogue(const Call *call, const Sums *sums) {
  const int height = GROUP;
  const Epilogue *epilogue = call->parameters;
  const RegisterEpilogue in_registers = unscaled_epilogue(call);
  const Addition addition = addition_of(epilogue);
  const bool adds = call->data[RESIDUAL];
  const int64_t end = sums->column + sums->columns;
  for (int64_t first = 0; first < sums->rows; first += GROUP) {
    const Group g = group_at(sums, first, adds, height);
    for (int64_t c = sums->column; c < end; c += LANES) {
      const int64_t last = least(end - c, LANES);
      const Floats scale = load_up_to(call->data[SCALE] + 4 * c, last);
      Registers x;
      EACH_ROW(i) x[i][0] = to_floats((Ints)load(g.values[i] + 4 * c)) * scale;
      if (adds) add_quantized(&addition, x, g.residual, c, last, GROUP, 1);
      clamp_registers(&in_registers, x, GROUP, 1);
      if (in_registers.size == 1) {
        store_quantized(&in_registers, x, g.out, c, last, GROUP, 1);
      } else {
        EACH_ROW(i) x[i][0] = (x[i][0] + ROUNDER - ROUNDER) * (float)epilogue->unit;
        store_registers(4, x, g.out, 4 * c, last, GROUP, 1);
      }
    }
  }
}

void apply_epilogue(const Call *call, const Sums *sums) {
  const Epilogue *epilogue = call->parameters;
  if (epilogue->rounds)
    apply_rounding_epilogue(call, sums);
  else if (sums->rows == 1)
    apply_real_epilogue(call, sums, 1);
  else if (!call->data[SCALE] && !call->data[RESIDUAL] && !clamps(epilogue))
    apply_activation(call, sums);
  else
    apply_real_epilogue(call, sums, GROUP);
}
