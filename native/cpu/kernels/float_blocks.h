// Multiplies floats by narrow weights. Include it after tile.h.
#include "block_tile.h"

#define BLOCKS_ROWS (REGISTERS == 32 ? 5 : 4)

// With these bits set, a byte in the lowest places is the float 2^23 plus that byte.
enum { BITS_OF_2_23 = 0x4B000000 };

// One term's weights, less their zero points.
INLINE Floats widen_term(const int format, const char *octet, const int term, int v, Ints zeros) {
  const int bits = format_bits(format), first = term * bits;
  if (bits > 8) return load_floats(format, octet + first * PANEL / 8, v);
  const Words word = (Words)load(octet + first / 32 * 4 * PANEL + v * VECTOR_BYTES);
  return (Floats)((word >> first % 32 & ((1u << bits) - 1)) | BITS_OF_2_23) -
         (Floats)(zeros | BITS_OF_2_23);
}

INLINE void sum_blocks(Tiles *t, int64_t row, const int format, const int rows) {
  const Gemm *gemm = t->gemm;
  const char *input[MAX_TILE_ROWS], *block = t->weights;
  UNROLLED(i, rows) input[i] = t->input[row + i];
  Floats *sums = start_sums(t, row, rows);
  for (int64_t offset = 0; offset < gemm->run_bytes; block += t->weight_stride) {
    fetch_upcoming(t);
    const char *octet = block, *tail = block + gemm->block / 8 * PANEL * format_bits(format);
    Ints zeros[VECTORS];
    UNROLLED(v, VECTORS) zeros[v] = load_zeros(gemm, format, tail, v);
    Registers parts;
    EACH_REGISTER(rows, VECTORS) parts[i][v] = splat(0);
    for (; octet < tail; octet += PANEL * format_bits(format), offset += 32) {
      fetch_octet(octet, format, rows);
      UNROLLED(term, 8) {
        Floats w[VECTORS];
        if (rows > 2) OPAQUE(octet);
        UNROLLED(v, VECTORS) w[v] = widen_term(format, octet, term, v, zeros[v]);
        UNROLLED(i, rows) {
          const Floats x = splat(load_float(input[i] + offset + 4 * term));
          UNROLLED(v, VECTORS) parts[i][v] = multiply_add(x, w[v], parts[i][v]);
        }
      }
    }
    fetch_tail(tail, rows);
    OPAQUE(sums);
    UNROLLED(v, VECTORS) {
      const Floats scales = load_scales(gemm, tail, v);
      UNROLLED(i, rows)
        sums[i * VECTORS + v] = multiply_add(parts[i][v], scales, sums[i * VECTORS + v]);
    }
  }
}

INLINE void run_blocks(Tiles *t, int64_t row, const int rows) {
  switch (t->gemm->weight_format) {
#define SUM_CASE(name)                                                                             \
  case FORMAT_##name: sum_blocks(t, row, FORMAT_##name, rows); break;
    WEIGHT_FORMATS(SUM_CASE)
  }
}

INLINE const char *expand_blocks(const Tiles *t, const int format, const char *blocks,
                                 int64_t stride, int64_t first, int64_t end) {
  const Gemm *gemm = t->gemm;
  const int64_t octet_bytes = PANEL * format_bits(format);
  const char *block = blocks + first / gemm->block * stride;
  const char *octet = block + first % gemm->block / 8 * octet_bytes;
  Floats *to = (Floats *)t->weights;
  for (int64_t word = first; word < end; word += 8, octet += octet_bytes, to += 8 * VECTORS) {
    const char *tail = block + gemm->block / 8 * octet_bytes;
    if (octet == tail) octet = block += stride, tail += stride;
    fetch_octet(octet, format, 1);
    for (int v = 0; v < t->vectors; v++) {
      const Ints zeros = load_zeros(gemm, format, tail, v);
      const Floats scales = load_scales(gemm, tail, v);
      UNROLLED(term, 8) to[term * VECTORS + v] = widen_term(format, octet, term, v, zeros) * scales;
    }
  }
  return octet;
}

static const char *expand(const Tiles *t, const char *blocks, int64_t stride, int64_t first,
                          int64_t end) {
  switch (t->gemm->weight_format) {
#define EXPAND_CASE(name)                                                                          \
  case FORMAT_##name: return expand_blocks(t, FORMAT_##name, blocks, stride, first, end);
    WEIGHT_FORMATS(EXPAND_CASE)
  }
  return blocks;
}

EACH_HEIGHT(BLOCKS_FUNCTION, blocks, VECTORS)
const Dot PER_ISA(blocks_float32) = {BLOCKS_FIELDS, .expand = expand};
