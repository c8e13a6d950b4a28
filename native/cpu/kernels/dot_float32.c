#include "vector.h"

#define DOT_NAME PER_ISA(dot_float32)
#define DOT_DTYPE "float32"
#define DOT_SIGNED true
#define DOT_DEPTH 1
#define DOT_IS_REAL true
#define DOT_VECTORS (REGISTERS / 8)
#define DOT_ROWS(vectors) (vectors < DOT_VECTORS ? 8 : 6)

typedef Floats Input, Weights;
INLINE Input load_input(const char *from, Ints flip) { return (void)flip, splat(load_float(from)); }
#define load_weights load
INLINE Floats accumulate(Floats sum, Input x, Weights w) { return multiply_add(x, w, sum); }

#include "tile.h"
