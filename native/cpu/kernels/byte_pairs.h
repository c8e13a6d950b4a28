// The tiles of dot_int8.c for AVX2, which lacks a dot for bytes. It can multiply two pairs of bytes
// into one 16-bit sum, which saves widening them, but that sum saturates. It cannot if the two
// weights add up to at most 128 in size. Most words of a panel have only such *small* pairs, and
// only the other words are widened.
#include "kernels.h"

enum { MOST_IN_PAIR = 128 };

INLINE bool is_large(const char *weights, int64_t vectors) {
  Shorts found = {0};
  UNROLLED(v, DOT_VECTORS) {
    const Floats w = load(weights + least(v, vectors - 1) * VECTOR_BYTES);
    const Shorts sums = multiply_byte_pairs(splat_int(0x01010101), w);
    found |= (Shorts)_mm256_abs_epi16((__m256i)sums) > MOST_IN_PAIR;
  }
  return _mm256_movemask_epi8((__m256i)found);
}

// Lists the small words from the start of the room, and the large ones from its end.
static void sort_words(Tiles *t, Word *room) {
  Word *small = room, *large = room + t->pass_words;
  t->words = small, t->words_end = large;
  const char *weights = t->weights;
  const int64_t stride = t->weight_stride, vectors = t->vectors;
  for (const Segment *segment = t->segments; segment < t->segments_end; segment++)
    for (int64_t offset = segment->begin, count; offset < segment->end;
         offset += 4 * count, weights += stride * count) {
      count = least(64, (segment->end - offset) / 4);
      uint64_t flags = 0;
      for (int64_t i = 0; i < count; i++)
        flags |= (uint64_t)is_large(weights + i * stride, vectors) << i;
#define LIST(bits, word)                                                                           \
  for (uint64_t left = bits; left; left &= left - 1)                                               \
  *word = (Word){offset + 4 * __builtin_ctzll(left), weights + stride * __builtin_ctzll(left)}
      LIST(~flags & UINT64_MAX >> (64 - count), small++);
      LIST(flags, --large);
    }
  t->large_words = small;
}
#define DOT_SORTS_WORDS .sort_words = sort_words,

INLINE Floats accumulate_word(Floats sum, Floats x, Floats w, const bool is_small) {
  const Words products = is_small ? multiply_pairs(multiply_byte_pairs(x, w), 1 + (Shorts){0})
                                  : (Words)accumulate(splat(0), as_input(x), as_weights(w));
  // GCC would add into the other register, and copy the sum back.
  __asm__("vpaddd %1, %0, %0" : "+x"(sum) : "x"(products));
  return sum;
}

INLINE void add_words(Tiles *t, int64_t row, Registers sums, const bool are_small, const bool flips,
                      const int rows, const int vectors) {
  const Word *word = are_small ? t->words : t->large_words,
             *end = are_small ? t->large_words : t->words_end;
  const char *input[MAX_TILE_ROWS], *upcoming = t->upcoming;
  UNROLLED(i, rows) input[i] = t->input[row + i];
  const Ints flip = flips ? (Ints)in_register((Floats)splat_int((int32_t)t->flip)) : splat_int(0);
  for (; word < end; word++, upcoming += t->upcoming_stride) {
    Floats w[DOT_VECTORS];
    UNROLLED(v, vectors) w[v] = in_register(load(word->weights + v * VECTOR_BYTES));
    __builtin_prefetch(upcoming, 0, 2);
    UNROLLED(i, rows) {
      const Floats x = (Floats)(splat_int(load_int(input[i] + word->offset)) ^ flip);
      UNROLLED(v, vectors) sums[i][v] = accumulate_word(sums[i][v], x, w[v], are_small);
    }
  }
  t->upcoming = upcoming;
}
