#include "vector.h"

#define DOT_NAME PER_ISA(dot_float32)
#define DOT_DTYPE "float32"
#define DOT_SIGNED true
#define DOT_DEPTH 1
#define DOT_IS_REAL true
#define DOT_FLIPS false
#define DOT_VECTORS (REGISTERS / 8)
#define DOT_ROWS(vectors) (vectors < DOT_VECTORS ? 8 : 6)

typedef Floats Input, Weights;
#define as_input
#define as_weights
INLINE Floats accumulate(Floats sum, Input x, Weights w) { return multiply_add(x, w, sum); }

#include "strip.h"
#include "tile.h"

#define BLOCKS_NAME PER_ISA(blocks_float32)
// With these bits set, a number below 16 in the lowest places is the float 2^23 plus that number.
enum { BITS_OF_2_23 = 0x4B000000 };
INLINE Floats spread_zeros(Ints zeros) { return (Floats)(zeros | BITS_OF_2_23); }
INLINE Weights unpack(Words packed, const int word, const bool centers, Floats zeros) {
  (void)centers;
  return (Floats)((packed >> (word % 4 * 8 + word / 4 * 4) & 15) | BITS_OF_2_23) - zeros;
}

#include "block_tile.h"
