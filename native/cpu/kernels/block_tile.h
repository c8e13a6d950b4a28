// The register tile for 4-bit weights with a scale for each block. Include it after tile.h, with:
//   BLOCKS_NAME                          for the Dot
//   spread_zeros(Ints)                   each lane's zero point, as `unpack` wants it
//   unpack(Words, word, centers, zeros)  one word's weights, less their zero points if it `centers`
//
// A block of a panel holds, in this order:
//   - Octets, each 8 weights of one column in 4 bytes. Byte b has weight b in its low half and
//     weight 4 + b in its high half.
//   - A scale for each column, as float32 or bfloat16.
//   - A byte with each column's zero point. Integer dots may go without these: each weight is then
//     signed, and is unpacked to 16 times its value.
// The sums are floats, and must go to scratch. A signed input byte is read as its value plus 128.

enum { WORDS_PER_OCTET = 8 / DOT_DEPTH, READ_AHEAD = 4096 };

INLINE const char *first_scale(const Tiles *t, const char *block) {
  return block + t->panel * t->block_bytes * DOT_DEPTH / 8;
}

INLINE Floats load_zeros(const Tiles *t, const char *block, int v) {
  return spread_zeros(
      load_bytes(first_scale(t, block) + t->panel * t->scale_size + v * LANES, LANES));
}

INLINE void multiply_block(const Tiles *t, const char *weights, const char *input[], int64_t offset,
                           Registers parts, const bool centers, const int rows, const int vectors) {
  const Ints lowest = splat_int(INT32_MIN | 0x808080);
  Floats zeros[MAX_TILE_VECTORS] = {0}, shifts[MAX_TILE_VECTORS] = {0};
  if (centers)
    UNROLLED(v, vectors) zeros[v] = load_zeros(t, weights, v);
  EACH_REGISTER(rows, vectors) parts[i][v] = splat(0);
  const int64_t end = offset + t->block_bytes, word_row = 4 * t->panel;
  do {
    // Few rows do not leave the time to read ahead into the next panel.
    if (rows <= 2)
      UNROLL for (int line = 0; line < vectors * VECTOR_BYTES; line += 64)
          __builtin_prefetch(weights + line + READ_AHEAD);
    UNROLLED(word, WORDS_PER_OCTET) {
      Weights w[MAX_TILE_VECTORS];
      if (rows > 2) OPAQUE(weights);
      UNROLLED(v, vectors)
        w[v] = unpack((Words)load(weights + v * VECTOR_BYTES), word, centers, zeros[v]);
      UNROLLED(i, rows) {
        Input x = load_input(input[i] + offset + 4 * word, false, false, lowest);
        UNROLLED(v, vectors) parts[i][v] = accumulate(parts[i][v], x, w[v]);
      }
      if (!DOT_IS_REAL && DOT_SIGNED)
        UNROLLED(v, vectors) shifts[v] = accumulate(shifts[v], as_input((Floats)lowest), w[v]);
    }
    weights += word_row;
  } while ((offset += 4 * WORDS_PER_OCTET) < end);
  if (!DOT_IS_REAL)
    EACH_REGISTER(rows, vectors) parts[i][v] = to_floats((Ints)parts[i][v] - (Ints)shifts[v]);
}

INLINE Floats load_scales(const Tiles *t, const char *scales, int v) {
  if (t->scale_size == 4) return load(scales + v * VECTOR_BYTES);
  uint16_t halves[LANES];
  memcpy(halves, scales + v * sizeof halves, sizeof halves);
#ifdef USE_AVX512
  return (Floats)((Words)_mm512_cvtepu16_epi32(_mm256_loadu_si256((void *)halves)) << 16);
#else
  Words bits = {0};
  EACH_LANE(i) bits[i] = (uint32_t)halves[i] << 16;
  return (Floats)bits;
#endif
}

INLINE void sum_blocks(Tiles *t, int64_t row, const bool centers, const int rows,
                       const int vectors) {
  const char *input[MAX_TILE_ROWS], *weights = t->weights;
  char *sums = t->out[row];
  UNROLLED(i, rows) input[i] = t->input[row + i];
  EACH_REGISTER(rows, vectors) store(sums + (i * vectors + v) * VECTOR_BYTES, splat(0));
  for (int64_t offset = 0; offset < t->segments->end;
       offset += t->block_bytes, weights += t->weight_stride) {
    const char *upcoming = t->upcoming;
    t->upcoming += t->upcoming_stride;
    for (; upcoming < t->upcoming; upcoming += 64) __builtin_prefetch(upcoming, 0, 2);
    Registers parts;
    multiply_block(t, weights, input, offset, parts, centers, rows, vectors);
    if (rows > 2) OPAQUE(sums);
    Floats scales[MAX_TILE_VECTORS];
    UNROLLED(v, vectors) scales[v] = load_scales(t, first_scale(t, weights), v);
    EACH_REGISTER(rows, vectors) {
      char *sum = sums + (i * vectors + v) * VECTOR_BYTES;
      store(sum, multiply_add(parts[i][v], scales[v], load(sum)));
    }
  }
}

INLINE void run_blocks(Tiles *t, int64_t row, int64_t count, const int rows, const int vectors) {
  for (; count--; row += rows)
    DOT_IS_REAL || t->has_zeros ? sum_blocks(t, row, true, rows, vectors)
                                : sum_blocks(t, row, false, rows, vectors);
}

#if DOT_IS_REAL
static const char *expand(const Tiles *t, const char *blocks, int64_t stride, int64_t first,
                          int64_t end) {
  const int64_t words = t->block_bytes / 4, row = 4 * t->panel;
  const char *block = blocks;
  for (int64_t word = first; word < end; word += WORDS_PER_OCTET) {
    block = blocks + word / words * stride;
    const char *scales = first_scale(t, block),
               *octets = block + word % words / WORDS_PER_OCTET * row;
    for (int v = 0; v < t->vectors; v++) {
      const Floats zeros = load_zeros(t, block, v), scale = load_scales(t, scales, v);
      const Words packed = (Words)load(octets + v * VECTOR_BYTES);
      char *to = (char *)t->weights + (word - first) * row + v * VECTOR_BYTES;
      UNROLLED(i, WORDS_PER_OCTET) store(to + i * row, unpack(packed, i, true, zeros) * scale);
    }
  }
  return block;
}
#define EXPAND expand
#else
#define EXPAND NULL
#endif

EACH_TILE(TILE_FUNCTION, blocks)
const Dot BLOCKS_NAME = {DOT_FIELDS(blocks), .form = FORM_blocks, .expand = EXPAND};
