// Attention for a block of queries and of output channels, with a running softmax over the keys.
#version 450
#include "library.h"
#include "chunks.h"
#include "extremes.h"
#include "weights.h"

layout(constant_id = 0) const int THREADS = 64;
// Threads across. Each takes four keys of a block, then four channels of the output.
layout(constant_id = 1) const int ACROSS = 8;
layout(constant_id = 2) const int ROWS_EACH = 1;
// If not 0, keys are summed in blocks of this many rounds, so that a long sum keeps its digits.
layout(constant_id = 3) const int BLOCK_ROUNDS = 0;
// Whether the last round has at most one key for each thread, and gets shorter loops.
layout(constant_id = 4) const bool ENDS_SHORT = false;
layout(local_size_x_id = 0) in;

const int DOWN = THREADS / ACROSS, QUERIES = DOWN * ROWS_EACH, KEYS = 4 * ACROSS;
// Queries and keys are staged this many chunks of four channels at a time.
const int DEPTH = 8;
// The chunks in one turn of a loop. With two forms of each loop, more would take too many registers.
const int UNROLL = ENDS_SHORT ? 4 : 8;

// Hooks. `locate` gives the head, the first query, the first output channel and the end of the
// keys. Loads give zeros out of range, and `score` gives -inf for a key that is hidden. When
// workgroups share the keys out, `store` needs the greatest score and the total weight to merge them.
int group_count() { return 0; }
ivec4 locate(Int group) { return ivec4(0); }
int first_key(Int group) { return 0; }
int channel_count() { return 0; }
vec4 load_query(Int head, Int row, Int channel) { return vec4(0); }
vec4 load_key(Int head, Int key, Int channel) { return vec4(0); }
vec4 load_value(Int head, Int key, Int channel) { return vec4(0); }
float load_mask(Int head, Int row, Int key) { return 0; }
float score(Int head, Int row, Int key, Float product, Float mask) { return product; }
void store(Int head, Int row, Int channel, const vec4 values, Int key, const vec2 softmax) {}

// Queries and then keys. Once they are multiplied, the weights take their place.
const int OPERAND_CHUNKS = (QUERIES + KEYS) * (DEPTH + 1), WEIGHT_CHUNKS = QUERIES * (ACROSS + 1);
shared vec4 staged[OPERAND_CHUNKS > WEIGHT_CHUNKS ? OPERAND_CHUNKS : WEIGHT_CHUNKS], values[KEYS][ACROSS];
#define QUERY(y, x) staged[(y) * (DEPTH + 1) + x]
#define KEY(y, x) QUERY(QUERIES + y, x)
#define WEIGHTS(y, x) staged[(y) * (ACROSS + 1) + x]
shared float partial[QUERIES][ACROSS + 1];
// A weight of 0 would not hide a value that is infinite or NaN. So those are staged as 0, and are
// added afterward for the queries that see them.
shared bool spoiled;
// The weight that marks a hidden key.
#define HIDDEN intBitsToFloat(1 << 31)

vec4 cleaned(const vec4 value) {
  bvec4 fine = lessThan(abs(value), vec4(INFINITY));
  if (!all(fine)) spoiled = true;
  return mix(vec4(0), value, fine);
}

#define EACH_ROW [[unroll]] for (int i = 0, row = down; i < ROWS_EACH; i++, row += DOWN)
#define EACH_TERM(i, count)                                                            \
  [[dont_unroll]] for (int turn = 0; turn < count; turn += UNROLL)                     \
    [[unroll]] for (int u = 0, i = turn; u < UNROLL; u++, i++)
#define MULTIPLY_KEYS(count)                                                           \
  EACH_TERM(d, DEPTH) EACH(j, count) {                                                      \
    vec4 key = KEY(across + j * ACROSS, d);                                            \
    EACH(c, 4) EACH_ROW scores[i][j] = fma(QUERY(row, d)[c], key[c], scores[i][j]);    \
  }
#define ADD_VALUES(count)                                                              \
  EACH_TERM(c, ACROSS) EACH(j, count) {                                                     \
    vec4 value = values[c + j * ACROSS][across];                                       \
    EACH_ROW result[i] = fma(vec4(WEIGHTS(row, c)[j]), value, result[i]);              \
  }

void work() {
  if (group_index() >= group_count()) return;
  ivec4 tile = locate(group_index());
  int thread = int(gl_LocalInvocationID.x), start = first_key(group_index());
  // In squares of 2 x 2, neighbours share their reads of both operands.
  int across = leftover(thread >> 1, ACROSS), down = 2 * quotient(thread, 2 * ACROSS) + (thread & 1);
  float top[ROWS_EACH], total[ROWS_EACH], earlier_total[ROWS_EACH];
  vec4 result[ROWS_EACH], earlier[ROWS_EACH];
  EACH_ROW top[i] = -INFINITY, total[i] = earlier_total[i] = 0, result[i] = earlier[i] = vec4(0);
  int rounds = 0;
  if (hides_keys() && thread == 0) spoiled = false;

  [[dont_unroll]] for (int first = max(start, window_start(tile.y)); first < tile.w; first += KEYS) {
    vec4 scores[ROWS_EACH], fetched[KEYS / DOWN];
    bool is_short = ENDS_SHORT && tile.w - first <= ACROSS;
    EACH_ROW scores[i] = vec4(0);
    EACH_CHUNK(KEYS, ACROSS, fetched[n] = load_value(tile.x, first + y, tile.z + 4 * x))
    [[dont_unroll]] for (int channel = 0; channel < channel_count(); channel += 4 * DEPTH) {
      barrier();
      EACH_CHUNK(QUERIES, DEPTH, QUERY(y, x) = load_query(tile.x, tile.y + y, channel + 4 * x))
      EACH_CHUNK(KEYS, DEPTH, KEY(y, x) = load_key(tile.x, first + y, channel + 4 * x))
      barrier();
      [[branch]] if (is_short) { MULTIPLY_KEYS(1) } else { MULTIPLY_KEYS(4) }
    }

    EACH_ROW {
      EACH(j, 4) {
        int key = first + across + j * ACROSS;
        scores[i][j] = score(tile.x, tile.y + row, key, scores[i][j], load_mask(tile.x, tile.y + row, key));
      }
      partial[row][across] = max(max(scores[i].x, scores[i].y), max(scores[i].z, scores[i].w));
    }
    barrier();
    EACH_ROW {
      float before = top[i];
      EACH(j, ACROSS) top[i] = max(top[i], partial[row][j]);
      float kept = decay(before, top[i]);
      vec4 weight;
      EACH(j, 4) weight[j] = weight_of(scores[i][j], top[i] == -INFINITY ? 0 : top[i]);
      WEIGHTS(row, across) = hides_keys() ? mix(weight, vec4(HIDDEN), equal(scores[i], vec4(-INFINITY))) : weight;
      total[i] = total[i] * kept + (weight.x + weight.y) + (weight.z + weight.w);
      result[i] *= kept, earlier[i] *= kept, earlier_total[i] *= kept;
    }
    EACH_CHUNK(KEYS, ACROSS, values[y][x] = hides_keys() ? cleaned(fetched[n]) : fetched[n])
    barrier();
    [[branch]] if (is_short) { ADD_VALUES(1) } else { ADD_VALUES(4) }
    [[dont_unroll]] for (int key = 0, end = hides_keys() && spoiled ? KEYS : 0; key < end; key++) {
      vec4 value = load_value(tile.x, first + key, tile.z + 4 * across);
      EACH_ROW {
        float weight = WEIGHTS(row, leftover(key, ACROSS))[quotient(key, ACROSS)];
        if (!sign_bit(weight)) result[i] += weight * only_not_finite(value);
      }
    }
    if (BLOCK_ROUNDS > 0 && ++rounds == BLOCK_ROUNDS) {
      EACH_ROW earlier[i] += result[i], earlier_total[i] += total[i], result[i] = vec4(0), total[i] = 0;
      rounds = 0;
    }
  }
  if (BLOCK_ROUNDS > 0) EACH_ROW result[i] += earlier[i], total[i] += earlier_total[i];

  EACH_ROW partial[row][across] = total[i];
  barrier();
  EACH_ROW {
    float divisor = 0;
    EACH(j, ACROSS) divisor += partial[row][j];
    vec4 mean = result[i] / (divisor == 0 ? blind_divisor() : divisor);
    store(tile.x, tile.y + row, tile.z + 4 * across, mean, start, vec2(top[i], divisor));
  }
}
