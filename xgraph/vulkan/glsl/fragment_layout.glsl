// Tells which element of a cooperative matrix each component of each lane is.
#version 450
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
$if KIND == "int8":
  #extension GL_EXT_shader_explicit_arithmetic_types_int8 : require
#include "library.h"

layout(constant_id = 0) const int THREADS = 1;
layout(constant_id = 1) const int SIDE = 16;
layout(constant_id = 2) const int DEPTH = 16;
layout(local_size_x_id = 0) in;

// A hook. `matrix` is 0 for the left operand, 1 for the right one and 2 for the sums.
void report(Int matrix, Int axis, Int lane, Int component, Int index) {}

#define Term ${"int8_t" if KIND == "int8" else "float16_t"}
#define Sum ${"int" if KIND == "int8" else "float"}
shared Term terms[SIDE * DEPTH];
shared Sum sums[SIDE * SIDE];

// Loads a matrix whose elements are their own indices along the axis.
#define PROBE(matrix, Use, Type, elements, rows, columns)                                   \
  {                                                                                         \
    for (int i = lane; i < rows * columns; i += THREADS)                                    \
      elements[i] = Type(axis == 0 ? i / columns : i % columns);                            \
    barrier();                                                                              \
    coopmat<Type, gl_ScopeSubgroup, rows, columns, gl_MatrixUse##Use> loaded;               \
    coopMatLoad(loaded, elements, 0, columns, gl_CooperativeMatrixLayoutRowMajor);          \
    EACH(i, loaded.length()) report(matrix, axis, lane, i, int(loaded[i]));                 \
    barrier();                                                                              \
  }

void main() {
  int lane = int(gl_SubgroupInvocationID), axis = group_index();
  PROBE(0, A, Term, terms, SIDE, DEPTH)
  PROBE(1, B, Term, terms, DEPTH, SIDE)
  PROBE(2, Accumulator, Sum, sums, SIDE, SIDE)
}
