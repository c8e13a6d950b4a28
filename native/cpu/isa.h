// What an instruction set supplies: kernels, and dots for the matrix kernel.
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

#include "records.h"

// The first index that a run found to be out of range, and the size of its axis.
typedef struct BadIndex {
  atomic_bool is_found;
  int64_t index, limit;
} BadIndex;

// One kernel call: rows [y0, y1) and channels [c0, c1) of one item.
typedef struct Call {
  const struct Isa *isa;
  const Task *task;
  const Operand *operands;
  const void *parameters;
  // Where each operand's first element is, or would be; NULL if the operand is absent.
  char *data[MAX_OPERANDS];
  int64_t y0, y1, c0, c1;
  char *scratch;
  BadIndex *bad_index;
} Call;

typedef void Kernel(const Call *);

enum { MAX_TILE_ROWS = 8, MAX_TILE_VECTORS = 4, MAX_PANEL = 64, MAX_SEGMENTS = 32 };

// Bytes [begin, end) of every input row.
typedef struct Segment {
  int64_t begin, end;
} Segment;

// The addition of a quantized residual, as EPILOGUE_FIELDS describes it. The first four have had
// 1.5 * 2^23 added, which leaves the nearest integer in their low bits.
typedef struct Addition {
  float low, high, residual_flip, residual_zero;
  float scale, residual_scale, divisor, reciprocal;
} Addition;

// The part of an `Epilogue` that runs while sums are still in registers, as they are stored.
typedef struct RegisterEpilogue {
  // With a scale for each column, sums are scaled; then they get a bias, or else are rounded.
  const char *scale, *bias;
  bool clamps;
  float low, high;
  int activation;
  // Elements of 2 bytes are bfloat16.
  int size;
  // For bytes: the zero point as an unsigned byte in each half, and the bits that make them signed.
  int32_t zero_points, flip;
} RegisterEpilogue;

// Rows that one instruction loads into a matrix register. The first `skipped` are another band's.
typedef struct Band {
  const char *input;
  int row, skipped;
} Band;

enum { MAX_BANDS = 38 };
typedef struct Bands {
  // The rows in a band, the bytes between them, and the words that one instruction takes.
  int64_t count, height, stride, depth;
  Band list[MAX_BANDS];
} Bands;

// Where one word of a sum is in each row of the input, and its weights.
typedef struct Word {
  int64_t offset;
  const char *weights;
} Word;

// out = epilogue(start + input * weights + residual), for one panel of columns.
typedef struct Tiles {
  const char *const *input;
  const Segment *segments, *segments_end;
  const char *weights;
  int64_t weight_stride;
  // Weights that are needed next, and how far to read ahead in them for each word.
  const char *upcoming;
  int64_t upcoming_stride;
  const char *start;
  int64_t start_stride;
  char *const *out;
  const char *const *residual;
  int64_t out_offset, residual_offset, residual_size, columns;
  // The vectors of weights for each word.
  int vectors;
  // The height of the tallest register tile to use.
  int height;
  RegisterEpilogue epilogue;
  Addition addition;
  // NULL, or the zero point of each column of weights, which multiplies the sum of each row.
  const char *weight_zeros;
  const int32_t *row_sums;
  bool fetches_out;
  // Flips the sign bits of input bytes.
  uint32_t flip;
  // For a dot of blocks, which reads their layout there.
  const Gemm *gemm;
  // Whether the input has a scale for each row, so that those of its blocks are all 1.
  bool is_scaled_by_row;
  // NULL, or the words of the pass as `Dot.sort_words` lists them.
  const Word *words, *large_words, *words_end;
  // For matrix registers. If `late_epilogue` is set, it takes the sums, and `epilogue` is unused.
  const Bands *bands;
  int pass_words;
  void (*late_epilogue)(const struct Tiles *, const char *sums, int64_t stride, int64_t row,
                        int64_t rows);
} Tiles;

// Computes `count` register tiles from `row` on.
typedef void TileFunction(Tiles *, int64_t row, int64_t count);

// Depthwise convolution along some rows, for one panel of columns.
typedef struct Strip {
  const char *input, *weights, *start;
  char *out;
  // Offsets in the input.
  const int64_t *taps, *taps_end;
  int64_t rows, row, pixel, out_row, out_pixel, columns, weight_stride;
  int32_t flip;
  RegisterEpilogue epilogue;
} Strip;

typedef void StripFunction(const Strip *, int64_t pixels);
#define COUNT_SHAPE(width, stride) +1

// What a dot's weights are: plain; two words of each column side by side; narrow, in blocks;
// or plain with the words padded to a multiple of 16, for matrix registers.
#define FORMS(X) X(plain) X(pairs) X(blocks) X(matrix)
#define FORM_ID(name) FORM_##name,
enum { FORMS(FORM_ID) };

// A way to multiply one word of input by a word of weights in each lane, and add that to the lane's
// sum. A word is 4 bytes: one float32, two bfloat16 or four int8.
typedef struct Dot {
  const char *dtype;
  int form;
  int lanes, vectors;
  bool signed_input;
  // For each count of vectors: the most rows in a tile, and a function for each count of rows.
  int rows[MAX_TILE_VECTORS];
  TileFunction *tiles[MAX_TILE_VECTORS][MAX_TILE_ROWS];
  // NULL, or tiles of the most rows for the usual quantized layer, which only scales whole vectors
  // of sums and saturates them. After a short sum, the tests for all else would take as long as
  // that. The first index says whether there are bytes to flip or a zero point to add.
  TileFunction *lean_tiles[2][MAX_TILE_VECTORS];
  // NULL, or what makes the tiles of a pass faster, if it runs first. It needs room for each word.
  void (*sort_words)(Tiles *, Word *room);
  // Or, for matrix registers, one function. With `partial`, it leaves the sums there.
  void (*bands)(Tiles *, char *partial);
  // If it does depthwise convolution: a function for each shape, and the taps in a word.
  StripFunction *strips[STRIP_SHAPES(COUNT_SHAPE)];
  int taps;
  // Writes words [first, end) of a panel of blocks to the tiles' weights, as plain floats.
  // Returns where in the panel it stopped.
  const char *(*expand)(const Tiles *, const char *blocks, int64_t stride, int64_t first,
                        int64_t end);
  // Does a fixed count of multiply-adds in registers alone, and returns that count.
  double (*spin)(void);
} Dot;

typedef struct KernelSet {
  int lanes;
  Kernel *kernels[KERNEL_COUNT];
  // The names of the ops of elementwise programs, each followed by a space.
  const char *ops;
} KernelSet;

typedef struct Isa {
  const KernelSet *set;
  // By their ids, with NULL for those that this processor lacks.
  const Dot *dots[DOT_COUNT];
  // Whether float additions have units of their own, and registers enough to keep those busy too.
  bool has_idle_adders;
  // NULL, or what a thread calls when its part of a run ends.
  void (*release)(void);
} Isa;
