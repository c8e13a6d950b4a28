// Strided copies, fills and transposes.
#include "copy.h"
#include "kernels.h"

#define REVERSED(i, unused) (LANES - 1 - i)
#define EVERY_OTHER(i, unused) (2 * i + (2 * i >= LANES))
// A vector of words that are `stride` words apart, for a stride of -1, 0 or 2.
INLINE Floats load_strided(const char *from, const int stride) {
  if (stride == 0) return (Floats)splat_int(load_int(from));
  if (stride == 2) return SHUFFLE(load(from), load(from + VECTOR_BYTES - 4), EVERY_OTHER, 0);
  return SHUFFLE(load(from - VECTOR_BYTES + 4), splat(0), REVERSED, 0);
}

INLINE void copy_strided(char *to, int64_t to_row, const char *from, int64_t from_row, int64_t rows,
                         int64_t columns, const int stride) {
  for (; rows--; to += to_row, from += from_row) {
    store(to, load_strided(from, stride));
    for (int64_t i = LANES - (int64_t)((uintptr_t)to / 4 % LANES); i < columns - LANES; i += LANES)
      store(to + 4 * i, load_strided(from + 4 * stride * i, stride));
    store(to + 4 * (columns - LANES), load_strided(from + 4 * stride * (columns - LANES), stride));
  }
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
  UNROLLED(i, LANES) block[i] = i < columns ? load_up_to(from + i * from_column, rows) : splat(0);
  transpose(block);
  UNROLLED(i, LANES)
    if (i < rows) store_up_to(to + i * to_row, block[i], columns);
}

// Where to start along `count` dense words, at 0 or before, so that vectors are aligned.
INLINE int64_t first_block(const char *words, int64_t stride, int64_t count) {
  return count > 4 * LANES && stride % VECTOR_BYTES == 0 ? -(int64_t)((uintptr_t)words / 4 % LANES)
                                                         : 0;
}

// The target is dense along columns, and the source along rows.
static void transpose_words(char *to, int64_t to_row, const char *from, int64_t from_column,
                            int64_t rows, int64_t columns) {
  // A strip of this width writes whole cache lines, and reads few enough streams.
  enum { STRIP = 64, AHEAD = 128 };
  const int64_t top = first_block(from, from_column, rows);
  for (int64_t left = first_block(to, to_row, columns); left < columns; left += STRIP)
    for (int64_t r = top; r < rows; r += LANES)
      for (int64_t c = left; c < least(left + STRIP, columns); c += LANES) {
        // Blocks at the edges overlap their neighbours.
        const int64_t row = most(least(r, rows - LANES), 0),
                      column = most(least(c, columns - LANES), 0);
        char *target = to + row * to_row + 4 * column;
        const char *source = from + column * from_column + 4 * row;
        if (rows >= LANES && columns >= LANES) {
          if ((r & 15) < LANES)
            UNROLLED(i, LANES) __builtin_prefetch(source + i * from_column + AHEAD);
          transpose_block(target, to_row, source, from_column, LANES, LANES);
        } else if (rows >= LANES) {
          transpose_block(target, to_row, source, from_column, LANES, columns);
        } else {
          transpose_block(target, to_row, source, from_column, rows, columns);
        }
      }
}

#define PLANE_LANE(i, part) ((part * LANES + i) / 3 + ((part * LANES + i) % 3 == 1) * LANES)
#define THIRD_LANE(i, part) ((part * LANES + i) % 3 == 2 ? LANES + (part * LANES + i) / 3 : i)
#define INTERLEAVED(part) SHUFFLE(SHUFFLE(red, green, PLANE_LANE, part), blue, THIRD_LANE, part)

// Two or three planes into pixels, as for shuffled channels or colour images.
INLINE void interleave(char *to, const char *from, int64_t plane, int64_t pixels,
                       const int planes) {
  for (int64_t done = 0; done < pixels; done += LANES) {
    const int64_t first = least(done, pixels - LANES);
    char *target = to + 4 * planes * first;
    const Floats red = load(from + 4 * first), green = load(from + plane + 4 * first);
    const Floats blue = load(from + (planes - 1) * plane + 4 * first);
    store(target, planes == 3 ? INTERLEAVED(0) : SHUFFLE(red, green, ZIPPED, 0));
    store(target + VECTOR_BYTES,
          planes == 3 ? INTERLEAVED(1) : SHUFFLE(red, green, ZIPPED, LANES / 2));
    if (planes == 3) store(target + 2 * VECTOR_BYTES, INTERLEAVED(2));
  }
}

// The first half of the bytes.
INLINE AllHalves widen_to_halves(AllBytes x) {
  uint8_t half __attribute__((vector_size(2 * LANES)));
  memcpy(&half, &x, sizeof half);
  return __builtin_convertvector(half, AllHalves);
}

INLINE void interleave_bytes(char *to, const char *from, int64_t plane, int64_t pixels) {
  for (int64_t done = 0; done < pixels; done += 2 * LANES) {
    const int64_t left = least(pixels - done, 2 * LANES);
    const AllBytes first = (AllBytes)load_first_bytes(from + done, left),
                   second = (AllBytes)load_first_bytes(from + plane + done, left);
    store_first_bytes(to + 2 * done, (Ints)(widen_to_halves(first) | widen_to_halves(second) << 8),
                      2 * left);
  }
}

// Drops the last byte of each lane: first inside each 16 bytes, and then the lanes that are empty.
#define KEPT_BYTE(i) ((i) / 16 * 16 + (i) % 16 % 12 * 4 / 3)
#define KEPT_BYTES(i, unused)                                                                      \
  KEPT_BYTE(4 * i), KEPT_BYTE(4 * i + 1), KEPT_BYTE(4 * i + 2), KEPT_BYTE(4 * i + 3)
#define KEPT_LANE(i, unused) (i * 4 / 3 % LANES)

INLINE void interleave_colours(char *to, const char *from, int64_t plane, int64_t pixels) {
  for (int64_t done = 0; done < pixels; done += LANES) {
    const int64_t first = least(done, pixels - LANES);
    Ints colours = {0};
    UNROLLED(i, 3) colours |= load_bytes(from + i * plane + first, LANES) << 8 * i;
    colours = (Ints)SHUFFLE_AS(AllBytes, (AllBytes)colours, (AllBytes)colours, KEPT_BYTES, 0);
    store_part(to + 3 * first, (Floats)SHUFFLE(colours, colours, KEPT_LANE, 0), 3 * LANES / 4);
  }
}

void copy_matrix(char *to, Strides t, const char *from, Strides f, int64_t rows, int64_t columns,
                 int64_t size) {
  if (t.column == size && f.column == size && columns > 1) {
    if (t.row == columns * size && f.row == t.row) columns *= rows, rows = 1;
    const int64_t bytes = columns * size;
    // Each row, such as a point of a box, moves as one element.
    if (rows > 1 && (bytes == 2 || bytes == 4 || bytes == 8))
      return copy_matrix(to, (Strides){0, t.row}, from, (Strides){0, f.row}, 1, rows, bytes);
    for (int64_t row = 0; row < rows; row++)
      copy_bytes(to + row * t.row, from + row * f.row, bytes);
    return;
  }
  if (size == 4 && t.column == 4 && f.row == 4 && f.column) {
    if ((columns == 2 || columns == 3) && t.row == 4 * columns && rows >= LANES) {
      columns == 2 ? interleave(to, from, f.column, rows, 2)
                   : interleave(to, from, f.column, rows, 3);
      return;
    }
    if (least(rows, LANES) * least(columns, LANES) > LANES * LANES / 4) {
      transpose_words(to, t.row, from, f.column, rows, columns);
      return;
    }
  }
  if (size == 4 && t.column == 4 && columns >= LANES) switch (f.column) {
    case -4: copy_strided(to, t.row, from, f.row, rows, columns, -1); return;
    case 0: copy_strided(to, t.row, from, f.row, rows, columns, 0); return;
    case 8: copy_strided(to, t.row, from, f.row, rows, columns, 2); return;
    }
  if (size == 1 && columns == 2 && t.row == 2 && t.column == 1 && f.row == 1) {
    interleave_bytes(to, from, f.column, rows);
    return;
  }
  if (size == 1 && columns == 3 && t.row == 3 && t.column == 1 && f.row == 1 && rows >= LANES) {
    interleave_colours(to, from, f.column, rows);
    return;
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

// Operands come in pairs, a target and its source, with dense channels. Taking them pixel by
// pixel writes a concatenation from front to back.
INLINE void copy_parts(const Call *call, const int parts) {
  const Operand *operands = call->operands;
  const bool down = call->task->width == 1;
  const int64_t rows = call->y1 - call->y0, pixels = down ? rows : call->task->width;
  for (int64_t y = 0; y < (down ? 1 : rows); y++) {
    char *places[MAX_OPERANDS];
    int64_t strides[MAX_OPERANDS], bytes[MAX_OPERANDS];
    UNROLLED(i, 2 * parts) {
      places[i] = at(call, i, call->y0 + y, 0, 0);
      strides[i] = down ? operands[i].row : operands[i].pixel;
      bytes[i] = operands[i].channels * operands[i].size;
    }
    for (int64_t x = 0; x < pixels; x++) {
      UNROLLED(i, parts) copy_bytes(places[2 * i], places[2 * i + 1], bytes[2 * i]);
      UNROLLED(i, 2 * parts) places[i] += strides[i];
    }
  }
}

KERNEL(copy) {
  _Static_assert(MAX_OPERANDS == 10, "each count of parts needs a case");
  switch (call->task->operands / 2) {
  case 2: copy_parts(call, 2); return;
  case 3: copy_parts(call, 3); return;
  case 4: copy_parts(call, 4); return;
  case 5: copy_parts(call, 5); return;
  }
  const Operand *to = &call->operands[0], *from = &call->operands[1];
  int64_t width = call->task->width, columns = call->c1 - call->c0;
  if (width == 1) {
    copy_matrix(at(call, 0, call->y0, 0, call->c0), (Strides){to->row, to->channel},
                at(call, 1, call->y0, 0, call->c0), (Strides){from->row, from->channel},
                call->y1 - call->y0, columns, to->size);
    return;
  }
  if (to->channel == to->size && from->channel == to->size) {
    const int64_t bytes = columns * to->size, to_pixel = to->pixel, from_pixel = from->pixel;
    for (int64_t y = call->y0; y < call->y1; y++) {
      char *target = at(call, 0, y, 0, call->c0);
      const char *source = at(call, 1, y, 0, call->c0);
      if (to_pixel == bytes && from_pixel == bytes)
        copy_bytes(target, source, width * bytes);
      else
        for (int64_t x = 0; x < width; x++)
          copy_bytes(target + x * to_pixel, source + x * from_pixel, bytes);
    }
    return;
  }
  for (int64_t y = call->y0; y < call->y1; y++)
    copy_matrix(at(call, 0, y, 0, call->c0), (Strides){to->pixel, to->channel},
                at(call, 1, y, 0, call->c0), (Strides){from->pixel, from->channel}, width, columns,
                to->size);
}
