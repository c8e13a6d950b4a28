// A thread pools four channels of one bin, over a batch of its samples.
#version 450
#include "library.h"

layout(constant_id = 0) const int THREADS = 1;
layout(constant_id = 1) const bool TAKES_MAX = false;
layout(local_size_x_id = 0) in;

// Hooks. Pairs are (down, across). A bin's samples are its first position, step, count and weight.
int item_count() { return 0; }
int first_sample() { return 0; }
int sample_count() { return 0; }
ivec2 image_size() { return ivec2(0); }
ivec2 most_samples() { return ivec2(0); }
int image_of(Int item) { return 0; }
vec4 samples_down(Int item) { return vec4(0); }
vec4 samples_across(Int item) { return vec4(0); }
vec4 pixel(Int item, Int image, Int y, Int x) { return vec4(0); }
vec4 load(Int item) { return vec4(0); }
void store(Int item, const vec4 total) {}

vec4 pooled(const vec4 a, const vec4 b) {
  if (!TAKES_MAX) return a + b;
  vec4 larger;
  EACH(i, 4) larger[i] = maximum_float(a[i], b[i]);
  return larger;
}

void main() {
  int item = group_index() * THREADS + int(gl_LocalInvocationID.x), first = first_sample();
  if (!below(item, item_count())) return;
  vec4 down = samples_down(item), across = samples_across(item);
  vec2 asked = vec2(down.z, across.z);
  ivec2 size = image_size(), counts = ivec2(mix(vec2(0), min(asked, most_samples()), greaterThan(asked, vec2(0))));
  int image = image_of(item), count = counts.x * counts.y, end = min(count, first + sample_count());
  if (first > 0 && first >= count) return;
  vec4 total = first == 0 ? vec4(0) : load(item);
  for (int i = first; i < end; i++) {
    vec2 steps = vec2(quotient(i, counts.y), leftover(i, counts.y));
    precise vec2 position = vec2(down.x, across.x) + steps * vec2(down.y, across.y);
    vec4 value = vec4(0);
    if (all(greaterThanEqual(position, vec2(-1))) && all(lessThanEqual(position, vec2(size)))) {
      vec2 inside = clamp(position, vec2(0), vec2(size - 1)), share = inside - floor(inside);
      EACH(k, 4) {
        ivec2 corner = ivec2(k / 2, k % 2), at = min(ivec2(inside) + corner, size - 1);
        vec2 weights = mix(1 - share, share, bvec2(corner));
        vec4 term = pixel(item, image, at.x, at.y) * (weights.x * weights.y);
        value = k == 0 ? term : pooled(value, term);
      }
    }
    total = i == 0 ? value : pooled(total, value);
  }
  store(item, end == count && count > 0 ? total * (down.w * across.w) : total);
}
