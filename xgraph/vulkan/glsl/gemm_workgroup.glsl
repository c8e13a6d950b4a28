// A tile of A x B in float16, by workgroup-wide matrices whose staging the driver pipelines.
#version 450
#include "workgroup.h"

layout(constant_id = 0) const int THREADS = 128;
layout(constant_id = 1) const int TILE_M = 32;
layout(constant_id = 2) const int TILE_N = 32;
layout(constant_id = 3) const int TILE_K = 32;
layout(constant_id = 4) const int UNROLL = 1;
layout(constant_id = 5) const bool HALF_OUTPUT = false;
layout(local_size_x_id = 0) in;

// Hooks. `sizes` counts rows, columns and terms. Strides and addresses are of A, B and the result.
int group_count() { return 0; }
ivec4 locate(Int group) { return ivec4(0); }
ivec3 sizes() { return ivec3(0); }
ivec3 strides() { return ivec3(0); }
i64vec3 addresses(Int batch) { return i64vec3(0); }
float finish(Int batch, Int row, Int column, Float sum) { return sum; }

#define EDGES gl_CooperativeMatrixClampMode${EDGES}NV
#define Sums MATRIX(float, TILE_M, TILE_N, Accumulator)

float finish_element(const uint y, const uint x, Float sum, const ivec4 tile) {
  return finish(tile.x, tile.y + int(y), tile.z + int(x), sum);
}

void main() {
  if (group_index() >= group_count()) return;
  ivec4 tile = locate(group_index());
  ivec3 size = sizes(), stride = strides();
  i64vec3 address = addresses(tile.x);

  Sums sums = Sums(0);
  [[dont_unroll]] for (int first = 0; first < size.z; first += UNROLL * TILE_K) {
    [[unroll]] for (int i = 0; i < UNROLL; i++) {
      int k = first + i * TILE_K;
      MATRIX(float16_t, TILE_M, TILE_K, A) a;
      MATRIX(float16_t, TILE_K, TILE_N, B) b;
      LOAD(a, address.x, SLICE(size.x, size.z, stride.x, tile.y, TILE_M, k, TILE_K));
      LOAD(b, address.y, SLICE(size.z, size.y, stride.y, k, TILE_K, tile.z, TILE_N));
      sums = coopMatMulAdd(a, b, sums);
    }
  }
  coopMatPerElementNV(sums, sums, finish_element, tile);
  STORE(sums, TILE_M, TILE_N, address.z, SLICE(size.x, size.y, stride.z, tile.y, TILE_M, tile.z, TILE_N));
}
