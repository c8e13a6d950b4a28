// One row times 4-bit weights. Each workgroup normalizes the row and rounds it to bytes for itself,
// while its first weights are on their way. Then DOWN threads share the sum of four columns.
#version 450
$if DOT:
  #extension GL_EXT_integer_dot_product : require
#extension GL_KHR_memory_scope_semantics : require
#include "library.h"

layout(constant_id = 0) const int THREADS = 1;
layout(constant_id = 1) const int ACROSS = 1;
// The row has this many blocks of 32 terms.
layout(constant_id = 2) const int BLOCKS = 1;
layout(constant_id = 3) const bool NORMALIZES = false;
layout(local_size_x_id = 0) in;

const int DOWN = THREADS / ACROSS, STEPS = (BLOCKS + DOWN - 1) / DOWN;
// A word of weights has eight terms. Each thread rounds those of HELD words.
const int WORDS = 4 * BLOCKS, HELD = (WORDS + THREADS - 1) / THREADS;

// Hooks. `finish` also takes the sums of the thread half a workgroup across.
int group_count() { return 0; }
float epsilon() { return 0; }
vec4 load_row(Int term) { return vec4(0); }
vec4 load_gains(Int term) { return vec4(1); }
ivec4 load_weights(Int group, Int across, Int word, Bool valid) { return ivec4(0); }
ivec4 load_scales(Int group, Int across, Int block, Bool valid) { return ivec4(0); }
vec4 decode_scales(const ivec4 words) { return vec4(0); }
void finish(Int group, Int across, const vec4 sums, const vec4 opposite) {}

// For each word of weights, the bytes of its even terms and of its odd ones.
shared ivec2 bytes[WORDS];
// As bits, so that an atomic can find it and NaN wins.
shared int largest[BLOCKS];
shared float row_scales[BLOCKS];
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
  [[unroll]] for (int i = 0, word = int(gl_LocalInvocationID.x); i < HELD; i++, word += THREADS) if (word < WORDS)

vec4 x[HELD][2], gains[HELD][2];

// x / y, where neither y nor the quotient is near the ends of the range.
float divided(Float x, Float y, Float inverse) {
  precise float rough = x * inverse, exact = fma(fma(-rough, y, x), inverse, rough);
  return exact;
}

void round_row() {
  EACH_HELD if (leftover(word, 4) == 0) largest[quotient(word, 4)] = 0;
  if (NORMALIZES) {
    // The second sum is for squares that overflow.
    vec2 squares = vec2(0);
    EACH_HELD EACH(j, 2) {
      precise vec4 small = x[i][j] * two_to(-90);
      squares += vec2(dot(x[i][j], x[i][j]), dot(small, small));
    }
    add_up(vec4(squares, 0, 0), 1);
    squares = partial[0].xy;
    float scale = finite(squares.x) ? 1 : two_to(-90);
    precise float least = max(epsilon() * scale * scale, two_to(-126));
    float factor = rough_rsqrt((scale == 1 ? squares.x : squares.y) / (32 * BLOCKS) + least);
    EACH_HELD EACH(j, 2) {
      precise vec4 y = x[i][j] * scale * factor * gains[i][j];
      x[i][j] = y;
    }
  } else {
    barrier();
  }
  EACH_HELD {
    ivec4 sizes = max(floatBitsToInt(x[i][0]) & ~(1 << 31), floatBitsToInt(x[i][1]) & ~(1 << 31));
    atomicMax(largest[quotient(word, 4)], max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)),
              gl_ScopeWorkgroup, gl_StorageSemanticsNone, gl_SemanticsRelaxed);
  }
  barrier();
  EACH_HELD {
    float scale = divided(intBitsToFloat(largest[quotient(word, 4)]), 127, 1. / 127);
    if (scale < 1.17549435e-38) scale = 1;
    float inverse = 1 / scale;
    ivec2 pair = ivec2(0);
    EACH(j, 8) {
      // This sum rounds to a whole number, which its low bits hold.
      precise float whole = divided(x[i][j / 4][j % 4], scale, inverse) + 12582912.0;
      pair[j % 2] = with_field(pair[j % 2], floatBitsToInt(whole), j / 2 * 8, 8);
    }
    bytes[word] = pair;
    if (leftover(word, 4) == 0) row_scales[quotient(word, 4)] = finite(scale) ? scale : NAN;
  }
  barrier();
}

#define FETCH(block)                                                                   \
  {                                                                                    \
    EACH(j, 4) weights[j] = load_weights(group, across, 4 * (block) + j, block < BLOCKS); \
    scales = load_scales(group, across, block, block < BLOCKS);                        \
  }

void main() {
  int group = group_index(), thread = int(gl_LocalInvocationID.x);
  if (group >= group_count()) return;
  int across = leftover(thread, ACROSS), down = quotient(thread, ACROSS);
  ivec4 weights[4], scales;
  // The row comes first, or it would wait behind the weights.
  EACH(i, HELD) EACH(j, 2) {
    int term = 8 * min(thread + i * THREADS, WORDS - 1) + 4 * j;
    x[i][j] = load_row(term), gains[i][j] = load_gains(term);
  }
  FETCH(down)
  round_row();

  vec4 total = vec4(0);
  [[dont_unroll]] for (int step = 0; step < STEPS; step++) {
    int block = down + step * DOWN;
    if (block < BLOCKS) {
      // A nibble in the high half of a byte counts 16 times, with its own sign.
      const int HIGH = int(0xf0f0f0f0u);
      ivec4 sums = ivec4(0);
      EACH(j, 4) {
        ivec2 pair = bytes[4 * block + j];
        ivec4 even = weights[j] << 4 & HIGH, odd = weights[j] & HIGH;
        EACH(c, 4) sums[c] = dot4(odd[c], pair.y) + (dot4(even[c], pair.x) + sums[c]);
      }
      total = fma(vec4(sums >> 4), decode_scales(scales) * row_scales[block], total);
    }
    if (STEPS > 1) FETCH(block + DOWN)
  }
  add_up(total, ACROSS);
  if (thread < ACROSS) finish(group, thread, partial[thread], partial[leftover(thread + ACROSS / 2, ACROSS)]);
}
