// Bilinear interpolation.
#include "kernels.h"

enum { ROWS = 2, ROW_WEIGHTS, COLUMNS, COLUMN_WEIGHTS };

// A weight of 0 ignores the far side, which may not exist or be finite.
INLINE Floats blend(Floats near, Floats far, float weight) {
  return weight == 0 ? near : multiply_add(far, splat(weight), near * (1 - weight));
}

KERNEL(resample) {
  const Operand *image = &call->operands[INPUT];
  const int64_t columns = call->c1 - call->c0, pixel = image->pixel,
                out_pixel = call->operands[OUT].pixel;
  const char *positions = call->data[COLUMNS], *weights = call->data[COLUMN_WEIGHTS];
  for (int64_t y = call->y0, width = call->step->width; y < call->y1; y++) {
    float down = load_float(call->data[ROW_WEIGHTS] + 4 * y);
    const char *upper = at(call, INPUT, load_int(call->data[ROWS] + 4 * y), 0, call->c0);
    const char *lower_row = upper + (down != 0) * image->row;
    char *out = at(call, OUT, y, 0, call->c0);
    for (int64_t x = 0; x < width; x++, out += out_pixel) {
      float right = load_float(weights + 4 * x);
      int64_t near = load_int(positions + 4 * x) * pixel, far = near + (right != 0) * pixel;
      for (int64_t c = 0; c < columns; c += LANES, near += VECTOR_BYTES, far += VECTOR_BYTES) {
        int64_t left = columns - c;
        Floats first =
            blend(load_up_to(upper + near, left), load_up_to(lower_row + near, left), down);
        Floats second =
            blend(load_up_to(upper + far, left), load_up_to(lower_row + far, left), down);
        store_up_to(out + 4 * c, blend(first, second, right), left);
      }
    }
  }
}
