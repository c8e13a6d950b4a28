// Multiplies the blocks of bytes that quantize_blocks.c writes by 4- or 8-bit weights. Include it
// after tile.h. The weights are the dot's unsigned operand, so 4 bits need only a mask.
#include "block_tile.h"

#define BLOCKS_ROWS DOT_ROWS(DOT_VECTORS)

// The block that has code of its own. With 4-bit weights, its sums also fit in 16 bits.
enum { USUAL_BLOCK = 32 };

#if defined(USE_AVX512) && !defined(__AVX512VNNI__)
#define multiply_byte_pairs(a, b) (Shorts) _mm512_maddubs_epi16((__m512i)(a), (__m512i)(b))
#elif defined(USE_AVX2)
#define multiply_byte_pairs(a, b) (Shorts) _mm256_maddubs_epi16((__m256i)(a), (__m256i)(b))
#endif

INLINE Floats unpack(const int format, const char *octet, const int word, int v) {
  if (format == FORMAT_int4)
    return (Floats)((Words)load(octet + v * VECTOR_BYTES) >> 4 * word & 0x0F0F0F0F);
  return (Floats)((Words)load(octet + 4 * PANEL * word + v * VECTOR_BYTES) ^
                  0x80808080 * DOT_SIGNED);
}

INLINE void multiply_octet(const char *octet, const char *input[], int64_t offset, Registers parts,
                           const int format, const bool usual, const int rows) {
  fetch_octet(octet, format, rows);
  UNROLLED(word, 2) {
    Floats w[VECTORS];
    if (rows > 2) OPAQUE(octet);
    UNROLLED(v, VECTORS) w[v] = unpack(format, octet, word, v);
    UNROLLED(i, rows) {
      const Floats x = (Floats)splat_int(load_int(input[i] + offset + 4 * word));
      UNROLLED(v, VECTORS) {
#ifdef multiply_byte_pairs
        if (usual) {
          parts[i][v] = in_register((Floats)((Shorts)parts[i][v] + multiply_byte_pairs(w[v], x)));
          continue;
        }
#endif
        parts[i][v] = accumulate(parts[i][v], as_input(w[v]), as_weights(x));
      }
    }
  }
  (void)usual;
}

// Leaves exact integer sums in `parts`, for weights less their offset.
INLINE void multiply_block(const char *block, int64_t size, const char *input[], int64_t offset,
                           Registers parts, const int format, const bool usual, const int rows) {
#define CORRECTION(i) splat_int(load_int(input[i] + offset + size + 4))
#ifdef multiply_byte_pairs
  const bool in_shorts = usual;
#else
  const bool in_shorts = false;
#endif
  const bool corrects = !in_shorts && !(DOT_SIGNED && format == FORMAT_int8);
  EACH_REGISTER(rows, VECTORS) parts[i][v] = corrects ? (Floats)CORRECTION(i) : splat(0);
  _Pragma("GCC unroll 4") for (int64_t term = 0; term < size; term += 8)
      multiply_octet(block + term / 8 * PANEL * format_bits(format), input, offset + term, parts,
                     format, usual, rows);
#ifdef multiply_byte_pairs
  if (in_shorts)
    EACH_REGISTER(rows, VECTORS)
      parts[i][v] =
          (Floats)(multiply_pairs((Shorts)parts[i][v], 1 + (Shorts){0}) + (Words)CORRECTION(i));
#endif
}

INLINE void sum_blocks(Tiles *t, int64_t row, const int format, const bool usual, const int rows) {
  const Gemm *gemm = t->gemm;
  const int64_t size = usual ? USUAL_BLOCK : gemm->block;
  const char *input[MAX_TILE_ROWS], *block = t->weights;
  UNROLLED(i, rows) input[i] = t->input[row + i];
  Floats *sums = start_sums(t, row, rows);
  for (int64_t offset = 0; offset < gemm->run_bytes;
       offset += size + BLOCK_TAIL, block += t->weight_stride) {
    fetch_upcoming(t);
    Registers parts;
    multiply_block(block, size, input, offset, parts, format, usual, rows);
    const char *tail = block + size / 8 * PANEL * format_bits(format);
    fetch_tail(tail, rows);
    OPAQUE(sums);
    EACH_REGISTER(rows, VECTORS) parts[i][v] = to_floats((Ints)parts[i][v]);
    if (gemm->has_zeros)
      UNROLLED(v, VECTORS) {
        // In units of the offset, whose product with the input is known.
        const Floats extra =
            to_floats(load_zeros(gemm, format, tail, v)) * (1.0f / unsigned_offset(format)) - 1;
        UNROLLED(i, rows) parts[i][v] = multiply_add(extra, to_floats(CORRECTION(i)), parts[i][v]);
      }
    Floats scales[VECTORS];
    UNROLLED(v, VECTORS) scales[v] = load_scales(gemm, tail, v);
    UNROLLED(i, rows) {
      const Floats scale = splat(load_float(input[i] + offset + size));
      UNROLLED(v, VECTORS)
        sums[i * VECTORS + v] = multiply_add(parts[i][v] * scales[v], scale, sums[i * VECTORS + v]);
    }
  }
}

INLINE void run_blocks(Tiles *t, int64_t row, const int rows) {
  if (t->gemm->weight_format == FORMAT_int8)
    sum_blocks(t, row, FORMAT_int8, false, rows);
  else if (t->gemm->block == USUAL_BLOCK)
    sum_blocks(t, row, FORMAT_int4, true, rows);
  else
    sum_blocks(t, row, FORMAT_int4, false, rows);
}

EACH_HEIGHT(BLOCKS_FUNCTION, blocks, VECTORS)
const Dot PER_ISA(blocks_int8) = {BLOCKS_FIELDS};
