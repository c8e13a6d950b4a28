// One instruction loads a band of up to 16 evenly spaced rows into a matrix register. This cuts a
// chunk's rows into such bands.
#pragma once

#include "kernels.h"

enum { BAND_SIDE = 16 };

// Bands of nearly equal height cover each run of rows. A run's last band overlaps the one before.
INLINE void list_bands(Bands *bands, const char *const *rows, int64_t count, int64_t run,
                       int depth) {
  int per_run = (int)(run + BAND_SIDE - 1) / BAND_SIDE;
  // Bands are multiplied in pairs.
  if (run == count && per_run > 1) per_run += per_run % 2;
  const int height = ((int)run + per_run - 1) / per_run;
  bands->height = height, bands->depth = depth, bands->count = 0;
  bands->stride = run > 1 ? rows[1] - rows[0] : 0;
  for (int first = 0; first < count; first += (int)run)
    for (int done = 0; done < run; done += height) {
      const int row = (int)least(done, run - height);
      bands->list[bands->count++] = (Band){rows[first + row], first + row, done - row};
    }
}

// The words that one instruction takes from a tap that is read in place: it must not pass the end.
INLINE int depth_in_place(int words) {
  int depth = BAND_SIDE;
  while (words % depth) depth--;
  return depth;
}

// The rows that are evenly spaced in the input, or 0 if it costs less to gather them.
INLINE int64_t run_in_place(const Call *call, int64_t longest) {
  const Gemm *gemm = call->parameters;
  const Operand *input = &call->operands[INPUT];
  const int64_t width = call->task->width;
  if (gemm->images) return 0;
  const bool even =
      width == 1 || input->row * gemm->stride_y == width * input->pixel * gemm->stride_x;
  if (!even && (width > longest || width < 7)) return 0;
  const float taps = (float)(gemm->tap_rows * gemm->tap_columns), words = (float)gemm->words;
  // For each row: cycles for one panel, and to gather it. Few rows leave the multiplier waiting.
  const float in_place = taps * words / (float)depth_in_place((int)gemm->words) * 2 *
                         (!even && width < 13 ? 13.f / (float)width : 1);
  const float gathered = (float)call->operands[WEIGHTS].width / BAND_SIDE * 2;
  const float gathering = 4 + 2 * taps * ceilf(words / LANES);
  const float panels = ceilf((float)(call->c1 - call->c0) / (float)(gemm->panel * gemm->groups));
  return (in_place - gathered) * panels > gathering ? 0 : even ? longest : width;
}
