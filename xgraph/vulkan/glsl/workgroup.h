// Workgroup-wide matrices. Addresses and strides, which count elements, are multiples of 16 bytes.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_NV_cooperative_matrix2 : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#include "library.h"

layout(buffer_reference, buffer_reference_align = 16) restrict readonly buffer Operand { float16_t values[]; };
layout(buffer_reference, buffer_reference_align = 16) restrict writeonly buffer Result { int words[]; };

#define MATRIX(T, rows, columns, use) coopmat<T, gl_ScopeWorkgroup, rows, columns, gl_MatrixUse##use>

// Masking the stride shows the compiler that rows are aligned.
#define SLICE(height, width, stride, top, rows, left, columns)                                    \
  sliceTensorLayoutNV(                                                                            \
      setTensorLayoutStrideNV(                                                                    \
          setTensorLayoutDimensionNV(createTensorLayoutNV(2, EDGES), uint(height), uint(width)),  \
          uint(stride) & ~7u, 1u),                                                                \
      top, rows, left, columns)

#define LOAD(matrix, address, slice) coopMatLoadTensorNV(matrix, Operand(uint64_t(address)).values, 0, slice)

#define STORE(sums, rows, columns, address, slice)                                                \
  if (HALF_OUTPUT)                                                                                \
    coopMatStoreTensorNV(MATRIX(float16_t, rows, columns, Accumulator)(sums),                     \
                         Result(uint64_t(address)).words, 0, slice);                              \
  else                                                                                            \
    coopMatStoreTensorNV(sums, Result(uint64_t(address)).words, 0, slice)
