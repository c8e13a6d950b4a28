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
  return (Keys)_mm256_blendv_epi8(_mm256_min_epi32(x, y), _mm256_max_epi32(x, y), (__m256i)flips);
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
INLINE void NAMED(network)(Keys *x, const int levels) {
  const int rows = 1 << levels;
  Keys next[MOST_NETWORK_ROWS];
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
}

// The keys fill more than half of 2^levels vectors.
INLINE void NAMED(sort_vectors)(Key *keys, int64_t count, const int levels) {
  Keys x[MOST_NETWORK_ROWS];
  int64_t words[MOST_NETWORK_ROWS];
  UNROLLED(i, 1 << levels) {
    words[i] = i < (1 << levels) / 2 ? LANES : count * KEY_WORDS - i * LANES;
    x[i] = (Keys)load_padded(keys + i * KEY_LANES, words[i], (Floats)((Keys){0} + LAST_KEY));
  }
  NAMED(network)(x, levels);
  UNROLLED(i, 1 << levels) store_clipped(keys + i * KEY_LANES, (Floats)x[i], words[i]);
}

__attribute__((noinline)) static void NAMED(sort_few)(Key *keys, int64_t count) {
  if (count <= KEY_LANES) return NAMED(sort_vectors)(keys, count, 0);
  if (count <= 2 * KEY_LANES) return NAMED(sort_vectors)(keys, count, 1);
  if (count <= 4 * KEY_LANES) return NAMED(sort_vectors)(keys, count, 2);
  if (count <= 8 * KEY_LANES) return NAMED(sort_vectors)(keys, count, 3);
  NAMED(sort_vectors)(keys, count, 4);
}

// The free room between the keys that are below a pivot and the others.
typedef struct {
  Key *left, *right;
} NAMED(Gap);

// Adds the first `count` keys of a vector to the two sides. With `has_room` for a whole vector on
// each side, it may write more.
INLINE void NAMED(distribute)(NAMED(Gap) * gap, Keys keys, int64_t count, Key pivot,
                              const bool has_room) {
#ifdef USE_AVX512
  const __m512i x = (__m512i)keys;
  const __mmask16 below =
      JOIN(WIDE(mask_cmplt), _mask)(lanes_below(count), x, (__m512i)((Keys){0} + pivot));
  const int64_t lower = __builtin_popcount(below), upper = count - lower;
  const __m512i low = WIDE(mask_compress)(x, below, x), high = WIDE(mask_compress)(x, ~below, x);
  if (has_room) {
    store(gap->left, (Floats)low);
    store(gap->right - KEY_LANES, (Floats)NAMED(partners)((Keys)high, KEY_LANES - 1));
  } else {
    WIDE(mask_storeu)(gap->left, lanes_below(lower), low);
    WIDE(mask_storeu)(gap->right - upper, lanes_below(upper), high);
  }
  gap->left += lower, gap->right -= upper;
#else
#ifdef USE_AVX2
  if (has_room) {
    const unsigned below = lane_bits((Ints)(keys < pivot));
    const Floats parted = chosen_first((Floats)keys, below);
    store(gap->left, parted), store(gap->right - KEY_LANES, parted);
    const int64_t lower = __builtin_popcount(below) / KEY_WORDS;
    gap->left += lower, gap->right -= count - lower;
    return;
  }
#endif
  (void)has_room;
  for (int64_t i = 0; i < count; i++) {
    *gap->left = gap->right[-1] = keys[i];
    gap->left += keys[i] < pivot, gap->right -= keys[i] >= pivot;
  }
#endif
}

// Moves the keys below the pivot to the start, and returns their count. A block from each end is
// set aside to make room, and each further block is read from the side that has less of it.
static int64_t NAMED(partition)(Key *keys, int64_t count, Key pivot) {
  enum { VECTORS = MOST_NETWORK_ROWS / 2, KEYS = VECTORS * KEY_LANES };
  Keys aside[3 * VECTORS], block[VECTORS];
  NAMED(Gap) gap = {keys, keys + count};
  Key *first = keys + KEYS, *end = keys + count - KEYS;
  UNROLLED(i, VECTORS) {
    aside[i] = (Keys)load(keys + i * KEY_LANES);
    aside[VECTORS + i] = (Keys)load(end + i * KEY_LANES);
  }
  while (end - first >= KEYS) {
    const int64_t step = KEYS * (first - gap.left <= gap.right - end);
    const Key *from = step ? first : end - KEYS;
    first += step, end -= KEYS - step;
    UNROLLED(i, VECTORS) block[i] = (Keys)load(from + i * KEY_LANES);
    UNROLLED(i, VECTORS) NAMED(distribute)(&gap, block[i], KEY_LANES, pivot, true);
  }
  UNROLLED(i, VECTORS) aside[2 * VECTORS + i] = (Keys)load(first + i * KEY_LANES);
  const Keys *next = aside;
  int64_t left = 2 * KEYS + (end - first);
  for (; left >= 2 * KEY_LANES; left -= KEY_LANES)
    NAMED(distribute)(&gap, *next++, KEY_LANES, pivot, true);
  NAMED(distribute)(&gap, next[0], KEY_LANES, pivot, false);
  NAMED(distribute)(&gap, next[1], left - KEY_LANES, pivot, false);
  return gap.left - keys;
}

// The median of a sample, or for few keys a median of medians, which is sooner found.
static Key NAMED(choose_pivot)(const Key *keys, int64_t count) {
  Key samples[64];
  if (count < 4096) {
    const int64_t step = count / 9;
    UNROLLED(i, 3)
      samples[i] = (Key)median(keys[i * step], keys[(i + 3) * step], keys[(i + 6) * step]);
    return (Key)median(samples[0], samples[1], samples[2]);
  }
  const int64_t taken = least(64, MOST_NETWORK_ROWS * KEY_LANES), step = count / taken;
  for (int64_t i = 0; i < taken; i++) samples[i] = keys[i * step + step / 2];
  NAMED(sort_few)(samples, taken);
  return samples[taken / 2];
}

// No key lies outside [low, high]. After `tries` pivots from samples, each halves that range, which
// bounds the depth.
static void NAMED(sort_between)(Key *keys, int64_t count, int64_t wanted, Key low, Key high,
                                int tries) {
  while (count > 1 && wanted > 0 && low < high) {
    if (count <= MOST_NETWORK_ROWS * KEY_LANES) return NAMED(sort_few)(keys, count);
    Key pivot = tries-- > 0 ? NAMED(choose_pivot)(keys, count) : (low >> 1) + (high >> 1) + 1;
    pivot += pivot == low;
    const int64_t below = NAMED(partition)(keys, count, pivot);
    NAMED(sort_between)(keys, below, wanted, low, pivot - 1, tries);
    keys += below, count -= below, wanted -= below, low = pivot;
  }
}

// Leaves the least `wanted` keys in order at the start.
INLINE void NAMED(sort_keys)(Key *keys, int64_t count, int64_t wanted) {
  const int tries = 2 * (64 - __builtin_clzll((uint64_t)count));
  NAMED(sort_between)(keys, count, wanted, ~LAST_KEY, LAST_KEY, tries);
}

#undef Key
#undef Keys
#undef KEY_BITS
