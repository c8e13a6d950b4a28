// Elementwise ops on integers, and those that read the same for floats. A name is OP_TYPE.

#define UNARY(name, T, value) T name(const T x) { return value; }
#define BINARY(name, T, value) T name(const T x, const T y) { return value; }
#define TEST(name, T, value) int name(const T x, const T y) { return int(value); }

#define NUMBER_OPS(type, T)                                                  \
  T select_##type(Bool first, const T x, const T y) { return first ? x : y; } \
  UNARY(abs_##type, T, abs(x))                                               \
  UNARY(negative_##type, T, -x)                                              \
  UNARY(sign_##type, T, x > 0 ? T(1) : x < 0 ? T(-1) : x == 0 ? T(0) : x)    \
  bool matches_##type(const T x, const T y) { return x == y; }               \
  TEST(equal_##type, T, x == y)                                              \
  TEST(not_equal_##type, T, !(x == y))                                       \
  TEST(less_##type, T, x < y)                                                \
  TEST(less_equal_##type, T, x <= y)                                         \
  TEST(greater_##type, T, x > y)                                             \
  TEST(greater_equal_##type, T, x >= y)

NUMBER_OPS(int, int)
NUMBER_OPS(long, int64_t)
NUMBER_OPS(float, float)

// SPIR-V leaves division by zero, remainders of negative numbers and long shifts undefined.
#define INTEGER_OPS(type, T, U, bits)                                                      \
  BINARY(add_##type, T, x + y)                                                             \
  BINARY(subtract_##type, T, x - y)                                                        \
  BINARY(multiply_##type, T, x * y)                                                        \
  BINARY(maximum_##type, T, max(x, y))                                                     \
  BINARY(minimum_##type, T, min(x, y))                                                     \
  BINARY(bitwise_and_##type, T, x & y)                                                     \
  BINARY(bitwise_or_##type, T, x | y)                                                      \
  BINARY(bitwise_xor_##type, T, x ^ y)                                                     \
  BINARY(left_shift_##type, T, U(y) < bits ? x << y : T(0))                                \
  BINARY(right_shift_##type, T, x >> min(U(y), U(bits - 1)))                               \
  BINARY(shift_right_logical_##type, T, U(y) < bits ? T(U(x) >> y) : T(0))                 \
  T multiply_add_##type(const T x, const T y, const T z) { return x * y + z; }             \
  T truncated_##type(const T x, const T y) {                                               \
    T size = T(U(x < 0 ? -x : x) / max(U(y < 0 ? -y : y), U(1)));                          \
    return (x ^ y) < 0 ? -size : size;                                                     \
  }                                                                                        \
  BINARY(fmod_##type, T, y == 0 ? T(0) : x - truncated_##type(x, y) * y)                   \
  bool rounds_up_##type(const T x, const T y) { return fmod_##type(x, y) != 0 && (x ^ y) < 0; } \
  BINARY(remainder_##type, T, fmod_##type(x, y) + (rounds_up_##type(x, y) ? y : T(0)))     \
  BINARY(floor_divide_##type, T, y == 0 ? T(0) : truncated_##type(x, y) - T(rounds_up_##type(x, y))) \
  T power_##type(const T x, const T y) {                                                   \
    T result = T(y >= 0 || x == 1 || x == -1), square = x;                                 \
    for (T rest = y < 0 ? y & T(1) : y; rest != 0; rest >>= 1, square *= square)           \
      if ((rest & T(1)) != 0) result *= square;                                            \
    return result;                                                                         \
  }                                                                                        \
  float cast_##type##_float(const T x) { return float(x); }                                \
  T cast_float_##type(Float x) {                                                           \
    const T lowest = T(1) << bits - 1;                                                     \
    return isnan(x) ? T(0) : x >= -float(lowest) ? ~lowest : x <= float(lowest) ? lowest : T(x); \
  }

INTEGER_OPS(int, int, uint, 32)
INTEGER_OPS(long, int64_t, uint64_t, 64)

// Mesa 22 gets `2 < int64_t(x)` wrong, so the halves are joined by hand.
int64_t cast_int_long(Int x) { return int64_t(x >> 31) << 32 | int64_t(uint(x)); }
float exact_sum(Int x, Int y) { return float(int64_t(x) + y); }
int cast_long_int(Long x) { return int(x); }

UNARY(popcount_int, int, bitCount(x))
UNARY(popcount_long, int64_t, bitCount(int(x)) + bitCount(int(x >> 32)))
UNARY(count_leading_zeros_int, int, 31 - findMSB(uint(x)))
UNARY(count_leading_zeros_long, int64_t,
      x >> 32 == 0 ? 32 + count_leading_zeros_int(int(x)) : count_leading_zeros_int(int(x >> 32)))

// An index that may count from the end, or -1 if int cannot hold it.
int wrapped_int(Int index, Int size) { return index < 0 ? index + size : index; }
int wrapped_long(Long index, Int size) { return index == int(index) ? wrapped_int(int(index), size) : -1; }

// Keys whose maximum names the first greatest value, or with a `sign` of -1 the first least. NaN wins.
int64_t ranked_int(Int x, Int sign, Int position) { return join_words(~position, sign < 0 ? ~x : x); }
int64_t ranked_float(Float x, Int sign, Int position) {
  int bits = floatBitsToInt(x), size = bits & ~(1 << 31);
  return join_words(~position, isnan(x) ? ~(1 << 31) : (bits ^ sign) < 0 ? -size : size);
}
int64_t ranked_position(Long key) { return int64_t(~int(key)); }
