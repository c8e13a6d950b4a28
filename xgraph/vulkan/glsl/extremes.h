// The `main` of a template that can also report the least and greatest float that each workgroup
// wrote. The template defines `work`.
#extension GL_KHR_memory_scope_semantics : require

// Hooks.
bool reports_extremes() { return false; }
void store_extremes(Int group, const vec2 extremes) {}

// As bits, the greatest float is the greatest int and the least is the greatest uint. So atomics
// can merge them, in any order, and a NaN wins on the side of its sign. Both include zero.
int thread_high = 0;
uint thread_low = 1u << 31;
shared int group_high;
shared uint group_low;

void note(Bool valid, Float x) {
  thread_high = max(thread_high, valid ? floatBitsToInt(x) : 0);
  thread_low = max(thread_low, valid ? floatBitsToUint(x) : 0);
}

void clear_extremes() {
  if (gl_LocalInvocationID.x == 0) group_high = 0, group_low = 0;
  barrier();
}

vec2 merged_extremes() {
  atomicMax(group_high, thread_high, gl_ScopeWorkgroup, gl_StorageSemanticsNone, gl_SemanticsRelaxed);
  atomicMax(group_low, thread_low, gl_ScopeWorkgroup, gl_StorageSemanticsNone, gl_SemanticsRelaxed);
  barrier();
  return vec2(intBitsToFloat(group_high), uintBitsToFloat(group_low));
}

void work();

void main() {
  if (reports_extremes()) clear_extremes();
  work();
  if (!reports_extremes()) return;
  vec2 extremes = merged_extremes();
  if (gl_LocalInvocationID.x == 0) store_extremes(group_index(), extremes);
}
