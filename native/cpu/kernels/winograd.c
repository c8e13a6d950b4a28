// 3x3 convolution by Winograd's F(4x4, 3x3): 36 products for 16 pixels, in place of 144.
// It interpolates at 0, +-2/3, +-3/2 and infinity, which halves the error of the usual points.
//
// Every pixel of a tile adds to the rounding error of all 16 results. So a tile whose pixels differ
// widely in size is multiplied directly, and each result's error stays small beside its own terms.
#include "kernels.h"
#include "rows.h"

#define A (2.f / 3)
#define B (3.f / 2)
// The filter transform leaves out these factors, so that it needs few multiplications.
#define NORM_A (1 / (2 * A * A * (A * A - B * B)))
#define NORM_B (1 / (2 * (B * B - A * A)))

enum { POINTS = 36, CHUNK = 36 };
// The operand of `winograd_input` with two rows: the most and the least that a unit in each channel
// counts for. The operand of `winograd` with the filters' 9 taps.
enum { GAINS = 2, TAPS = COLUMN_SUMS };

INLINE Floats add_scaled(Floats x, float factor, Floats y) {
  return multiply_add(splat(factor), y, x);
}

INLINE void transform_input(Floats d[6]) {
  Floats even_a = add_scaled(d[4], -B * B, d[2]), odd_a = add_scaled(d[3], -B * B, d[1]);
  Floats even_b = add_scaled(d[4], -A * A, d[2]), odd_b = add_scaled(d[3], -A * A, d[1]);
  d[0] = add_scaled(d[0] + d[4], -(A * A + B * B), d[2]);
  d[5] = add_scaled(d[1] + d[5], -(A * A + B * B), d[3]);
  d[1] = add_scaled(even_a, A, odd_a), d[2] = add_scaled(even_a, -A, odd_a);
  d[3] = add_scaled(even_b, B, odd_b), d[4] = add_scaled(even_b, -B, odd_b);
}

// The middle tap has been multiplied by A.
INLINE Floats transform_filter(const int point, Floats first, Floats middle, Floats last) {
  if (point == 0 || point == 5) return point ? last : first;
  Floats even = point < 3 ? add_scaled(first, A * A, last) : add_scaled(last, A * A, first);
  return point % 2 ? even + middle : even - middle;
}

// Leaves the four results in the first four places.
INLINE void transform_output(Floats m[6]) {
  Floats even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
  m[0] = add_scaled(add_scaled(m[0], NORM_A, even_a), NORM_B, even_b);
  m[1] = add_scaled(odd_a * (NORM_A * A), NORM_B * B, odd_b);
  m[2] = add_scaled(even_a * (NORM_A * A * A), NORM_B * B * B, even_b);
  m[3] = add_scaled(add_scaled(m[5], NORM_A * A * A * A, odd_a), NORM_B * B * B * B, odd_b);
}

// Bits of `rows` and `columns` say which pixels are inside the image.
INLINE void transform_tile(const char *corner, Strides strides, unsigned rows, unsigned columns,
                           int64_t left, char *out, int64_t point_stride) {
  Floats half[6][6], d[6];
  UNROLL for (int y = 0; y < 6; y++, corner += strides.row) {
    const char *pixel = corner;
    __asm__("" : "+r"(pixel));
    UNROLLED(x, 6)
      half[y][x] =
          rows >> y & columns >> x & 1 ? load_up_to(pixel + x * strides.column, left) : splat(0);
    transform_input(half[y]);
  }
  UNROLLED(x, 6) {
    UNROLLED(y, 6) d[y] = half[y][x];
    transform_input(d);
    UNROLL for (int y = 0; y < 6; y++, out += point_stride) {
      __asm__("" : "+r"(out));
      store(out, d[y]);
    }
  }
}

INLINE unsigned inside(int64_t first, int64_t size) {
  unsigned bits = 0;
  for (int i = 0; i < 6; i++) bits |= (unsigned)(first + i >= 0 && first + i < size) << i;
  return bits;
}

// Whether the tile's pixels are close enough in size to be transformed; see winograd_gains.py. A
// NaN, an infinity or a number that a transform could overflow fails.
INLINE bool is_even(const Call *call, const char *corner, unsigned rows, unsigned columns) {
  const Operand *image = &call->operands[INPUT];
  const int64_t channels = image->channels, stride = image->pixel;
  const char *most_gains = at(call, GAINS, 0, 0, 0), *least_gains = at(call, GAINS, 0, 1, 0);
  Floats floors[POINTS + LANES], tops = {0};
  int count = 0;
  for (int y = 0; y < 6; y++, corner += image->row) {
    if (!(rows >> y & 1)) continue;
    Floats high[6] = {0}, low[6] = {0};
    ALONG_ROW(channels, {
      const Floats most_gain = load(most_gains + 4 * i);
      const Floats least_gain = load(least_gains + 4 * i);
      UNROLLED(x, 6) {
        if (!(columns >> x & 1)) continue;
        const Floats size = absolute(load_up_to(corner + x * stride + 4 * i, left));
        high[x] = multiply_add(size, most_gain, high[x]);
        low[x] = multiply_add(size, least_gain, low[x]);
      }
    });
    UNROLLED(x, 6)
      if (columns >> x & 1) floors[count++] = low[x], tops = higher(high[x], tops);
  }
  UNROLLED(i, LANES) floors[count + i] = splat(INFINITY);
  const Floats top = across(plus, tops);
  Ints even = top < 0x1p100f;
  for (int i = 0; i < count; i += LANES) even &= across_each(plus, floors + i) >= top;
  return !any(~even);
}

// Whether each window from `first` on, of the tile's four, has two pixels or more in the image.
// The least gains hold only for those.
INLINE bool windows_overlap(int64_t first, int64_t last, int64_t size) {
  return size >= 2 && first >= -1 && least(first + 3, last) <= size - 2;
}

static void copy_tile(const char *corner, Strides strides, unsigned rows, unsigned columns,
                      int64_t channels, char *out) {
  for (int64_t c = 0; c < channels; c += LANES)
    for (int x = 0; x < 6; x++)
      for (int y = 0; y < 6; y++, out += VECTOR_BYTES) {
        const char *pixel = corner + y * strides.row + x * strides.column + 4 * c;
        store(out, rows >> y & columns >> x & 1 ? load_up_to(pixel, channels - c) : splat(0));
      }
}

// Each output pixel is a tile, followed by a byte that says whether it is transformed. If so it is
// [x point, y point, channels padded to whole vectors], and if not [vectors, x, y, lanes].
KERNEL(winograd_input) {
  const WinogradInput *p = call->parameters;
  const Operand *image = &call->operands[INPUT];
  const Strides strides = {image->row, image->pixel};
  const int64_t channels = image->channels, point_stride = 4 * (call->task->channels / POINTS);
  for (int64_t y = call->y0; y < call->y1; y++)
    for (int64_t x = 0; x < call->task->width; x++) {
      int64_t top = 4 * y - p->top, left = 4 * x - p->left, c = 0;
      unsigned rows = inside(top, image->rows), columns = inside(left, image->width);
      const char *corner = at(call, INPUT, top, left, 0);
      char *out = at(call, OUT, y, x, 0);
      const bool transforms =
          windows_overlap(top, p->rows - 1 - p->top, image->rows) &&
          windows_overlap(left, p->width - 1 - p->left, image->width) &&
          (columns == 63 ? is_even(call, corner, rows, 63) : is_even(call, corner, rows, columns));
      out[POINTS * point_stride] = transforms;
      if (!transforms) {
        copy_tile(corner, strides, rows, columns, channels, out);
        continue;
      }
      for (; (rows & columns) == 63 && c + LANES <= channels; c += LANES)
        transform_tile(corner + 4 * c, strides, 63, 63, LANES, out + 4 * c, point_stride);
      for (; c + LANES <= channels; c += LANES)
        transform_tile(corner + 4 * c, strides, rows, columns, LANES, out + 4 * c, point_stride);
      if (c < channels)
        transform_tile(corner + 4 * c, strides, rows, columns, channels - c, out + 4 * c,
                       point_stride);
    }
}

// The input is [vectors of output channels, input channels, x tap, y tap, lanes]. The output is
// that with the middle taps scaled, if it has 9 vectors in a pixel; or else all 36 points, each
// `channel` bytes from the last.
KERNEL(winograd_weights) {
  bool whole = call->operands[OUT].channels == POINTS;
  for (int64_t y = call->y0; y < call->y1; y++)
    for (int64_t k = 0; k < call->task->width; k++) {
      Floats g[3][3], half[3];
      UNROLLED(i, 9)
        g[i / 3][i % 3] =
            load(at(call, INPUT, y, k, i)) * ((i / 3 == 1 ? A : 1) * (i % 3 == 1 ? A : 1));
      for (int i = 0; !whole && i < 9; i++) store(at(call, OUT, y, k, i), g[i / 3][i % 3]);
      for (int i = 0; whole && i < 6; i++) {
        UNROLLED(j, 3) half[j] = transform_filter(i, g[0][j], g[1][j], g[2][j]);
        UNROLLED(j, 6)
          store(at(call, OUT, y, k, 6 * i + j), transform_filter(j, half[0], half[1], half[2]));
      }
    }
}

typedef struct Chunk {
  int64_t count, point_bytes;
  const char *input[CHUNK];
  // Each tile's products are [points, columns].
  char *products[CHUNK];
} Chunk;

// The filters of this many input channels stay in L1 for all the strips.
enum { FILTER_BLOCK = 48, FILTER_BYTES = 9 * VECTOR_BYTES };
enum { STRIP = REGISTERS / 8, PRODUCT_BYTES = POINTS * 4 * MAX_PANEL + 64 };
_Static_assert(CHUNK *PRODUCT_BYTES <= KERNEL_SCRATCH, "the products must fit in scratch");

// For one vector of output channels, and input channels [begin, end).
typedef struct Filters {
  const char *taps, *upcoming;
  int64_t begin, end, upcoming_stride;
} Filters;

// Six points of a few tiles.
INLINE void multiply_strip(const Chunk *chunk, int64_t first, Filters f, const int point,
                           const int tiles) {
  Floats sums[STRIP][6] = {0};
  const char *input[STRIP];
  const int64_t stride = chunk->point_bytes;
  UNROLLED(t, tiles) {
    input[t] = chunk->input[first + t] + 6 * point * stride;
    if (f.begin)
      UNROLLED(j, 6) sums[t][j] = load(chunk->products[first + t] + (6 * point + j) * VECTOR_BYTES);
  }
  const char *weights = f.taps + f.begin * FILTER_BYTES;
  for (int64_t k = 4 * f.begin; k < 4 * f.end;
       k += 4, weights += FILTER_BYTES, f.upcoming += f.upcoming_stride) {
    __builtin_prefetch(f.upcoming, 0, 2);
    __builtin_prefetch(f.upcoming + 64, 0, 2);
    Floats half[3];
    UNROLLED(j, 3)
      half[j] = transform_filter(point, load(weights + j * VECTOR_BYTES),
                                 load(weights + (3 + j) * VECTOR_BYTES),
                                 load(weights + (6 + j) * VECTOR_BYTES));
    half[1] = in_register(half[1]);
    int64_t offset = k;
    UNROLL for (int j = 0; j < 6; j++, offset += stride) {
      Floats w = transform_filter(j, half[0], half[1], half[2]);
      __asm__("" : "+r"(offset));
      UNROLLED(t, tiles)
        sums[t][j] = multiply_add(splat(load_float(input[t] + offset)), w, sums[t][j]);
    }
  }
  UNROLLED(t, tiles)
    UNROLLED(j, 6) store(chunk->products[first + t] + (6 * point + j) * VECTOR_BYTES, sums[t][j]);
}

// Apart from each other, these keep all their addresses in registers.
#define STRIPS_AT(point)                                                                           \
  static void strips_at_##point(const Chunk *chunk, int64_t first, const Filters *filters) {       \
    UNROLLED(i, STRIP)                                                                             \
      if (i + 1 == least(STRIP, chunk->count - first))                                             \
        multiply_strip(chunk, first, *filters, point, i + 1);                                      \
  }
STRIPS_AT(0)
STRIPS_AT(1) STRIPS_AT(2) STRIPS_AT(3) STRIPS_AT(4)
    STRIPS_AT(5) static void (*const strips_at[])(const Chunk *, int64_t, const Filters *) = {
        strips_at_0, strips_at_1, strips_at_2, strips_at_3, strips_at_4, strips_at_5};

// Transformed filters are four times as large. When they would not stay in cache, it is faster to
// transform them again at each use than to read them.
static void multiply_transforming(const Chunk *chunk, const char *weights, int64_t depth) {
  const int64_t passes = 6 * ((chunk->count + STRIP - 1) / STRIP);
  Filters f = {weights, .upcoming_stride = (FILTER_BYTES + passes - 1) / passes};
  for (; f.begin < depth; f.begin = f.end) {
    f.end = least(f.begin + FILTER_BLOCK, depth);
    // From further ahead, they would push the input out of L2.
    f.upcoming = weights + (f.begin + 2 * FILTER_BLOCK) * FILTER_BYTES;
    for (int64_t first = 0; first < chunk->count; first += STRIP)
      for (int point = 0; point < 6; point++, f.upcoming += (f.end - f.begin) * f.upcoming_stride)
        strips_at[point](chunk, first, &f);
  }
}

static const _Alignas(64) char no_start[4 * MAX_PANEL] = {0};

static void multiply_transformed(const Dot *dot, const Chunk *chunk, const char *weights,
                                 int64_t depth, int64_t panel, int64_t columns) {
  int vectors = (int)((columns - 1) / LANES + 1), height = dot->rows[vectors - 1];
  int64_t passes = (chunk->count + height - 1) / height;
  Segment segment;
  Tiles tiles = {.input = chunk->input,
                 .segments = &segment,
                 .segments_end = &segment + 1,
                 .weight_stride = 4 * panel,
                 .upcoming_stride = least((4 * panel + passes - 1) / passes, 64),
                 .start = no_start,
                 .epilogue.size = 4,
                 .vectors = vectors,
                 .height = height,
                 .out = chunk->products,
                 .columns = (columns + LANES - 1) / LANES * LANES};
  for (int64_t point = 0; point < POINTS; point++) {
    segment = (Segment){point * chunk->point_bytes, point * chunk->point_bytes + 4 * depth};
    tiles.weights = weights + point * depth * 4 * panel;
    tiles.upcoming = tiles.weights + depth * 4 * panel;
    tiles.out_offset = point * 4 * panel;
    multiply_rows(dot, &tiles, 0, chunk->count);
  }
}

// A tile's results, before the epilogue.
typedef Floats Pixels[4][4][MAX_PANEL / LANES];

INLINE Floats load_bias(const Call *call, int64_t column, int64_t left) {
  return call->data[START] ? load_up_to(call->data[START] + 4 * column, left) : splat(0);
}

static void transform_products(const Call *call, const char *products, int64_t panel,
                               int64_t column, int64_t columns, Pixels pixels) {
  for (int64_t c = 0; c < columns; c += LANES) {
    Floats half[6][6], m[6];
    const Floats bias = load_bias(call, column + c, columns - c);
    const char *product = products + 4 * c;
    UNROLLED(x, 6) {
      UNROLL for (int y = 0; y < 6; y++, product += 4 * panel) {
        __asm__("" : "+r"(product));
        half[x][y] = load(product);
      }
      transform_output(half[x]);
    }
    UNROLLED(y, 4) {
      UNROLLED(x, 6) m[x] = half[x][y];
      transform_output(m);
      UNROLLED(x, 4) pixels[y][x][c / LANES] = m[x] + bias;
    }
  }
}

// The plain convolution of a tile that is not transformed, two columns of pixels at a time.
static void multiply_directly(const Call *call, const char *tile, int64_t column, int64_t columns,
                              Pixels pixels) {
  const int64_t depth = ((const Winograd *)call->parameters)->depth;
  for (int64_t c = 0; c < columns; c += LANES) {
    const Floats bias = load_bias(call, column + c, columns - c);
    const char *taps = at(call, TAPS, (column + c) / LANES, 0, 0);
    UNROLLED(i, 16) pixels[i / 4][i % 4][c / LANES] = bias;
    for (int64_t begin = 0; begin < depth; begin += FILTER_BLOCK)
      for (int x = 0; x < 4; x += 2) {
        Floats sums[8] = {0};
        for (int64_t k = begin; k < least(begin + FILTER_BLOCK, depth); k++) {
          const char *input = tile + (k / LANES * POINTS + 6 * x) * VECTOR_BYTES + k % LANES * 4;
          UNROLLED(t, 9) {
            const Floats w = load(taps + (9 * k + t) * VECTOR_BYTES) *
                             ((t / 3 == 1 ? B : 1) * (t % 3 == 1 ? B : 1));
            OPAQUE(input);
            UNROLLED(i, 8) {
              const int pixel = 6 * (i / 4 + t / 3) + i % 4 + t % 3;
              sums[i] = multiply_add(splat(load_float(input + pixel * VECTOR_BYTES)), w, sums[i]);
            }
          }
        }
        UNROLLED(i, 8) pixels[i % 4][x + i / 4][c / LANES] += sums[i];
      }
  }
}

static void apply_tile_epilogue(const Call *call, Pixels pixels, int64_t top, int64_t left,
                                int64_t column, int64_t columns) {
  const Operand *image = &call->operands[OUT];
  int64_t height = least(4, image->rows - top), width = least(4, image->width - left);
  char *out[16];
  const char *residual[16];
  Sums sums = {(const char *)pixels, 4 * MAX_PANEL, 0, column, columns, out, residual, NULL};
  for (int64_t y = 0; y < height; y++) {
    for (int64_t x = 0; x < width; x++, sums.rows++) {
      out[sums.rows] = at(call, OUT, top + y, left + x, 0);
      if (call->data[RESIDUAL]) residual[sums.rows] = at(call, RESIDUAL, top + y, left + x, 0);
    }
    if (width < 4 || y == height - 1) {
      apply_epilogue(call, &sums);
      sums.values += 4 * sums.stride, sums.rows = 0;
    }
  }
}

// The task's pixels are tiles. The weights operand has a row for each panel.
KERNEL(winograd) {
  const Winograd *p = call->parameters;
  int64_t width = call->task->width, first = call->y0 * width, left = call->y1 * width - first;
  Chunk chunk = {.point_bytes = 4 * (call->operands[INPUT].channels / POINTS)};
  for (int64_t chunks = (left + CHUNK - 1) / CHUNK; left; chunks--) {
    const int64_t count = (left + chunks - 1) / chunks;
    const char *tiles[CHUNK];
    chunk.count = 0;
    for (int64_t i = 0; i < count; i++) {
      tiles[i] = at(call, INPUT, (first + i) / width, (first + i) % width, 0);
      chunk.products[i] = call->scratch + i * (POINTS * 4 * p->panel + 64);
      if (tiles[i][POINTS * chunk.point_bytes]) chunk.input[chunk.count++] = tiles[i];
    }
    for (int64_t column = call->c0; column < call->c1; column += p->panel) {
      int64_t columns = least(p->panel, call->c1 - column);
      const char *weights = at(call, WEIGHTS, column / p->panel, 0, 0);
      if (chunk.count && p->dot < 0)
        multiply_transforming(&chunk, weights, p->depth);
      else if (chunk.count)
        multiply_transformed(call->isa->dots[p->dot], &chunk, weights, p->depth, p->panel, columns);
      for (int64_t i = 0, done = 0; i < count; i++) {
        Pixels pixels;
        if (done < chunk.count && chunk.input[done] == tiles[i])
          transform_products(call, chunk.products[done++], p->panel, column, columns, pixels);
        else
          multiply_directly(call, tiles[i], column, columns, pixels);
        apply_tile_epilogue(call, pixels, (first + i) / width * 4, (first + i) % width * 4, column,
                            columns);
      }
    }
    first += count, left -= count;
  }
}
