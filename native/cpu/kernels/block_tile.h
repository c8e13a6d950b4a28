// The register tile for 4-bit weights with a scale for each block. Include it after tile.h, with:
//   BLOCKS_NAME                    for the Dot
//   spread_zeros(Ints)             each lane's zero point, as `unpack` wants it
//   unpack(Words, step, zeros)     the weights of one step, less their zero points
//
// A block of a panel is its float32 scales, a byte for each zero point, then a word for each column
// and each 8 weights: byte b holds weight b in its low half and weight 4 + b in its high half.
// The sums are floats, and must go to scratch. Integer inputs count as unsigned.

enum { WORD_STEPS = 8 / DOT_DEPTH };

INLINE void multiply_block(const char *weights, int64_t panel, const char *input[], int64_t offset, int64_t end,
                           Registers parts, const int rows, const int vectors) {
  const Ints flip = (Ints)in_register((Floats)splat_int(INT32_MIN | 0x808080));
  Floats zeros[MAX_TILE_VECTORS], shifts[MAX_TILE_VECTORS] = {0};
  UNROLL for (int v = 0; v < vectors; v++) zeros[v] = spread_zeros(load_bytes(weights + 4 * panel + v * LANES, LANES));
  EACH_REGISTER(rows, vectors) parts[i][v] = splat(0);
  for (weights += 5 * panel; offset < end; offset += 4 * WORD_STEPS, weights += 4 * panel)
    UNROLL for (int step = 0; step < WORD_STEPS; step++) {
      Weights w[MAX_TILE_VECTORS];
      if (rows > 2) OPAQUE(weights);
      UNROLL for (int v = 0; v < vectors; v++) w[v] = unpack((Words)load(weights + v * VECTOR_BYTES), step, zeros[v]);
      UNROLL for (int i = 0; i < rows; i++) {
        Input x = load_input(input[i] + offset + 4 * step, DOT_FLIPS && !DOT_SIGNED, flip);
        UNROLL for (int v = 0; v < vectors; v++) parts[i][v] = accumulate(parts[i][v], x, w[v]);
      }
      if (DOT_FLIPS && DOT_SIGNED)
        UNROLL for (int v = 0; v < vectors; v++) shifts[v] = accumulate(shifts[v], as_input((Floats)flip), w[v]);
    }
  if (!DOT_IS_REAL) EACH_REGISTER(rows, vectors) parts[i][v] = to_floats((Ints)parts[i][v] - (Ints)shifts[v]);
}

INLINE void run_blocks(Tiles *t, int64_t row, int64_t count, const int rows, const int vectors) {
  const int64_t panel = t->panel;
  for (; count--; row += rows) {
    const char *input[MAX_TILE_ROWS], *weights = t->weights;
    char *sums = t->out[row];
    UNROLL for (int i = 0; i < rows; i++) input[i] = t->input[row + i];
    EACH_REGISTER(rows, vectors) store(sums + (i * vectors + v) * VECTOR_BYTES, splat(0));
    for (int64_t offset = 0; offset < t->segments->end; offset += t->block_bytes, weights += t->weight_step) {
      for (const char *end = t->upcoming + t->upcoming_step; t->upcoming < end; t->upcoming += 64)
        __builtin_prefetch(t->upcoming, 0, 2);
      Registers parts;
      multiply_block(weights, panel, input, offset, offset + t->block_bytes, parts, rows, vectors);
      if (rows > 2) OPAQUE(sums);
      EACH_REGISTER(rows, vectors) {
        char *sum = sums + (i * vectors + v) * VECTOR_BYTES;
        store(sum, multiply_add(parts[i][v], load(weights + v * VECTOR_BYTES), load(sum)));
      }
    }
  }
}

EACH_TILE(TILE_FUNCTION, blocks)
const Dot BLOCKS_NAME = {DOT_FIELDS(blocks), .blocks = true};
