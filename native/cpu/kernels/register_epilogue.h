// Applies an epilogue to sums that are still in registers, and stores them.
#pragma once

#include "functions.h"

typedef Floats Registers[MAX_TILE_ROWS][MAX_TILE_VECTORS];
#define EACH_REGISTER(rows, vectors) UNROLLED(i, rows) UNROLLED(v, vectors)

// Only a processor with the bfloat16 dot is asked to write that type.
#ifdef USE_AVX512
enum { WRITES_BFLOAT16 = true };
INLINE void store_bfloat16(char *to, Floats x, int64_t n) {
  __m256i halves;
  __asm__("vcvtneps2bf16 %1, %0" : "=v"(halves) : "v"(x));
  n >= LANES ? _mm256_storeu_si256((void *)to, halves)
             : _mm256_mask_storeu_epi16(to, lanes_below(n), halves);
}
INLINE void store_two_bfloat16(char *to, Floats first, Floats second) {
  __asm__("vcvtne2ps2bf16 %1, %2, %0" : "=v"(first) : "v"(first), "v"(second));
  store(to, first);
}
INLINE Floats load_bfloat16(const char *from, int64_t n) {
  const __m256i halves = n >= LANES ? _mm256_loadu_si256((const void *)from)
                                    : _mm256_maskz_loadu_epi16(lanes_below(n), from);
  return (Floats)((Words)_mm512_cvtepu16_epi32(halves) << 16);
}
#elif defined(USE_NEON)
enum { WRITES_BFLOAT16 = true };
INLINE void store_bfloat16(char *to, Floats x, int64_t n) {
  const Halves halves = __builtin_convertvector((Ints)bfloat16_bits(x), Halves);
  UNROLLED(i, LANES)
    if (i < n) memcpy(to + 2 * i, (const char *)&halves + 2 * i, 2);
}
INLINE void store_two_bfloat16(char *to, Floats first, Floats second) {
  store_bfloat16(to, first, LANES), store_bfloat16(to + 2 * LANES, second, LANES);
}
INLINE Floats load_bfloat16(const char *from, int64_t n) {
  uint16_t halves[LANES] = {0};
  UNROLLED(i, LANES)
    if (i < n) memcpy(&halves[i], from + 2 * i, 2);
  return (Floats)((Words)load_halves(halves) << 16);
}
#else
enum { WRITES_BFLOAT16 = false };
#define store_two_bfloat16(to, first, second) ((void)0)
#define load_bfloat16(from, n) ((void)(n), splat(0))
#define store_bfloat16(to, x, n) ((void)(to), (void)(x), (void)(n))
#endif

INLINE Floats load_as(const int size, const char *from, int64_t n) {
  return size == 2 ? load_bfloat16(from, n) : load_up_to(from, n);
}
INLINE void store_as(const int size, char *to, Floats x, int64_t n) {
  size == 2 ? store_bfloat16(to, x, n) : store_up_to(to, x, n);
}

#define store_tails PER_ISA(store_tails)
void store_tails(char *const *to, const Floats *x, int count, int64_t n);

// The last vector of each row has `last` lanes.
INLINE void store_registers(const int size, Registers sums, char *const *out, int64_t offset,
                            int64_t last, const int rows, const int vectors) {
  // Without masks, a partial store is much code: one loop does them all.
  const bool deferred = LANES < 16 && size == 4 && last < LANES;
  Floats tails[MAX_TILE_ROWS];
  char *ends[MAX_TILE_ROWS];
  UNROLLED(i, rows) {
    char *row = out[i] + offset;
    const int paired = size == 2 ? (vectors - (last < LANES)) & ~1 : 0;
    UNROLL for (int v = 0; v + 1 < vectors; v += 2) if (v < paired)
        store_two_bfloat16(row + v * size * LANES, sums[i][v], sums[i][v + 1]);
    UNROLLED(v, vectors - 1)
      if (v >= paired) store_as(size, row + v * size * LANES, sums[i][v], LANES);
    row += (vectors - 1) * size * LANES;
    if (deferred)
      tails[i] = sums[i][vectors - 1], ends[i] = row;
    else if (paired < vectors)
      store_as(size, row, sums[i][vectors - 1], last);
  }
  if (deferred) store_tails(ends, tails, rows, last);
}

// Rounds, adds the zero point and saturates, four vectors at a time.
INLINE void store_quantized(const RegisterEpilogue *epilogue, Registers sums, char *const *out,
                            int64_t offset, int64_t last, const int rows, const int vectors) {
  const int together = vectors > 2 ? 1 : 4 / vectors;
  const Ints zero_points = splat_int(epilogue->zero_points), flip = splat_int(epilogue->flip);
  UNROLL for (int first = 0; first < rows; first += together) {
    Ints whole[4];
    UNROLLED(k, 4) {
      const int i = (int)least(first + k / vectors % together, rows - 1);
      whole[k] = round_to_ints(sums[i][k % vectors]);
    }
    const Ints bytes = saturate_to_bytes(whole, zero_points) ^ flip;
    UNROLLED(i, least(together, rows - first))
      store_quarters(out[first + i] + offset, bytes, i * vectors, vectors, last);
  }
}

INLINE void clamp_registers(const RegisterEpilogue *epilogue, Registers sums, const int rows,
                            const int vectors) {
  if (!epilogue->clamps) return;
  const Floats low = splat(epilogue->low), high = splat(epilogue->high);
  EACH_REGISTER(rows, vectors) sums[i][v] = clamp(sums[i][v], low, high);
}

// Whole vectors get instructions without masks.
#define STORE_WITH(store, how)                                                                     \
  (last >= LANES ? store(how, sums, out, offset, LANES, rows, vectors)                             \
                 : store(how, sums, out, offset, last, rows, vectors))

// These two follow the short sums of mobile networks. Each one is code in every tile.
INLINE bool activates_in_registers(int64_t activation) {
  return !activation ||
         (LANES == 16 && (activation == ACTIVATION_silu || activation == ACTIVATION_hardswish));
}

INLINE void store_real(const RegisterEpilogue *epilogue, Registers sums, char *const *out,
                       int64_t offset, int64_t last, const int rows, const int vectors) {
  clamp_registers(epilogue, sums, rows, vectors);
  if (LANES == 16 && epilogue->activation) {
    if (epilogue->activation == ACTIVATION_silu)
      EACH_REGISTER(rows, vectors) sums[i][v] = silu(sums[i][v]);
    else
      EACH_REGISTER(rows, vectors) sums[i][v] = hardswish(sums[i][v]);
  }
  WRITES_BFLOAT16 && epilogue->size == 2 ? STORE_WITH(store_registers, 2)
                                         : STORE_WITH(store_registers, 4);
}

// Without masks, the partial loads of every tile would be too much code.
enum { ADDS_IN_TILES = LANES == 16 };

#define ROUNDER 0x1.8p23f
// Integer instructions have more units to run on.
INLINE Floats round_between(Floats x, float low, float high) {
  const Ints lows = (Ints)splat(low), highs = (Ints)splat(high);
  Ints bits = (Ints)(x + ROUNDER);
  EACH_LANE(lane) bits[lane] = bits[lane] < lows[lane] ? lows[lane] : bits[lane];
  EACH_LANE(lane) bits[lane] = bits[lane] > highs[lane] ? highs[lane] : bits[lane];
  return (Floats)bits - ROUNDER;
}

// The rounded quotient, given the rounded reciprocal: one correction makes it exact (Markstein).
INLINE Floats divided(Floats x, float divisor, float reciprocal) {
  if (!FUSES) return x / divisor;
  const Floats guess = x * reciprocal;
  return multiply_add(multiply_add(-guess, splat(divisor), x), splat(reciprocal), guess);
}

// Each operation is done for all the registers before the next, since its chains are long.
INLINE void add_quantized(const Addition *a, Registers sums, const char *const *residual,
                          int64_t offset, int64_t last, const int rows, const int vectors) {
  EACH_REGISTER(rows, vectors) sums[i][v] = round_between(sums[i][v], a->low, a->high) * a->scale;
  EACH_REGISTER(rows, vectors) {
    const Ints bytes = load_bytes(residual[i] + offset + v * LANES, v < vectors - 1 ? LANES : last);
    sums[i][v] +=
        ((Floats)(bytes ^ (Ints)splat(a->residual_flip)) - a->residual_zero) * a->residual_scale;
  }
  EACH_REGISTER(rows, vectors) sums[i][v] = divided(sums[i][v], a->divisor, a->reciprocal);
}

INLINE void scale_registers(const char *scale, Registers sums, const int rows, const int vectors) {
  EACH_REGISTER(rows, vectors)
    sums[i][v] = to_floats((Ints)sums[i][v]) * load(scale + v * VECTOR_BYTES);
}

INLINE void requantize_tile(const Tiles *t, int64_t row, Registers sums, int64_t last,
                            const int rows, const int vectors) {
  const RegisterEpilogue epilogue = t->epilogue;
  char *const *out = t->out + row;
  const int64_t offset = t->out_offset;
  scale_registers(epilogue.scale, sums, rows, vectors);
  if (ADDS_IN_TILES && t->residual)
    last >= LANES
        ? add_quantized(&t->addition, sums, t->residual + row, offset, LANES, rows, vectors)
        : add_quantized(&t->addition, sums, t->residual + row, offset, last, rows, vectors);
  clamp_registers(&epilogue, sums, rows, vectors);
  STORE_WITH(store_quantized, &epilogue);
}

INLINE void add_residual(const Tiles *t, int64_t row, Registers sums, const int size, int64_t last,
                         const int rows, const int vectors) {
  const char *const *residual = t->residual + row;
  const int64_t offset = t->residual_offset;
  EACH_REGISTER(rows, vectors)
    sums[i][v] +=
        load_as(size, residual[i] + offset + size * v * LANES, v < vectors - 1 ? LANES : last);
}

INLINE void subtract_weight_zeros(const Tiles *t, int64_t row, Registers sums, const int rows,
                                  const int vectors) {
  if (!t->weight_zeros) return;
  EACH_REGISTER(rows, vectors)
    sums[i][v] = (Floats)((Words)sums[i][v] - (Words)load(t->weight_zeros + v * VECTOR_BYTES) *
                                                  (uint32_t)t->row_sums[row + i]);
}

// Stores a tile of the matrix kernel, whose sums are floats if they are `real`.
INLINE void store_tile(const Tiles *t, int64_t row, Registers sums, const bool real, const int rows,
                       const int vectors) {
  const int64_t last = t->columns - (vectors - 1) * LANES;
  const RegisterEpilogue epilogue = t->epilogue;
  if (!real) {
    subtract_weight_zeros(t, row, sums, rows, vectors);
    if (!epilogue.bias) {
      epilogue.scale ? requantize_tile(t, row, sums, last, rows, vectors)
                     : store_registers(4, sums, t->out + row, 0, LANES, rows, vectors);
      return;
    }
    EACH_REGISTER(rows, vectors)
      sums[i][v] = to_floats((Ints)sums[i][v]) * load(epilogue.scale + v * VECTOR_BYTES) +
                   load(epilogue.bias + v * VECTOR_BYTES);
  }
  if (WRITES_BFLOAT16 && t->residual_size == 2)
    last == LANES ? add_residual(t, row, sums, 2, LANES, rows, vectors)
                  : add_residual(t, row, sums, 2, last, rows, vectors);
  else if (t->residual)
    last == LANES ? add_residual(t, row, sums, 4, LANES, rows, vectors)
                  : add_residual(t, row, sums, 4, last, rows, vectors);
  store_real(&epilogue, sums, t->out + row, t->out_offset, last, rows, vectors);
}
