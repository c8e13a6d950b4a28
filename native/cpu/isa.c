// Finds the instruction sets that the processor and the system support.
#define _GNU_SOURCE
#include "isa.h"

#include <pthread.h>

#define DECLARE_DOTS(dtype, isa) extern const Dot xg_dot_##dtype##_##isa, xg_blocks_##dtype##_##isa;
#define DECLARE(isa)                                                                               \
  extern const KernelSet xg_kernels_##isa;                                                         \
  DECLARE_DOTS(float32, isa) DECLARE_DOTS(int8, isa)
#define WITH_BLOCKS(id, dtype, isa)                                                                \
  [DOT_##id] = &xg_dot_##dtype##_##isa, [DOT_##id##_blocks] = &xg_blocks_##dtype##_##isa
#define WITH_INT8(isa, id, int8_isa)                                                               \
  {&xg_kernels_##isa, {WITH_BLOCKS(float32, float32, isa), WITH_BLOCKS(id, int8, int8_isa)}}
#define PLAIN(isa) WITH_INT8(isa, int8, isa)

DECLARE(generic)

static Isa isas[ISA_COUNT] = {[ISA_generic] = PLAIN(generic)};

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

DECLARE(avx2)
DECLARE(avx512)
DECLARE_DOTS(int8, vnni)
extern const Dot xg_dot_bfloat16_avx512bf16, xg_dot_int8_amx, xg_dot_uint8_amx, xg_dot_bfloat16_amx;
extern const Dot xg_dot_float32_avx512_pairs, xg_dot_int8_vnni_pairs,
    xg_dot_bfloat16_avx512bf16_pairs;

#if defined(HAS_AVX512BF16) && defined(HAS_AMX)
static bool has_amx(void) {
#ifdef SYS_arch_prctl
  enum { BF16_TILE_INT8 = 1 << 22 | 1 << 24 | 1 << 25, REQUEST = 0x1023, TILE_DATA = 18 };
  unsigned a, b, c, d;
  // Linux saves the tile registers only for a process that asks.
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & BF16_TILE_INT8) == BF16_TILE_INT8 &&
         syscall(SYS_arch_prctl, REQUEST, TILE_DATA) == 0;
#else
  return false;
#endif
}
#endif

static void detect(void) {
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return;
  isas[ISA_avx2] = (Isa)PLAIN(avx2);
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512vl"))
    return;
  bool vnni = __builtin_cpu_supports("avx512vnni");
  Isa isa = vnni ? (Isa)WITH_INT8(avx512, vnni, vnni) : (Isa)PLAIN(avx512);
  isa.dots[DOT_float32_pairs] = &xg_dot_float32_avx512_pairs;
  if (vnni) isa.dots[DOT_vnni_pairs] = &xg_dot_int8_vnni_pairs;
#ifdef HAS_AVX512BF16
  if (__builtin_cpu_supports("avx512bf16")) {
    isa.dots[DOT_bfloat16] = &xg_dot_bfloat16_avx512bf16;
    isa.dots[DOT_bfloat16_pairs] = &xg_dot_bfloat16_avx512bf16_pairs;
  }
#endif
  isas[ISA_avx512] = isa;
#if defined(HAS_AVX512BF16) && defined(HAS_AMX)
  if (!isa.dots[DOT_bfloat16] || !has_amx()) return;
  isa.dots[DOT_amx_int8] = &xg_dot_int8_amx;
  isa.dots[DOT_amx_uint8] = &xg_dot_uint8_amx;
  isa.dots[DOT_amx_bfloat16] = &xg_dot_bfloat16_amx;
  isas[ISA_amx] = isa;
#endif
}

#elif defined(__aarch64__)
#ifdef __linux__
#include <sys/auxv.h>
#endif

DECLARE(neon)
DECLARE_DOTS(int8, dotprod)

static void detect(void) {
  Isa neon = PLAIN(neon);
#ifdef __linux__
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) neon = (Isa)WITH_INT8(neon, dotprod, dotprod);
#endif
  isas[ISA_neon] = neon;
}

#else
static void detect(void) {}
#endif

const Isa *xg_isa(int64_t id) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, detect);
  return id >= 0 && id < ISA_COUNT && isas[id].set ? &isas[id] : NULL;
}
