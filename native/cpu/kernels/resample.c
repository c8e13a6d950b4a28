// Bilinear interpolation.
#include "kernels.h"

enum { ROWS = 2, ROW_WEIGHTS, COLUMNS, COLUMN_WEIGHTS };

// The two pixels along an axis, as offsets, and their weights. Those add up to exactly 1, and only
// the lighter product is rounded, so that a flat region stays flat.
typedef struct Pair {
  int64_t heavy, light;
  float heavy_weight, light_weight;
} Pair;

INLINE Pair pair_at(const Call *call, int positions, int weights, int64_t i, int64_t stride) {
  const float weight = load_float(call->data[weights] + 4 * i), rest = 1 - weight;
  const int64_t near = load_int(call->data[positions] + 4 * i) * stride;
  // A weight of 0 ignores the far side, which may not exist or be finite.
  const int64_t far = near + (rest != 1) * stride;
  return weight > 0.5f ? (Pair){far, near, weight, rest} : (Pair){near, far, rest, 1 - rest};
}

INLINE Floats blend(Floats heavy, Floats light, Pair pair) {
  if (pair.light_weight == 0) return heavy;
  const Floats mixed = multiply_add(heavy, splat(pair.heavy_weight), light * pair.light_weight);
  return FUSES ? mixed : choose(heavy == light, heavy, mixed);
}

KERNEL(resample) {
  const Operand *image = &call->operands[INPUT];
  const int64_t columns = call->c1 - call->c0, pixel = image->pixel,
                out_pixel = call->operands[OUT].pixel;
  const char *input = at(call, INPUT, 0, 0, call->c0);
  for (int64_t y = call->y0, width = call->task->width; y < call->y1; y++) {
    const Pair down = pair_at(call, ROWS, ROW_WEIGHTS, y, image->row);
    char *out = at(call, OUT, y, 0, call->c0);
    for (int64_t x = 0; x < width; x++, out += out_pixel) {
      const Pair right = pair_at(call, COLUMNS, COLUMN_WEIGHTS, x, pixel);
      for (int64_t c = 0; c < columns; c += LANES) {
        const int64_t left = columns - c;
        Floats sides[2];
        UNROLLED(i, 2) {
          const char *column = input + (i ? right.light : right.heavy) + 4 * c;
          sides[i] = blend(load_up_to(column + down.heavy, left),
                           load_up_to(column + down.light, left), down);
        }
        store_up_to(out + 4 * c, blend(sides[0], sides[1], right), left);
      }
    }
  }
}
