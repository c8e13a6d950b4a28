// 3x3 convolution by Winograd's F(4x4, 3x3): 36 products for 16 pixels, in place of 144.
// It interpolates at 0, +-2/3, +-3/2 and infinity, which halves the error of the usual points.
#include "kernels.h"

#define A (2.f / 3)
#define B (3.f / 2)
// The filter transform leaves out these factors, so that it needs few multiplications.
#define NORM_A (1 / (2 * A * A * (A * A - B * B)))
#define NORM_B (1 / (2 * (B * B - A * A)))

enum { POINTS = 36, CHUNK = 36 };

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

// Each output pixel is a tile: [x point, y point, channels padded to whole vectors].
KERNEL(winograd_input) {
  const WinogradInput *p = call->parameters;
  const Operand *image = &call->operands[INPUT];
  const Strides strides = {image->row, image->pixel};
  const int64_t channels = image->channels, point_stride = 4 * (call->step->channels / POINTS);
  for (int64_t y = call->y0; y < call->y1; y++)
    for (int64_t x = 0; x < call->step->width; x++) {
      int64_t top = 4 * y - p->top, left = 4 * x - p->left, c = 0;
      unsigned rows = inside(top, image->rows), columns = inside(left, image->width);
      const char *corner = at(call, INPUT, top, left, 0);
      char *out = at(call, OUT, y, x, 0);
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
    for (int64_t k = 0; k < call->step->width; k++) {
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
enum { FILTER_BLOCK = 48 };
enum { STRIP = REGISTERS / 8, PRODUCT_BYTES = POINTS * 4 * MAX_PANEL + 64 };
_Static_assert(CHUNK *PRODUCT_BYTES <= KERNEL_SCRATCH, "the products must fit in scratch");

// Six points of a few tiles, for one vector of output channels and input channels [begin, end).
INLINE void multiply_strip(const Chunk *chunk, int64_t first, const char *weights, int64_t begin,
                           int64_t end, const char *upcoming, int64_t upcoming_step,
                           const int point, const int tiles) {
  Floats sums[STRIP][6] = {0};
  const char *input[STRIP];
  const int64_t stride = chunk->point_bytes;
  UNROLLED(t, tiles) {
    input[t] = chunk->input[first + t] + 6 * point * stride;
    if (begin)
      UNROLLED(j, 6) sums[t][j] = load(chunk->products[first + t] + (6 * point + j) * VECTOR_BYTES);
  }
  weights += begin * 9 * VECTOR_BYTES;
  for (int64_t k = 4 * begin; k < 4 * end;
       k += 4, weights += 9 * VECTOR_BYTES, upcoming += upcoming_step) {
    __builtin_prefetch(upcoming, 0, 2);
    __builtin_prefetch(upcoming + 64, 0, 2);
    Floats half[3];
    UNROLLED(j, 3)
      half[j] = transform_filter(point, load(weights + j * VECTOR_BYTES),
                                 load(weights + (3 + j) * VECTOR_BYTES),
                                 load(weights + (6 + j) * VECTOR_BYTES));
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

// Transformed filters are four times as large. When they would not stay in cache, it is faster to
// transform them again at each use than to read them.
static void multiply_transforming(const Chunk *chunk, const char *weights, int64_t depth) {
  int64_t passes = 6 * ((chunk->count + STRIP - 1) / STRIP),
          step = (9 * VECTOR_BYTES + passes - 1) / passes;
  const char *upcoming = weights + depth * 9 * VECTOR_BYTES;
  for (int64_t begin = 0, end; begin < depth; begin = end) {
    end = least(begin + FILTER_BLOCK, depth);
    for (int64_t first = 0; first < chunk->count; first += STRIP)
      UNROLL for (int point = 0; point < 6; point++, upcoming += (end - begin) * step)
          UNROLL for (int tiles = 1; tiles <= STRIP;
                      tiles++) if (tiles == least(STRIP, chunk->count - first))
              multiply_strip(chunk, first, weights, begin, end, upcoming, step, point, tiles);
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
                 .weight_step = 4 * panel,
                 .upcoming_step = least((4 * panel + passes - 1) / passes, 64),
                 .start = no_start,
                 .ending.size = 4,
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

static void finish_tile(const Call *call, const char *products, int64_t panel, int64_t top,
                        int64_t left, int64_t column, int64_t columns) {
  _Alignas(64) char pixels[16 * 4 * MAX_PANEL];
  for (int64_t c = 0; c < columns; c += LANES) {
    Floats half[6][6], m[6];
    Floats bias = call->data[START] ? load_up_to(call->data[START] + 4 * (column + c), columns - c)
                                    : splat(0);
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
      UNROLLED(x, 4) store(pixels + 4 * ((4 * y + x) * MAX_PANEL + c), m[x] + bias);
    }
  }
  const Operand *image = &call->operands[OUT];
  int64_t height = least(4, image->rows - top), width = least(4, image->width - left);
  char *out[16];
  const char *residual[16];
  Sums sums = {pixels, 4 * MAX_PANEL, 0, column, columns, out, residual, NULL};
  for (int64_t y = 0; y < height; y++) {
    for (int64_t x = 0; x < width; x++, sums.rows++) {
      out[sums.rows] = at(call, OUT, top + y, left + x, 0);
      if (call->data[RESIDUAL]) residual[sums.rows] = at(call, RESIDUAL, top + y, left + x, 0);
    }
    if (width < 4 || y == height - 1) {
      finish_sums(call, &sums);
      sums.values += 4 * sums.stride, sums.rows = 0;
    }
  }
}

// The step's pixels are tiles. The weights operand has a row for each panel.
KERNEL(winograd) {
  const Winograd *p = call->parameters;
  int64_t width = call->step->width, first = call->y0 * width, left = call->y1 * width - first;
  Chunk chunk = {.point_bytes = 4 * (call->operands[INPUT].channels / POINTS)};
  for (int64_t chunks = (left + CHUNK - 1) / CHUNK; left; chunks--) {
    chunk.count = (left + chunks - 1) / chunks;
    for (int64_t i = 0; i < chunk.count; i++) {
      chunk.input[i] = at(call, INPUT, (first + i) / width, (first + i) % width, 0);
      chunk.products[i] = call->scratch + i * (POINTS * 4 * p->panel + 64);
    }
    for (int64_t column = call->c0; column < call->c1; column += p->panel) {
      int64_t columns = least(p->panel, call->c1 - column);
      const char *weights = at(call, WEIGHTS, column / p->panel, 0, 0);
      if (p->dot < 0)
        multiply_transforming(&chunk, weights, p->depth);
      else
        multiply_transformed(call->isa->dots[p->dot], &chunk, weights, p->depth, p->panel, columns);
      for (int64_t i = 0; i < chunk.count; i++)
        finish_tile(call, chunk.products[i], p->panel, (first + i) / width * 4,
                    (first + i) % width * 4, column, columns);
    }
    first += chunk.count, left -= chunk.count;
  }
}
