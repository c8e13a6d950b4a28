// Depthwise convolution of bytes, for the dot step of dot_int8.c. Four taps of 4 * LANES channels
// are zipped into four vectors, in an order that narrowing the sums undoes: see `zip_bytes`.
//
// Channels that would fill no more than half the lanes fill them with 2 or 4 `parts` of the row.
#include "kernels.h"

enum { TAPS = 4, WIDEST = 7 };

typedef struct Slider {
  // Sums for the pixel in hand, and for the next ones that share its last inputs.
  Floats sums[WIDEST][4];
  // These are kept only if one step takes all the rows of the kernel.
  Weights weights[WIDEST][4];
  const char *taps[TAPS];
} Slider;

INLINE void load_step(const Strip *s, Slider *slider, const int64_t *taps, const char *weights,
                      const int width) {
  UNROLLED(t, TAPS) slider->taps[t] = s->input + taps[t];
  EACH_REGISTER(width, 4)
    slider->weights[i][v] = as_weights(load(weights + (4 * i + v) * VECTOR_BYTES));
}

// Adds the last `stride` columns of a pixel's taps to the sums from `first` on.
INLINE void add_columns(const Strip *s, Slider *slider, int64_t offset, int64_t part_step,
                        const int first, const int parts, const int width, const int stride) {
  UNROLL for (int tap = width - stride; tap < width; tap++, offset += s->pixel) {
    if (tap < first * stride) continue;
    Ints x[TAPS];
    UNROLLED(t, TAPS) x[t] = load_parts(slider->taps[t] + offset, part_step, parts);
    if (s->flip)
      UNROLLED(t, TAPS) x[t] ^= s->flip;
    zip_bytes(x);
    UNROLLED(v, 4) {
      const Input input = as_input((Floats)x[v]);
      UNROLL for (int i = first; i <= tap / stride; i++) slider->sums[i][v] =
          accumulate(slider->sums[i][v], input, slider->weights[tap - i * stride][v]);
    }
  }
}

INLINE void advance(const Strip *s, Slider *slider, int64_t offset, int64_t part_step,
                    const int first, const bool one_step, const int parts, const int width,
                    const int stride) {
  const int last = (width - 1) / stride;
  EACH_REGISTER(last, 4) slider->sums[i][v] = slider->sums[i + 1][v];
  const char *start = s->start, *weights = s->weights;
  OPAQUE(start);
  UNROLLED(v, 4) slider->sums[last][v] = load(start + v * VECTOR_BYTES);
  const int64_t *taps = s->taps;
  do {
    if (!one_step) load_step(s, slider, taps, weights, width);
    add_columns(s, slider, offset, part_step, first, parts, width, stride);
    weights += 4 * width * VECTOR_BYTES;
  } while (!one_step && (taps += TAPS) < s->taps_end);
}

// Sums that something else will finish go to scratch, in the order of their channels.
static void store_unzipped(char *out, int64_t part_step, const Floats sums[4], int parts) {
  const int pieces = LANES / 4 / parts;
  for (int piece = 0; piece < LANES / 4; piece++)
    UNROLLED(v, 4)
      memcpy(out + piece / pieces * part_step + 16 * (piece % pieces * 4 + v),
             (const char *)&sums[v] + 16 * piece, 16);
}

INLINE void end_pixel(const Strip *s, const Floats sums[4], char *out, int64_t part_step,
                      const int parts) {
  Registers x;
  const char *scale = s->ending.scale;
  if (__builtin_expect(!scale, 0)) {
    store_unzipped(out, part_step, (Floats[]){sums[0], sums[1], sums[2], sums[3]}, parts);
    return;
  }
  OPAQUE(scale);
  UNROLLED(v, 4) x[0][v] = to_floats((Ints)sums[v]) * load(scale + v * VECTOR_BYTES);
  clamp_registers(&s->ending, x, 1, 4);
  Ints whole[4];
  UNROLLED(v, 4) whole[v] = round_to_ints(x[0][v]);
  const Ints bytes = saturate_zipped(whole, splat_int(s->ending.zero_points)) ^ s->ending.flip;
  UNROLLED(part, parts)
    store_quarters(out + part * part_step, bytes, 4 / parts * part, 4 / parts,
                   s->columns - (4 / parts - 1) * LANES);
}

INLINE void slide(const Strip *strip, int64_t count, const bool one_step, const int parts,
                  const int width, const int stride) {
  const Strip s = *strip;
  // Parts overlap if they do not divide the row.
  const int64_t apart = count / parts, pixels = count - (parts - 1) * apart,
                step = stride * s.pixel;
  const int last = (width - 1) / stride;
  Slider slider = {0};
  if (one_step) load_step(&s, &slider, s.taps, s.weights, width);
  int64_t offset = (width - stride) * s.pixel - last * step;
  UNROLL for (int first = last; first; first--, offset += step)
      advance(&s, &slider, offset, apart * step, first, one_step, parts, width, stride);
  char *out = s.out;
  for (int64_t left = pixels; left; left--, offset += step, out += s.out_pixel) {
    advance(&s, &slider, offset, apart * step, 0, one_step, parts, width, stride);
    end_pixel(&s, slider.sums[0], out, apart * s.out_pixel, parts);
  }
}

INLINE void slide_parts(const Strip *s, int64_t count, const bool one_step, const int width,
                        const int stride) {
  if (LANES >= 16 && s->columns <= LANES)
    slide(s, count, one_step, 4, width, stride);
  else if (LANES >= 8 && s->columns <= 2 * LANES)
    slide(s, count, one_step, 2, width, stride);
  else
    slide(s, count, one_step, 1, width, stride);
}

#define STRIP_FUNCTION(width, stride)                                                              \
  static void strip_##width##_##stride(const Strip *s, int64_t count) {                            \
    width == 3 && s->taps + TAPS == s->taps_end ? slide_parts(s, count, true, width, stride)       \
                                                : slide_parts(s, count, false, width, stride);     \
  }
STRIP_SHAPES(STRIP_FUNCTION)
#define STRIP_ENTRY(width, stride) strip_##width##_##stride,
#define DOT_STRIPS .strips = {STRIP_SHAPES(STRIP_ENTRY)}, .taps = TAPS
