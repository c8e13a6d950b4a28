// Finds the instruction sets that the processor and the system support.
#define _GNU_SOURCE
#include "isa.h"

#include <pthread.h>

#define DOTS(prefix, dtype, isa) prefix xg_dot_##dtype##_##isa, prefix xg_blocks_##dtype##_##isa
#define DECLARE(isa)                                                                               \
  extern const KernelSet xg_kernels_##isa;                                                         \
  extern const Dot DOTS(, float32, isa), DOTS(, int8, isa);
#define WITH_INT8(isa, int8_isa)                                                                   \
  {#isa, &xg_kernels_##isa, {DOTS(&, float32, isa), DOTS(&, int8, int8_isa)}}
#define PLAIN(isa) WITH_INT8(isa, isa)

DECLARE(generic)

static Isa isas[4] = {PLAIN(generic)};
static int isa_count = 1;

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

DECLARE(avx2)
DECLARE(avx512)
extern const Dot DOTS(, int8, vnni), xg_dot_bfloat16_avx512bf16, xg_dot_int8_amx, xg_dot_uint8_amx,
    xg_dot_bfloat16_amx;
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
  isas[isa_count++] = (Isa)PLAIN(avx2);
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512vl"))
    return;
  bool vnni = __builtin_cpu_supports("avx512vnni");
  Isa isa = vnni ? (Isa)WITH_INT8(avx512, vnni) : (Isa)PLAIN(avx512);
  const Dot **more = isa.dots + 4;
  *more++ = &xg_dot_float32_avx512_pairs;
  if (vnni) *more++ = &xg_dot_int8_vnni_pairs;
#ifdef HAS_AVX512BF16
  const bool bf16 = __builtin_cpu_supports("avx512bf16");
  if (bf16) *more++ = &xg_dot_bfloat16_avx512bf16, *more++ = &xg_dot_bfloat16_avx512bf16_pairs;
#endif
  isas[isa_count++] = isa;
#if defined(HAS_AVX512BF16) && defined(HAS_AMX)
  if (!bf16 || !has_amx()) return;
  isa.name = "amx";
  *more++ = &xg_dot_int8_amx, *more++ = &xg_dot_uint8_amx, *more++ = &xg_dot_bfloat16_amx;
  isas[isa_count++] = isa;
#endif
}

#elif defined(__aarch64__)
#ifdef __linux__
#include <sys/auxv.h>
#endif

DECLARE(neon)
extern const Dot DOTS(, int8, dotprod);

static void detect(void) {
  Isa neon = PLAIN(neon);
#ifdef __linux__
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) neon = (Isa)WITH_INT8(neon, dotprod);
#endif
  isas[isa_count++] = neon;
}

#else
static void detect(void) {}
#endif

const Isa *xg_isas(int *count) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, detect);
  *count = isa_count;
  return isas;
}
