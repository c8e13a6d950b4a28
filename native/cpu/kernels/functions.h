// Vector maths. Errors are within a few units in the last place unless a comment says otherwise.
#pragma once

#include "vector.h"

#define LOG2_E 1.44269504f
#define LN_2 0.693147181f

// This many independent vectors, side by side, hide each other's latency.
enum { TOGETHER = REGISTERS / 8 };

// Coefficients go from the constant term up.
#define POLYNOMIAL(x, ...)                                                                         \
  polynomial(x, (const float[]){__VA_ARGS__}, sizeof((float[]){__VA_ARGS__}) / sizeof(float))
INLINE Floats polynomial(Floats x, const float *coefficients, int count) {
  Floats sum = splat(coefficients[count - 1]);
  UNROLL for (int i = count - 2; i >= 0; i--) sum = multiply_add(sum, x, splat(coefficients[i]));
  return sum;
}

// Replaces the `rare` lanes of a result, which vector code cannot do well.
static __attribute__((cold, noinline, unused)) Floats patched(Floats result, Ints rare,
                                                              float (*exact)(float, float),
                                                              Floats a, Floats b) {
  EACH_LANE(i)
    if (rare[i]) result[i] = exact(a[i], b[i]);
  return result;
}
INLINE Floats patch(Floats result, Ints rare, float (*exact)(float, float), Floats a, Floats b) {
  return any(rare) ? patched(result, rare, exact, a, b) : result;
}

INLINE Floats power_of_two(Floats x) {
  Floats rest = POLYNOMIAL(fraction(x), 1, 0.693151312f, 0.240164444f, 0.0557999371f,
                           0.00901699676f, 0.00186714591f);
  return times_power_of_two(rest, x);
}

// 2^x + addend. The power's relative error is at most 7e-7.
#if LANES == 16
INLINE Floats quick_power_plus(Floats x, const float addend) {
  static const Floats sixteenths = {1,           1.04427373f, 1.09050775f, 1.13878858f,
                                    1.18920708f, 1.24185777f, 1.29683959f, 1.35425556f,
                                    1.41421354f, 1.47682619f, 1.54221082f, 1.61049032f,
                                    1.68179286f, 1.75625217f, 1.8340081f,  1.91520655f};
  Floats rest;
  const Floats coarse = times_power_of_two(look_up(sixteenths, split_sixteenths(x, &rest)), x);
  const Floats fine = POLYNOMIAL(rest, 1, 0.693052988f, 0.245101432f);
  return addend ? multiply_add(coarse, fine, splat(addend)) : coarse * fine;
}
#else
INLINE Floats quick_power_plus(Floats x, const float addend) {
  // Adding this rounds to a whole number, and leaves its biased exponent in the low bits.
  const Floats rounder = splat(0x1.8p23f + 127);
  x = clamp(x, splat(-127), splat(128));
  const Floats whole = x + rounder, coarse = (Floats)((Words)whole << 23);
  const Floats fine = POLYNOMIAL(x - (whole - rounder), 1, 0.693147004f, 0.240222424f,
                                 0.0555073358f, 0.00967151299f, 0.00132647273f);
  return addend ? multiply_add(coarse, fine, splat(addend)) : coarse * fine;
}
#endif

// x - n ln 2, for a whole n.
INLINE Floats less_doublings(Floats x, Floats n) {
  if (FUSES) return multiply_add(n, splat(-LN_2), x);
  // The first part of ln 2 has so few bits that its product is exact.
  return x - n * 0.693359375f + n * 2.12194440e-4f;
}
INLINE Floats exponential(Floats x) {
  x = clamp(x, splat(-104), splat(104));
  // The nudge keeps numbers just below 0 at the exact end of the polynomial.
  Floats n = round_down(multiply_add(x, splat(LOG2_E), splat(0x1p-20f)));
  Floats rest = POLYNOMIAL(less_doublings(x, n), 1, 1.00000596f, 0.499870837f, 0.1675549f,
                           0.039062649f, 0.0116693666f);
  return times_power_of_two(rest, n);
}
// For x below 88.
INLINE Floats exp_minus_one(Floats x) {
  x = higher(splat(-104), x);
  Floats n = round_even(x * LOG2_E), r = less_doublings(x, n),
         power = times_power_of_two(splat(1), n);
  Floats rest = r * POLYNOMIAL(r, 1, 0.49999401f, 0.166668311f, 0.0418725982f, 0.00833807234f);
  return multiply_add(rest, power, power - 1);
}

// log((1 + s) / (1 - s)) / s, for |s| up to 1/3.
INLINE Floats log_ratio(Floats s) {
  return POLYNOMIAL(s * s, 2, 0.666734815f, 0.396359712f, 0.339835495f);
}
INLINE Floats logarithm(Floats x) {
  Floats exponent, mantissa = split_exponent(x, &exponent), s = (mantissa - 1) / (mantissa + 1);
  return multiply_add(s, log_ratio(s), exponent * LN_2);
}

INLINE Floats cube_root(Floats x) {
  Floats size = absolute(x), guess = power_of_two(logarithm(size) * (LOG2_E / 3));
  // Rounded to 12 bits, the guess is the root itself of any perfect cube, and its square is exact.
  guess = (Floats)(((Words)guess + 0x800) & ~0xFFFu);
  Floats root = multiply_add(size / (guess * guess) - guess, splat(1.f / 3), guess);
  return with_sign(choose(root == root, root, size), x);
}

static inline float exact_sine(float x, float half_turns) { return half_turns ? cosf(x) : sinf(x); }
// sin(x + half_turns * pi), where the offset is 0 or 1/2.
INLINE Floats shifted_sine(Floats x, const float half_turns) {
  // Adding this rounds to a whole number, and leaves that in the low bits.
  const Floats rounder = splat(0x1.8p23f), per_pi = splat(0.318309886f);
  Floats n = half_turns ? multiply_add(x, per_pi, splat(half_turns)) + rounder
                        : multiply_add(x, per_pi, rounder);
  Floats m = n - rounder - half_turns;
  Floats r = multiply_add(m, splat(-3.140625f), x);
  r = multiply_add(m, splat(-9.675025939941406e-4f), r);
  r = multiply_add(m, splat(-1.509957990978376e-7f), r);
  // The fit just passes 1 at its ends, so that the clamp makes those exact.
  Floats sine = r * POLYNOMIAL(r * r, 1, -0.166666597f, 0.00833305623f, -0.00019808847f, 2.607e-6f);
  sine = clamp(sine, splat(-1), splat(1));
  return patch((Floats)((Words)sine ^ (Words)n << 31), absolute(x) > 4096, exact_sine, x,
               splat(half_turns));
}

// arctan2(y, x).
INLINE Floats angle(Floats y, Floats x) {
  Floats across = absolute(x), up = absolute(y);
  Ints steep = up > across;
  Floats ratio = choose(steep, across, up) / choose(steep, up, across);
  // Two zeros and two infinities have no quotient.
  ratio = choose(up == across, choose(up == 0, up, splat(1)), ratio);
  Floats result = ratio * POLYNOMIAL(ratio * ratio, 1, -0.333323926f, 0.199742138f, -0.140413269f,
                                     0.0996847227f, -0.0602031164f, 0.0247340519f, -0.00482253125f);
  result = choose(ratio == 1, splat(0.785398163f), result);
  result = choose(steep, 1.57079633f - result, result);
  return with_sign(choose((Ints)x < 0, 3.14159265f - result, result), y);
}

static inline float exact_remainder(float a, float b) {
  float rest = fmodf(a, b);
  return rest == 0 ? copysignf(0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}
// Agrees with the remainder, which the floor of a rounded quotient may not.
static inline float exact_quotient(float a, float b) {
  if (b == 0) return a / b;
  double rest = fmodf(a, b), whole = rint(((double)a - rest) / b) - (rest && (rest < 0) != (b < 0));
  return whole == 0 ? copysignf(0, a / b) : (float)whole;
}
// The floor of a / b, which is exact but for the `rare` lanes.
INLINE Floats whole_quotient(Floats a, Floats b, Ints *rare) {
  Floats whole = round_down(a / b), rest = multiply_add(-whole, b, a);
  // The product with 0 is NaN if an operand is not finite.
  *rare = FUSES ? ~(multiply_add(rest, splat(0), absolute(whole)) < 0x1p23f) : splat_int(-1);
  // The quotient may have been rounded up to a whole number.
  return choose(rest * with_sign(splat(1), b) < 0, whole - 1, whole);
}
INLINE Floats floor_quotient(Floats a, Floats b) {
  Ints rare;
  Floats whole = whole_quotient(a, b, &rare);
  return patch(whole, rare, exact_quotient, a, b);
}
INLINE Floats floor_remainder(Floats a, Floats b) {
  Ints rare;
  Floats rest = multiply_add(-whole_quotient(a, b, &rare), b, a);
  return patch(with_sign(rest, b), rare, exact_remainder, a, b);
}

INLINE Floats sigmoid(Floats x) { return 1 / quick_power_plus(x * -LOG2_E, 1); }
INLINE Floats silu(Floats x) { return x / quick_power_plus(x * -LOG2_E, 1); }
INLINE Floats hyperbolic_tangent(Floats x) {
  Floats above = POLYNOMIAL(x * x, 1, 0.128323391f, 0.00285146944f, 1.03797456e-5f);
  Floats below = POLYNOMIAL(x * x, 1, 0.461654633f, 0.0234061331f, 2.24738425e-4f, 2.13101416e-7f);
  // From here on the true result rounds to 1, which the fit would miss.
  return clamp(choose(absolute(x) > 9.01f, x, x * above / below), splat(-1), splat(1));
}
INLINE Floats softplus(Floats x) {
  Floats small = exponential(-absolute(x)), s = small / (small + 2);
  return multiply_add(s, log_ratio(s), higher(splat(0), x));
}
INLINE Floats hardsigmoid(Floats x) {
  return clamp(multiply_add(x, splat(1.f / 6), splat(0.5f)), splat(0), splat(1));
}
INLINE Floats hardswish(Floats x) { return x * hardsigmoid(x); }

// The chance that a standard normal number exceeds x >= 0. The relative error is at most 4e-6 up to
// 3, and 2e-4 up to 6, where the chance is 1e-9. Beyond that the result may be 0.
#if LANES == 16
INLINE Floats normal_tail(Floats x) {
  // Each lane holds a polynomial for an interval of 0.4, which costs half as much as one fit.
  static const Floats pieces[] = {
      {0.5f, 0.34457824f, 0.2118554f, 0.11506967f, 0.054799296f, 0.022750136f, 0.0081975367f,
       0.0025551298f, 0.00068713713f, 0.00015910807f, 3.1670999e-5f, 5.4124621e-6f, 7.9330641e-7f,
       9.9639628e-8f, 1.0716786e-8f, 0},
      {-0.15957674f, -0.14730752f, -0.11587626f, -0.077674456f, -0.044368595f, -0.021596607f,
       -0.0089578861f, -0.0031661568f, -0.00095359026f, -0.00024473053f, -5.3518608e-5f,
       -9.9724957e-6f, -1.5833482e-6f, -2.1419653e-7f, -2.4688852e-8f, 0},
      {-2.2202094e-6f, 0.011778701f, 0.018536212f, 0.018642128f, 0.014200612f, 0.0086408956f,
       0.0043005506f, 0.0017728355f, 0.0006098763f, 0.00017592554f, 4.2691776e-5f, 8.7355129e-6f,
       1.5097107e-6f, 2.2065348e-7f, 2.7300013e-8f, 0},
      {0.0042646197f, 0.0033239895f, 0.0011293933f, -0.00091189379f, -0.0018565144f, -0.0017370998f,
       -0.001140358f, -0.0005767254f, -0.00023325974f, -7.6901139e-5f, -2.0897993e-5f,
       -4.7149297e-6f, -8.8752796e-7f, -1.3988185e-7f, -1.8507986e-8f, 0},
      {-1.6057667e-5f, -0.00049128616f, -0.00061636476f, -0.00038835724f, -6.3997046e-5f,
       0.0001326569f, 0.00016472673f, 0.00011325705f, 5.5884961e-5f, 2.1304822e-5f, 6.4833584e-6f,
       1.6032086e-6f, 3.2569127e-7f, 5.4755109e-8f, 7.6575741e-9f, 0},
      {-9.1345864e-5f, -2.6742502e-5f, 4.1293792e-5f, 6.2202249e-5f, 3.9331633e-5f, 7.5562452e-6f,
       -9.4398056e-6f, -1.1202394e-5f, -6.9399684e-6f, -3.0356107e-6f, -1.0170298e-6f,
       -2.7044166e-7f, -5.8190793e-8f, -1.0252748e-8f, -1.4910221e-9f, 0},
  };
  const Floats place = lower(splat(15), x * 2.5f), within = fraction(place);
  const Ints piece = truncate_to_ints(place);
  Floats sum = look_up(pieces[5], piece);
  UNROLL for (int i = 4; i >= 0; i--) sum = multiply_add(sum, within, look_up(pieces[i], piece));
  return sum;
}
#else
INLINE Floats normal_tail(Floats x) {
  const Floats exponent = POLYNOMIAL(x, -1, -1.151196f, -0.458625376f, -0.053770259f,
                                     0.00840072893f, -8.99965002e-4f, 5.7380701e-5f, -1.612201e-6f);
  return quick_power_plus(exponent, 0);
}
#endif
INLINE Floats gelu(Floats x) {
  Floats tail = normal_tail(absolute(x));
  return x * choose(x < 0, tail, 1 - tail);
}
INLINE Floats approx_gelu(Floats x) {
  const float linear = -1.59576912f * LOG2_E;
  return x / quick_power_plus(x * POLYNOMIAL(x * x, linear, linear * 0.044715f), 1);
}
INLINE Floats error_function(Floats x) {
  Floats near = x * POLYNOMIAL(x * x, 1.12837923f, -0.376106054f, 0.112594835f, -0.0259452723f,
                               0.0037996769f);
  Floats far = multiply_add(normal_tail(absolute(x) * 1.41421356f), splat(-2), splat(1));
  return choose(absolute(x) < 0.9f, near, with_sign(far, x));
}

// Whether x is within `slack` units in the last place of a number with only so many digits.
INLINE Ints has_few_bits(Floats x, int bits, int slack) {
  return (Ints)(((Words)x + (uint32_t)slack) << (8 + bits) >> (8 + bits)) <= 2 * slack;
}

INLINE Floats power(Floats x, Floats y) {
  // Small whole exponents go by squaring, which takes negative bases and keeps integers exact.
  const Ints whole = (y == round_even(y)) & (y >= 0) & (y < 32);
  Floats product = splat(1), square = x;
  for (Ints bits = truncate_to_ints(choose(whole, y, splat(0))); any(bits != 0);
       bits >>= 1, square *= square)
    product = choose((bits & 1) != 0, product * square, product);
  if (!any(~whole)) return product;
  const Floats exponent = y * logarithm(x), estimate = power_of_two(exponent * LOG2_E);
  // The true result may be a float if it is a small root, or a power of a perfect square.
  const Ints may_be_exact = has_few_bits(estimate, 8, 128) | has_few_bits(square_root(x), 12, 0) |
                            (has_few_bits(x, 12, 0) & (y == round_even(y)));
  // The error grows with the exponent. This test also catches every special case.
  const Ints rare = may_be_exact | ~(absolute(exponent) < 16);
  return patch(choose(whole, product, estimate), rare & ~whole, powf, x, y);
}

INLINE Floats activate(int64_t activation, Floats x) {
  switch (activation) {
  case ACTIVATION_silu: return silu(x);
  case ACTIVATION_gelu: return gelu(x);
  case ACTIVATION_approx_gelu: return approx_gelu(x);
  case ACTIVATION_hardswish: return hardswish(x);
  case ACTIVATION_sigmoid: return sigmoid(x);
  case ACTIVATION_tanh: return hyperbolic_tangent(x);
  default: return x;
  }
}

// The nearest bfloat16, in the low half of each lane.
INLINE Floats bfloat16_bits(Floats x) {
  Words bits = (Words)x, rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  return choose(((Ints)x & INT32_MAX) > 0x7F800000, (Floats)(bits >> 16 | 0x40), (Floats)rounded);
}
