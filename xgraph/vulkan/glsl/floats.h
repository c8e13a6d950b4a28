// Elementwise ops on float32. Vulkan promises little of its own functions, in accuracy and at
// special values, so most are built here. Polynomials are least-squares fits at Chebyshev nodes.

const float PI = 3.14159265358979;

bool finite(Float x) { return abs(x) < INFINITY; }
bool sign_bit(Float x) { return floatBitsToInt(x) < 0; }

// `precise` keeps the compiler from merging or reordering steps that the graph keeps apart.
float add_float(Float x, Float y) { precise float z = x + y; return z; }
float subtract_float(Float x, Float y) { precise float z = x - y; return z; }
float multiply_float(Float x, Float y) { precise float z = x * y; return z; }
float multiply_add_float(Float x, Float y, Float z) { return fma(x, y, z); }

BINARY(copysign_float, float, intBitsToFloat(floatBitsToInt(x) & ~(1 << 31) | floatBitsToInt(y) & 1 << 31))
BINARY(maximum_float, float, x > y || isnan(x) ? x : y)
BINARY(minimum_float, float, x < y || isnan(x) ? x : y)
BINARY(prelu_float, float, x < 0 ? x * y : x)
UNARY(floor_float, float, floor(x))
UNARY(ceil_float, float, ceil(x))
UNARY(rint_float, float, roundEven(x))
UNARY(sqrt_float, float, x < 0 ? NAN : x == 0 || isinf(x) ? x : sqrt(x))
UNARY(rsqrt_float, float, x < 0 ? NAN : x == 0 ? copysign_float(INFINITY, x) : inversesqrt(x))
UNARY(exp_float, float, exp(x))

float clamp_float(Float x, Float low, Float high) { return x < low ? low : x > high ? high : x; }

float interpolate(Float x, Float y, Float t) { return t == 0 ? x : x * (1 - t) + y * t; }

// What part of a softmax weighs, given its greatest score and that of all parts.
float part_weight(Float top, Float total, Float overall) { return total == 0 ? 0 : total * exp(top - overall); }

float top_bits(Float x) { return intBitsToFloat(floatBitsToInt(x) & ~0xfff); }

// The built-in may be 2.5 ulp off. Products of 12-bit halves are exact, and so is the residual.
float divide_float(Float x, Float y) {
  precise float q = x / y, q0 = top_bits(q), q1 = q - q0, y0 = top_bits(y), y1 = y - y0;
  precise float residual = x - q0 * y0 - q0 * y1 - q1 * y0 - q1 * y1;
  precise float better = q + residual / y;
  return finite(better) && abs(x) > 1e-30 ? better : q;
}

int quantize(Float scaled, Int zero_point, Int low, Int high) {
  float bounded = clamp(isnan(scaled) ? 0.0 : scaled, float(low - zero_point), float(high - zero_point));
  return int(roundEven(bounded)) + zero_point;
}

// log((1 + s) / (1 - s)), for |s| up to 1/3.
float log_ratio(Float s) {
  float t = s * s;
  return 2 * s * (1 + t * (1. / 3 + t * (1. / 5 + t * (1. / 7 + t * (1. / 9 + t * (1. / 11 + t / 13))))));
}

float log_float(Float x) {
  if (abs(x - 1.25) < 0.75) return log_ratio((x - 1) / (x + 1));
  return x < 0 ? NAN : x == 0 ? -INFINITY : finite(x) ? log(x) : x;
}

float expm1(Float x) {
  if (!(abs(x) < 0.35)) return exp(x) - 1;
  return x + x * x * (1. / 2 + x * (1. / 6 + x * (1. / 24 + x * (1. / 120 + x * (1. / 720 + x / 5040)))));
}

float tanh_float(Float x) {
  float e = expm1(-2 * abs(x));
  return copysign_float(e / (e + 2), x);
}

float softplus_float(Float x) {
  float e = exp(-abs(x));
  return max(x, 0) + log_ratio(e / (e + 2));
}

UNARY(sigmoid_float, float, 1 / (1 + exp(-x)))
UNARY(silu_float, float, x * sigmoid_float(x))
UNARY(approx_gelu_float, float, x * sigmoid_float(1.5957691216 * (x + 0.044715 * x * x * x)))
UNARY(hardsigmoid_float, float, clamp_float(x / 6 + 0.5, 0, 1))
UNARY(hardswish_float, float, x * hardsigmoid_float(x))
BINARY(scaled_elu_float, float, x < 0 ? expm1(x) * y : x)

// For x that is not negative.
float erfc(Float x) {
  float t = 1 / (1 + x / 2);
  float p = -0.0343445761 + t * (0.289944717 + t * (-0.498125236 + t * (0.29009232 - t * 0.0602450089)));
  return exp(-x * x) * t * (0.282081715 + t * (0.28246579 + t * (0.242387519 + t * (0.205742708 + t * p))));
}

float erf_float(Float x) {
  float s = x * x, p = -0.0267099495 + s * (0.00491602339 - s * 0.000562539597);
  return s < 1 ? x * (1.12837912 + s * (-0.376123197 + s * (0.112801303 + s * p)))
               : copysign_float(1 - erfc(abs(x)), x);
}

float gelu_float(Float x) {
  float tail = erfc(abs(x) * 0.707106781187) / 2;
  return x * (x < 0 ? tail : 1 - tail);
}

float cbrt_float(Float x) {
  float root = exp2(log2(abs(x)) / 3);
  return x == 0 || !finite(x) ? x : copysign_float((2 * root + abs(x) / (root * root)) / 3, x);
}

float power_float(Float x, Float y) {
  bool whole = floor(y) == y, odd = whole && floor(y / 2) * 2 != y;
  // Small whole powers multiply out, so that they are exact where they can be.
  int count = int(whole ? min(abs(y), 16) : 16);
  float product = 1, square = abs(x);
  [[unroll]] for (int bit = 1; bit < 16; bit *= 2, square *= square) product *= (count & bit) != 0 ? square : 1;
  float size = count == 16 ? exp(y * log_float(abs(x))) : y < 0 ? divide_float(1, product) : product;
  if (x < 0 && finite(x) && !whole) size = NAN;
  if (x == 1 || (x == -1 && isinf(y))) size = 1;
  return odd && sign_bit(x) ? -size : size;
}

float arctan2_float(Float y, Float x) {
  if (isnan(x) || isnan(y)) return NAN;
  float a = abs(x), b = abs(y);
  float t = b == 0 ? 0 : a == b ? 1 : min(a, b) / max(a, b), s = t * t;
  float p = 0.106226535 + s * (-0.0746577875 + s * (0.0422410352 + s * (-0.0157938357 + s * 0.00278170789)));
  float angle = t * (1 + s * (-0.33333044 + s * (0.199920174 + s * (-0.141989198 + s * p))));
  if (b > a) angle = PI / 2 - angle;
  return copysign_float(sign_bit(x) ? PI - angle : angle, y);
}

// |x| is significand(x) * 2^(exponent(x) - 150).
int exponent(Float x) { return max(floatBitsToInt(x) >> 23 & 0xff, 1); }
int significand(Float x) { return (floatBitsToInt(x) & ~(1 << 31)) - (exponent(x) - 1 << 23); }

// Long division of the significands, so that it is exact.
float fmod_float(Float x, Float y) {
  if (!finite(x) || isnan(y) || y == 0) return NAN;
  if (abs(x) < abs(y)) return x;
  uint divisor = significand(y), rest = uint(significand(x)) % divisor;
  for (int gap = exponent(x) - exponent(y); gap > 0; gap -= 8) rest = (rest << min(gap, 8)) % divisor;
  precise float size = float(rest) / (1 << 23) * intBitsToFloat(exponent(y) << 23);
  return copysign_float(size, x);
}

float remainder_float(Float x, Float y) {
  float rest = fmod_float(x, y);
  return rest == 0 ? copysign_float(0, y) : rest < 0 != y < 0 ? rest + y : rest;
}

float floor_divide_float(Float x, Float y) {
  if (y == 0) return x / y;
  float rest = fmod_float(x, y);
  float whole = roundEven(divide_float(subtract_float(x, rest), y));
  return rest != 0 && rest < 0 != y < 0 ? whole - 1 : whole;
}

// Word i of the binary fraction 1 / (2 pi).
uint turn_word(Int i) {
  return i < 0 ? 0u : i == 0 ? 0x28be60dbu : i == 1 ? 0x9391054au : i == 2 ? 0x7f09d5f4u
       : i == 3 ? 0x7d4d3770u : i == 4 ? 0x36d8a566u : 0x4f10e410u;
}

// Both give |x| as whole quarter turns and a remainder. This takes pi / 2 in pieces of 12 bits,
// whose products with a count of 12 bits are exact.
float near_remainder(Float x, out int quarter) {
  float whole = roundEven(abs(x) * (2 / PI));
  quarter = int(whole);
  precise float r = abs(x) - whole * 1.5703125 - whole * 0.0004837512969970703 -
                    whole * 7.549533620476723e-08 - whole * 2.56334407e-12;
  return r;
}

// Counting turns in fixed point is exact at any size of x.
float far_remainder(Float x, out int quarter) {
  int skipped = exponent(x) - 150, word = skipped >> 5, shift = skipped & 31;
  uint64_t window = packUint2x32(uvec2(turn_word(word + 1), turn_word(word))) << shift |
                    uint64_t(turn_word(word + 2)) >> 32 - shift;
  uint64_t turns = window * significand(x);
  quarter = int(turns + (1ul << 61) >> 62);
  return float(int64_t(turns << 2)) * (PI / 2 / 18446744073709551616.0);
}

// sin(|x| + quarters * pi / 2).
float sine(Float x, Int quarters) {
  int quarter;
  float r;
  [[branch]] if (abs(x) < 4096) r = near_remainder(x, quarter);
  else r = far_remainder(x, quarter);
  quarter += quarters;
  float s = r * r;
  float value = (quarter & 1) == 0
      ? r + r * s * (-1. / 6 + s * (1. / 120 + s * (-1. / 5040 + s / 362880)))
      : 1 + s * (-1. / 2 + s * (1. / 24 + s * (-1. / 720 + s / 40320)));
  return !finite(x) ? NAN : (quarter & 2) == 0 ? value : -value;
}

UNARY(sin_float, float, sign_bit(x) ? -sine(x, 0) : sine(x, 0))
UNARY(cos_float, float, sine(x, 1))
