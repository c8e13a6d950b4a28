// Vector maths. Errors are within a few units in the last place unless a comment says otherwise.
#pragma once

#include "vector.h"

#define LOG2_E 1.44269504f
#define LN_2 0.693147181f

// Coefficients go from the constant term up.
#define POLYNOMIAL(x, ...)                                                                         \
  polynomial(x, (const float[]){__VA_ARGS__}, sizeof((float[]){__VA_ARGS__}) / sizeof(float))
INLINE Floats polynomial(Floats x, const float *coefficients, int count) {
  Floats sum = splat(coefficients[count - 1]);
  UNROLL for (int i = count - 2; i >= 0; i--) sum = multiply_add(sum, x, splat(coefficients[i]));
  return sum;
}

INLINE Floats each_lane(float (*function)(float), Floats x) {
  EACH_LANE(i) x[i] = function(x[i]);
  return x;
}

INLINE Floats power_of_two(Floats x) {
  Floats rest = POLYNOMIAL(fraction(x), 1, 0.693151312f, 0.240164444f, 0.0557999371f,
                           0.00901699676f, 0.00186714591f);
  return times_power_of_two(rest, x);
}

// exp(x) is (1 + the result) * 2^n.
INLINE Floats exp_parts(Floats x, Floats *n) {
  x = clamp(x, splat(-104), splat(104));
  *n = round_even(x * LOG2_E);
  // The first part of ln 2 has so few bits that its product is exact.
  Floats r = multiply_add(*n, splat(2.12194440e-4f), multiply_add(*n, splat(-0.693359375f), x));
  Floats taylor = POLYNOMIAL(r, 1.f / 2, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720, 1.f / 5040);
  return multiply_add(taylor, r * r, r);
}
INLINE Floats exponential(Floats x) {
  Floats n, rest = exp_parts(x, &n);
  return times_power_of_two(multiply_add(rest, splat(2), splat(2)), n - 1);
}
// For x below 88.
INLINE Floats exp_minus_one(Floats x) {
  Floats n, rest = exp_parts(x, &n), power = times_power_of_two(splat(1), n);
  return multiply_add(rest, power, power - 1);
}

// log((1 + s) / (1 - s)), for |s| up to 1/3.
INLINE Floats log_ratio(Floats s) {
  return s * POLYNOMIAL(s * s, 2, 2.f / 3, 2.f / 5, 2.f / 7, 2.f / 9, 2.f / 11, 2.f / 13);
}
INLINE Floats logarithm(Floats x) {
  enum { BITS_OF_ROOT_HALF = 0x3F3504F3 };
  Ints exponent = (Ints)((Words)x - BITS_OF_ROOT_HALF) >> 23;
  Floats mantissa = (Floats)((Words)x - ((Words)exponent << 23));
  Floats y = multiply_add(to_floats(exponent), splat(LN_2), log_ratio((mantissa - 1) / (mantissa + 1)));
  y = choose(x < INFINITY, y, x);
  return choose(x < 0, splat(NAN), choose(x == 0, splat(-INFINITY), y));
}

// sin(x + half_turns * pi), where the offset is 0 or 1/2.
INLINE Floats shifted_sine(Floats x, float half_turns, float (*exact)(float)) {
  if (any(absolute(x) > 4096)) return each_lane(exact, x);
  Floats n = round_even(multiply_add(x, splat(0.318309886f), splat(half_turns))), m = n - half_turns;
  Floats r = multiply_add(m, splat(-3.140625f), x);
  r = multiply_add(m, splat(-9.675025939941406e-4f), r);
  r = multiply_add(m, splat(-1.509957990978376e-7f), r);
  Floats taylor = POLYNOMIAL(r * r, 1, -1.f / 6, 1.f / 120, -1.f / 5040, 1.f / 362880,
                             -1.f / 39916800, 1.f / 6227020800.f);
  return (Floats)((Words)(r * taylor) ^ (Words)round_to_ints(n) << 31);
}

INLINE Floats sigmoid(Floats x) { return 1 / (1 + power_of_two(x * -LOG2_E)); }
INLINE Floats silu(Floats x) { return x / (1 + power_of_two(x * -LOG2_E)); }
INLINE Floats hyperbolic_tangent(Floats x) {
  Floats grown = exp_minus_one(lower(splat(20), 2 * absolute(x)));
  return with_sign(grown / (grown + 2), x);
}
INLINE Floats softplus(Floats x) {
  Floats small = exponential(-absolute(x));
  return higher(splat(0), x) + log_ratio(small / (small + 2));
}
INLINE Floats hardsigmoid(Floats x) {
  return clamp(multiply_add(x, splat(1.f / 6), splat(0.5f)), splat(0), splat(1));
}
INLINE Floats hardswish(Floats x) { return x * hardsigmoid(x); }

// The chance that a standard normal number exceeds x >= 0, from a fit of its logarithm. The
// relative error is 3e-6 up to 2, and 7e-5 at 6, where the chance is 1e-9.
INLINE Floats normal_tail(Floats x) {
  return power_of_two(POLYNOMIAL(x, -1, -1.15115084f, -0.458871181f, -0.0533331989f, 0.00804364292f,
                                 -7.48114676e-4f, 2.27383451e-5f, 2.39467615e-6f, -1.83940563e-7f));
}
INLINE Floats gelu(Floats x) {
  Floats tail = normal_tail(absolute(x));
  return x * choose(x < 0, tail, 1 - tail);
}
INLINE Floats approx_gelu(Floats x) {
  const float linear = -1.59576912f * LOG2_E;
  return x / (1 + power_of_two(x * POLYNOMIAL(x * x, linear, linear * 0.044715f)));
}
INLINE Floats error_function(Floats x) {
  Floats taylor = POLYNOMIAL(x * x, 1, -1.f / 3, 1.f / 10, -1.f / 42, 1.f / 216, -1.f / 1320,
                             1.f / 9360, -1.f / 75600, 1.f / 685440);
  Floats far = multiply_add(normal_tail(absolute(x) * 1.41421356f), splat(-2), splat(1));
  return choose(absolute(x) < 0.9f, x * 1.12837917f * taylor, with_sign(far, x));
}

INLINE Floats power(Floats x, Floats y) {
  Floats exponent = y * logarithm(x);
  // The error grows with the exponent. This test also catches every special case.
  if (!any(~(absolute(exponent) < 16))) return exponential(exponent);
  EACH_LANE(i) x[i] = powf(x[i], y[i]);
  return x;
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
