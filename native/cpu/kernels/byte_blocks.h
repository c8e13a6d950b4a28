// Multiplies the blocks of bytes that quantize_blocks.c writes by 4- or 8-bit weights. Include it
// after tile.h. The weights are the dot's unsigned operand, so 4 bits need only a mask.
#include "block_tile.h"

#define BLOCKS_ROWS DOT_ROWS(DOT_VECTORS)

// The block that has code of its own. With 4-bit weights, its sums also fit in 16 bits.
enum { USUAL_BLOCK = 32 };
// Whether a tile's sums stay in registers beside a block's, for which a tall tile goes in halves.
// Storing them after each block takes a third more time.
enum { HOLDS_SUMS = VECTORS == 4 };

INLINE Floats unpack(const int format, const char *octet, const int word, int v) {
  if (format == FORMAT_int4)
    return (Floats)((Words)load(octet + v * VECTOR_BYTES) >> 4 * word & 0x0F0F0F0F);
  return (Floats)((Words)load(octet + 4 * PANEL * word + v * VECTOR_BYTES) ^
                  0x80808080 * DOT_SIGNED);
}

// The part of a tile that is computed at once: all its rows, and some vectors from `first` on.
typedef struct Slice {
  int format, rows, first, vectors;
  bool usual, has_input_scales;
} Slice;

INLINE void multiply_octet(const char *octet, const char *input[], int64_t offset, Registers parts,
                           const Slice s) {
  fetch_octet(octet, s.format, s.rows);
  UNROLLED(word, 2) {
    Floats w[VECTORS];
    if (s.rows > 2) OPAQUE(octet);
    UNROLLED(v, s.vectors) w[v] = unpack(s.format, octet, word, s.first + v);
    UNROLLED(i, s.rows) {
      const Floats x = (Floats)splat_int(load_int(input[i] + offset + 4 * word));
      UNROLLED(v, s.vectors) {
#ifdef multiply_byte_pairs
        if (s.usual) {
          parts[i][v] = in_register((Floats)((Shorts)parts[i][v] + multiply_byte_pairs(w[v], x)));
          continue;
        }
#endif
        parts[i][v] = accumulate(parts[i][v], as_input(w[v]), as_weights(x));
      }
    }
  }
}

// Leaves exact integer sums in `parts`, for weights less their offset.
INLINE void multiply_block(const char *block, int64_t size, const char *input[], int64_t offset,
                           Registers parts, const Slice s) {
#define CORRECTION(i) splat_int(load_int(input[i] + offset + size + 4))
#ifdef multiply_byte_pairs
  const bool in_shorts = s.usual;
#else
  const bool in_shorts = false;
#endif
  const bool corrects = !in_shorts && !(DOT_SIGNED && s.format == FORMAT_int8);
  EACH_REGISTER(s.rows, s.vectors) parts[i][v] = corrects ? (Floats)CORRECTION(i) : splat(0);
#define OCTET(term)                                                                                \
  multiply_octet(block + (term) / 8 * PANEL * format_bits(s.format), input, offset + term, parts, s)
  if (s.usual)
    UNROLLED(octet, USUAL_BLOCK / 8) OCTET(8 * octet);
  else
    for (int64_t term = 0; term < size; term += 8) OCTET(term);
#ifdef multiply_byte_pairs
  if (in_shorts)
    EACH_REGISTER(s.rows, s.vectors)
      parts[i][v] =
          (Floats)(multiply_pairs((Shorts)parts[i][v], 1 + (Shorts){0}) + (Words)CORRECTION(i));
#endif
}

INLINE void sum_slice(Tiles *t, int64_t row, const Slice s) {
  const Gemm *gemm = t->gemm;
  const int64_t size = s.usual ? USUAL_BLOCK : gemm->block;
  const char *input[MAX_TILE_ROWS], *block = t->weights;
  UNROLLED(i, s.rows) input[i] = t->input[row + i];
  Floats held[MAX_TILE_ROWS * VECTORS], *out = (Floats *)t->out[row] + s.first;
  Floats *sums = HOLDS_SUMS ? held : out;
#define SUM(i, v) sums[i * VECTORS + v]
  EACH_REGISTER(s.rows, s.vectors) SUM(i, v) = load(t->start + (s.first + v) * VECTOR_BYTES);
  for (int64_t offset = 0; offset < gemm->run_bytes;
       offset += size + BLOCK_TAIL, block += t->weight_stride) {
    if (!s.first) fetch_upcoming(t);
    Registers parts;
    multiply_block(block, size, input, offset, parts, s);
    const char *tail = block + size / 8 * PANEL * format_bits(s.format);
    fetch_tail(tail, s.rows);
    if (!HOLDS_SUMS) OPAQUE(sums);
    EACH_REGISTER(s.rows, s.vectors) parts[i][v] = to_floats((Ints)parts[i][v]);
    if (gemm->has_zeros)
      UNROLLED(v, s.vectors) {
        // In units of the offset, whose product with the input is known.
        const Floats zeros = to_floats(load_zeros(gemm, s.format, tail, s.first + v));
        const Floats extra = zeros * (1.0f / unsigned_offset(s.format)) - 1;
        UNROLLED(i, s.rows)
          parts[i][v] = multiply_add(extra, to_floats(CORRECTION(i)), parts[i][v]);
      }
    Floats scales[VECTORS];
    UNROLLED(v, s.vectors) scales[v] = load_scales(gemm, tail, s.first + v);
    UNROLLED(i, s.rows) {
      const Floats scale = splat(load_float(input[i] + offset + size));
      UNROLLED(v, s.vectors)
        SUM(i, v) = s.has_input_scales ? multiply_add(parts[i][v] * scales[v], scale, SUM(i, v))
                                       : multiply_add(parts[i][v], scales[v], SUM(i, v));
    }
  }
  EACH_REGISTER(s.rows, s.vectors) out[i * VECTORS + v] = SUM(i, v);
}

INLINE void sum_blocks(Tiles *t, int64_t row, Slice s) {
  s.vectors = HOLDS_SUMS && s.rows > 3 ? VECTORS / 2 : VECTORS;
  for (s.first = 0; s.first < VECTORS; s.first += s.vectors) sum_slice(t, row, s);
}

INLINE void run_blocks(Tiles *t, int64_t row, const int rows) {
  if (t->gemm->weight_format == FORMAT_int8)
    sum_blocks(t, row, (Slice){FORMAT_int8, rows, .has_input_scales = true});
  else if (t->gemm->block != USUAL_BLOCK)
    sum_blocks(t, row, (Slice){FORMAT_int4, rows, .has_input_scales = true});
  else if (rows > 2 && t->is_scaled_by_row)
    sum_blocks(t, row, (Slice){FORMAT_int4, rows, .usual = true});
  else
    sum_blocks(t, row, (Slice){FORMAT_int4, rows, .usual = true, .has_input_scales = true});
}

EACH_HEIGHT(BLOCKS_FUNCTION, blocks, VECTORS)
const Dot PER_ISA(blocks_int8) = {BLOCKS_FIELDS};
