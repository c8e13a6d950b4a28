// Attention for a block of float16 queries, by workgroup-wide matrices.
#version 450
#include "workgroup.h"

layout(constant_id = 0) const int THREADS = 128;
layout(constant_id = 1) const int QUERIES = 32;
layout(constant_id = 2) const int KEYS = 32;
// The channels of a key and of a value, rounded up.
layout(constant_id = 3) const int DEPTH = 32;
layout(constant_id = 4) const int WIDTH = 32;
layout(constant_id = 5) const bool HALF_OUTPUT = false;
layout(local_size_x_id = 0) in;

// Hooks, as in attention.glsl. `sizes` counts queries, keys and the two kinds of channel.
// Strides and addresses are those of queries, keys, values and results.
int group_count() { return 0; }
ivec4 locate(Int group) { return ivec4(0); }
ivec4 sizes() { return ivec4(0); }
ivec4 strides() { return ivec4(0); }
i64vec4 addresses(Int head) { return i64vec4(0); }
float score(Int head, Int row, Int key, Float product) { return product; }

#define EDGES gl_CooperativeMatrixClampMode${EDGES}NV
#define Scores MATRIX(float, QUERIES, KEYS, Accumulator)
#define Results MATRIX(float, QUERIES, WIDTH, Accumulator)

float scored(const uint y, const uint x, Float product, const ivec4 tile, Int first) {
  return score(tile.x, tile.y + int(y), first + int(x), product);
}
float greater(Float a, Float b) { return max(a, b); }
float raised(const uint y, const uint x, Float a, Float b) { return max(a, b); }
float weight(const uint y, const uint x, Float a, Float top) { return exp(a - (top == -INFINITY ? 0 : top)); }
float averaged(const uint y, const uint x, Float sum, Float total) { return sum / (total == 0 ? 1 : total); }

void main() {
  if (group_index() >= group_count()) return;
  ivec4 tile = locate(group_index()), size = sizes(), stride = strides();
  i64vec4 address = addresses(tile.x);
  MATRIX(float16_t, QUERIES, DEPTH, A) queries;
  LOAD(queries, address.x, SLICE(size.x, size.z, stride.x, tile.y, QUERIES, 0, DEPTH));

  // Each row of `top` and of `totals` holds one number, repeated.
  Scores top = Scores(-INFINITY);
  Results sums = Results(0), totals = Results(0);
  [[dont_unroll]] for (int first = 0; first < tile.w; first += KEYS) {
    MATRIX(float16_t, DEPTH, KEYS, B) keys;
    MATRIX(float16_t, KEYS, WIDTH, B) values;
    coopMatLoadTensorNV(keys, Operand(uint64_t(address.y)).values, 0,
                        SLICE(size.y, size.z, stride.y, first, KEYS, 0, DEPTH), createTensorViewNV(2, false, 1, 0));
    LOAD(values, address.z, SLICE(size.y, size.w, stride.z, first, KEYS, 0, WIDTH));
    Scores scores = coopMatMulAdd(queries, keys, Scores(0)), before = top;
    coopMatPerElementNV(scores, scores, scored, tile, first);
    coopMatReduceNV(top, scores, gl_CooperativeMatrixReduceRowNV, greater);
    coopMatPerElementNV(top, top, raised, before);
    coopMatPerElementNV(scores, scores, weight, top);
    coopMatPerElementNV(before, before, weight, top);
    Results decay;
    coopMatReduceNV(decay, before, gl_CooperativeMatrixReduceRowNV, greater);
    MATRIX(float16_t, QUERIES, KEYS, A) weights = MATRIX(float16_t, QUERIES, KEYS, A)(scores);
    sums = coopMatMulAdd(weights, values, sums * decay);
    totals = coopMatMulAdd(weights, MATRIX(float16_t, KEYS, WIDTH, B)(1), totals * decay);
  }
  coopMatPerElementNV(sums, sums, averaged, totals);
  STORE(sums, QUERIES, WIDTH, address.w, SLICE(size.x, size.w, stride.w, tile.y, QUERIES, 0, WIDTH));
}
