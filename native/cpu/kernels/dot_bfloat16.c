// Sums two products of bfloat16 in each lane, with AVX-512's BF16 or with Arm's.
#include "vector.h"

#define DOT_NAME PER_ISA(dot_bfloat16)
#define DOT_DTYPE "bfloat16"
#define DOT_SIGNED true
#define DOT_DEPTH 2
#define DOT_IS_REAL true
#define DOT_FLIPS false
#define DOT_VECTORS 4
#define DOT_ROWS(vectors) (vectors < 4 ? 8 : 6)

#ifdef USE_AVX512
typedef __m512bh Input, Weights;
#define accumulate _mm512_dpbf16_ps
#else
typedef bfloat16x8_t Input, Weights;
#define accumulate vbfdotq_f32
#endif
#define as_input (Input)
#define as_weights (Weights)

#include "tile.h"
