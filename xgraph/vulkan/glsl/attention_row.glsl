// Attention for one query in each of up to four heads that share their keys. The lanes of a vec4 are
// those heads. Keys and values go straight into registers, in chunks of 16 bytes.
#version 450
#extension GL_KHR_memory_scope_semantics : require
#include "library.h"
#include "weights.h"

layout(constant_id = 0) const int THREADS = 64;
// The threads that share a key, and the fours of channels in the chunk that each of them takes.
layout(constant_id = 1) const int ACROSS = 8;
layout(constant_id = 2) const int FOURS = 2;
// The keys that a thread takes in each round.
layout(constant_id = 3) const int KEYS_EACH = 8;
layout(local_size_x_id = 0) in;

const int DOWN = THREADS / ACROSS, KEYS = DOWN * KEYS_EACH, CHANNELS = 4 * FOURS;

// Hooks, as in attention.glsl. `locate` gives the first head, the first key and the end of the keys.
int group_count() { return 0; }
ivec3 locate(Int group) { return ivec3(0); }
vec4 load_query(Int head, Int lane, Int channel) { return vec4(0); }
ivec4 load_key(Int head, Int key, Int channel, Bool valid) { return ivec4(0); }
ivec4 load_value(Int head, Int key, Int channel, Bool valid) { return ivec4(0); }
vec4 decode_key(const ivec4 chunk, Int four) { return vec4(0); }
vec4 decode_value(const ivec4 chunk, Int four) { return vec4(0); }
float load_mask(Int head, Int row, Int key) { return 0; }
float score(Int head, Int row, Int key, Float product, Float mask) { return product; }
int head_count() { return 4; }
void store(Int group, Int lane, Int channel, Float mean, const vec2 softmax) {}

// An odd stride spreads the keys over the banks.
shared vec4 partial[DOWN * (KEYS_EACH > CHANNELS ? KEYS_EACH : CHANNELS)][ACROSS | 1], scores[KEYS], totals[DOWN];
// The greatest score of each head so far, as an int of the same order.
shared int tops[4];

int ordered(Int bits) { return bits < 0 ? bits ^ ~(1 << 31) : bits; }

#define FETCH(chunks, load, first)                                     \
  EACH(n, KEYS_EACH) {                                                 \
    int key = (first) + down + n * DOWN;                               \
    chunks[n] = load(tile.x, key, across * CHANNELS, key < tile.z);    \
  }

void main() {
  int group = group_index(), thread = int(gl_LocalInvocationID.x);
  if (group >= group_count()) return;
  ivec3 tile = locate(group);
  int across = leftover(thread, ACROSS), down = quotient(thread, ACROSS);
  ivec4 keys[KEYS_EACH], values[KEYS_EACH];
  vec4 queries[4][FOURS], result[CHANNELS], total = vec4(0), top = vec4(-INFINITY);
  FETCH(keys, load_key, tile.y)
  EACH(h, 4) EACH(f, FOURS) queries[h][f] = load_query(tile.x, h, across * CHANNELS + 4 * f);
  FETCH(values, load_value, tile.y)
  EACH(c, CHANNELS) result[c] = vec4(0);
  if (thread < 4) tops[thread] = ordered(floatBitsToInt(-INFINITY));

  [[dont_unroll]] for (int first = tile.y; first < tile.z; first += KEYS) {
    EACH(n, KEYS_EACH) if (first + n * DOWN < tile.z) {
      vec4 products = vec4(0);
      EACH(f, FOURS) {
        vec4 key = decode_key(keys[n], f);
        EACH(c, 4) EACH(h, 4) products[h] = fma(queries[h][f][c], key[c], products[h]);
      }
      partial[down + n * DOWN][across] = products;
    }
    FETCH(keys, load_key, first + KEYS)
    barrier();

    int lane = leftover(thread, 4);
    float highest = -INFINITY;
    EACH(i, (4 * KEYS + THREADS - 1) / THREADS) {
      int at = quotient(thread + i * THREADS, 4), key = first + at, head = tile.x + lane;
      float value = -INFINITY, product = 0;
      if (at < KEYS && key < tile.z && lane < head_count()) {
        EACH(j, ACROSS) product += partial[at][j][lane];
        value = score(head, 0, key, product, load_mask(head, 0, key));
      }
      if (at < KEYS) scores[at][lane] = value;
      if (value > highest) highest = value;
    }
    if (highest > -INFINITY)
      atomicMax(tops[lane], ordered(floatBitsToInt(highest)), gl_ScopeWorkgroup, gl_StorageSemanticsNone, gl_SemanticsRelaxed);
    barrier();

    vec4 before = top, kept;
    EACH(h, 4) top[h] = intBitsToFloat(ordered(tops[h])), kept[h] = decay(before[h], top[h]);
    total *= kept;
    EACH(c, CHANNELS) result[c] *= kept;
    EACH(n, KEYS_EACH) if (first + n * DOWN < tile.z) {
      vec4 own = scores[down + n * DOWN], weight;
      EACH(h, 4) weight[h] = weight_of(own[h], top[h] == -INFINITY ? 0 : top[h]);
      total += weight;
      EACH(f, FOURS) {
        vec4 value = decode_value(values[n], f);
        EACH(c, 4) {
          vec4 added = fma(weight, vec4(value[c]), result[4 * f + c]);
          // A weight of 0 would not hide a value that is infinite or NaN.
          result[4 * f + c] = hides_keys() ? mix(added, result[4 * f + c], equal(own, vec4(-INFINITY))) : added;
        }
      }
    }
    FETCH(values, load_value, first + KEYS)
  }

  EACH(c, CHANNELS) partial[down + c * DOWN][across] = result[c];
  if (across == 0) totals[down] = total;
  barrier();
  EACH(i, (4 * ACROSS * CHANNELS + THREADS - 1) / THREADS) {
    int lane = leftover(thread, 4), at = quotient(thread + i * THREADS, 4);
    int chunk = leftover(at, ACROSS), c = quotient(at, ACROSS);
    if (c < CHANNELS && lane < head_count()) {
      float sum = 0, divisor = 0;
      EACH(d, DOWN) sum += partial[d + c * DOWN][chunk][lane], divisor += totals[d][lane];
      float mean = sum / (divisor == 0 ? blind_divisor() : divisor);
      store(group, lane, chunk * CHANNELS + c, mean, vec2(top[lane], divisor));
    }
  }
}
