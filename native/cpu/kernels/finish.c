// Turns sums of products, still in L1, into a kernel's output.
#include "functions.h"
#include "kernels.h"

void store_tails(int size, char *const *to, const Floats *x, int count, int64_t n, int32_t zero_point) {
  for (int i = 0; i < count; i++) store_as(size, to[i], x[i], n, zero_point);
}

typedef struct Scaling {
  Floats scale[MAX_PANEL / LANES], bias[MAX_PANEL / LANES];
} Scaling;

INLINE void load_scaling(const Call *call, const Sums *sums, Scaling *scaling) {
  for (int64_t c = 0; c < sums->columns; c += LANES) {
    int64_t offset = 4 * (sums->column + c), left = sums->columns - c;
    scaling->scale[c / LANES] = load_up_to(call->data[SCALE] + offset, left);
    scaling->bias[c / LANES] = call->data[BIAS] ? load_up_to(call->data[BIAS] + offset, left) : splat(0);
  }
}

// Runs `body` for each vector of each row. A whole panel needs no loop, and whole vectors no masks.
#define EACH_VECTOR(sums, row_setup, body)                                                         \
  for (int64_t row = 0; row < (sums).rows; row++) {                                                \
    const char *values = (sums).values + row * (sums).stride;                                      \
    row_setup;                                                                                     \
    int64_t c = 0, left = LANES;                                                                   \
    if ((sums).columns == 4 * LANES) {                                                             \
      UNROLL for (; c < 4 * LANES; c += LANES) body                                                \
      continue;                                                                                    \
    }                                                                                              \
    for (; c + LANES <= (sums).columns; c += LANES) body                                           \
    if ((left = (sums).columns - c)) body                                                          \
  }

INLINE void finish_real(const Call *call, const Sums sums, const int64_t activation, const bool bare) {
  const Finish *finish = call->parameters;
  const bool scales = !bare && call->data[SCALE], integer = finish->integer;
  const bool adds = !bare && call->data[RESIDUAL], limits = !bare && clamps(finish);
  const bool narrows = WRITES_BFLOAT16 && call->operands[OUT].size == 2;
  const Floats low = splat((float)finish->low), high = splat((float)finish->high);
  Scaling scaling;
  if (scales) load_scaling(call, &sums, &scaling);
  EACH_VECTOR(
      sums,
      char *out = sums.out[row] + (narrows ? 2 : 4) * sums.column;
      const char *residual = adds ? sums.residual[row] + 4 * sums.column : NULL;
      Floats row_scale = splat(!bare && sums.row_scales ? sums.row_scales[row] : 1),
      {
        Floats x = load(values + 4 * c);
        if (scales)
          x = (integer ? to_floats((Ints)x) : x) * (row_scale * scaling.scale[c / LANES]) +
              scaling.bias[c / LANES];
        if (adds) x += load_up_to(residual + 4 * c, left);
        if (limits) x = clamp(x, low, high);
        x = activate(activation, x);
        narrows ? store_bfloat16(out + 2 * c, x, left) : store_up_to(out + 4 * c, x, left);
      })
}

INLINE void finish_rounded(const Call *call, const Sums sums, const bool integer, const bool adds,
                           const int64_t size) {
  const Finish *finish = call->parameters;
  const Floats low = splat((float)finish->low), high = splat((float)finish->high);
  const Floats first_low = splat((float)finish->first_low), first_high = splat((float)finish->first_high);
  const float first_scale = (float)finish->first_scale, unit = (float)finish->unit;
  const float residual_scale = (float)finish->residual_scale;
  const int32_t flip = (int32_t)finish->residual_flip, residual_zero = (int32_t)finish->residual_zero;
  const int32_t zero_point = (int32_t)finish->zero_point;
  Scaling scaling;
  load_scaling(call, &sums, &scaling);
  EACH_VECTOR(
      sums,
      char *out = sums.out[row] + size * sums.column;
      const char *residual = adds ? sums.residual[row] + sums.column : NULL,
      {
        Floats x = load(values + 4 * c);
        x = (integer ? to_floats((Ints)x) : x) * scaling.scale[c / LANES];
        if (adds) {
          Floats other = to_floats((load_bytes(residual + c, left) ^ flip) - residual_zero);
          x = round_even(clamp(x, first_low, first_high)) * first_scale + other * residual_scale;
        }
        x = clamp(x, low, high);
        store_as(size, out + size * c, size == 1 ? x : round_even(x) * unit, left, zero_point);
      })
}

void finish_sums(const Call *call, const Sums *sums) {
  const Finish *finish = call->parameters;
  bool integer = finish->integer, adds = call->data[RESIDUAL];
  if (finish->rounds) {
    if (call->operands[OUT].size == 4) finish_rounded(call, *sums, integer, adds, 4);
    else if (integer && adds) finish_rounded(call, *sums, true, true, 1);
    else finish_rounded(call, *sums, integer, adds, 1);
    return;
  }
  bool bare = !call->data[SCALE] && !adds && !clamps(finish);
  switch (finish->activation) {
#define ACTIVATION_CASE(name)                                                                      \
  case ACTIVATION_##name:                                                                          \
    bare ? finish_real(call, *sums, ACTIVATION_##name, true)                                       \
         : finish_real(call, *sums, ACTIVATION_##name, false);                                     \
    break;
    ACTIVATIONS(ACTIVATION_CASE)
  }
}

// Rounds the input of a product. Both operands have dense channels.
KERNEL(to_bfloat16) {
  const int64_t width = call->step->width, from_pixel = call->operands[INPUT].pixel, to_pixel = call->operands[OUT].pixel;
  int64_t columns = call->c1 - call->c0, pixels = width;
  if (from_pixel == 4 * columns && to_pixel == 2 * columns) columns *= width, pixels = 1;
  for (int64_t y = call->y0; WRITES_BFLOAT16 && y < call->y1; y++) {
    const char *from = at(call, INPUT, y, 0, call->c0);
    char *to = at(call, OUT, y, 0, call->c0);
    for (int64_t x = 0; x < pixels; x++, from += from_pixel, to += to_pixel)
      for (int64_t c = 0; c < columns; c += LANES) store_as(2, to + 2 * c, load_up_to(from + 4 * c, columns - c), columns - c, 0);
  }
}
