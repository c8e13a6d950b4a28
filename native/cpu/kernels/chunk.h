// The matrix kernel works on a chunk of output pixels at a time. This lists the addresses of each
// pixel's input, output and residual, so that register tiles need no knowledge of the geometry.
#pragma once

#include "bands.h"
#include "regions.h"
#include "rows.h"

enum {
  // Rows that share one pass over a panel of weights.
  CHUNK = 256,
  LISTED = CHUNK + 8,
  // Rows whose sums wait in L1 for the epilogue.
  BATCH = 24,
  SUM_BYTES = 4 * MAX_PANEL,
  // Words in one pass, so that their weights and the next ones stay in L2.
  BLOCK_WORDS = 512,
  // Passes whose float sums are simply added up. More are carried into totals.
  PLAIN_PASSES = 32,
};

// A long sum is cut into even passes, each a multiple of `unit`.
INLINE int64_t words_in_pass(int64_t words, int64_t unit) {
  if (words <= BLOCK_WORDS) return words;
  return divide_up(words, divide_up(words, BLOCK_WORDS) * unit) * unit;
}

typedef struct Chunk {
  const char *input[LISTED], *residual[LISTED];
  char *out[LISTED], *partial[LISTED], *raw[2 * BATCH];
  int64_t count;
  const Region *region;
  float row_scales[CHUNK];
  int32_t row_zeros[CHUNK], row_sums[CHUNK];
  // Whether rows differ in scale or zero point. If not, theirs are these.
  bool rows_differ;
  float scale;
  int32_t zero;
  // The group that the bands and the rows' sums are for.
  int64_t group;
  Bands bands;
  bool gathered;
} Chunk;

enum {
  PARTIAL_OFFSET = 16 << 10,
  RAW_OFFSET = PARTIAL_OFFSET + (CHUNK + 64) * SUM_BYTES,
  GATHER_OFFSET = RAW_OFFSET + 64 * SUM_BYTES,
  // Only sums too long to be gathered have totals.
  TOTALS_OFFSET = KERNEL_SCRATCH - CHUNK * SUM_BYTES,
};
_Static_assert(sizeof(Chunk) <= PARTIAL_OFFSET &&
                   GATHER_OFFSET + 32 * (GATHERED_BYTES + 64) <= KERNEL_SCRATCH,
               "a chunk must fit in scratch");

// The addresses of `count` pixels from (y, x) on, in an operand that is read with these strides.
INLINE void list_pixels(const char **list, const char *data, int64_t row, int64_t pixel,
                        int64_t width, int64_t y, int64_t x, int64_t count) {
  if (width == 1 || row == width * pixel) {
    list_evenly(list, data + y * row + x * pixel, width == 1 ? row : pixel, count);
    return;
  }
  for (int64_t run; count; count -= run, list += run, y++, x = 0) {
    run = least(count, width - x);
    list_evenly(list, data + y * row + x * pixel, pixel, run);
  }
}

// Lists `count` pixels of one image, from the region's pixel `first` on, at `place` in the chunk.
INLINE void list_image(const Call *call, Chunk *chunk, int64_t place, int64_t input_top,
                       int64_t output_top, int64_t first, int64_t count) {
  const Gemm *gemm = call->parameters;
  const Operand *o = call->operands;
  const int64_t left = chunk->region->x.first, width = chunk->region->x.end - left;
  const int64_t y = chunk->region->y.first + (first ? first / width : 0),
                x = first ? first % width : 0;
  list_pixels(chunk->input + place,
              at(call, INPUT, input_top - gemm->top, left * gemm->stride_x - gemm->left, 0),
              o[INPUT].row * gemm->stride_y, o[INPUT].pixel * gemm->stride_x, width, y, x, count);
  list_pixels((const char **)chunk->out + place, at(call, OUT, output_top, left, 0), o[OUT].row,
              o[OUT].pixel, width, y, x, count);
  if (call->data[RESIDUAL])
    list_pixels(chunk->residual + place, at(call, RESIDUAL, output_top, left, 0), o[RESIDUAL].row,
                o[RESIDUAL].pixel, width, y, x, count);
}

INLINE int64_t pixels_in_image(const Region *region) {
  return (region->y.end - region->y.first) * (region->x.end - region->x.first);
}

static void list_images(const Call *call, Chunk *chunk, int64_t first) {
  const int64_t images = ((const Gemm *)call->parameters)->images,
                pixels = pixels_in_image(chunk->region),
                input_rows = call->operands[INPUT].rows / images, rows = call->task->rows / images;
  int64_t image = chunk->region->first_image + first / pixels, within = first % pixels;
  for (int64_t place = 0, count; place < chunk->count; place += count, image++, within = 0) {
    count = least(pixels - within, chunk->count - place);
    list_image(call, chunk, place, image * input_rows, image * rows, within, count);
  }
}

// `first` counts the region's pixels.
static void list_chunk(const Call *call, Chunk *chunk, int64_t first) {
  const Gemm *gemm = call->parameters;
  const Operand *o = call->operands;
  const int64_t count = chunk->count;
  gemm->images > 1 ? list_images(call, chunk, first)
                   : list_image(call, chunk, 0, 0, 0, first, count);
  first += call->y0 * call->task->width;
  bool dynamic = call->data[ROW_PARAMETERS];
  chunk->rows_differ = dynamic && (gemm->block || (o[ROW_PARAMETERS].row && count > 1));
  for (int64_t i = 0; dynamic && i < count; i++) {
    chunk->row_scales[i] = load_float(at(call, ROW_PARAMETERS, first + i, 0, 0));
    chunk->row_zeros[i] = (int32_t)load_float(at(call, ROW_PARAMETERS, first + i, 0, 1));
  }
  chunk->scale = dynamic ? chunk->row_scales[0] : 1;
  chunk->zero =
      (int32_t)gemm->input_zero + (dynamic && !chunk->rows_differ ? chunk->row_zeros[0] : 0);
  chunk->group = -1;
}

// Lists where words [word, end) are in a row, and returns how far it got.
static int64_t list_segments(const Call *call, Tiles *tiles, Segment *segments, int64_t base,
                             int64_t word, int64_t end) {
  const Gemm *gemm = call->parameters;
  int64_t tap = word ? word / gemm->words : 0, within = word - tap * gemm->words, count = 0;
  int64_t y = tap ? tap / gemm->tap_columns : 0, x = tap - y * gemm->tap_columns;
  for (; word < end && count < MAX_SEGMENTS; within = 0) {
    int64_t words = least(gemm->words - within, end - word);
    int64_t begin = base + tap_offset(call, y, x) + 4 * within;
    if (count && segments[count - 1].end == begin)
      segments[count - 1].end += 4 * words;
    else
      segments[count++] = (Segment){begin, begin + 4 * words};
    word += words;
    if (++x == gemm->tap_columns) x = 0, y++;
  }
  tiles->segments_end = segments + count;
  return word;
}

// An odd number of cache lines keeps gathered rows in different cache sets.
INLINE int64_t gathered_stride(const Call *call) {
  return (4 * call->operands[WEIGHTS].width + 64) | 64;
}

// Chunks have a multiple of `unit` rows, up to `limit`. `run` is as `run_in_place` gives it.
typedef struct Chunking {
  int64_t unit, limit, run;
} Chunking;

INLINE Chunking choose_chunking(const Call *call, const Dot *dot) {
  if (!dot->bands) return (Chunking){24, CHUNK, CHUNK};
  const int64_t run = run_in_place(call, CHUNK);
  const int64_t unit = run && run < CHUNK ? run * (run <= BAND_SIDE ? 2 : 1) : 2 * BAND_SIDE;
  const int64_t limit =
      run ? CHUNK : least(CHUNK, (KERNEL_SCRATCH - GATHER_OFFSET) / gathered_stride(call));
  return (Chunking){unit, limit - limit % unit, run};
}

// Copies each row's taps together, and pads them with zeros.
static void gather_rows(const Call *call, Chunk *chunk, int64_t base) {
  const int64_t stride = gathered_stride(call);
  const Gemm *gemm = call->parameters;
  char *first = call->scratch + GATHER_OFFSET;
  int64_t taps = gemm->tap_rows * gemm->tap_columns, run = 4 * gemm->words;
  EACH_TAP(y, x, chunk->region) {
    const int64_t tap = y * gemm->tap_columns + x, offset = base + tap_offset(call, y, x);
    for (int64_t i = 0; i < chunk->count; i++) {
      const char *from = chunk->input[i] + offset;
      char *to = first + i * stride + tap * run;
      for (int64_t k = 0; k < run; k += VECTOR_BYTES)
        store(to + k, load_up_to(from + k, (run - k) / 4));
      if (tap == taps - 1 && taps * run % VECTOR_BYTES) store(to + run, splat(0));
    }
  }
  const char *rows[LISTED];
  list_evenly(rows, first, stride, chunk->count);
  list_bands(&chunk->bands, rows, chunk->count, chunk->count, BAND_SIDE);
}

INLINE Floats plus_words(Floats a, Floats b) { return (Floats)((Words)a + (Words)b); }

// Lanes that add up to the sum of the bytes.
INLINE Floats sum_bytes(Words bytes) {
#if defined(USE_AVX512)
  return (Floats)_mm512_sad_epu8((__m512i)bytes, _mm512_setzero_si512());
#elif defined(USE_AVX2)
  return (Floats)_mm256_sad_epu8((__m256i)bytes, _mm256_setzero_si256());
#else
  const Words pairs = (bytes & 0xFF00FF) + (bytes >> 8 & 0xFF00FF);
  return (Floats)((pairs & 0xFFFF) + (pairs >> 16));
#endif
}

// Adds `count` bytes of each row, which are a vector or fewer, to the row's total.
INLINE void add_bytes(Floats totals[LANES], const char *const *rows, int64_t offset, int64_t count,
                      uint32_t flip) {
  const Words kept = (Words)((AllBytes)(lane_numbers() * 0x04040404 + 0x03020100) < (uint8_t)count);
  UNROLLED(i, LANES) {
    const Words bytes = (Words)load_part(rows[i] + offset, (count + 3) / 4);
    totals[i] = plus_words(totals[i], sum_bytes((bytes ^ flip) & kept));
  }
}

// Weights that have a zero point need the sum of each row's input, as the dot sees it.
static void sum_rows(const Call *call, const Dot *dot, Chunk *chunk, int64_t base) {
  const Gemm *gemm = call->parameters;
  const uint32_t bias = dot->signed_input ? 128 : 0,
                 flip = (uint32_t)gemm->flip ^ bias * 0x01010101;
  const int64_t run = gemm->run_bytes, taps = taps_in(chunk->region);
  for (int64_t i = chunk->count; i % LANES; i++) chunk->input[i] = chunk->input[0];
  for (int64_t first = 0; first < chunk->count; first += LANES) {
    Floats totals[LANES];
    UNROLLED(i, LANES) totals[i] = splat(0);
    EACH_TAP(y, x, chunk->region)
      for (int64_t k = 0, offset = base + tap_offset(call, y, x); k < run; k += VECTOR_BYTES) {
        const char *const *rows = chunk->input + first;
        OPAQUE(rows);
        add_bytes(totals, rows, offset + k, least(run - k, VECTOR_BYTES), flip);
      }
    store(chunk->row_sums + first,
          (Floats)((Words)across_each(plus_words, totals) - bias * (uint32_t)(run * taps)));
  }
}
