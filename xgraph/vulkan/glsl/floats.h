// Elementwise ops on float32. Vulkan's exp, log, roots and division may be a few ulp off even where
// the result is exact. It promises nothing for exp far from 0, nor for a divisor outside 2^-126 to
// 2^126. So their results are corrected here, and dropped outside those ranges.
// Polynomials are least-squares fits at Chebyshev nodes.

const float PI = 3.14159265358979, LN2 = 0.693147180559945;
// The exp of this is about the least normal float.
const float LEAST_LOG = -87.3;

bool finite(Float x) { return abs(x) < INFINITY; }
vec4 only_not_finite(const vec4 x) { return mix(x, vec4(0), lessThan(abs(x), vec4(INFINITY))); }
bool sign_bit(Float x) { return floatBitsToInt(x) < 0; }
float two_to(Int k) { return intBitsToFloat(k + 127 << 23); }

// |x| is significand(x) * 2^(exponent(x) - 150).
int exponent(Float x) { return max(floatBitsToInt(x) >> 23 & 0xff, 1); }
int significand(Float x) { return (floatBitsToInt(x) & ~(1 << 31)) - (exponent(x) - 1 << 23); }

// `precise` keeps the compiler from merging or reordering steps that the graph keeps apart.
float add_float(Float x, Float y) {
  precise float z = x + y;
  return z;
}
float subtract_float(Float x, Float y) {
  precise float z = x - y;
  return z;
}
float multiply_float(Float x, Float y) {
  precise float z = x * y;
  return z;
}
float multiply_add_float(Float x, Float y, Float z) { return fma(x, y, z); }

BINARY(copysign_float, float,
       intBitsToFloat(floatBitsToInt(x) & ~(1 << 31) | floatBitsToInt(y) & 1 << 31))
BINARY(maximum_float, float, x > y || isnan(x) ? x : y)
BINARY(minimum_float, float, x < y || isnan(x) ? x : y)
BINARY(fmax_float, float, x > y || isnan(y) ? x : y)
BINARY(fmin_float, float, x < y || isnan(y) ? x : y)
BINARY(prelu_float, float, x < 0 ? x * y : x)
UNARY(floor_float, float, floor(x))
UNARY(ceil_float, float, ceil(x))
UNARY(rint_float, float, roundEven(x))

float clamp_float(Float x, Float low, Float high) { return x < low ? low : x > high ? high : x; }

float interpolate(Float x, Float y, Float t) { return t == 0 ? x : x * (1 - t) + y * t; }

// x * 2^k, for |k| up to 252.
float scaled(Float x, Int k) {
  return multiply_float(multiply_float(x, two_to(k >> 1)), two_to(k - (k >> 1)));
}

// An extended float is a float and a further power of two, so that products keep within range.
int64_t extended(Float x, Int k) {
  int shift = finite(x) && abs(x) >= two_to(-126) ? exponent(x) - 127 : 0;
  return join_words(floatBitsToInt(x) - (shift << 23), clamp(k + shift, -(1 << 29), 1 << 29));
}
int64_t multiply_extended(Long x, Long y) {
  ivec2 a = split_words(x), b = split_words(y);
  return extended(multiply_float(intBitsToFloat(a.x), intBitsToFloat(b.x)), a.y + b.y);
}
float unextended(Long x) {
  return scaled(intBitsToFloat(split_words(x).x), clamp(split_words(x).y, -252, 252));
}

float top_bits(Float x) { return intBitsToFloat(floatBitsToInt(x) & ~0xfff); }

// x - a * b, where those nearly cancel. Products of 12-bit halves are exact, and `fma` need not be.
float residual(Float x, Float a, Float b) {
  precise float a0 = top_bits(a), a1 = a - a0, b0 = top_bits(b), b1 = b - b0;
  precise float rest = fma(-a1, b1, fma(-a1, b0, fma(-a0, b1, fma(-a0, b0, x))));
  return rest;
}

// Scaling keeps the divisor in range, and its low half and the correction above the subnormals.
float divide_float(Float x, Float y) {
  bool tiny = abs(x) < two_to(-90) * clamp(abs(y), 1, two_to(127));
  float y_scale = abs(y) > two_to(90) ? two_to(-40) : abs(y) < two_to(-90) ? two_to(40) : 1;
  precise float a = x * (tiny ? two_to(40) : 1), b = y * y_scale;
  precise float inverse = b == 0 || isinf(b) ? copysign_float(b == 0 ? INFINITY : 0, b) : 1 / b;
  precise float q = a * inverse, better = q + residual(a, q, b) * inverse;
  return multiply_float(finite(better) && q != 0 ? better : q, y_scale * (tiny ? two_to(-40) : 1));
}

// Shorter than `divide_float`, since the divisor is in range. Tiny quotients may be an ulp off.
float divide_by_count(Float x, Float count) {
  precise float inverse = 1 / count, q = x * inverse, better = q + residual(x, q, count) * inverse;
  return mix(q, better, both(finite(better), abs(q) > two_to(-100)));
}

// 1 / sqrt(x) to 2 ulp, for x that is not negative.
float rough_rsqrt(Float x) {
  return mix(mix(inversesqrt(x), 0, isinf(x)), INFINITY, x < two_to(-126));
}

// Roots scale x toward 1, so that the residual of their Newton step is in range.
float sqrt_float(Float x) {
  precise float a = x * (x < 1 ? two_to(48) : two_to(-48)), inverse = inversesqrt(a),
                root = a * inverse;
  precise float better =
      (root + residual(a, root, root) * inverse * 0.5) * (x < 1 ? two_to(-24) : two_to(24));
  return a < 0 ? NAN : a == 0 || !finite(a) ? a : better;
}

float cbrt_float(Float x) {
  precise float a = x * (abs(x) < 1 ? two_to(48) : two_to(-48));
  precise float root = copysign_float(exp2(log2(abs(a)) / 3), a), square = root * root;
  precise float better =
      root + (residual(a, root, square) + root * residual(square, root, root)) / (3 * square);
  return a == 0 || !finite(a) ? a : better * (abs(x) < 1 ? two_to(-16) : two_to(16));
}

UNARY(rsqrt_float, float, divide_float(1, sqrt_float(x)))

// A quick exp(x), for x that is not far above 0. Unlike `?:`, `mix` never becomes a branch.
float fading(Float x) { return mix(exp(x), 0, x < LEAST_LOG); }
vec4 fading4(const vec4 x) { return vec4(fading(x.x), fading(x.y), fading(x.z), fading(x.w)); }

// What turns a softmax's weights relative to the score `before` into those relative to `after`.
float decay(Float before, Float after) { return mix(fading(before - after), 1, before == after); }

// What part of a softmax weighs, given its greatest score and that of all parts.
float part_weight(Float top, Float total, Float overall) {
  return total == 0 ? 0 : total * decay(top, overall);
}

// Adding this leaves a small number's nearest integer in the low bits, sooner than a conversion.
const float ROUNDER = 3 << 22;

int nearest_integer(Float x) {
  precise float sum = x + ROUNDER;
  return floatBitsToInt(sum) - floatBitsToInt(ROUNDER);
}

// In both, NaN gives 0.
float saturated(Float x, Float low, Float high) { return clamp(mix(0., x, x == x), low, high); }
float rectified(Float x, Float high) { return min(mix(0., x, x > 0), high); }

// x / scale, up to 256, for a scale far from the ends of the range. It is exact only near a tie:
// it is corrected from the nearest half, whose products with 12 bits of the scale are exact.
float byte_quotient(Float x, Float scale, Float inverse) {
  precise float near = fma(x, inverse, ROUNDER / 2) - ROUNDER / 2;
  precise float rest = fma(near, top_bits(scale) - scale, fma(near, -top_bits(scale), x));
  precise float exact = fma(rest, inverse, near);
  return exact;
}

// log((1 + s) / (1 - s)), for |s| up to 1/3.
float log_ratio(Float s) {
  float t = s * s;
  return 2 * s *
         (1 + t * (1. / 3 + t * (1. / 5 + t * (1. / 7 + t * (1. / 9 + t * (1. / 11 + t / 13))))));
}

float log_float(Float x) {
  if (abs(x - 1.25) < 0.75) return log_ratio((x - 1) / (x + 1));
  return x < 0 ? NAN : x == 0 ? -INFINITY : finite(x) ? log(x) : x;
}

// exp(x) - 1, for |x| up to 0.35.
float small_expm1(Float x) {
  return x +
         x * x *
             (1. / 2 + x * (1. / 6 + x * (1. / 24 + x * (1. / 120 + x * (1. / 720 + x / 5040)))));
}

// Takes ln 2 in two pieces, the first of which has exact products with whole numbers.
float exp_float(Float x) {
  precise float bounded = clamp_float(x, -110, 110), whole = roundEven(bounded * (1 / LN2));
  precise float rest = bounded - whole * 0.693359375 + whole * 2.12194440e-4;
  return scaled(add_float(1, small_expm1(rest)), int(whole));
}

// For x that is not positive.
float expm1(Float x) { return x > -0.35 ? small_expm1(x) : fading(x) - 1; }

float tanh_float(Float x) {
  float e = expm1(-2 * abs(x)), size = -e / (e + 2);
  return copysign_float(e == -1 || size > 1 ? 1 : size, x);
}

float softplus_float(Float x) {
  float e = fading(-abs(x));
  return (x < 0 ? 0 : x) + log_ratio(e / (e + 2));
}

float sigmoid_float(Float x) {
  float y = 1 / (1 + exp(-x));
  return mix(mix(mix(y, 1, y > 1), 1, x > 17), 0, x < LEAST_LOG);
}

// 1 / x to 5 ulp, for x of at least 1. A division would also spend time on tiny divisors.
float rough_inverse(Float x) {
  float root = inversesqrt(x);
  return root * root;
}

// x * sigmoid(t), where the sigmoid may round to just above 1.
float gated(Float x, Float t) {
  return x * mix(mix(rough_inverse(1 + exp(-t)), 1, t > 17), 0, t < LEAST_LOG);
}

UNARY(silu_float, float, gated(x, x))
UNARY(approx_gelu_float, float, gated(x, 1.5957691216 * (x + 0.044715 * x * x * x)))
UNARY(hardsigmoid_float, float, clamp_float(multiply_float(add_float(x, 3), 1. / 6), 0, 1))
UNARY(hardswish_float, float, x *hardsigmoid_float(x))
BINARY(scaled_elu_float, float, x < 0 ? expm1(x) * y : x)

// For x that is not negative.
float erfc(Float x) {
  float t = 1 / (1 + x * 0.5);
  float p =
      -0.0343445761 + t * (0.289944717 + t * (-0.498125236 + t * (0.29009232 - t * 0.0602450089)));
  float tail = exp(-x * x) * t *
               (0.282081715 + t * (0.28246579 + t * (0.242387519 + t * (0.205742708 + t * p))));
  return x > 9.3 ? 0 : tail;
}

float erf_float(Float x) {
  float s = x * x, p = -0.0267099495 + s * (0.00491602339 - s * 0.000562539597);
  return s < 1 ? x * (1.12837912 + s * (-0.376123197 + s * (0.112801303 + s * p)))
               : copysign_float(1 - erfc(abs(x)), x);
}

float gelu_float(Float x) {
  float tail = erfc(abs(x) * 0.707106781187) * 0.5;
  return x * (x < 0 ? tail : 1 - tail);
}

// Within 6e-6, in half the instructions. The polynomial is log2 of the normal distribution's tail.
float rough_gelu_float(Float x) {
  float a = abs(x), p = -0.0505380224 + a * (0.00654928118 - a * 0.000399337033);
  float power = -1 + a * (-1.15055381 + a * (-0.461135145 + a * p));
  float tail = mix(exp2(power), 0, power < -126);
  return x * mix(1 - tail, tail, x < 0);
}

// log2(x) as the sum of two floats, to about 30 bits. x is positive and finite.
vec2 wide_log2(Float x) {
  // x is 2^whole * (1 + u), with 1 + u between sqrt(1/2) and sqrt(2).
  int bits = floatBitsToInt(float(significand(x))), shift = bits - 0x3f3504f3 >> 23;
  precise float whole = shift + exponent(x) - 150, u = intBitsToFloat(bits - (shift << 23)) - 1;
  // As in log_ratio. `tail` has the later terms, and the rounding error of s.
  precise float inverse = 1 / (u + 2), s = u * inverse, t = s * s;
  precise float tail =
      residual(u - 2 * s, s, u) * inverse * (1 + t) +
      s * t * (1. / 3 + t * (1. / 5 + t * (1. / 7 + t * (1. / 9 + t * (1. / 11)))));
  const float FACTOR = 2.885390043258667, FACTOR_REST = 3.851925982e-8; // 2 / ln 2
  precise float head = s * FACTOR, high = whole + head;
  precise float low =
      (whole - high + head) + (s * FACTOR_REST - residual(head, s, FACTOR)) + tail * FACTOR;
  return vec2(high, low);
}

// x^y for x that is not negative. It is close enough before its last rounding to hit exact results.
float any_power(Float x, Float y) {
  vec2 logarithm = x == 0 ? vec2(-INFINITY, 0) : finite(x) ? wide_log2(x) : vec2(x, 0);
  precise float high = y * logarithm.x, low = y * logarithm.y - residual(high, y, logarithm.x);
  if (!(abs(high) < 200)) return high < 0 ? 0 : high * INFINITY;
  precise float whole = roundEven(high + low), rough = exp2(high - whole + low);
  vec2 reached = wide_log2(rough);
  precise float better = rough + rough * LN2 * ((high - whole - reached.x) + (low - reached.y));
  return scaled(better, int(whole));
}

float power_float(Float x, Float y) {
  bool whole = floor(y) == y, odd = whole && floor(y * 0.5) * 2 != y;
  float size = abs(x);
  // The usual exponents are constants, for which the compiler keeps one branch.
  if (y == 0 || x == 1 || (x == -1 && isinf(y)))
    size = 1;
  else if (y == 2 || y == 3)
    size *= y == 2 ? size : size * size;
  else if (y == 0.5)
    size = sqrt_float(size);
  else
    size = any_power(size, y);
  if (x < 0 && finite(x) && !whole) size = NAN;
  return odd && sign_bit(x) ? -size : size;
}

float arctan2_float(Float y, Float x) {
  if (isnan(x) || isnan(y)) return NAN;
  float a = abs(x), b = abs(y);
  float t = b == 0 ? 0 : a == b ? 1 : divide_float(min(a, b), max(a, b)), s = t * t;
  float p = 0.106226535 +
            s * (-0.0746577875 + s * (0.0422410352 + s * (-0.0157938357 + s * 0.00278170789)));
  float angle = t == 1
                    ? PI / 4
                    : t * (1 + s * (-0.33333044 + s * (0.199920174 + s * (-0.141989198 + s * p))));
  if (b > a) angle = PI / 2 - angle;
  return copysign_float(sign_bit(x) ? PI - angle : angle, y);
}

// Long division of the significands, so that it is exact.
float fmod_float(Float x, Float y) {
  if (!finite(x) || isnan(y) || y == 0) return NAN;
  if (abs(x) < abs(y)) return x;
  uint divisor = significand(y), rest = uint(significand(x)) % divisor;
  for (int gap = exponent(x) - exponent(y); gap > 0; gap -= 8)
    rest = (rest << min(gap, 8)) % divisor;
  return copysign_float(scaled(float(rest), exponent(y) - 150), x);
}

float remainder_float(Float x, Float y) {
  float rest = fmod_float(x, y);
  return rest == 0 ? copysign_float(0, y) : rest < 0 != y < 0 ? rest + y : rest;
}

float floor_divide_float(Float x, Float y) {
  if (y == 0) return x * copysign_float(INFINITY, y);
  float rest = fmod_float(x, y);
  float whole = roundEven(divide_float(subtract_float(x, rest), y));
  return rest != 0 && rest < 0 != y < 0 ? whole - 1 : whole;
}

// Word i of the binary fraction 1 / (2 pi).
uint turn_word(Int i) {
  return i < 0    ? 0u
         : i == 0 ? 0x28be60dbu
         : i == 1 ? 0x9391054au
         : i == 2 ? 0x7f09d5f4u
         : i == 3 ? 0x7d4d3770u
         : i == 4 ? 0x36d8a566u
                  : 0x4f10e410u;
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
  [[branch]] if (abs(x) < 4096)
    r = near_remainder(x, quarter);
  else
    r = far_remainder(x, quarter);
  quarter += quarters;
  float s = r * r;
  float value = (quarter & 1) == 0
                    ? r + r * s * (-1. / 6 + s * (1. / 120 + s * (-1. / 5040 + s / 362880)))
                    : 1 + s * (-1. / 2 + s * (1. / 24 + s * (-1. / 720 + s / 40320)));
  return !finite(x) ? NAN : (quarter & 2) == 0 ? value : -value;
}

UNARY(sin_float, float, sign_bit(x) ? -sine(x, 0) : sine(x, 0))
UNARY(cos_float, float, sine(x, 1))
