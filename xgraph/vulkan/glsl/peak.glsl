// Nothing but independent multiply-adds, to measure a device's peak rate.
#version 450
$if "matrix" in KIND:
  #extension GL_KHR_cooperative_matrix : require
  #extension GL_KHR_memory_scope_semantics : require
$if KIND == "int8_matrix":
  #extension GL_EXT_shader_explicit_arithmetic_types_int8 : require
$if KIND == "int8":
  #extension GL_EXT_integer_dot_product : require
#include "library.h"

layout(constant_id = 0) const int THREADS = 1;
layout(constant_id = 1) const int ROUNDS = 1;
layout(constant_id = 2) const int CHAINS = 1;
layout(constant_id = 3) const int M = 16;
layout(constant_id = 4) const int N = 16;
layout(constant_id = 5) const int K = 16;
layout(local_size_x_id = 0) in;

// Hooks, which keep the compiler from knowing the operands or dropping the result.
int seed(Int thread) { return 0; }
void keep(Int thread, Float result) {}

void main() {
  int thread = int(gl_LocalInvocationID.x), x = seed(thread);
  $if "matrix" in KIND:
    #define MATRIX(T, rows, columns, use) coopmat<T, gl_ScopeSubgroup, rows, columns, gl_MatrixUse##use>
    #define Term ${"int8_t" if "int8" in KIND else "float16_t"}
    #define Sum MATRIX(${"int" if "int8" in KIND else "float"}, M, N, Accumulator)
    MATRIX(Term, M, K, A) a = MATRIX(Term, M, K, A)(Term(x));
    MATRIX(Term, K, N, B) b = MATRIX(Term, K, N, B)(Term(x + 1));
    #define STEP(sum) coopMatMulAdd(a, b, sum)
    #define SCALAR(sum) float(sum[0] + sum[sum.length() - 1])
  $elif KIND == "int8":
    #define Sum int
    #define STEP(sum) sum + dotPacked4x8EXT(sum, x)
    #define SCALAR(sum) float(sum)
  $else:
    #define Sum float
    #define STEP(sum) fma(sum, intBitsToFloat(x), 1.0)
    #define SCALAR(sum) sum
  Sum sums[CHAINS];
  [[unroll]] for (int i = 0; i < CHAINS; i++) sums[i] = Sum(x + i);
  [[dont_unroll]] for (int round = 0; round < ROUNDS; round += 8)
    [[unroll]] for (int i = 0; i < 8 * CHAINS; i++) sums[i % CHAINS] = STEP(sums[i % CHAINS]);
  float result = 0;
  [[unroll]] for (int i = 0; i < CHAINS; i++) result += SCALAR(sums[i]);
  keep(thread, result);
}
