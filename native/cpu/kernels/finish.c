// Turns sums of products, still in L1, into a kernel's output.
#include "functions.h"
#include "kernels.h"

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

// Runs `body` for each vector of each row. Whole vectors get a loop without masks.
#define EACH_VECTOR(sums, row_setup, body)                                                         \
  for (int64_t row = 0; row < (sums).rows; row++) {                                                \
    const char *values = (sums).values + row * (sums).stride;                                      \
    row_setup;                                                                                     \
    int64_t c = 0;                                                                                 \
    for (const int64_t left = LANES; c + LANES <= (sums).columns; c += LANES) body                 \
    if (c < (sums).columns) {                                                                      \
      const int64_t left = (sums).columns - c;                                                     \
      body                                                                                         \
    }                                                                                              \
  }

INLINE void finish_real(const Call *call, const Sums sums, const int64_t activation, const bool bare) {
  const Finish *finish = call->parameters;
  const bool scales = !bare && call->data[SCALE], integer = finish->integer;
  const bool adds = !bare && call->data[RESIDUAL], limits = !bare && clamps(finish);
  const Floats low = splat((float)finish->low), high = splat((float)finish->high);
  Scaling scaling;
  if (scales) load_scaling(call, &sums, &scaling);
  EACH_VECTOR(
      sums,
      char *out = sums.out[row] + 4 * sums.column;
      const char *residual = adds ? sums.residual[row] + 4 * sums.column : NULL;
      Floats row_scale = splat(!bare && sums.row_scales ? sums.row_scales[row] : 1),
      {
        Floats x = load(values + 4 * c);
        if (scales)
          x = (integer ? to_floats((Ints)x) : x) * (row_scale * scaling.scale[c / LANES]) +
              scaling.bias[c / LANES];
        if (adds) x += load_up_to(residual + 4 * c, left);
        if (limits) x = clamp(x, low, high);
        store_up_to(out + 4 * c, activate(activation, x), left);
      })
}

// An output of 4-byte elements takes the integers as floats, without the zero point.
INLINE void finish_rounded(const Call *call, const Sums sums, const bool integer, const bool adds,
                           const int64_t size) {
  const Finish *finish = call->parameters;
  const Floats low = splat((float)finish->low), high = splat((float)finish->high);
  const Floats first_low = splat((float)finish->first_low), first_high = splat((float)finish->first_high);
  const float first_scale = (float)finish->first_scale, output_scale = (float)finish->output_scale;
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
          x = round_even(clamp(x, first_low, first_high)) * first_scale;
          x = (x + other * residual_scale) / output_scale;
        }
        x = clamp(x, low, high);
        if (size == 1)
          store_bytes(out + c, round_to_ints(x) + zero_point, left);
        else
          store_up_to(out + 4 * c, round_even(x), left);
      })
}

void finish_sums(const Call *call, const Sums *sums) {
  const Finish *finish = call->parameters;
  bool integer = finish->integer, adds = call->data[RESIDUAL];
  if (finish->rounds) {
    int64_t size = call->operands[OUT].size;
    if (integer && !adds && size == 1) finish_rounded(call, *sums, true, false, 1);
    else if (integer && adds && size == 1) finish_rounded(call, *sums, true, true, 1);
    else if (integer && !adds) finish_rounded(call, *sums, true, false, 4);
    else if (!adds && size == 1) finish_rounded(call, *sums, false, false, 1);
    else finish_rounded(call, *sums, integer, adds, size);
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
