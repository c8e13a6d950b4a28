// Finds the instruction sets that the processor and the system support.
#define _GNU_SOURCE
#include "isa.h"

#include <pthread.h>

#define DECLARE(isa)                                                                               \
  extern const KernelSet xg_kernels_##isa;                                                         \
  extern const Dot xg_dot_float32_##isa, xg_dot_int8_##isa;
#define PLAIN(isa) {#isa, &xg_kernels_##isa, {&xg_dot_float32_##isa, &xg_dot_int8_##isa, NULL}}

DECLARE(generic)

static Isa isas[4] = {PLAIN(generic)};
static int isa_count = 1;

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

DECLARE(avx2)
DECLARE(avx512)
extern const Dot xg_dot_int8_vnni, xg_dot_bfloat16_avx512bf16, xg_dot_int8_amx, xg_dot_bfloat16_amx;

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

static void detect(void) {
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return;
  isas[isa_count++] = (Isa)PLAIN(avx2);
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512vl"))
    return;
  Isa avx512 = PLAIN(avx512);
  if (__builtin_cpu_supports("avx512vnni")) avx512.dots[DOT_INT8] = &xg_dot_int8_vnni;
  if (__builtin_cpu_supports("avx512bf16")) avx512.dots[DOT_BFLOAT16] = &xg_dot_bfloat16_avx512bf16;
  isas[isa_count++] = avx512;
  if (has_amx())
    isas[isa_count++] =
        (Isa){"amx", avx512.set, {avx512.dots[DOT_FLOAT32], &xg_dot_int8_amx, &xg_dot_bfloat16_amx}};
}

#elif defined(__aarch64__)
#ifdef __linux__
#include <sys/auxv.h>
#endif

DECLARE(neon)
extern const Dot xg_dot_int8_dotprod;

static void detect(void) {
  Isa neon = PLAIN(neon);
#ifdef __linux__
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) neon.dots[DOT_INT8] = &xg_dot_int8_dotprod;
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
