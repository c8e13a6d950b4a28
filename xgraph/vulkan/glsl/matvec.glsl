// A few rows times narrow weights. Each workgroup normalizes its rows and rounds them to bytes for
// itself, while its first weights are on their way. Then DOWN threads share the sums of four columns.
#version 450
$if DOT:
  #extension GL_EXT_integer_dot_product : require
#extension GL_KHR_memory_scope_semantics : require
#include "library.h"

layout(constant_id = 0) const int THREADS = 1;
layout(constant_id = 1) const int ACROSS = 1;
// Those of one workgroup; at most DOWN.
layout(constant_id = 2) const int ROWS = 1;
layout(constant_id = 3) const int TERMS = 32;
layout(constant_id = 4) const bool NORMALIZES = false;
// The terms of a row that are rounded together, or 0 if they stay floats.
layout(constant_id = 5) const int BLOCK = 32;
// Weights are integers of 4 or 8 bits, or floats of 16.
layout(constant_id = 6) const int BITS = 4;
layout(constant_id = 7) const bool IS_UNSIGNED = false;
layout(local_size_x_id = 0) in;

// In each step a thread takes a span of terms, which fills four words of each of its columns.
const int DOWN = THREADS / ACROSS, PER_WORD = 32 / BITS, SPAN = 4 * PER_WORD, SPANS = TERMS / SPAN;
const int STEPS = (SPANS + DOWN - 1) / DOWN;
// Each thread prepares HELD octets of terms in every row.
const int OCTETS = TERMS / 8, HELD = (OCTETS + THREADS - 1) / THREADS;
const bool ROUNDS = BLOCK > 0, PREPARES = ROUNDS || NORMALIZES;
const int BLOCK_OCTETS = (ROUNDS ? BLOCK : TERMS) / 8, BLOCKS = OCTETS / BLOCK_OCTETS;

// Hooks. A tile is a group of columns, a first row and an expert. `finish` also takes the sums of
// the thread half a workgroup across.
int group_count() { return 0; }
ivec3 locate(Int group) { return ivec3(0); }
float epsilon() { return 0; }
vec4 load_row(Int row, Int term) { return vec4(0); }
vec4 load_gains(Int term) { return vec4(1); }
ivec4 load_weights(const ivec3 tile, Int across, Int word, Bool valid) { return ivec4(0); }
ivec4 load_scales(const ivec3 tile, Int across, Int span, Bool valid) { return ivec4(0); }
ivec4 load_zeros(const ivec3 tile, Int across, Int span, Bool valid) { return ivec4(0); }
vec4 decode_halves(const ivec2 words) { return vec4(0); }
vec4 decode_scales(const ivec4 words) { return vec4(1); }
ivec4 decode_zeros(Int word) { return ivec4(0); }
void finish(Int group, Int across, Int row, const vec4 sums, const vec4 opposite) {}

// An octet's bytes are in the order of the weights: with 4 bits, even terms and then odd ones.
shared ivec2 bytes[ROWS][ROUNDS ? OCTETS : 1];
// As bits, so that an atomic can find it and NaN wins.
shared int largest[ROWS][BLOCKS];
shared float row_scales[ROWS][BLOCKS];
shared vec4 normalized[ROWS][NORMALIZES && !ROUNDS ? 2 * OCTETS : 1];
shared vec4 partial[THREADS];

int dot4(Int a, Int b) {
  $if DOT:
    return dotPacked4x8EXT(a, b);
  $else:
    return ${" + ".join("signed_field(a, %d, 8) * signed_field(b, %d, 8)" % (s, s) for s in range(0, 32, 8))};
}

// Afterward, `partial` holds the total of every `width`th thread's values at its first `width` places.
void add_up(vec4 mine, Int width) {
  int thread = int(gl_LocalInvocationID.x);
  partial[thread] = mine;
  barrier();
  [[unroll]] for (int left = THREADS / width; left > 1; left = (left + 7) / 8) {
    int kept = (left + 7) / 8 * width;
    if (thread < kept) {
      EACH(i, 7) if (thread + (i + 1) * kept < left * width) mine += partial[thread + (i + 1) * kept];
      partial[thread] = mine;
    }
    barrier();
  }
}

#define EACH_HELD \
  [[unroll]] for (int i = 0, octet = int(gl_LocalInvocationID.x); i < HELD; i++, octet += THREADS) if (octet < OCTETS)

vec4 x[ROWS][HELD][2], gains[HELD][2];

// x / y, where neither y nor the quotient is near the ends of the range.
float divided(Float x, Float y, Float inverse) {
  precise float rough = x * inverse, exact = fma(fma(-rough, y, x), inverse, rough);
  return exact;
}

void normalize_rows() {
  EACH(r, ROWS) {
    // The second sum is for squares that overflow.
    vec2 squares = vec2(0);
    EACH_HELD EACH(j, 2) {
      precise vec4 small = x[r][i][j] * two_to(-90);
      squares += vec2(dot(x[r][i][j], x[r][i][j]), dot(small, small));
    }
    if (r > 0) barrier();
    add_up(vec4(squares, 0, 0), 1);
    squares = partial[0].xy;
    float scale = finite(squares.x) ? 1 : two_to(-90);
    precise float least = max(epsilon() * scale * scale, two_to(-126));
    float factor = rough_rsqrt((scale == 1 ? squares.x : squares.y) / TERMS + least);
    EACH_HELD EACH(j, 2) {
      precise vec4 y = x[r][i][j] * scale * factor * gains[i][j];
      x[r][i][j] = y;
      if (!ROUNDS) normalized[r][2 * octet + j] = y;
    }
  }
}

void round_rows() {
  EACH(r, ROWS) EACH_HELD {
    ivec4 sizes = max(floatBitsToInt(x[r][i][0]) & ~(1 << 31), floatBitsToInt(x[r][i][1]) & ~(1 << 31));
    atomicMax(largest[r][quotient(octet, BLOCK_OCTETS)], max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)),
              gl_ScopeWorkgroup, gl_StorageSemanticsNone, gl_SemanticsRelaxed);
  }
  barrier();
  EACH(r, ROWS) EACH_HELD {
    int block = quotient(octet, BLOCK_OCTETS);
    float scale = divided(intBitsToFloat(largest[r][block]), 127, 1. / 127);
    if (scale < 1.17549435e-38) scale = 1;
    float inverse = 1 / scale;
    ivec2 pair = ivec2(0);
    EACH(j, 8) {
      // This sum rounds to a whole number, which its low bits hold.
      precise float whole = divided(x[r][i][j / 4][j % 4], scale, inverse) + 12582912.0;
      int word = BITS == 4 ? j % 2 : j / 4, place = BITS == 4 ? j / 2 : j % 4;
      pair[word] = with_field(pair[word], floatBitsToInt(whole), place * 8, 8);
    }
    bytes[r][octet] = pair;
    if (leftover(octet, BLOCK_OCTETS) == 0) row_scales[r][block] = finite(scale) ? scale : NAN;
  }
}

void prepare_rows() {
  if (ROUNDS) EACH(r, ROWS) EACH_HELD {
    if (leftover(octet, BLOCK_OCTETS) == 0) largest[r][quotient(octet, BLOCK_OCTETS)] = 0;
  }
  if (NORMALIZES) normalize_rows();
  else barrier();
  if (ROUNDS) round_rows();
  barrier();
}

vec4 totals[ROWS];

void add_integers(Int span, const ivec4 weights[4], const vec4 scales, const ivec4 zeros) {
  // A nibble in the high half of a byte counts 16 times, with its own sign.
  const int HIGH = int(0xf0f0f0f0u), SIGNS = IS_UNSIGNED ? int(0x80808080u) : 0;
  EACH(r, ROWS) {
    ivec4 sums = ivec4(0);
    int row_sum = 0;
    EACH(j, SPAN / 8) {
      ivec2 pair = bytes[r][SPAN / 8 * span + j];
      ivec4 first = BITS == 4 ? weights[j] << 4 & HIGH : weights[2 * j % 4] ^ SIGNS;
      ivec4 second = BITS == 4 ? weights[j] & HIGH : weights[2 * j % 4 + 1] ^ SIGNS;
      EACH(c, 4) sums[c] = dot4(second[c], pair.y) + (dot4(first[c], pair.x) + sums[c]);
      row_sum = dot4(0x01010101, pair.y) + (dot4(0x01010101, pair.x) + row_sum);
    }
    sums = (sums >> 8 - BITS) - (zeros - (IS_UNSIGNED ? 128 : 0)) * row_sum;
    totals[r] = fma(vec4(sums), scales * row_scales[r][quotient(span, 8 * BLOCK_OCTETS / SPAN)], totals[r]);
  }
}

// One term of four columns, less their zero points.
vec4 centered(const ivec4 words, Int term, const ivec4 zeros) {
  if (BITS == 16) return decode_halves(term == 0 ? words.xy : words.zw);
  // The low bits of the float 2^23 count ones, which spares a slow conversion.
  const int OFFSET = IS_UNSIGNED ? 0 : 1 << BITS - 1, FLOAT = 0x4b000000;
  ivec4 field = words >> term * BITS & (1 << BITS) - 1 ^ (FLOAT | OFFSET);
  precise vec4 difference = intBitsToFloat(field) - intBitsToFloat(FLOAT + OFFSET + zeros);
  return difference;
}

void add_floats(Int first_row, Int span, const ivec4 weights[4], const vec4 scales, const ivec4 zeros) {
  vec4 sums[ROWS];
  EACH(r, ROWS) sums[r] = vec4(0);
  EACH(four, PER_WORD) {
    int at = span * PER_WORD + four;
    vec4 terms[4];
    EACH(t, 4) terms[t] = centered(weights[(4 * four + t) / PER_WORD], (4 * four + t) % PER_WORD, zeros);
    EACH(r, ROWS) {
      vec4 row = NORMALIZES ? normalized[r][at] : load_row(first_row + r, 4 * at);
      EACH(t, 4) sums[r] = fma(terms[t], vec4(row[t]), sums[r]);
    }
  }
  EACH(r, ROWS) totals[r] = fma(sums[r], scales, totals[r]);
}

#define FETCH(span)                                                                  \
  {                                                                                  \
    EACH(j, 4) weights[j] = load_weights(tile, across, 4 * (span) + j, span < SPANS); \
    scales = load_scales(tile, across, span, span < SPANS);                          \
    zeros = load_zeros(tile, across, span, span < SPANS).x;                          \
  }

void main() {
  int thread = int(gl_LocalInvocationID.x);
  if (group_index() >= group_count()) return;
  ivec3 tile = locate(group_index());
  int across = leftover(thread, ACROSS), down = quotient(thread, ACROSS), zeros;
  ivec4 weights[4], scales;
  // The rows come first, or they would wait behind the weights.
  if (PREPARES) EACH(i, HELD) EACH(j, 2) {
    int term = 8 * min(thread + i * THREADS, OCTETS - 1) + 4 * j;
    EACH(r, ROWS) x[r][i][j] = load_row(tile.y + r, term);
    gains[i][j] = load_gains(term);
  }
  FETCH(down)
  if (PREPARES) prepare_rows();

  EACH(r, ROWS) totals[r] = vec4(0);
  [[dont_unroll]] for (int step = 0; step < STEPS; step++) {
    int span = down + step * DOWN;
    if (span < SPANS) {
      if (ROUNDS) add_integers(span, weights, decode_scales(scales), decode_zeros(zeros));
      else add_floats(tile.y, span, weights, decode_scales(scales), decode_zeros(zeros));
    }
    if (STEPS > 1) FETCH(span + DOWN)
  }

  vec4 sums, opposite;
  EACH(r, ROWS) {
    if (r > 0) barrier();
    add_up(totals[r], ACROSS);
    if (down == r) sums = partial[across], opposite = partial[leftover(across + ACROSS / 2, ACROSS)];
  }
  if (down < ROWS) finish(tile.x, across, tile.y + down, sums, opposite);
}
