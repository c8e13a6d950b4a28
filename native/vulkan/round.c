#include "round.h"

#include "../cpu/kernels/ops.h"

void PER_ISA(round)(char *to, const char *from, int64_t count, const Rounding *rounding) {
  if (rounding->size == 2) {
    for (int64_t i = 0; i < count; i += LANES)
      store_float16(to + 2 * i, load_up_to(from + 4 * i, count - i));
    return;
  }
  // The names that QUANTIZED uses.
  const int32_t whole = (int32_t)rounding->zero_point;
  const Floats x = splat((float)rounding->scale), y = splat((float)rounding->low - (float)whole),
               z = splat((float)rounding->high - (float)whole);
  for (int64_t i = 0; i < count; i += LANES) {
    const Floats real = load_up_to(from + 4 * i, count - i);
    store_bytes(to + i, QUANTIZED(real), LANES);
  }
}
