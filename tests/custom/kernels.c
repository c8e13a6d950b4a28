// Users' kernels for the tests.
#include <pthread.h>
#include <stdint.h>

#define KERNEL(name)                                                                               \
  int32_t name(void *const *tensors, const int64_t *integers, const double *floats, int64_t first, \
               int64_t end)

// Fails at 666.
KERNEL(affine) {
  const float *x = tensors[0];
  float *y = tensors[1];
  for (int64_t i = first; i < end; i++) {
    if (x[i] == 666) return -7;
    y[i] = x[i] * (float)floats[0] + (float)integers[0];
  }
  return 0;
}

KERNEL(negate) {
  for (int64_t i = first; i < end; i++) ((float *)tensors[1])[i] = -((const float *)tensors[0])[i];
  return 0;
}

// For each row: the sum of the elements that are kept, and their count.
KERNEL(kept) {
  const float *x = tensors[0];
  const int32_t *keep = tensors[1];
  float *sums = tensors[2];
  int32_t *counts = tensors[3];
  for (int64_t row = first; row < end; row++) {
    sums[row] = 0, counts[row] = 0;
    for (int64_t i = 0; i < integers[0]; i++)
      if (keep[i]) sums[row] += x[row * integers[0] + i], counts[row]++;
  }
  return 0;
}

// Slow enough for every thread to arrive.
KERNEL(thread_ids) {
  for (int64_t i = first; i < end; i++)
    for (int turn = 0; turn < 100000; turn++)
      ((volatile int64_t *)tensors[1])[i] = (int64_t)pthread_self();
  return 0;
}
