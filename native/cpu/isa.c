// Finds the instruction sets that the processor and the system support.
#include <string.h>

#include "executor.h"

#define DECLARE_DOTS(dtype, isa) extern const Dot xg_dot_##dtype##_##isa, xg_blocks_##dtype##_##isa;
#define DECLARE(isa)                                                                               \
  extern const KernelSet xg_kernels_##isa;                                                         \
  DECLARE_DOTS(float32, isa) DECLARE_DOTS(int8, isa)
#define WITH_BLOCKS(id, dtype, isa)                                                                \
  [DOT_##id] = &xg_dot_##dtype##_##isa, [DOT_##id##_blocks] = &xg_blocks_##dtype##_##isa
#define WITH_INT8(isa, id, int8_isa)                                                               \
  {.set = &xg_kernels_##isa,                                                                       \
   .dots = {WITH_BLOCKS(float32, float32, isa), WITH_BLOCKS(id, int8, int8_isa)}}
#define PLAIN(isa) WITH_INT8(isa, int8, isa)

DECLARE(generic)

static Isa isas[ISA_COUNT] = {
#ifdef HAS_GENERIC
    [ISA_generic] = PLAIN(generic)
#endif
};

#if defined(HAS_AVX2) || defined(HAS_AVX512)
#include "x86.h"

DECLARE(avx2)
DECLARE(avx512)
DECLARE_DOTS(int8, avxvnni)
DECLARE_DOTS(int8, vnni)
extern const Dot xg_dot_bfloat16_avx512bf16, xg_dot_int8_amx, xg_dot_uint8_amx, xg_dot_bfloat16_amx;
extern const Dot xg_dot_float32_avx512_pairs, xg_dot_int8_vnni_pairs,
    xg_dot_bfloat16_avx512bf16_pairs;
void xg_release_tiles(void);

static void detect(void) {
  if (!has_avx2()) return;
#ifdef HAS_AVX2
  isas[ISA_avx2] = (Isa)PLAIN(avx2);
#endif
#ifdef HAS_AVXVNNI
  if (cpuid(7, 1).a & bit_AVXVNNI) isas[ISA_avxvnni] = (Isa)WITH_INT8(avx2, vnni, avxvnni);
#endif
#ifdef HAS_AVX512
  const Leaf extended = cpuid(7, 0);
  if (!has_all(extended.b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL) ||
      !saves(ZMM_STATE))
    return;
  bool vnni = extended.c & bit_AVX512VNNI;
  Isa isa = vnni ? (Isa)WITH_INT8(avx512, vnni, vnni) : (Isa)PLAIN(avx512);
  isa.has_idle_adders = cpuid(0, 0).b == signature_AMD_ebx;
  isa.dots[DOT_float32_pairs] = &xg_dot_float32_avx512_pairs;
  if (vnni) isa.dots[DOT_vnni_pairs] = &xg_dot_int8_vnni_pairs;
#ifdef HAS_AVX512BF16
  if (cpuid(7, 1).a & bit_AVX512BF16) {
    isa.dots[DOT_bfloat16] = &xg_dot_bfloat16_avx512bf16;
    isa.dots[DOT_bfloat16_pairs] = &xg_dot_bfloat16_avx512bf16_pairs;
  }
#endif
  isas[ISA_avx512] = isa;
#endif
#if defined(HAS_AVX512BF16) && defined(HAS_AMX)
  enum { AMX_BF16_TILE_INT8 = 1 << 22 | 1 << 24 | 1 << 25 };
  if (!isa.dots[DOT_bfloat16] || !has_all(extended.d, AMX_BF16_TILE_INT8) || !saves(TILE_STATE) ||
      !xg_enable_tiles())
    return;
  isa.dots[DOT_amx_int8] = &xg_dot_int8_amx;
  isa.dots[DOT_amx_uint8] = &xg_dot_uint8_amx;
  isa.dots[DOT_amx_bfloat16] = &xg_dot_bfloat16_amx;
  isa.release = xg_release_tiles;
  isas[ISA_amx] = isa;
#endif
}

#elif defined(HAS_NEON)
DECLARE(neon)
DECLARE_DOTS(int8, dotprod)
extern const Dot xg_dot_int8_i8mm, xg_dot_bfloat16_bf16;

static void detect(void) {
  Isa neon = PLAIN(neon);
#ifdef HAS_DOTPROD
  if (xg_has_arm_feature(ARM_DOTPROD)) neon = (Isa)WITH_INT8(neon, dotprod, dotprod);
#endif
#ifdef HAS_I8MM
  const Dot *dotprod = neon.dots[DOT_dotprod];
  if (dotprod && xg_has_arm_feature(ARM_I8MM)) {
    static Dot i8mm;
    i8mm = xg_dot_int8_i8mm;
    // A depthwise sum has no rows and columns to pair.
    memcpy(i8mm.strips, dotprod->strips, sizeof i8mm.strips);
    i8mm.taps = dotprod->taps;
    neon.dots[DOT_i8mm] = &i8mm;
  }
#endif
#ifdef HAS_BF16
  if (xg_has_arm_feature(ARM_BF16)) neon.dots[DOT_bfloat16] = &xg_dot_bfloat16_bf16;
#endif
  isas[ISA_neon] = neon;
}

#else
static void detect(void) {}
#endif

const Isa *xg_isa(int64_t id) {
  static Once once = XG_ONCE;
  xg_once(&once, detect);
  return id >= 0 && id < ISA_COUNT && isas[id].set ? &isas[id] : NULL;
}
