// The ops of elementwise formulas. Each maps blocks `a` to `d` to a block.
// `whole`, `x`, `y` and `z` are the instruction's numbers, which xgraph/cpu/kernels/elementwise.py
// writes.
#pragma once

#include "functions.h"

// Whole vectors of float32.
#define VECTOR_OPS(X)                                                                              \
  X(abs, absolute(a))                                                                              \
  X(negative, -a)                                                                                  \
  X(sign, choose(absolute(a) > 0, with_sign(splat(1), a), absolute(a)))                            \
  X(square, a *a)                                                                                  \
  X(sqrt, square_root(a))                                                                          \
  X(rsqrt, reciprocal_root(a))                                                                     \
  X(cbrt, cube_root(a))                                                                            \
  X(exp, exponential(a))                                                                           \
  X(log, logarithm(a))                                                                             \
  X(sin, shifted_sine(a, 0))                                                                       \
  X(cos, shifted_sine(a, 0.5f))                                                                    \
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
  X(multiply, a *b)                                                                                \
  X(divide, a / b)                                                                                 \
  X(power, power(a, b))                                                                            \
  X(maximum, maximum(a, b))                                                                        \
  X(minimum, minimum(a, b))                                                                        \
  X(copysign, with_sign(a, b))                                                                     \
  X(prelu, choose(a < 0, a * b, a))                                                                \
  X(scaled_elu, choose(a < 0, exp_minus_one(a) * b, a))                                            \
  X(floor_divide, floor_quotient(a, b))                                                            \
  X(remainder, floor_remainder(a, b))                                                              \
  X(fmod, with_sign(size_remainder(absolute(a), absolute(b)), a))                                 \
  X(arctan2, angle(a, b))                                                                          \
  X(clamp, clamp(a, x, y))                                                                         \
  X(dequantize, DEQUANTIZED(a))                                                                    \
  X(quantize, QUANTIZED(a))                                                                        \
  X(from_int32, to_floats((Ints)a))                                                                \
  X(to_int32, saturated_ints(a))                                                                   \
  /* Common pairs, in one pass. They round as the two ops would. */                                \
  X(multiply_add, a *b + c)                                                                        \
  X(multiply_subtract, a *b - c)                                                                   \
  X(subtract_product, c - a * b)                                                                   \
  X(add_products, a *b + c * d)                                                                    \
  X(subtract_products, c *d - a * b)                                                               \
  X(subtract_multiply, (a - b) * c)                                                                \
  X(subtract_square, (a - b) * (a - b))                                                            \
  X(add_clamp, clamp(a + b, x, y))

// The same, with the forms in which `a` and the result are stored. A bool is a byte.
#define STORED_OPS(X)                                                                              \
  X(equal, word, byte, -(a == b))                                                                  \
  X(not_equal, word, byte, -(a != b))                                                              \
  X(less, word, byte, -(a < b))                                                                    \
  X(less_equal, word, byte, -(a <= b))                                                             \
  X(greater, word, byte, -(a > b))                                                                 \
  X(greater_equal, word, byte, -(a >= b))                                                          \
  X(nonzero, word, byte, -((Ints)a != 0))                                                          \
  X(where, byte, word, choose((Ints)a != 0, b, c))                                                 \
  X(widen_bool, byte, word, -((Ints)a != 0))                                                       \
  X(widen_uint8, byte, word, a)                                                                    \
  X(widen_int8, byte, word, sign_extended(a, 8))                                                   \
  X(widen_int4, byte, word, sign_extended(a, 4))                                                   \
  X(narrow_byte, word, byte, a)                                                                    \
  X(widen_bfloat16, half, word, (Words)a << 16)                                                    \
  X(narrow_bfloat16, word, half, bfloat16_bits(a))                                                 \
  X(widen_float16, float16, word, a)                                                               \
  X(narrow_float16, word, float16, a)                                                              \
  X(dequantize_uint8, byte, word, DEQUANTIZED(a))                                                  \
  X(dequantize_int8, byte, word, DEQUANTIZED(sign_extended(a, 8)))                                 \
  X(quantize_byte, word, byte, QUANTIZED(a))

#define DEQUANTIZED(stored) to_floats((Ints)((Words)stored - (Words)whole)) * x
#define QUANTIZED(real) round_to_ints(clamp(choose(real == real, real / x, splat(0)), y, z)) + whole

// T is int32_t or int64_t, and U its unsigned form, in which arithmetic wraps.
#define INTEGER_OPS(X, name, T, U)                                                                 \
  X(abs_##name, T, T, a < 0 ? -(U)a : (U)a)                                                        \
  X(negative_##name, T, T, -(U)a)                                                                  \
  X(sign_##name, T, T, (a > 0) - (a < 0))                                                          \
  X(count_leading_zeros_##name, T, T, a ? __builtin_clzll((U)a) - (64 - BITS(T)) : BITS(T))        \
  X(popcount_##name, T, T, __builtin_popcountll((U)a))                                             \
  X(add_##name, T, T, (U)a + (U)b)                                                                 \
  X(subtract_##name, T, T, (U)a - (U)b)                                                            \
  X(multiply_##name, T, T, (U)a *(U)b)                                                             \
  X(floor_divide_##name, T, T, b == 0 ? 0 : b == -1 ? -(U)a : (U)(a / b - (a % b && (a ^ b) < 0))) \
  X(remainder_##name, T, T, b == 0 || b == -1 ? 0 : a % b + (a % b && (a ^ b) < 0 ? b : 0))        \
  X(fmod_##name, T, T, b == 0 || b == -1 ? 0 : a % b)                                              \
  X(power_##name, T, T, integer_power(a, b))                                                       \
  X(maximum_##name, T, T, a > b ? a : b)                                                           \
  X(minimum_##name, T, T, a < b ? a : b)                                                           \
  X(bitwise_and_##name, T, T, a &b)                                                                \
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
  X(where_int64, int64_t, int64_t, first.data[start + (int64_t)i] ? b : c)                         \
  X(from_int64, int64_t, float, a)                                                                 \
  X(to_int64, float, int64_t,                                                                      \
    a >= 0x1p63f    ? INT64_MAX                                                                    \
    : a >= -0x1p63f ? (int64_t)a                                                                   \
    : a < 0         ? INT64_MIN                                                                    \
                    : 0)                                                                           \
  X(int32_to_int64, int32_t, int64_t, a)                                                           \
  X(int64_to_int32, int64_t, int32_t, a)                                                           \
  X(bitwise_and_bool, uint8_t, uint8_t, (a != 0) & (b != 0))                                       \
  X(bitwise_or_bool, uint8_t, uint8_t, (a | b) != 0)                                               \
  X(bitwise_xor_bool, uint8_t, uint8_t, (a != 0) ^ (b != 0))                                       \
  X(not_bool, uint8_t, uint8_t, a == 0)

#define BITS(T) (8 * (int)sizeof(T))

// The remainder of two numbers without signs.
INLINE Floats size_remainder(Floats a, Floats b) {
  Floats whole = round_down(a / b), rest = multiply_add(-whole, b, a);
  // The product with 0 is NaN if an operand is not finite.
  Ints rare = FUSES ? ~(multiply_add(rest, splat(0), whole) < 0x1p23f) : splat_int(-1);
  // The quotient may have been rounded up to a whole number.
  return patch(choose(rest < 0, rest + b, rest), rare, fmodf, a, b);
}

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

INLINE Ints sign_extended(Floats x, int bits) {
  return (Ints)((Words)x << (32 - bits)) >> (32 - bits);
}

// A vector from element i on, in each stored form.
INLINE Floats read_word(const char *row, int64_t i) { return load(row + 4 * i); }
INLINE Floats read_half(const char *row, int64_t i) { return (Floats)load_halves(row + 2 * i); }
INLINE Floats read_float16(const char *row, int64_t i) { return load_float16(row + 2 * i); }
INLINE Floats read_byte(const char *row, int64_t i) { return (Floats)load_bytes(row + i, LANES); }
INLINE void write_word(char *row, int64_t i, Floats x) { store(row + 4 * i, x); }
INLINE void write_half(char *row, int64_t i, Floats x) { store_halves(row + 2 * i, (Ints)x); }
INLINE void write_float16(char *row, int64_t i, Floats x) { store_float16(row + 2 * i, x); }
INLINE void write_byte(char *row, int64_t i, Floats x) { store_bytes(row + i, (Ints)x, LANES); }
