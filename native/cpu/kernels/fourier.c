// Fourier transforms of real rows, and their inverses, for lengths with no prime factor above 13.
//
// A group of rows is transposed into scratch, so that each number becomes a run with an element for
// each row. Stockham's passes then work on ever longer runs, and leave the results in order. A real
// signal of even length is taken as half as many complex numbers, whose spectrum is then untangled.
#include "kernels.h"

enum { ROOTS = 2, WORK, MOST_RADIX = 13 };

typedef struct Complex {
  Floats real, imaginary;
} Complex;

// Runs of complex numbers, which start `step` floats apart.
typedef struct Runs {
  float *real, *imaginary;
  int64_t step;
} Runs;

typedef struct Transform {
  // exp(-2 pi i k / length) for each k.
  const char *roots;
  float *work;
  // `count` is the length of the complex transform.
  int64_t length, count, rows;
} Transform;

INLINE Complex sum(Complex a, Complex b) {
  return (Complex){a.real + b.real, a.imaginary + b.imaginary};
}
INLINE Complex scaled(Complex a, float x) { return (Complex){a.real * x, a.imaginary * x}; }
INLINE Complex less(Complex a, Complex b) {
  return (Complex){a.real - b.real, a.imaginary - b.imaginary};
}
INLINE Complex conjugate(Complex a) { return (Complex){a.real, -a.imaginary}; }
INLINE Complex times_minus_i(Complex a) { return (Complex){a.imaginary, -a.real}; }
INLINE Complex product(Complex a, Complex b) {
  return (Complex){multiply_add(a.real, b.real, -(a.imaginary * b.imaginary)),
                   multiply_add(a.real, b.imaginary, a.imaginary * b.real)};
}
INLINE Complex plus_scaled(Complex total, Complex a, Floats x) {
  return (Complex){multiply_add(a.real, x, total.real),
                   multiply_add(a.imaginary, x, total.imaginary)};
}

INLINE Complex root(Transform t, int64_t k) {
  return (Complex){splat(load_float(t.roots + 8 * k)), splat(load_float(t.roots + 8 * k + 4))};
}

INLINE Complex read_run(Runs runs, int64_t run, int64_t i) {
  return (Complex){load(runs.real + run * runs.step + i),
                   load(runs.imaginary + run * runs.step + i)};
}

INLINE void write_run(Runs runs, int64_t run, int64_t i, Complex z, int64_t left) {
  store_up_to(runs.real + run * runs.step + i, z.real, left);
  store_up_to(runs.imaginary + run * runs.step + i, z.imaginary, left);
}

// A transform of length `radix`. An odd one needs the first half of its own roots.
INLINE void butterfly(Complex *x, const Complex *roots, const int radix) {
  Complex sums[MOST_RADIX], differences[MOST_RADIX];
  if (radix % 2 == 0) {
    UNROLLED(j, radix / 2)
      sums[j] = sum(x[j], x[j + radix / 2]), differences[j] = less(x[j], x[j + radix / 2]);
    x[0] = sums[0], x[1] = differences[0];
    if (radix == 2) return;
    const Complex turned = times_minus_i(differences[1]);
    x[0] = sum(sums[0], sums[1]), x[1] = sum(differences[0], turned);
    x[2] = less(sums[0], sums[1]), x[3] = less(differences[0], turned);
    return;
  }
  const Complex first = x[0];
  UNROLLED(j, radix / 2) {
    sums[j] = sum(x[j + 1], x[radix - 1 - j]), differences[j] = less(x[j + 1], x[radix - 1 - j]);
    x[0] = sum(x[0], sums[j]);
  }
  UNROLLED(k, radix / 2) {
    Complex even = first, odd = {0};
    UNROLLED(j, radix / 2) {
      const int turn = (j + 1) * (k + 1) % radix;
      const Complex w = turn <= radix / 2 ? roots[turn] : conjugate(roots[radix - turn]);
      even = plus_scaled(even, sums[j], w.real),
      odd = plus_scaled(odd, differences[j], w.imaginary);
    }
    x[k + 1] = less(even, times_minus_i(odd)), x[radix - 1 - k] = sum(even, times_minus_i(odd));
  }
}

// Takes `whole` from transforms of length `size` to `parts` of a radix less. The transposed pass
// goes from `parts` to `whole`, and all of those in reverse order make the same transform.
INLINE void pass_of(Transform t, Runs whole, Runs parts, int64_t size, const bool transposed,
                    const int radix) {
  const int64_t rest = size / radix, unit = t.length / size, run = parts.step;
  Complex roots[MOST_RADIX], twiddles[MOST_RADIX], x[MOST_RADIX];
  UNROLLED(j, radix / 2 + 1) roots[j] = root(t, t.length / radix * j);
  for (int64_t p = 0; p < rest; p++) {
    UNROLLED(j, radix) twiddles[j] = root(t, unit * p * j);
    for (int64_t i = 0; i < run; i += LANES) {
      UNROLLED(j, radix)
        x[j] = transposed ? read_run(parts, radix * p + j, i) : read_run(whole, p + j * rest, i);
      if (!transposed) butterfly(x, roots, radix);
      UNROLLED(j, radix)
        if (j) x[j] = product(x[j], twiddles[j]);
      if (transposed) butterfly(x, roots, radix);
      UNROLLED(j, radix)
        write_run(transposed ? whole : parts, transposed ? p + j * rest : radix * p + j, i, x[j],
                  run - i);
    }
  }
}

#define RADICES(X) X(4) X(2) X(3) X(5) X(7) X(11) X(13)

static void pass(Transform t, Runs whole, Runs parts, int64_t size, bool transposed, int radix) {
  switch (radix) {
#define RADIX_CASE(n) \
  case n: return transposed ? pass_of(t, whole, parts, size, true, n) : pass_of(t, whole, parts, size, false, n);
    RADICES(RADIX_CASE)
  }
}

// For an even length: from the complex transform to the real signal's bins, or back.
INLINE void untangle(Transform t, Runs from, Runs to, const bool inverse) {
  const float scale = inverse ? 1 / (float)t.length : 0.5f;
  for (int64_t k = 0; k <= t.count / 2; k++) {
    const Complex a = scaled(read_run(from, k, 0), scale);
    const Complex b = conjugate(scaled(read_run(from, k || inverse ? t.count - k : 0, 0), scale));
    const Complex w = times_minus_i(root(t, k));
    const Complex even = sum(a, b), odd = product(less(a, b), inverse ? conjugate(w) : w);
    write_run(to, k, 0, sum(even, odd), t.rows);
    write_run(to, t.count - k, 0, conjugate(less(even, odd)), t.rows);
  }
}

// For an odd length, the bins are the first half of the transform, and the rest mirrors them.
INLINE void mirror(Transform t, Runs from, Runs to, const bool inverse) {
  for (int64_t k = 0; k <= t.count / 2; k++) {
    const Complex z = scaled(read_run(from, k, 0), inverse ? 1 / (float)t.length : 1);
    write_run(to, k, 0, z, t.rows);
    if (inverse && k) write_run(to, t.count - k, 0, conjugate(z), t.rows);
  }
}

// The bins that are their own mirror images have no imaginary part.
INLINE void clear_ends(Transform t, Runs bins) {
  store_up_to(bins.imaginary, splat(0), t.rows);
  if (t.count < t.length) store_up_to(bins.imaginary + t.count * bins.step, splat(0), t.rows);
}

// There are two buffers, each of two planes. Their odd sizes keep them in different cache sets.
INLINE Runs planes(Transform t, int buffer) {
  const int64_t plane = ((t.count + 1) * t.rows + 63) / 64 * 64 + 5 * 16;
  float *first = t.work + 2 * plane * (buffer % 2);
  return (Runs){first, first + plane, t.rows};
}

INLINE Runs interleaved(Runs runs) {
  return (Runs){runs.real, runs.real + runs.step, 2 * runs.step};
}
// Swapping the parts before and after a transform inverts it.
INLINE Runs swapped(Runs runs) { return (Runs){runs.imaginary, runs.real, runs.step}; }

INLINE void transform_rows(const Call *call, Transform t, int64_t y, const int *radices, int passes,
                           const bool inverse) {
  const bool is_even = t.count < t.length;
  const Runs signal = is_even ? interleaved(planes(t, 0)) : planes(t, 0);
  const Runs spectrum = planes(t, passes), bins = interleaved(planes(t, passes + 1));
  const Operand *input = &call->operands[INPUT], *out = &call->operands[OUT];
  const int64_t bin_floats = t.length / 2 * 2 + 2;
  const Strides transposed = {4 * t.rows, 4};
  copy_matrix((char *)(inverse ? bins : signal).real, transposed, at(call, INPUT, y, 0, 0),
              (Strides){4, input->row}, inverse ? bin_floats : t.length, t.rows, 4);
  if (inverse) {
    clear_ends(t, bins);
    is_even ? untangle(t, bins, spectrum, true) : mirror(t, bins, spectrum, true);
  } else if (!is_even) {
    memset(signal.imaginary, 0, (size_t)(4 * t.count * t.rows));
  }
  for (int turn = 0; turn < passes; turn++) {
    const int i = inverse ? passes - 1 - turn : turn;
    Runs whole = i ? planes(t, i) : signal, parts = planes(t, i + 1);
    int64_t size = t.count;
    for (int j = 0; j < i; j++) size /= radices[j], whole.step *= radices[j];
    parts.step *= t.count / size;
    pass(t, inverse ? swapped(whole) : whole, inverse ? swapped(parts) : parts, size, inverse,
         radices[i]);
  }
  if (!inverse) {
    is_even ? untangle(t, spectrum, bins, false) : mirror(t, spectrum, bins, false);
    clear_ends(t, bins);
  }
  copy_matrix(at(call, OUT, y, 0, 0), (Strides){out->row, 4},
              (char *)(inverse ? signal : bins).real, (Strides){4, transposed.row}, t.rows,
              call->task->channels, 4);
}

// The bins take more floats than the signal, which tells the direction.
KERNEL(fourier) {
  const int64_t length = call->operands[ROOTS].channels / 2;
  Transform t = {call->data[ROOTS], (float *)call->scratch, length,
                 length % 2 ? length : length / 2, LANES};
  int radices[64], passes = 0;
  int64_t rest = t.count;
#define TAKE_RADIX(n) for (; rest % n == 0; rest /= n) radices[passes++] = n;
  RADICES(TAKE_RADIX)
  while (t.rows > 1 &&
         (call->data[WORK] || 16 * ((t.count + 1) * t.rows + FOURIER_SLACK) > KERNEL_SCRATCH))
    t.rows /= 2;
  for (int64_t y = call->y0; y < call->y1; y += t.rows) {
    t.rows = least(t.rows, call->y1 - y);
    if (call->data[WORK]) t.work = (float *)at(call, WORK, y, 0, 0);
    call->task->channels == length ? transform_rows(call, t, y, radices, passes, true)
                                   : transform_rows(call, t, y, radices, passes, false);
  }
}
