// The ops of elementwise programs. Each maps blocks `a`, `b` and `c` to a block.
// `in` is the instruction; see `Instruction` in xgraph/lower/program.py for the meanings.
#pragma once

#include "functions.h"

// Whole vectors of float32.
#define VECTOR_OPS(X)                                                                              \
  X(abs, absolute(a))                                                                              \
  X(negative, -a)                                                                                  \
  X(sign, choose(absolute(a) > 0, with_sign(splat(1), a), absolute(a)))                            \
  X(sqrt, square_root(a))                                                                          \
  X(rsqrt, 1 / square_root(a))                                                                     \
  X(cbrt, each_lane(cbrtf, a))                                                                     \
  X(exp, exponential(a))                                                                           \
  X(log, logarithm(a))                                                                             \
  X(sin, shifted_sine(a, 0, sinf))                                                                 \
  X(cos, shifted_sine(a, 0.5f, cosf))                                                              \
  X(tanh, hyperbolic_tangent(a))                                                                   \
  X(erf, error_function(a))                                                                        \
  X(floor, round_down(a))                                                                          \
  X(ceil, -round_down(-a))                                                                         \
  X(rint, round_even(a))                                                                           \
  X(sigmoid, sigmoid(a))                                                                           \
  X(silu, silu(a))                                                                                 \
  X(softplus, softplus(a))                                                                         \
  X(gelu, gelu(a))                                                                                 \
  X(approx_gelu, approx_gelu(a))                                                                   \
  X(hardsigmoid, hardsigmoid(a))                                                                   \
  X(hardswish, hardswish(a))                                                                       \
  X(add, a + b)                                                                                    \
  X(subtract, a - b)                                                                               \
  X(multiply, a * b)                                                                               \
  X(divide, a / b)                                                                                 \
  X(power, power(a, b))                                                                            \
  X(maximum, maximum(a, b))                                                                        \
  X(minimum, minimum(a, b))                                                                        \
  X(copysign, with_sign(a, b))                                                                     \
  X(prelu, choose(a < 0, a * b, a))                                                                \
  X(scaled_elu, choose(a < 0, exp_minus_one(a) * b, a))                                            \
  X(equal, -(a == b))                                                                              \
  X(not_equal, -(a != b))                                                                          \
  X(less, -(a < b))                                                                                \
  X(less_equal, -(a <= b))                                                                         \
  X(greater, -(a > b))                                                                             \
  X(greater_equal, -(a >= b))                                                                      \
  X(where, choose((Ints)a != 0, b, c))                                                             \
  X(clamp, clamp(a, x, y))                                                                         \
  X(dequantize, to_floats((Ints)((Words)a - (Words)whole)) * x)                                    \
  X(quantize, round_to_ints(clamp(choose(a == a, a / x, splat(0)), y, z)) + whole)                 \
  X(from_int32, to_floats((Ints)a))                                                                \
  X(to_int32, saturated_ints(a))

// T is int32_t or int64_t, and U its unsigned form, in which arithmetic wraps.
#define INTEGER_OPS(X, name, T, U)                                                                 \
  X(abs_##name, T, T, a < 0 ? -(U)a : (U)a)                                                        \
  X(negative_##name, T, T, -(U)a)                                                                  \
  X(sign_##name, T, T, (a > 0) - (a < 0))                                                          \
  X(count_leading_zeros_##name, T, T, a ? __builtin_clzll((U)a) - (64 - BITS(T)) : BITS(T))        \
  X(popcount_##name, T, T, __builtin_popcountll((U)a))                                             \
  X(add_##name, T, T, (U)a + (U)b)                                                                 \
  X(subtract_##name, T, T, (U)a - (U)b)                                                            \
  X(multiply_##name, T, T, (U)a * (U)b)                                                            \
  X(floor_divide_##name, T, T, b == 0 ? 0 : b == -1 ? -(U)a : (U)(a / b - (a % b && (a ^ b) < 0))) \
  X(remainder_##name, T, T, b == 0 || b == -1 ? 0 : a % b + (a % b && (a ^ b) < 0 ? b : 0))        \
  X(fmod_##name, T, T, b == 0 || b == -1 ? 0 : a % b)                                              \
  X(power_##name, T, T, integer_power(a, b))                                                       \
  X(maximum_##name, T, T, a > b ? a : b)                                                           \
  X(minimum_##name, T, T, a < b ? a : b)                                                           \
  X(bitwise_and_##name, T, T, a & b)                                                               \
  X(bitwise_or_##name, T, T, a | b)                                                                \
  X(bitwise_xor_##name, T, T, a ^ b)                                                               \
  X(left_shift_##name, T, T, (U)b < BITS(T) ? (U)a << b : 0)                                       \
  X(right_shift_##name, T, T, a >> ((U)b < BITS(T) ? b : BITS(T) - 1))                             \
  X(shift_right_logical_##name, T, T, (U)b < BITS(T) ? (U)a >> b : 0)                              \
  X(equal_##name, T, int32_t, a == b)                                                              \
  X(not_equal_##name, T, int32_t, a != b)                                                          \
  X(less_##name, T, int32_t, a < b)                                                                \
  X(less_equal_##name, T, int32_t, a <= b)                                                         \
  X(greater_##name, T, int32_t, a > b)                                                             \
  X(greater_equal_##name, T, int32_t, a >= b)

// One element at a time, from one C type to another. The compiler vectorizes what it can.
#define SCALAR_OPS(X)                                                                              \
  INTEGER_OPS(X, int32, int32_t, uint32_t)                                                         \
  INTEGER_OPS(X, int64, int64_t, uint64_t)                                                         \
  X(where_int64, int64_t, int64_t, load_int(blocks[0] + 4 * i) ? b : c)                            \
  X(floor_divide, float, float, floor_quotient(a, b))                                              \
  X(remainder, float, float, floor_remainder(a, b))                                                \
  X(fmod, float, float, fmodf(a, b))                                                               \
  X(arctan2, float, float, atan2f(a, b))                                                           \
  X(from_int64, int64_t, float, a)                                                                 \
  X(to_int64, float, int64_t, a >= 0x1p63f ? INT64_MAX : a >= -0x1p63f ? (int64_t)a : a < 0 ? INT64_MIN : 0) \
  X(int32_to_int64, int32_t, int64_t, a)                                                           \
  X(int64_to_int32, int64_t, int32_t, a)                                                           \
  X(widen_bool, uint8_t, int32_t, a != 0)                                                          \
  X(widen_uint8, uint8_t, int32_t, a)                                                              \
  X(widen_int8, int8_t, int32_t, a)                                                                \
  X(widen_int4, uint8_t, int32_t, ((a & 15) ^ 8) - 8)                                              \
  X(narrow_byte, int32_t, uint8_t, a)                                                              \
  X(widen_bfloat16, uint16_t, uint32_t, (uint32_t)a << 16)                                         \
  X(narrow_bfloat16, uint32_t, uint16_t, bfloat16_bits(a))                                         \
  X(widen_float16, uint16_t, uint32_t, from_float16_bits(a))                                       \
  X(narrow_float16, uint32_t, uint16_t, float16_bits(a))

#define BITS(T) (8 * (int)sizeof(T))

INLINE Ints saturated_ints(Floats x) {
  Floats inside = clamp(choose(x == x, x, splat(0)), splat(-0x1p31f), splat(0x1.fffffep30f));
  return truncate_to_ints(inside) | ((x >= 0x1p31f) & INT32_MAX);
}

INLINE uint64_t integer_power(int64_t base, int64_t exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  uint64_t result = 1, square = (uint64_t)base;
  for (uint64_t bits = (uint64_t)exponent; bits; bits >>= 1, square *= square)
    if (bits & 1) result *= square;
  return result;
}

INLINE float floor_remainder(float a, float b) {
  float rest = fmodf(a, b);
  return rest == 0 ? copysignf(0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}

// Agrees with the remainder, which the floor of a rounded quotient may not.
INLINE float floor_quotient(float a, float b) {
  if (b == 0) return a / b;
  double rest = fmodf(a, b), whole = rint(((double)a - rest) / b) - (rest && (rest < 0) != (b < 0));
  return whole == 0 ? copysignf(0, a / b) : (float)whole;
}

INLINE uint32_t bfloat16_bits(uint32_t x) {
  return (x & INT32_MAX) > 0x7F800000 ? x >> 16 | 0x40 : (x + 0x7FFF + (x >> 16 & 1)) >> 16;
}

INLINE uint32_t bits_of(float x) { return (uint32_t)load_int(&x); }

INLINE uint32_t from_float16_bits(uint32_t half) {
  uint32_t size = half & 0x7FFF, subnormal = bits_of((float)(int32_t)size * 0x1p-24f);
  uint32_t normal = (size << 13) + (size < 0x7C00 ? 112u << 23 : 224u << 23);
  return (half & 0x8000) << 16 | (size < 0x400 ? subnormal : normal);
}

INLINE uint32_t float16_bits(uint32_t x) {
  uint32_t size = x & INT32_MAX;
  // Adding 1/2 leaves a float whose last place is float16's smallest number.
  uint32_t subnormal = bits_of(load_float(&size) + 0.5f) - bits_of(0.5f);
  uint32_t normal = (size - (112u << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
  uint32_t finite = size < 113u << 23 ? subnormal : normal < 0x7C00 ? normal : 0x7C00;
  return (x >> 16 & 0x8000) | (size > 0x7F800000 ? 0x7E00 : finite);
}
