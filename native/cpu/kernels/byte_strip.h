// Depthwise convolution of bytes, with the dot of dot_int8.c. That dot sums the four bytes of a
// lane, but neighbouring bytes of a pixel belong to different channels. So the inputs of four taps
// are interleaved ("zipped") until each lane holds four taps of one channel: the vectors a0 a1 ..,
// b0 b1 .., c0 c1 .. and d0 d1 .. become lanes (a0 b0 c0 d0), (a1 b1 c1 d1) and so on. `zip_bytes`
// leaves the channels out of order, and narrowing the sums to bytes puts them back.
//
// If the channels would fill half of the lanes or fewer, the row is cut into 2 or 4 `parts`, which
// are computed side by side in one vector.
#include "kernels.h"

enum { TAPS = 4, WIDEST = 7 };

// The compile-time constants of a loop. In a `lean` one the filter has four rows or fewer, so its
// weights stay in registers, and the results are bytes that need no clamp. Unless it `shifts`, no
// bytes are flipped and the results have no zero point, as with unsigned bytes after a ReLU.
typedef struct Variant {
  int width, stride, parts;
  bool lean, shifts;
} Variant;

// What stays in registers as the filter slides along a row.
typedef struct Slider {
  // Sums for the current pixel, and for the next ones that share its last inputs.
  Floats sums[WIDEST][4];
  Weights weights[WIDEST][4];
  const char *taps[TAPS];
  int64_t part_stride;
} Slider;

INLINE void load_word(const Strip *s, Slider *slider, const int64_t *taps, const char *weights,
                      const int width) {
  UNROLLED(t, TAPS) slider->taps[t] = s->input + taps[t];
  EACH_REGISTER(width, 4)
    slider->weights[i][v] = as_weights(load(weights + (4 * i + v) * VECTOR_BYTES));
}

// Adds the last `stride` columns of a pixel's taps to the sums from `first` on.
INLINE void add_columns(const Strip *s, Slider *slider, int64_t offset, const int first,
                        const Variant is) {
  UNROLL for (int tap = is.width - is.stride; tap < is.width; tap++, offset += s->pixel) {
    if (tap < first * is.stride) continue;
    Ints x[TAPS];
    UNROLLED(t, TAPS) x[t] = load_parts(slider->taps[t] + offset, slider->part_stride, is.parts);
    if (is.shifts)
      UNROLLED(t, TAPS) x[t] ^= s->flip;
    zip_bytes(x);
    UNROLLED(v, 4) {
      const Input input = as_input((Floats)x[v]);
      UNROLL for (int i = first; i <= tap / is.stride; i++) slider->sums[i][v] =
          accumulate(slider->sums[i][v], input, slider->weights[tap - i * is.stride][v]);
    }
  }
}

INLINE void advance(const Strip *s, Slider *slider, int64_t offset, const int first,
                    const Variant is) {
  const int last = (is.width - 1) / is.stride;
  EACH_REGISTER(last, 4) slider->sums[i][v] = slider->sums[i + 1][v];
  const char *start = s->start, *weights = s->weights;
  OPAQUE(start);
  UNROLLED(v, 4) slider->sums[last][v] = load(start + v * VECTOR_BYTES);
  const int64_t *taps = s->taps;
  do {
    if (!is.lean) load_word(s, slider, taps, weights, is.width);
    add_columns(s, slider, offset, first, is);
    weights += 4 * is.width * VECTOR_BYTES;
  } while (!is.lean && (taps += TAPS) < s->taps_end);
}

// Sums whose epilogue comes later go to scratch, in the order of their channels.
INLINE void store_unzipped(char *out, int64_t part_stride, const Floats sums[4], const int parts) {
  const int pieces = LANES / 4 / parts;
  Floats copy[4];
  UNROLLED(v, 4) copy[v] = sums[v];
  EACH_REGISTER(LANES / 4, 4)
    memcpy(out + i / pieces * part_stride + 16 * (i % pieces * 4 + v),
           (const char *)&copy[v] + 16 * i, 16);
}

INLINE void store_pixel(const Strip *s, const Floats sums[4], char *out, int64_t part_stride,
                        const Variant is) {
  const char *scale = s->epilogue.scale;
  if (!is.lean && !scale) {
    store_unzipped(out, part_stride, sums, is.parts);
    return;
  }
  Registers x;
  OPAQUE(scale);
  UNROLLED(v, 4) x[0][v] = to_floats((Ints)sums[v]) * load(scale + v * VECTOR_BYTES);
  if (!is.lean) clamp_registers(&s->epilogue, x, 1, 4);
  Ints whole[4];
  UNROLLED(v, 4) whole[v] = round_to_ints(x[0][v]);
  const Ints bytes =
      is.shifts ? saturate_zipped(whole, splat_int(s->epilogue.zero_points)) ^ s->epilogue.flip
                : saturate_zipped(whole, splat_int(0));
  const int quarters = 4 / is.parts;
  UNROLLED(part, is.parts)
    store_quarters(out + part * part_stride, bytes, quarters * part, quarters,
                   s->columns - (quarters - 1) * LANES);
}

INLINE void convolve(const Strip *strip, int64_t count, const Variant is) {
  const Strip s = *strip;
  // Parts overlap if they do not divide the row.
  const int64_t apart = count / is.parts, pixels = count - (is.parts - 1) * apart,
                pitch = is.stride * s.pixel;
  const int last = (is.width - 1) / is.stride;
  Slider slider = {.part_stride = apart * pitch};
  if (is.lean) load_word(&s, &slider, s.taps, s.weights, is.width);
  for (int64_t y = 0; y < s.rows; y++) {
    int64_t offset = y * s.row + (is.width - is.stride) * s.pixel - last * pitch;
#define LEAD_IN(first)                                                                             \
  (void)(first <= last ? advance(&s, &slider, offset, first, is), offset += pitch : 0)
    LEAD_IN(6), LEAD_IN(5), LEAD_IN(4), LEAD_IN(3), LEAD_IN(2), LEAD_IN(1);
    char *out = s.out + y * s.out_row;
    for (int64_t left = pixels; left; left--, offset += pitch, out += s.out_pixel) {
      advance(&s, &slider, offset, 0, is);
      store_pixel(&s, slider.sums[0], out, apart * s.out_pixel, is);
    }
  }
}

INLINE void convolve_in_parts(const Strip *s, int64_t count, const int width, const int stride,
                              const int parts) {
  if (width != 3 || s->taps + TAPS < s->taps_end || !s->epilogue.scale || s->epilogue.clamps)
    convolve(s, count, (Variant){width, stride, parts, false, true});
  else if (s->flip || s->epilogue.flip || s->epilogue.zero_points)
    convolve(s, count, (Variant){width, stride, parts, true, true});
  else
    convolve(s, count, (Variant){width, stride, parts, true, false});
}

INLINE void convolve_shape(const Strip *s, int64_t count, const int width, const int stride) {
  if (LANES >= 16 && s->columns <= LANES)
    convolve_in_parts(s, count, width, stride, 4);
  else if (LANES >= 8 && s->columns <= 2 * LANES)
    convolve_in_parts(s, count, width, stride, 2);
  else
    convolve_in_parts(s, count, width, stride, 1);
}

#define STRIP_FUNCTION(width, stride)                                                              \
  static void strip_##width##_##stride(const Strip *s, int64_t count) {                            \
    convolve_shape(s, count, width, stride);                                                       \
  }
STRIP_SHAPES(STRIP_FUNCTION)
#define STRIP_ENTRY(width, stride) strip_##width##_##stride,
#define DOT_STRIPS .strips = {STRIP_SHAPES(STRIP_ENTRY)}, .taps = TAPS
