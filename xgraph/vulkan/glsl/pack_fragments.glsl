// Stores B fragments as their components lie in the lanes of a subgroup, one chunk to a lane.
// Loading a fragment of positions tells which element each component is.
#version 450
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#include "library.h"

layout(constant_id = 0) const int THREADS = 1;
layout(constant_id = 1) const int FRAGMENT_N = 16;
layout(constant_id = 2) const int FRAGMENT_K = 16;
// The fragments that each subgroup stores.
layout(constant_id = 3) const int REPEATS = 1;
layout(local_size_x_id = 0) in;

// Hooks. `load` gives the bits of a float16, and 0 out of range.
int load(Int fragment, Int k, Int column) { return 0; }
void store(Int fragment, Int lane, const ivec4 chunk) {}

shared float16_t counting[FRAGMENT_K * FRAGMENT_N];

void main() {
  for (int i = int(gl_LocalInvocationID.x); i < FRAGMENT_K * FRAGMENT_N; i += THREADS)
    counting[i] = float16_t(i);
  barrier();
  coopmat<float16_t, gl_ScopeSubgroup, FRAGMENT_K, FRAGMENT_N, gl_MatrixUseB> positions;
  coopMatLoad(positions, counting, 0, FRAGMENT_N, gl_CooperativeMatrixLayoutRowMajor);

  int first = (group_index() * int(gl_NumSubgroups) + int(gl_SubgroupID)) * REPEATS;
  ivec4 chunks[REPEATS];
  [[unroll]] for (int r = 0; r < REPEATS; r++) {
    chunks[r] = ivec4(0);
    [[unroll]] for (int i = 0; i < 8; i++) {
      int position = int(positions[i]);
      int bits = load(first + r, quotient(position, FRAGMENT_N), leftover(position, FRAGMENT_N));
      chunks[r][i / 2] = with_field(chunks[r][i / 2], bits, i % 2 * 16, 16);
    }
  }
  [[unroll]] for (int r = 0; r < REPEATS; r++) store(first + r, int(gl_SubgroupInvocationID), chunks[r]);
}
