// The shaders that match kernels.c.
#version 450
#extension GL_EXT_buffer_reference : require

layout(local_size_x = 32) in;
layout(buffer_reference, buffer_reference_align = 4) buffer Floats { float at[]; };
layout(buffer_reference, buffer_reference_align = 4) buffer Ints { int at[]; };

$if KERNEL == "kept":
  layout(push_constant) uniform Arguments {
    Floats x; Ints keep; Floats sums; Ints counts; Ints status; int items; int columns;
  };
$elif KERNEL == "texels":
  layout(binding = 0, ${FORMAT}) uniform readonly ${PREFIX}image3D x;
  layout(push_constant) uniform Arguments { Floats y; Ints status; int items; };
$else:
  layout(push_constant) uniform Arguments {
    Floats x; Floats y; Ints status; int items; int shift; float scale;
  };
$if FAULT == "binding":
  layout(binding = 0) buffer Bound { float bound; };

void main() {
  $if FAULT == "one_row":
    int item = int(gl_GlobalInvocationID.x);
  $else:
    int item = int(gl_GlobalInvocationID.y * gl_NumWorkGroups.x * 32 + gl_GlobalInvocationID.x);
  if (item >= items) return;
  $if KERNEL == "kept":
    sums.at[item] = 0, counts.at[item] = 0;
    for (int i = 0; i < columns; i++)
      if (keep.at[i] != 0) sums.at[item] += x.at[item * columns + i], counts.at[item]++;
  $elif KERNEL == "texels":
    ivec3 size = imageSize(x);
    ivec3 at = ivec3(item % size.x, item / size.x % size.y, item / size.x / size.y);
    y.at[item] = dot(vec4(imageLoad(x, at)), vec4(1));
  $elif KERNEL == "negate":
    y.at[item] = -x.at[item];
  $else:
    if (x.at[item] == 666) status.at[0] = -7;
    y.at[item] = ${"float(double(x.at[item]) * 1.1lf)" if FAULT == "double" else "x.at[item]"} * scale + shift;
}
