// Loads and stores of 1 to 16 bytes by device address, and the encodings of narrow types.

int64_t advance(Long address, Int elements, Int size) { return address + int64_t(elements) * size; }

#define ACCESS(bytes, Stored, Value)                                                      \
  layout(buffer_reference, buffer_reference_align = bytes) restrict readonly buffer       \
      Source##bytes { Stored value; };                                                    \
  layout(buffer_reference, buffer_reference_align = bytes) restrict writeonly buffer      \
      Target##bytes { Stored value; };                                                    \
  Value load##bytes(Long address, Bool valid) {                                           \
    Value value = Value(0);                                                               \
    if (valid) value = Value(Source##bytes(uint64_t(address)).value);                     \
    return value;                                                                         \
  }                                                                                       \
  void store##bytes(Long address, Bool valid, const Value value) {                        \
    if (valid) Target##bytes(uint64_t(address)).value = Stored(value);                    \
  }

ACCESS(1, int8_t, int)
ACCESS(2, int16_t, int)
ACCESS(4, int, int)
ACCESS(8, ivec2, ivec2)
ACCESS(16, ivec4, ivec4)

int signed_field(Int word, Int start, Int bits) { return bitfieldExtract(word, start, bits); }
int unsigned_field(Int word, Int start, Int bits) { return int(bitfieldExtract(uint(word), start, bits)); }
int with_field(Int word, Int field, Int start, Int bits) { return bitfieldInsert(word, field, start, bits); }

float decode_float32(Int bits) { return intBitsToFloat(bits); }
int encode_float32(Float x) { return floatBitsToInt(x); }
vec2 decode_bfloat16(Int bits) { return intBitsToFloat(ivec2(bits << 16, bits & ~0xffff)); }

// Vulkan lets its float16 conversions round either way and flush subnormals, so these work on bits.
const float LEAST_HALF = 1. / (1 << 24), LEAST_NORMAL_HALF = 1. / (1 << 14);

float from_half(Int bits) {
  int size = bits & 0x7fff, wide = (size << 13) + (size < 0x7c00 ? 112 << 23 : 224 << 23);
  return intBitsToFloat((size < 0x400 ? floatBitsToInt(size * LEAST_HALF) : wide) | (bits & 0x8000) << 16);
}

int to_half(Float x) {
  int bits = floatBitsToInt(x), size = bits & ~(1 << 31);
  int narrow = min(size - (112 << 23) + 0xfff + (size >> 13 & 1) >> 13, 0x7c00);
  if (abs(x) < LEAST_NORMAL_HALF) narrow = int(roundEven(abs(x) * (1 << 24)));
  return (isnan(x) ? 0x7e00 : narrow) | bits >> 16 & 0x8000;
}

vec2 decode_float16(Int bits) { return vec2(from_half(bits), from_half(bits >> 16)); }
int encode_float16(Float low, Float high) { return to_half(low) | to_half(high) << 16; }
float round_float16(Float x) { return from_half(to_half(x)); }

float round_bfloat16(Float x) {
  int bits = floatBitsToInt(x);
  return intBitsToFloat((isnan(x) ? bits | 1 << 22 : bits + 0x7fff + (bits >> 16 & 1)) & ~0xffff);
}

int encode_bfloat16(Float low, Float high) {
  return int(floatBitsToUint(round_bfloat16(low)) >> 16 | floatBitsToUint(round_bfloat16(high)));
}

// For devices whose own conversions can be made to follow IEEE 754.
vec2 decode_float16_natively(Int bits) { return unpackHalf2x16(uint(bits)); }
int encode_float16_natively(Float low, Float high) { return int(packFloat2x16(f16vec2(low, high))); }

// The same bits, through a zero that the compiler cannot foresee. Some take x * 0 for 0 otherwise.
float unforeseen(Float x) { return intBitsToFloat(floatBitsToInt(x) ^ int(gl_WorkGroupID.z)); }

// Drivers drop a conversion that is undone at once, so these bits pass through that zero too.
vec2 round_float16_natively(Float low, Float high) {
  return decode_float16_natively(encode_float16_natively(low, high) ^ int(gl_WorkGroupID.z));
}
