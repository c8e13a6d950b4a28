// Rounds each block of a tensor to 255 evenly spaced levels. SHARERS threads share a block.
#version 450
#extension GL_KHR_memory_scope_semantics : require
#include "library.h"

layout(constant_id = 0) const int THREADS = 1;
layout(constant_id = 1) const int SHARERS = 1;
layout(local_size_x_id = 0) in;

// Hooks. `load` gives zeros out of range.
int block_length() { return 0; }
vec4 load(Int block, Int column) { return vec4(0); }
void store(Int block, Int column, const vec4 values) {}

// As bits, so that an atomic can find it and NaN wins.
shared int largest[THREADS / SHARERS];

#define EACH_CHUNK for (int column = 4 * leftover(thread, SHARERS); column < block_length(); column += 4 * SHARERS)

void main() {
  int thread = int(gl_LocalInvocationID.x), slot = quotient(thread, SHARERS);
  int block = group_index() * (THREADS / SHARERS) + slot;
  ivec4 sizes = ivec4(0);
  if (leftover(thread, SHARERS) == 0) largest[slot] = 0;
  EACH_CHUNK sizes = max(sizes, floatBitsToInt(load(block, column)) & ~(1 << 31));
  barrier();
  atomicMax(largest[slot], max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)), gl_ScopeWorkgroup,
            gl_StorageSemanticsNone, gl_SemanticsRelaxed);
  barrier();
  float scale = divide_float(intBitsToFloat(largest[slot]), 127);
  if (scale < 1.17549435e-38) scale = 1;
  EACH_CHUNK {
    vec4 x = load(block, column);
    EACH(i, 4) x[i] = multiply_float(roundEven(divide_float(x[i], scale)), scale);
    store(block, column, x);
  }
}
