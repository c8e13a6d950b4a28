// Quicksort on vectors, for keys that are signed integers of KEY_BITS bits. It is included once for
// each width, and NAMED adds the width to a name.
#define NAMED(name) JOIN(name, KEY_BITS)
#define Key NAMED(Key)
#define Keys NAMED(Keys)
#define KEY_WORDS (KEY_BITS / 32)
#define KEY_LANES (LANES / KEY_WORDS)
#define LAST_KEY JOIN(NAMED(INT), _MAX)
// The AVX-512 intrinsic for this width.
#define WIDE(name) NAMED(_mm512_##name##_epi)

// A caller's array need not be aligned.
typedef JOIN(NAMED(int), _t) Key __attribute__((aligned(1)));
typedef JOIN(NAMED(int), _t) Keys __attribute__((vector_size(VECTOR_BYTES)));

// Where `mask` is set, the later of a and b; elsewhere the earlier.
INLINE Keys NAMED(extreme)(Keys a, Keys b, const int mask) {
#ifdef USE_AVX512
  const __m512i x = (__m512i)a, y = (__m512i)b;
  return (Keys)(mask == -1 ? WIDE(max)(x, y)
                : mask     ? WIDE(mask_max)(WIDE(min)(x, y), mask, x, y)
                           : WIDE(min)(x, y));
#else
  Keys flips = {0};
  UNROLLED(i, KEY_LANES) flips[i] = -(mask >> i & 1);
#if defined(USE_AVX2) && KEY_BITS == 32
  const __m256i x = (__m256i)a, y = (__m256i)b;
  return ((Keys)_mm256_max_epi32(x, y) & flips) | ((Keys)_mm256_min_epi32(x, y) & ~flips);
#else
  return a ^ ((a ^ b) & ((a > b) ^ flips));
#endif
#endif
}

// Lane i takes lane i ^ bits.
INLINE Keys NAMED(partners)(Keys keys, const int bits) {
  const Ints x = (Ints)keys;
  switch (bits) {
#define PARTNERS(n)                                                                                \
  case n: return (Keys)SHUFFLE(x, x, PARTNER, n * KEY_WORDS);
    PARTNERS(1)
    PARTNERS(2) PARTNERS(3) PARTNERS(4) PARTNERS(7) PARTNERS(8) PARTNERS(15) default : return keys;
  }
}

// Each pair of rows `distance` apart is put in order, or with `mirrors`, each row and its mirror
// image within twice that distance.
INLINE void NAMED(order_rows)(Keys *x, const int rows, const int distance, const bool mirrors) {
  UNROLLED(i, rows) {
    if (i & distance) continue;
    const int j = i ^ (mirrors ? 2 * distance - 1 : distance);
    const Keys a = x[i], b = x[j];
    x[i] = NAMED(extreme)(a, b, 0), x[j] = NAMED(extreme)(a, b, -1);
  }
}

#define ZIPPED_KEY(i, first) (first + i / (2 * KEY_WORDS) * KEY_WORDS + i % KEY_WORDS + i / KEY_WORDS % 2 * LANES)
// A bitonic network on 2^levels vectors. It sorts down the columns, so that few steps cross lanes,
// and then transposes.
INLINE void NAMED(network)(Key *to, const Key *from, int64_t count, const int levels) {
  const int rows = 1 << levels;
  Keys x[MOST_NETWORK_ROWS], next[MOST_NETWORK_ROWS];
  const Keys last = (Keys){0} + LAST_KEY;
  UNROLLED(i, rows) {
    const int64_t words = i < rows / 2 ? LANES : count * KEY_WORDS - i * LANES;
    x[i] = (Keys)load_padded(from + i * KEY_LANES, words, (Floats)last);
  }
  UNROLLED(level, levels)
    UNROLLED(step, levels)
      if (step <= level) NAMED(order_rows)(x, rows, 1 << (level - step), !step);
  UNROLLED(level, __builtin_ctz(KEY_LANES)) {
    const int flip = (2 << level) - 1, upper = UPPER_LANES(level) & ((1 << KEY_LANES) - 1);
    UNROLLED(i, rows) next[i] = NAMED(extreme)(x[i], NAMED(partners)(x[rows - 1 - i], flip), upper);
    UNROLLED(i, rows) {
      x[i] = next[i];
      UNROLLED(step, 3) {
        if (step >= level) continue;
        const int bit = level - 1 - step, mask = UPPER_LANES(bit) & ((1 << KEY_LANES) - 1);
        x[i] = NAMED(extreme)(x[i], NAMED(partners)(x[i], 1 << bit), mask);
      }
    }
    UNROLLED(step, levels) NAMED(order_rows)(x, rows, rows >> (step + 1), false);
  }
  UNROLLED(level, levels) {
    UNROLLED(i, rows / 2) {
      const Ints a = (Ints)x[i], b = (Ints)x[i + rows / 2];
      next[2 * i] = (Keys)SHUFFLE(a, b, ZIPPED_KEY, 0);
      next[2 * i + 1] = (Keys)SHUFFLE(a, b, ZIPPED_KEY, LANES / 2);
    }
    UNROLLED(i, rows) x[i] = next[i];
  }
  UNROLLED(i, rows) {
    const int64_t words = i < rows / 2 ? LANES : count * KEY_WORDS - i * LANES;
    if (words > 0) store_up_to(to + i * KEY_LANES, (Floats)x[i], words);
  }
}

__attribute__((noinline)) static void NAMED(sort_few)(Key *to, const Key *from, int64_t count) {
  if (count <= KEY_LANES) return NAMED(network)(to, from, count, 0);
  if (count <= 2 * KEY_LANES) return NAMED(network)(to, from, count, 1);
  if (count <= 4 * KEY_LANES) return NAMED(network)(to, from, count, 2);
  if (count <= 8 * KEY_LANES || MOST_NETWORK_ROWS == 8) return NAMED(network)(to, from, count, 3);
  NAMED(network)(to, from, count, 4);
}

// Copies the keys below the pivot to the start of `to` and the others to its end. Returns how many
// are below.
static int64_t NAMED(partition)(Key *to, const Key *from, int64_t count, Key pivot) {
  Key *left = to, *right = to + count;
  int64_t i = 0;
#ifdef USE_AVX512
  const __m512i pivots = (__m512i)((Keys){0} + pivot);
  for (; i < count; i += KEY_LANES) {
    const int lanes = (int)least(count - i, KEY_LANES);
    const bool has_room = __builtin_expect(i + 2 * KEY_LANES <= count, true);
    const __mmask16 present = has_room ? lanes_below(KEY_LANES) : lanes_below(lanes);
    const __m512i keys =
        has_room ? _mm512_loadu_si512(from + i) : WIDE(maskz_loadu)(present, from + i);
    const __mmask16 below = JOIN(WIDE(mask_cmplt), _mask)(present, keys, pivots);
    const int lower = __builtin_popcount(below), upper = (has_room ? KEY_LANES : lanes) - lower;
    const __m512i low = WIDE(mask_compress)(keys, below, keys);
    has_room ? _mm512_storeu_si512(left, low) : WIDE(mask_storeu)(left, lanes_below(lower), low);
    left += lower, right -= upper;
    WIDE(mask_storeu)(right, lanes_below(upper), WIDE(mask_compress)(keys, present ^ below, keys));
  }
#else
  _Pragma("GCC unroll 4") for (; i < count; i++) {
    const Key key = from[i];
    *left = right[-1] = key;
    left += key < pivot, right -= key >= pivot;
  }
#endif
  return left - to;
}

// The median of a few keys.
static Key NAMED(choose_pivot)(const Key *keys, int64_t count) {
  Key samples[4 * KEY_LANES];
  const int64_t taken = count > 4096 ? 4 * KEY_LANES : KEY_LANES, step = count / taken;
  for (int64_t i = 0; i < taken; i++) samples[i] = keys[i * step + step / 2];
  NAMED(sort_few)(samples, samples, taken);
  return samples[taken / 2];
}

typedef struct {
  // The keys move between `from` and `spare`, and end in `to`, which is one of the two.
  Key *to, *from, *spare;
  // Only the first `wanted` need to be in order.
  int64_t count, wanted;
  // No key lies outside these.
  Key low, high;
  // How many more pivots may be sampled. Later ones halve the range, which bounds the depth.
  int tries;
} NAMED(Part);

static void NAMED(sort_part)(NAMED(Part) part) {
  while (part.count > MOST_NETWORK_ROWS * KEY_LANES && part.wanted > 0 && part.low < part.high) {
    Key pivot = part.tries-- > 0 ? NAMED(choose_pivot)(part.from, part.count)
                                 : (part.low >> 1) + (part.high >> 1) + 1;
    pivot += pivot == part.low;
    Key *const parted = part.spare;
    const int64_t below = NAMED(partition)(parted, part.from, part.count, pivot);
    NAMED(sort_part)((NAMED(Part)){part.to, parted, part.from, below, part.wanted, part.low,
                                   pivot - 1, part.tries});
    part.to += below, part.spare = part.from + below, part.from = parted + below;
    part.count -= below, part.wanted -= below, part.low = pivot;
  }
  if (part.wanted <= 0 || !part.count) return;
  if (part.low < part.high) return NAMED(sort_few)(part.to, part.from, part.count);
  for (int64_t i = 0; i < part.count; i++) part.to[i] = part.low;
}

// Leaves the least `wanted` keys in order at the start. `spare` has room for them all.
INLINE void NAMED(sort_keys)(Key *keys, Key *spare, int64_t count, int64_t wanted) {
  const int tries = 2 * (64 - __builtin_clzll((uint64_t)count));
  NAMED(sort_part)((NAMED(Part)){keys, keys, spare, count, wanted, ~LAST_KEY, LAST_KEY, tries});
}

#undef Key
#undef Keys
#undef KEY_BITS
