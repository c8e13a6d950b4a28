// Sums two products of bfloat16 in each lane, with AVX-512 BF16.
#include "vector.h"

#define DOT_NAME PER_ISA(dot_bfloat16)
#define DOT_DTYPE "bfloat16"
#define DOT_SIGNED true
#define DOT_DEPTH 2
#define DOT_IS_REAL true
#define DOT_FLIPS false
#define DOT_VECTORS 4
#define DOT_ROWS(vectors) (vectors < 4 ? 8 : 6)

typedef __m512bh Input, Weights;
#define as_input (Input)
#define as_weights (Weights)
INLINE Floats accumulate(Floats sum, Input x, Weights w) { return _mm512_dpbf16_ps(sum, x, w); }

#include "tile.h"
