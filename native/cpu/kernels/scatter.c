// Applies updates to the places that indices choose, one update after the other. Threads share out
// the other axes, so no two of them touch one element, and the order is always the same.
#include "copy.h"
#include "indices.h"
#include "kernels.h"
#include "ops.h"

enum { FIRST_INDICES = 2 };

// Elements, and the bytes between them.
typedef struct Line {
  char *data;
  int64_t stride;
} Line;

#define COMBINED(combine, a, b, U)                                                                 \
  (combine == COMBINE_set        ? (U)b                                                            \
   : combine == COMBINE_add      ? (U)((U)a + (U)b)                                                \
   : combine == COMBINE_multiply ? (U)((U)a * (U)b)                                                \
   : combine == COMBINE_maximum  ? (U)(a > b || a != a ? a : b)                                    \
                                 : (U)(a < b || a != a ? a : b))

// U is the type in which T's arithmetic wraps.
#define UPDATE_LINE(name, T, U)                                                                    \
  INLINE void update_##name(Line to, Line from, int64_t count, const int combine) {                \
    for (int64_t i = 0; i < count; i++) {                                                          \
      T a, b;                                                                                      \
      memcpy(&a, to.data + i * to.stride, sizeof a);                                               \
      memcpy(&b, from.data + i * from.stride, sizeof b);                                           \
      const U result = COMBINED(combine, a, b, U);                                                 \
      memcpy(to.data + i * to.stride, &result, sizeof result);                                     \
    }                                                                                              \
  }
UPDATE_LINE(float32, float, float)
UPDATE_LINE(int64, int64_t, uint64_t)
UPDATE_LINE(int32, int32_t, uint32_t)
UPDATE_LINE(int8, int8_t, uint8_t)
UPDATE_LINE(uint8, uint8_t, uint8_t)
UPDATE_LINE(bits16, int16_t, uint16_t)

INLINE void copy_halves(Line to, Line from, int64_t count) {
  update_bits16(to, from, count, COMBINE_set);
}

INLINE Floats read_halves(Line line, int64_t count, const bool is_float16) {
  char dense[2 * LANES] = {0};
  copy_halves((Line){dense, 2}, line, count);
  return is_float16 ? load_float16(dense) : (Floats)((Words)load_halves(dense) << 16);
}

// A copy of this in each caller would take most of the file's compile time.
__attribute__((noinline)) static void combine_halves(Line to, Line from, int64_t count, int combine,
                                                     bool is_float16) {
  for (; count > 0; count -= LANES) {
    const int64_t lanes = least(count, LANES);
    const Floats a = read_halves(to, lanes, is_float16), b = read_halves(from, lanes, is_float16);
    const Floats result = combine == COMBINE_add        ? a + b
                          : combine == COMBINE_multiply ? a * b
                          : combine == COMBINE_maximum  ? maximum(a, b)
                                                        : minimum(a, b);
    char dense[2 * LANES];
    is_float16 ? store_float16(dense, result) : store_halves(dense, (Ints)bfloat16_bits(result));
    copy_halves(to, (Line){dense, 2}, lanes);
    to.data += LANES * to.stride, from.data += LANES * from.stride;
  }
}

INLINE void update_line(Line to, Line from, int64_t count, const int element, const int combine) {
  switch (element) {
  case ELEMENT_float32: return update_float32(to, from, count, combine);
  case ELEMENT_float16:
  case ELEMENT_bfloat16:
    return combine == COMBINE_set
               ? copy_halves(to, from, count)
               : combine_halves(to, from, count, combine, element == ELEMENT_float16);
  case ELEMENT_int64: return update_int64(to, from, count, combine);
  case ELEMENT_int32: return update_int32(to, from, count, combine);
  case ELEMENT_int8: return update_int8(to, from, count, combine);
  default: return update_uint8(to, from, count, combine);
  }
}

INLINE const Indexed *indexed_axes(const Call *call) {
  return (const Indexed *)((const Scatter *)call->parameters + 1);
}

// How many bytes into the output an update goes.
INLINE int64_t offset_of(const Call *call, int64_t update) {
  const Indexed *axes = indexed_axes(call);
  int64_t offset = 0;
  for (int i = FIRST_INDICES; i < call->task->operands; i++, axes++)
    offset += axes->stride *
              read_index(call, axes->limit, at(call, i, 0, 0, update), call->operands[i].size == 8);
  return offset;
}

// With one index and one element for each update, as in a histogram, all else stays in registers.
INLINE void apply_to_vector(const Call *call, const int element, const int combine) {
  const Scatter scatter = *(const Scatter *)call->parameters;
  const Indexed axis = *indexed_axes(call);
  const Operand indices = call->operands[FIRST_INDICES];
  char *to = at(call, OUT, call->y0, 0, call->c0), *from = at(call, INPUT, call->y0, 0, call->c0);
  const char *index = call->data[FIRST_INDICES];
  for (int64_t left = scatter.count; left--; from += scatter.stride, index += indices.channel) {
    char *place = to + read_index(call, axis.limit, index, indices.size == 8) * axis.stride;
    update_line((Line){place, 0}, (Line){from, 0}, 1, element, combine);
  }
}

INLINE void apply_updates(const Call *call, const int element, const int combine) {
  const Scatter scatter = *(const Scatter *)call->parameters;
  const Operand *out = &call->operands[OUT], *in = &call->operands[INPUT];
  const int64_t count = call->c1 - call->c0, width = call->task->width;
  const int64_t size = element_size(element);
  if (count * width * (call->y1 - call->y0) == 1 && call->task->operands == FIRST_INDICES + 1)
    return apply_to_vector(call, element, combine);
  for (int64_t update = 0; update < scatter.count; update++) {
    const int64_t offset = offset_of(call, update);
    for (int64_t y = call->y0; y < call->y1; y++)
      for (int64_t x = 0; x < width; x++) {
        char *to = at(call, OUT, y, x, call->c0) + offset;
        char *from = at(call, INPUT, y, x, call->c0) + update * scatter.stride;
        if (out->channel != size || in->channel != size)
          update_line((Line){to, out->channel}, (Line){from, in->channel}, count, element, combine);
        else if (combine == COMBINE_set)
          copy_bytes(to, from, count * size);
        else
          update_line((Line){to, size}, (Line){from, size}, count, element, combine);
      }
  }
}

INLINE void apply_to_elements(const Call *call, const int element) {
  switch (((const Scatter *)call->parameters)->combine) {
#define COMBINE_CASE(name)                                                                         \
  case COMBINE_##name: return apply_updates(call, element, COMBINE_##name);
    COMBINES(COMBINE_CASE)
  }
}

KERNEL(scatter) {
  switch (((const Scatter *)call->parameters)->element) {
#define ELEMENT_CASE(name)                                                                         \
  case ELEMENT_##name: return apply_to_elements(call, ELEMENT_##name);
    ELEMENTS(ELEMENT_CASE)
  }
}
