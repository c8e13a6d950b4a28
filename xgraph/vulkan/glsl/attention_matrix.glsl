// Attention for a block of queries on the matrix units, with a running softmax over the keys. Each
// subgroup keeps its own queries, scores and results in registers.
#version 450
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_shader_subgroup_basic : require
$if ROW_OPS:
  #extension GL_NV_cooperative_matrix2 : require
#include "library.h"
#include "chunks.h"
#include "extremes.h"
#include "weights.h"

layout(constant_id = 0) const int THREADS = 32;
layout(constant_id = 1) const int SUBGROUPS = 1;
// The fragments of queries that each subgroup holds.
layout(constant_id = 2) const int DOWN = 1;
// The keys of one round, and the channels of a key and of a value, in whole fragments.
layout(constant_id = 3) const int KEYS = 16;
layout(constant_id = 4) const int DEPTH = 16;
layout(constant_id = 5) const int WIDTH = 16;
// A fragment has M rows and N columns, and a product sums N terms.
layout(constant_id = 6) const int M = 16;
layout(constant_id = 7) const int N = 16;
layout(constant_id = 8) const int SHARED_CHUNKS = 1;
// Without a mask its fragments go unused, since Mesa's compiler crashes on filling them with zeros.
layout(constant_id = 9) const bool MASKED = false;
// Whether a workgroup has only a part of the keys, and so also stores its softmax.
layout(constant_id = 10) const bool SPLITS = false;
layout(local_size_x_id = 0) in;

const int QUERIES = SUBGROUPS * DOWN * M, KEY_CHUNKS = DEPTH / 8, VALUE_CHUNKS = WIDTH / 8, SUM_CHUNKS = WIDTH / 4;
// Odd strides spread a column over the banks.
const int KEY_STRIDE = KEY_CHUNKS | 1, VALUE_STRIDE = VALUE_CHUNKS | 1, SUM_STRIDE = SUM_CHUNKS | 1;
const int FIRST_VALUE = KEYS * KEY_STRIDE, ROUND_CHUNKS = FIRST_VALUE + KEYS * VALUE_STRIDE;
const int BY_ROWS = gl_CooperativeMatrixLayoutRowMajor, BY_COLUMNS = gl_CooperativeMatrixLayoutColumnMajor;

// Weights are multiplied by this, which keeps small ones above float16's subnormals.
const float WEIGHT_SCALE = 1 << 14;

// Hooks, as in attention.glsl, but that loads give eight float16 channels.
int group_count() { return 0; }
ivec4 locate(Int group) { return ivec4(0); }
int first_key(Int group) { return 0; }
ivec4 load_query(Int head, Int row, Int channel) { return ivec4(0); }
ivec4 load_key(Int head, Int key, Int channel) { return ivec4(0); }
ivec4 load_value(Int head, Int key, Int channel) { return ivec4(0); }
float load_mask(Int head, Int row, Int key) { return 0; }
float score(Int head, Int row, Int key, Float product, Float mask) { return product; }
void store(Int head, Int row, Int channel, const vec4 values, Int first, const vec2 softmax) {}

#define Sums coopmat<float, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator>
#define Left coopmat<float16_t, gl_ScopeSubgroup, M, N, gl_MatrixUseA>
#define Right coopmat<float16_t, gl_ScopeSubgroup, N, N, gl_MatrixUseB>
#define EACH_COMPONENT EACH(c, positions.length())

shared ivec4 staged[SHARED_CHUNKS];
// Which element each component of a fragment is, counting along the rows.
Sums positions;

float greater(Float a, Float b) { return max(a, b); }
float added(Float a, Float b) { return a + b; }

// A ROW_FOLD gives every element the fold of its row.
$if ROW_OPS:
  float position(const uint y, const uint x, Float unused) { return float(y * N + x); }
  void find_positions() { coopMatPerElementNV(positions, Sums(0), position); }
  #define ROW_FOLD(name, fold) \
    void name(inout Sums x) { coopMatReduceNV(x, x, gl_CooperativeMatrixReduceRowNV, fold); }
  void to_left(const Sums x, out Left left) { left = Left(x); }
$else:
  // Without those operations, fragments pass through each subgroup's own shared memory.
  shared vec4 floats[SUBGROUPS * M * N / 4];
  // Loading a fragment needs 16-byte alignment, which an array of float16_t would not have.
  shared ivec4 halves[SUBGROUPS * M * N / 8];
  #define MINE (int(gl_SubgroupID) * M * N)
  #define EACH_OF_LANE(i, count) for (int i = int(gl_SubgroupInvocationID); i < count; i += THREADS / SUBGROUPS)

  void find_positions() {
    EACH_OF_LANE(i, M * N / 4) floats[MINE / 4 + i] = 4 * i + vec4(0, 1, 2, 3);
    subgroupBarrier();
    coopMatLoad(positions, floats, MINE / 4, N / 4, BY_ROWS);
  }

  #define ROW_FOLD(name, fold)                                                  \
    void name(inout Sums x) {                                                   \
      subgroupBarrier();                                                        \
      coopMatStore(x, floats, MINE / 4, N / 4, BY_ROWS);                        \
      subgroupBarrier();                                                        \
      EACH_OF_LANE(y, M) {                                                      \
        int first = MINE / 4 + y * (N / 4);                                     \
        vec4 part = floats[first];                                              \
        EACH(i, N / 4 - 1) EACH(j, 4) part[j] = fold(part[j], floats[first + i + 1][j]); \
        EACH(i, N / 4) floats[first + i] = vec4(fold(fold(part.x, part.y), fold(part.z, part.w))); \
      }                                                                         \
      subgroupBarrier();                                                        \
      coopMatLoad(x, floats, MINE / 4, N / 4, BY_ROWS);                         \
    }

  ivec2 narrowed(const vec4 x) { return ivec2(encode_float16_natively(x.x, x.y), encode_float16_natively(x.z, x.w)); }

  void to_left(const Sums x, out Left left) {
    subgroupBarrier();
    coopMatStore(x, floats, MINE / 4, N / 4, BY_ROWS);
    subgroupBarrier();
    EACH_OF_LANE(i, M * N / 8)
      halves[MINE / 8 + i] = ivec4(narrowed(floats[MINE / 4 + 2 * i]), narrowed(floats[MINE / 4 + 2 * i + 1]));
    subgroupBarrier();
    coopMatLoad(left, halves, MINE / 8, N / 8, BY_ROWS);
  }

ROW_FOLD(row_maxima, greater)
ROW_FOLD(row_sums, added)

ivec4 next_keys[(KEYS * KEY_CHUNKS + THREADS - 1) / THREADS];
ivec4 next_values[(KEYS * VALUE_CHUNKS + THREADS - 1) / THREADS];

void fetch_round(Int head, Int first) {
  EACH_CHUNK(KEYS, KEY_CHUNKS, next_keys[n] = load_key(head, first + y, 8 * x))
  EACH_CHUNK(KEYS, VALUE_CHUNKS, next_values[n] = load_value(head, first + y, 8 * x))
}

#define ROW(i, c) (tile.y + row + i * M + quotient(int(positions[c]), N))
#define KEY(first, j, c) (first + j * N + leftover(int(positions[c]), N))
#define FETCH_MASK(first) \
  if (MASKED) EACH(i, DOWN) EACH(j, KEYS / N) EACH_COMPONENT mask[i][j][c] = load_mask(tile.x, ROW(i, c), KEY(first, j, c));

// As in attention.glsl, values that are not finite are staged as 0 and added afterward.
shared bool spoiled;

// The sign bit of each float16 that is not finite.
ivec4 not_finite(const ivec4 pairs) { return (pairs & 0x7c007c00) + 0x04000400 & 0x80008000; }

void clean_values() {
  ivec4 found = ivec4(0);
  EACH_CHUNK(KEYS, VALUE_CHUNKS, found |= not_finite(next_values[n]))
  [[branch]] if (found != ivec4(0)) {
    spoiled = true;
    EACH_CHUNK(KEYS, VALUE_CHUNKS, next_values[n] &= ~((not_finite(next_values[n]) >> 15 & 0x10001) * 0xffff))
  }
}

void add_spoiled_values(const ivec4 tile, Int start) {
  [[dont_unroll]] for (int chunk = int(gl_LocalInvocationID.x); chunk < QUERIES * SUM_CHUNKS; chunk += THREADS) {
    int y = quotient(chunk, SUM_CHUNKS), x = leftover(chunk, SUM_CHUNKS), row = tile.y + y;
    vec4 result = intBitsToFloat(staged[y * SUM_STRIDE + x]);
    [[dont_unroll]] for (int key = start; key < tile.w; key++) {
      if (score(tile.x, row, key, 0, load_mask(tile.x, row, key)) == -INFINITY) continue;
      ivec4 eight = load_value(tile.x, key, 8 * (x >> 1));
      ivec2 four = (x & 1) == 0 ? eight.xy : eight.zw;
      result += only_not_finite(vec4(decode_float16(four.x), decode_float16(four.y)));
    }
    staged[y * SUM_STRIDE + x] = floatBitsToInt(result);
  }
  barrier();
}

void stage_round(Int start) {
  if (hides_keys()) clean_values();
  EACH_CHUNK(KEYS, KEY_CHUNKS, staged[start + y * KEY_STRIDE + x] = next_keys[n])
  EACH_CHUNK(KEYS, VALUE_CHUNKS, staged[start + FIRST_VALUE + y * VALUE_STRIDE + x] = next_values[n])
}

void work() {
  if (group_index() >= group_count()) return;
  ivec4 tile = locate(group_index());
  int row = int(gl_SubgroupID) * DOWN * M, stage = 0;
  int own = first_key(group_index()), start = SPLITS ? max(own, window_start(tile.y)) : window_start(tile.y);
  Sums mask[DOWN][KEYS / N];
  if (hides_keys()) {
    if (gl_LocalInvocationID.x == 0) spoiled = false;
    barrier();
  }
  find_positions();
  fetch_round(tile.x, start);
  FETCH_MASK(start)
  EACH_CHUNK(QUERIES, KEY_CHUNKS, staged[ROUND_CHUNKS + y * KEY_STRIDE + x] = load_query(tile.x, tile.y + y, 8 * x))
  stage_round(0);
  barrier();
  Left queries[DOWN][DEPTH / N];
  EACH(i, DOWN) EACH(d, DEPTH / N)
    coopMatLoad(queries[i][d], staged, ROUND_CHUNKS + (row + i * M) * KEY_STRIDE + d * (N / 8), KEY_STRIDE, BY_ROWS);

  // A finite start makes a row whose keys are all hidden weigh 0, and not NaN.
  Sums top[DOWN], totals[DOWN], sums[DOWN][WIDTH / N];
  EACH(i, DOWN) {
    top[i] = Sums(LOWEST), totals[i] = Sums(0);
    EACH(w, WIDTH / N) sums[i][w] = Sums(0);
  }

  // Two stages alternate, and the next round's loads are in flight while this one multiplies.
  [[dont_unroll]] for (int first = start; first < tile.w; first += KEYS) {
    bool more = first + KEYS < tile.w;
    if (more) fetch_round(tile.x, first + KEYS);
    barrier();
    Right right;
    Sums scores[DOWN][KEYS / N];
    EACH(j, KEYS / N) {
      EACH(i, DOWN) scores[i][j] = Sums(0);
      EACH(d, DEPTH / N) {
        coopMatLoad(right, staged, stage + j * N * KEY_STRIDE + d * (N / 8), KEY_STRIDE, BY_COLUMNS);
        EACH(i, DOWN) scores[i][j] = coopMatMulAdd(queries[i][d], right, scores[i][j]);
      }
    }

    EACH(i, DOWN) {
      Sums kept = top[i];
      EACH(j, KEYS / N) EACH_COMPONENT {
        scores[i][j][c] = score(tile.x, ROW(i, c), KEY(first, j, c), scores[i][j][c], MASKED ? mask[i][j][c] : 0);
        top[i][c] = max(top[i][c], scores[i][j][c]);
      }
      row_maxima(top[i]);
      EACH_COMPONENT kept[c] = decay(kept[c], top[i][c]);
      totals[i] = totals[i] * kept;
      EACH(w, WIDTH / N) sums[i][w] = sums[i][w] * kept;
    }

    EACH(j, KEYS / N) {
      Left weights[DOWN];
      EACH(i, DOWN) {
        EACH_COMPONENT scores[i][j][c] = weight_of(scores[i][j][c], top[i][c]) * WEIGHT_SCALE;
        totals[i] = totals[i] + scores[i][j];
        to_left(scores[i][j], weights[i]);
      }
      EACH(w, WIDTH / N) {
        coopMatLoad(right, staged, stage + FIRST_VALUE + j * N * VALUE_STRIDE + w * (N / 8), VALUE_STRIDE, BY_ROWS);
        EACH(i, DOWN) sums[i][w] = coopMatMulAdd(weights[i], right, sums[i][w]);
      }
    }
    stage = ROUND_CHUNKS - stage;
    if (more) FETCH_MASK(first + KEYS)
    if (more) stage_round(stage);
  }

  barrier();
  EACH(i, DOWN) {
    row_sums(totals[i]);
    // It goes to the chunk that pads its row.
    if (SPLITS) EACH_COMPONENT if (KEY(0, 0, c) == 0)
      staged[(ROW(i, c) - tile.y) * SUM_STRIDE + SUM_CHUNKS].xy = floatBitsToInt(vec2(top[i][c], totals[i][c]));
    EACH_COMPONENT totals[i][c] = totals[i][c] == 0 ? blind_divisor() : 1 / totals[i][c];
    EACH(w, WIDTH / N)
      coopMatStore(sums[i][w] * totals[i], staged, (row + i * M) * SUM_STRIDE + w * (N / 4), SUM_STRIDE, BY_ROWS);
  }
  barrier();
  [[branch]] if (hides_keys() && spoiled) add_spoiled_values(tile, start);
  EACH_CHUNK(QUERIES, SUM_CHUNKS, store(tile.x, tile.y + y, 4 * x, intBitsToFloat(staged[y * SUM_STRIDE + x]), own,
                                        intBitsToFloat(staged[y * SUM_STRIDE + SUM_CHUNKS].xy)))
}
