// Copies the elements, or the runs of channels, that indices choose.
#include "copy.h"
#include "indices.h"
#include "kernels.h"

enum { INDICES = 2 };

// Gathers `count` pieces of `bytes` each: `single` elements, or runs. Strides are between pieces.
INLINE void gather_pieces(const Call *call, int64_t y, int64_t x, int64_t count, int64_t to_stride,
                          int64_t from_stride, int64_t index_stride, const bool wide,
                          const bool single, const int64_t bytes) {
  const Gather gather = *(const Gather *)call->parameters;
  char *to = at(call, OUT, y, x, call->c0);
  const char *from = at(call, INPUT, y, x, call->c0), *index = at(call, INDICES, y, x, call->c0);
  _Pragma("GCC unroll 4") for (; count--;
                               to += to_stride, from += from_stride, index += index_stride) {
    const char *piece = from + read_index(call, gather.limit, index, wide) * gather.stride;
    single ? (void)memcpy(to, piece, (size_t)bytes) : copy_bytes(to, piece, bytes);
  }
}

INLINE void gather_elements(const Call *call, const bool wide, const int64_t size) {
  const Operand *to = call->operands, *from = to + INPUT, *indices = to + INDICES;
  for (int64_t y = call->y0; y < call->y1; y++)
    for (int64_t x = 0; x < call->task->width; x++)
      gather_pieces(call, y, x, call->c1 - call->c0, to->channel, from->channel, indices->channel,
                    wide, true, size);
}

KERNEL(gather) {
  const Operand *to = call->operands, *from = to + INPUT, *indices = to + INDICES;
  const bool wide = indices->size == 8;
  const int64_t width = call->task->width, bytes = (call->c1 - call->c0) * to->size;
  if (indices->channel || to->channel != to->size || from->channel != to->size) {
    switch (to->size) {
    case 1: gather_elements(call, wide, 1); break;
    case 2: gather_elements(call, wide, 2); break;
    case 4: wide ? gather_elements(call, true, 4) : gather_elements(call, false, 4); break;
    default: gather_elements(call, wide, 8); break;
    }
  } else if (width == 1) {
    gather_pieces(call, call->y0, 0, call->y1 - call->y0, to->row, from->row, indices->row, wide,
                  false, bytes);
  } else {
    for (int64_t y = call->y0; y < call->y1; y++)
      gather_pieces(call, y, 0, width, to->pixel, from->pixel, indices->pixel, wide, false, bytes);
  }
}
