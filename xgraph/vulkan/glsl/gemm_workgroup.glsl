// A tile of A x B in float16, by workgroup-wide matrices whose staging the driver pipelines.
#version 450
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_NV_cooperative_matrix2 : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#include "library.h"

layout(constant_id = 0) const int THREADS = 128;
layout(constant_id = 1) const int TILE_M = 32;
layout(constant_id = 2) const int TILE_N = 32;
layout(constant_id = 3) const int TILE_K = 32;
layout(constant_id = 4) const int UNROLL = 1;
layout(constant_id = 5) const bool HALF_OUTPUT = false;
layout(local_size_x_id = 0) in;

// Hooks. Strides count elements; addresses and strides are multiples of 16 bytes.
int group_count() { return 0; }
ivec4 locate(Int group) { return ivec4(0); }
ivec3 sizes() { return ivec3(0); }
ivec3 strides() { return ivec3(0); }
i64vec3 addresses(Int batch) { return i64vec3(0); }
float finish(Int batch, Int row, Int column, Float sum) { return sum; }

layout(buffer_reference, buffer_reference_align = 16) restrict readonly buffer Operand { float16_t values[]; };
layout(buffer_reference, buffer_reference_align = 16) restrict writeonly buffer Result { int words[]; };

#define EDGES gl_CooperativeMatrixClampMode${EDGES}NV
#define Layout tensorLayoutNV<2, EDGES>
#define LAYOUT(height, width, stride)                                                      \
  setTensorLayoutStrideNV(                                                                 \
      setTensorLayoutDimensionNV(createTensorLayoutNV(2, EDGES), uint(height), uint(width)), \
      uint(stride) & ~7u, 1u)
#define Sums(T) coopmat<T, gl_ScopeWorkgroup, TILE_M, TILE_N, gl_MatrixUseAccumulator>

float finish_element(const in uint y, const in uint x, const in float sum, const in ivec4 tile) {
  return finish(tile.x, tile.y + int(y), tile.z + int(x), sum);
}

void main() {
  if (group_index() >= group_count()) return;
  ivec4 tile = locate(group_index());
  ivec3 size = sizes(), stride = strides();
  i64vec3 address = addresses(tile.x);
  Layout a_layout = LAYOUT(size.x, size.z, stride.x);
  Layout b_layout = LAYOUT(size.z, size.y, stride.y);
  Operand a_source = Operand(uint64_t(address.x)), b_source = Operand(uint64_t(address.y));

  Sums(float) sums = Sums(float)(0);
  [[dont_unroll]] for (int first = 0; first < size.z; first += UNROLL * TILE_K) {
    [[unroll]] for (int i = 0; i < UNROLL; i++) {
      int k = first + i * TILE_K;
      coopmat<float16_t, gl_ScopeWorkgroup, TILE_M, TILE_K, gl_MatrixUseA> a;
      coopmat<float16_t, gl_ScopeWorkgroup, TILE_K, TILE_N, gl_MatrixUseB> b;
      coopMatLoadTensorNV(a, a_source.values, 0, sliceTensorLayoutNV(a_layout, tile.y, TILE_M, k, TILE_K));
      coopMatLoadTensorNV(b, b_source.values, 0, sliceTensorLayoutNV(b_layout, k, TILE_K, tile.z, TILE_N));
      sums = coopMatMulAdd(a, b, sums);
    }
  }

  coopMatPerElementNV(sums, sums, finish_element, tile);
  Layout place = sliceTensorLayoutNV(LAYOUT(size.x, size.y, stride.z), tile.y, TILE_M, tile.z, TILE_N);
  Result result = Result(uint64_t(address.z));
  if (HALF_OUTPUT) coopMatStoreTensorNV(Sums(float16_t)(sums), result.words, 0, place);
  else coopMatStoreTensorNV(sums, result.words, 0, place);
}
