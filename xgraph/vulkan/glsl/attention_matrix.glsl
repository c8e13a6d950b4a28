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
// A subgroup's keys in one round, and the channels of a key and of a value, in whole fragments.
layout(constant_id = 3) const int KEYS = 16;
layout(constant_id = 4) const int DEPTH = 16;
layout(constant_id = 5) const int WIDTH = 16;
// A fragment has M rows and N columns, and a product sums N terms.
layout(constant_id = 6) const int M = 16;
layout(constant_id = 7) const int N = 16;
layout(constant_id = 8) const int SHARED_CHUNKS = 1;
// The rows of the mask that differ within a block: 0 without a mask, 1, or one for each query.
layout(constant_id = 9) const int MASK_ROWS = 0;
// Teams of subgroups take the same queries, and each its own KEYS of a round.
layout(constant_id = 10) const int TEAMS = 1;
// Whether fragments have the layout "quads" of fragments.py, in which a lane has two rows.
layout(constant_id = 11) const bool QUADS = false;
layout(local_size_x_id = 0) in;

const int QUERIES = SUBGROUPS / TEAMS * DOWN * M, SPAN = TEAMS * KEYS;
const int KEY_CHUNKS = DEPTH / 8, VALUE_CHUNKS = WIDTH / 8, MASK_CHUNKS = SPAN / 4, SUM_CHUNKS = WIDTH / 4;
// Odd strides spread a column over the banks.
const int KEY_STRIDE = KEY_CHUNKS | 1, VALUE_STRIDE = VALUE_CHUNKS | 1, SUM_STRIDE = SUM_CHUNKS | 1;
const int MASK_STRIDE = MASK_ROWS > 1 ? MASK_CHUNKS + 2 : 0;
const int FIRST_VALUE = SPAN * KEY_STRIDE, FIRST_MASK = FIRST_VALUE + SPAN * VALUE_STRIDE;
const int BY_ROWS = gl_CooperativeMatrixLayoutRowMajor, BY_COLUMNS = gl_CooperativeMatrixLayoutColumnMajor;

// Hooks, as in attention.glsl, but that loads give eight float16 channels, or four keys' masks.
// `sees` tells whether the edge, the diagonal and the window leave a key to a query, and `sees_block`
// whether they leave all of a subgroup's. `score` ignores those, and may leave a factor to `late_scale`.
int group_count() { return 0; }
bool has_row(Int row) { return false; }
ivec4 locate(Int group) { return ivec4(0); }
int first_key(Int group) { return 0; }
ivec4 load_query(Int head, Int row, Int channel) { return ivec4(0); }
ivec4 load_key(Int head, Int key, Int channel) { return ivec4(0); }
ivec4 load_value(Int head, Int key, Int channel) { return ivec4(0); }
vec4 load_masks(Int head, Int row, Int key) { return vec4(0); }
float load_mask(Int head, Int row, Int key) { return 0; }
float late_scale() { return 1; }
bool sees(Int row, Int key) { return false; }
bool sees_block(Int row, Int key) { return false; }
float score(Int head, Int row, Int key, Float product, Float mask) { return product; }
void store(Int head, Int row, Int channel, const vec4 values, Int first, const vec2 softmax) {}

#define Sums coopmat<float, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator>
#define Left coopmat<float16_t, gl_ScopeSubgroup, M, N, gl_MatrixUseA>
#define Right coopmat<float16_t, gl_ScopeSubgroup, N, N, gl_MatrixUseB>
#define EACH_COMPONENT EACH(c, rows.length())

shared ivec4 staged[SHARED_CHUNKS];
// The row and the column of each component of a fragment. They are the low bits of a float, so that
// a compiler can see through to the integers.
Sums rows, columns;
const int ONE = 0x3f800000;
#define ROW(c) (floatBitsToInt(rows[c]) - ONE)
#define COLUMN(c) (floatBitsToInt(columns[c]) - ONE)
// The component that stands for all of a lane's in one row.
#define LEADER(c) (QUADS ? c & 4 : c)

float greater(Float a, Float b) { return max(a, b); }
float added(Float a, Float b) { return a + b; }

// A ROW_FOLD gives every element the fold of its row.
$if ROW_OPS:
  float row_bits(const uint y, const uint x, Float unused) { return intBitsToFloat(ONE + int(y)); }
  float column_bits(const uint y, const uint x, Float unused) { return intBitsToFloat(ONE + int(x)); }
  void find_positions() {
    coopMatPerElementNV(rows, Sums(0), row_bits);
    coopMatPerElementNV(columns, Sums(0), column_bits);
  }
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
    coopMatLoad(rows, floats, MINE / 4, N / 4, BY_ROWS);
    columns = rows;
    EACH_COMPONENT {
      columns[c] = intBitsToFloat(ONE + leftover(int(rows[c]), N));
      rows[c] = intBitsToFloat(ONE + quotient(int(rows[c]), N));
    }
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

ivec4 next_keys[(SPAN * KEY_CHUNKS + THREADS - 1) / THREADS];
ivec4 next_values[(SPAN * VALUE_CHUNKS + THREADS - 1) / THREADS];
vec4 next_masks[MASK_ROWS * MASK_CHUNKS / THREADS + 1];

void fetch_round(const ivec4 tile, Int first) {
  EACH_CHUNK(SPAN, KEY_CHUNKS, next_keys[n] = load_key(tile.x, first + y, 8 * x))
  EACH_CHUNK(SPAN, VALUE_CHUNKS, next_values[n] = load_value(tile.x, first + y, 8 * x))
  EACH_CHUNK(MASK_ROWS, MASK_CHUNKS, next_masks[n] = load_masks(tile.x, tile.y + y, first + 4 * x))
}

// As in attention.glsl, values that are not finite are staged as 0 and added afterward.
shared bool spoiled;

// The sign bit of each float16 that is not finite.
ivec4 not_finite(const ivec4 pairs) { return (pairs & 0x7c007c00) + 0x04000400 & 0x80008000; }

void clean_values() {
  ivec4 found = ivec4(0);
  EACH_CHUNK(SPAN, VALUE_CHUNKS, found |= not_finite(next_values[n]))
  [[branch]] if (found != ivec4(0)) {
    spoiled = true;
    EACH_CHUNK(SPAN, VALUE_CHUNKS, next_values[n] &= ~((not_finite(next_values[n]) >> 15 & 0x10001) * 0xffff))
  }
}

vec4 spoiled_values(const ivec4 tile, Int start, Int row, Int x) {
  vec4 sum = vec4(0);
  [[dont_unroll]] for (int key = start; key < tile.w; key++) {
    if (!sees(row, key) || score(tile.x, row, key, 0, load_mask(tile.x, row, key)) == -INFINITY) continue;
    ivec4 eight = load_value(tile.x, key, 8 * (x >> 1));
    ivec2 four = (x & 1) == 0 ? eight.xy : eight.zw;
    sum += only_not_finite(vec4(decode_float16(four.x), decode_float16(four.y)));
  }
  return sum;
}

void stage_round() {
  if (hides_keys()) clean_values();
  EACH_CHUNK(SPAN, KEY_CHUNKS, staged[y * KEY_STRIDE + x] = next_keys[n])
  EACH_CHUNK(SPAN, VALUE_CHUNKS, staged[FIRST_VALUE + y * VALUE_STRIDE + x] = next_values[n])
  EACH_CHUNK(MASK_ROWS, MASK_CHUNKS, staged[FIRST_MASK + y * MASK_STRIDE + x] = floatBitsToInt(next_masks[n]))
}

// Times 2^14, which keeps small weights above float16's subnormals.
float scaled_weight(Float score, Float top) {
  float power = fma(subtract_float(score, top), late_scale() / LN2, 14);
  // The devices that have row operations give 0 for any power that is too low.
  float weight = ${"exp2(power)" if ROW_OPS else "mix(exp2(power), 0, power < -126)"};
  return clears_nan() && score == INFINITY ? 0 : weight;
}

Left queries[DOWN][DEPTH / N];
Sums top[DOWN], totals[DOWN], sums[DOWN][WIDTH / N];

// For a subgroup, whose queries start at `row` of the tile, and whose keys at `key` of the round.
void attend(const ivec4 tile, Int first, Int row, Int key) {
  Right right;
  Sums scores[DOWN][KEYS / N];
  EACH(j, KEYS / N) {
    EACH(i, DOWN) scores[i][j] = Sums(0);
    EACH(d, DEPTH / N) {
      coopMatLoad(right, staged, (key + j * N) * KEY_STRIDE + d * (N / 8), KEY_STRIDE, BY_COLUMNS);
      EACH(i, DOWN) scores[i][j] = coopMatMulAdd(queries[i][d], right, scores[i][j]);
    }
  }
  #define POSITION tile.y + row + i * M + ROW(c), first + key + j * N + COLUMN(c)
  EACH(i, DOWN) EACH(j, KEYS / N) {
    Sums mask = rows;
    if (MASK_ROWS > 0)
      coopMatLoad(mask, staged, FIRST_MASK + (row + i * M) * MASK_STRIDE + (key + j * N >> 2), MASK_STRIDE, BY_ROWS);
    EACH_COMPONENT scores[i][j][c] = score(tile.x, POSITION, scores[i][j][c], mask[c]);
  }
  [[branch]] if (!sees_block(tile.y + row, first + key))
    EACH(i, DOWN) EACH(j, KEYS / N) EACH_COMPONENT scores[i][j][c] = mix(-INFINITY, scores[i][j][c], sees(POSITION));

  Sums kept[DOWN];
  Left weights[DOWN][KEYS / N];
  EACH(i, DOWN) {
    Sums highest = scores[i][0];
    kept[i] = top[i];
    EACH(j, KEYS / N - 1) EACH_COMPONENT highest[c] = max(highest[c], scores[i][j + 1][c]);
    EACH_COMPONENT top[i][LEADER(c)] = max(top[i][LEADER(c)], highest[c]);
    EACH_COMPONENT top[i][c] = top[i][LEADER(c)];
    row_maxima(top[i]);
    EACH_COMPONENT if (c == LEADER(c)) {
      kept[i][c] = decay(kept[i][c] * late_scale(), top[i][c] * late_scale());
      totals[i][c] *= kept[i][c];
    }
    EACH(j, KEYS / N) {
      EACH_COMPONENT scores[i][j][c] = scaled_weight(scores[i][j][c], top[i][LEADER(c)]);
      EACH_COMPONENT totals[i][LEADER(c)] += scores[i][j][c];
      to_left(scores[i][j], weights[i][j]);
    }
  }

  EACH(w, WIDTH / N) {
    EACH(i, DOWN) EACH_COMPONENT sums[i][w][c] *= kept[i][LEADER(c)];
    EACH(j, KEYS / N) {
      coopMatLoad(right, staged, FIRST_VALUE + (key + j * N) * VALUE_STRIDE + w * (N / 8), VALUE_STRIDE, BY_ROWS);
      EACH(i, DOWN) sums[i][w] = coopMatMulAdd(weights[i][j], right, sums[i][w]);
    }
  }
}

// Merges the teams' sums for one chunk. The chunk that pads each row holds that row's softmax.
void finish(const ivec4 tile, Int own, Int y, Int x, const vec4 extra) {
  #define OF_TEAM(x) intBitsToFloat(staged[(t * QUERIES + y) * SUM_STRIDE + x])
  float high = LOWEST, total = 0;
  vec4 sum = vec4(0);
  EACH(t, TEAMS) high = max(high, OF_TEAM(SUM_CHUNKS).x);
  EACH(t, TEAMS) {
    float kept = TEAMS == 1 ? 1 : decay(OF_TEAM(SUM_CHUNKS).x, high);
    total += OF_TEAM(SUM_CHUNKS).y * kept, sum += OF_TEAM(x) * kept;
  }
  store(tile.x, tile.y + y, 4 * x, sum * mix(rough_inverse(total), blind_divisor(), total == 0) + extra, own, vec2(high, total));
}

void work() {
  if (group_index() >= group_count()) return;
  ivec4 tile = locate(group_index());
  int team = leftover(int(gl_SubgroupID), TEAMS), row = quotient(int(gl_SubgroupID), TEAMS) * DOWN * M;
  int own = first_key(group_index()), start = max(own, window_start(tile.y));
  if (hides_keys() && gl_LocalInvocationID.x == 0) spoiled = false;
  find_positions();
  fetch_round(tile, start);
  EACH_CHUNK(QUERIES, KEY_CHUNKS, staged[y * KEY_STRIDE + x] = load_query(tile.x, tile.y + y, 8 * x))
  barrier();
  // A finite start makes a row whose keys are all hidden weigh 0, and not NaN.
  EACH(i, DOWN) {
    EACH(d, DEPTH / N)
      coopMatLoad(queries[i][d], staged, (row + i * M) * KEY_STRIDE + d * (N / 8), KEY_STRIDE, BY_ROWS);
    top[i] = Sums(LOWEST), totals[i] = Sums(0);
    EACH(w, WIDTH / N) sums[i][w] = Sums(0);
  }

  [[dont_unroll]] for (int first = start; first < tile.w; first += SPAN) {
    int next = first + SPAN < tile.w ? first + SPAN : -SPAN;
    barrier();
    stage_round();
    barrier();
    // Mesa's subgroup barriers wait for the whole workgroup, so no subgroup may skip those.
    if (has_row(tile.y + row) || ${str(not ROW_OPS).lower()}) attend(tile, first, row, team * KEYS);
    // Loading any sooner would hold registers, and gains nothing.
    fetch_round(tile, next);
  }

  barrier();
  EACH(i, DOWN) {
    int place = (team * QUERIES + row + i * M) * SUM_STRIDE;
    row_sums(totals[i]);
    EACH_COMPONENT if (c == LEADER(c) && COLUMN(c) == 0)
      staged[place + ROW(c) * SUM_STRIDE + SUM_CHUNKS].xy = floatBitsToInt(vec2(top[i][c] * late_scale(), totals[i][c]));
    EACH(w, WIDTH / N) coopMatStore(sums[i][w], staged, place + w * (N / 4), SUM_STRIDE, BY_ROWS);
  }
  barrier();
  [[branch]] if (hides_keys() && spoiled) {
    [[dont_unroll]] for (int chunk = int(gl_LocalInvocationID.x); chunk < QUERIES * SUM_CHUNKS; chunk += THREADS) {
      int y = quotient(chunk, SUM_CHUNKS), x = leftover(chunk, SUM_CHUNKS);
      finish(tile, own, y, x, spoiled_values(tile, start, tile.y + y, x));
    }
  } else {
    EACH_CHUNK(QUERIES, SUM_CHUNKS, finish(tile, own, y, x, vec4(0)))
  }
}
