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

#include "float_blocks.h"
