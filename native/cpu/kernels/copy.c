// Strided copies, fills and transposes; and gathers.
#include "kernels.h"

INLINE void copy_bytes(char *to, const char *from, int64_t bytes) {
  if (bytes >= 2048 || bytes % 4) {
    memcpy(to, from, (size_t)bytes);
    return;
  }
  int64_t done = 0;
  for (; done + VECTOR_BYTES <= bytes; done += VECTOR_BYTES) {
    store(to + done, load(from + done));
    __asm__ volatile(""); // Keeps the compiler from turning the loop back into a call.
  }
  if (done < bytes) store_part(to + done, load_part(from + done, (bytes - done) / 4), (bytes - done) / 4);
}

INLINE void copy_elements(char *to, Strides t, const char *from, Strides f, int64_t rows,
                          int64_t columns, const size_t size) {
  for (int64_t row = 0; row < rows; row++, to += t.row, from += f.row) {
    if (f.column == 0 && t.column == (int64_t)size) {
      char element[8];
      memcpy(element, from, size);
      for (int64_t i = 0; i < columns; i++) memcpy(to + (size_t)i * size, element, size);
    } else {
      _Pragma("GCC unroll 4") for (int64_t i = 0; i < columns; i++)
          memcpy(to + i * t.column, from + i * f.column, size);
    }
  }
}

INLINE void transpose_block(char *to, int64_t to_row, const char *from, int64_t from_column,
                            int64_t rows, int64_t columns) {
  Floats block[LANES];
  UNROLL EACH_LANE(i) block[i] = i < columns ? load_up_to(from + i * from_column, rows) : splat(0);
  transpose(block);
  UNROLL EACH_LANE(i) if (i < rows) store_up_to(to + i * to_row, block[i], columns);
}

// The target is dense along columns, and the source along rows.
static void transpose_words(char *to, int64_t to_row, const char *from, int64_t from_column,
                            int64_t rows, int64_t columns) {
  // Squares of this size use whole cache lines on both sides, and few pages.
  enum { SQUARE = 32 };
  for (int64_t top = 0; top < rows; top += SQUARE)
    for (int64_t column = 0; column < columns; column += LANES)
      for (int64_t row = top; row < least(top + SQUARE, rows); row += LANES) {
        char *target = to + row * to_row + 4 * column;
        const char *source = from + column * from_column + 4 * row;
        if (rows - row >= LANES && columns - column >= LANES)
          transpose_block(target, to_row, source, from_column, LANES, LANES);
        else
          transpose_block(target, to_row, source, from_column, rows - row, columns - column);
      }
}

#define PLANE_LANE(i, part) ((part * LANES + i) / 3 + ((part * LANES + i) % 3 == 1) * LANES)
#define THIRD_LANE(i, part) ((part * LANES + i) % 3 == 2 ? LANES + (part * LANES + i) / 3 : i)
#define INTERLEAVED(part) SHUFFLE(SHUFFLE(red, green, PLANE_LANE, part), blue, THIRD_LANE, part)

// Three planes into pixels, as for colour images. Returns how many pixels it did.
static int64_t interleave_three(char *to, const char *from, int64_t plane, int64_t pixels) {
  int64_t done = 0;
  for (; done + LANES <= pixels; done += LANES, from += VECTOR_BYTES, to += 3 * VECTOR_BYTES) {
    Floats red = load(from), green = load(from + plane), blue = load(from + 2 * plane);
    store(to, INTERLEAVED(0));
    store(to + VECTOR_BYTES, INTERLEAVED(1));
    store(to + 2 * VECTOR_BYTES, INTERLEAVED(2));
  }
  return done;
}

void copy_matrix(char *to, Strides t, const char *from, Strides f, int64_t rows, int64_t columns,
                 int64_t size) {
  if (t.column == size && f.column == size && columns > 1) {
    if (t.row == columns * size && f.row == t.row) columns *= rows, rows = 1;
    for (int64_t row = 0; row < rows; row++) copy_bytes(to + row * t.row, from + row * f.row, columns * size);
    return;
  }
  if (size == 4 && t.column == 4 && f.row == 4 && f.column) {
    if (columns == 3 && t.row == 12) {
      int64_t done = interleave_three(to, from, f.column, rows);
      to += done * t.row, from += done * f.row, rows -= done;
    } else if (least(rows, LANES) * least(columns, LANES) > LANES * LANES / 4) {
      transpose_words(to, t.row, from, f.column, rows, columns);
      return;
    }
  }
  if (columns < 8 && rows > columns) {
    // Short inner loops are slow, and whole columns would leave the cache.
    for (int64_t row = 0; row < rows; row += 256)
      copy_matrix(to + row * t.row, (Strides){t.column, t.row}, from + row * f.row,
                  (Strides){f.column, f.row}, columns, least(256, rows - row), size);
    return;
  }
  switch (size) {
  case 1: copy_elements(to, t, from, f, rows, columns, 1); break;
  case 2: copy_elements(to, t, from, f, rows, columns, 2); break;
  case 4: copy_elements(to, t, from, f, rows, columns, 4); break;
  default: copy_elements(to, t, from, f, rows, columns, 8); break;
  }
}

KERNEL(copy) {
  const Operand *to = &call->operands[0], *from = &call->operands[1];
  int64_t width = call->step->width, columns = call->c1 - call->c0;
  if (width == 1) {
    copy_matrix(at(call, 0, call->y0, 0, call->c0), (Strides){to->row, to->channel},
                at(call, 1, call->y0, 0, call->c0), (Strides){from->row, from->channel},
                call->y1 - call->y0, columns, to->size);
    return;
  }
  for (int64_t y = call->y0; y < call->y1; y++)
    copy_matrix(at(call, 0, y, 0, call->c0), (Strides){to->pixel, to->channel},
                at(call, 1, y, 0, call->c0), (Strides){from->pixel, from->channel}, width, columns,
                to->size);
}

// How far the element is from its base, or 0 after noting that the index is out of range.
INLINE int64_t gather_distance(const Call *call, Gather gather, const char *position, bool wide) {
  int64_t index = load_int(position);
  if (wide) memcpy(&index, position, 8);
  if (index < 0) index += gather.limit;
  if ((uint64_t)index < (uint64_t)gather.limit) return index * gather.stride;
  *call->index_out_of_range = true;
  return 0;
}

INLINE void gather_row(const Call *call, int64_t y, int64_t x, const size_t size) {
  const Gather gather = *(const Gather *)call->parameters;
  int64_t to_step = call->operands[0].channel, from_step = call->operands[1].channel;
  int64_t index_step = call->operands[2].channel, columns = call->c1 - call->c0;
  bool wide = call->operands[2].size == 8;
  char *to = at(call, 0, y, x, call->c0);
  const char *from = at(call, 1, y, x, call->c0), *index = at(call, 2, y, x, call->c0);
  if (!index_step && to_step == (int64_t)size && from_step == to_step) {
    copy_bytes(to, from + gather_distance(call, gather, index, wide), columns * to_step);
    return;
  }
  for (; columns--; to += to_step, from += from_step, index += index_step)
    memcpy(to, from + gather_distance(call, gather, index, wide), size);
}

KERNEL(gather) {
  for (int64_t y = call->y0; y < call->y1; y++)
    for (int64_t x = 0; x < call->step->width; x++) switch (call->operands[0].size) {
      case 1: gather_row(call, y, x, 1); break;
      case 2: gather_row(call, y, x, 2); break;
      case 4: gather_row(call, y, x, 4); break;
      default: gather_row(call, y, x, 8); break;
      }
}
