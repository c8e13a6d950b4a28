// Functions that hooks are made of. A hook is a stub in a template, whose body linker.py replaces
// with calls into this library; it drops whatever is then unused.
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_16bit_storage : require
#extension GL_EXT_shader_8bit_storage : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require

// Constant parameters are passed by value.
#define Bool const bool
#define Int const int
#define Long const int64_t
#define Float const float

#define EACH(i, count) [[unroll]] for (int i = 0; i < (count); i++)

#define INFINITY uintBitsToFloat(0x7f800000u)
#define LOWEST -3.40282347e38
#define NAN uintBitsToFloat(0x7fc00000u)

layout(push_constant) uniform Arguments { int arguments[32]; };

int argument(Int i) { return arguments[i]; }
int64_t join_words(Int low, Int high) { return packInt2x32(ivec2(low, high)); }
ivec2 split_words(Long x) { return unpackInt2x32(x); }

// Grids too wide for one axis are folded over two.
int group_index() { return int(gl_WorkGroupID.x + gl_WorkGroupID.y * gl_NumWorkGroups.x); }

int quotient(Int x, Int y) { return int(uint(x) / uint(y)); }
int leftover(Int x, Int y) { return int(uint(x) % uint(y)); }
bool below(Int x, Int limit) { return uint(x) < uint(limit); }
bool both(Bool x, Bool y) { return x && y; }
bool holds(Int x) { return x != 0; }
bool fails(Bool x) { return !x; }

#include "memory.h"
#include "integers.h"
#include "floats.h"
