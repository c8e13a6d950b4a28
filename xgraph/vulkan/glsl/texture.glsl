// Copies between a buffer and a 3-D texture, whose texels hold four channels each.
#version 450
#include "library.h"

layout(constant_id = 0) const int THREADS = 1;
layout(local_size_x_id = 0) in;

layout(binding = 0, ${FORMAT}) uniform ${"writeonly" if TO_TEXTURE else "readonly"} ${PREFIX}image3D image;
#define Lanes ${"ivec4" if PREFIX else "vec4"}

// Hooks.
int item_count() { return 0; }
ivec3 texel(Int item) { return ivec3(0); }
Lanes load(Int item) { return Lanes(0); }
void store(Int item, const Lanes values) {}

void main() {
  int item = group_index() * THREADS + int(gl_LocalInvocationID.x);
  if (!below(item, item_count())) return;
  $if TO_TEXTURE:
    imageStore(image, texel(item), ${PREFIX}vec4(load(item)));
  $else:
    store(item, Lanes(imageLoad(image, texel(item))));
}
