#define _GNU_SOURCE
#include "platform.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>

// What Linux gives a thread by default. A custom op's function may count on it.
enum { STACK_SIZE = 8 << 20 };

#ifdef _WIN32
#include <io.h>
#include <malloc.h>
#include <process.h>
#include <windows.h>

void xg_lock(Lock *lock) { AcquireSRWLockExclusive((SRWLOCK *)lock); }
void xg_unlock(Lock *lock) { ReleaseSRWLockExclusive((SRWLOCK *)lock); }
void xg_wait(Condition *condition, Lock *lock) {
  SleepConditionVariableSRW((CONDITION_VARIABLE *)condition, (SRWLOCK *)lock, INFINITE, 0);
}
void xg_wake_all(Condition *condition) {
  WakeAllConditionVariable((CONDITION_VARIABLE *)condition);
}

void xg_once(Once *once, void (*function)(void)) {
  BOOL is_first;
  if (!InitOnceBeginInitialize((INIT_ONCE *)once, 0, &is_first, NULL) || !is_first) return;
  function();
  InitOnceComplete((INIT_ONCE *)once, 0, NULL);
}

bool xg_start_thread(void *(*function)(void *), void *argument) {
  // Nothing reads the result, and 64-bit Windows has only one way to call a function.
  const uintptr_t thread = _beginthreadex(NULL, STACK_SIZE, (unsigned (*)(void *))(void *)function,
                                          argument, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
  return thread && CloseHandle((HANDLE)thread);
}

void xg_yield(void) { SwitchToThread(); }

double xg_seconds(void) {
  LARGE_INTEGER ticks, rate;
  QueryPerformanceCounter(&ticks);
  QueryPerformanceFrequency(&rate);
  return (double)ticks.QuadPart / (double)rate.QuadPart;
}

int xg_processor_count(void) {
  DWORD_PTR allowed, all;
  // A mask covers one group of up to 64 processors, and counts only if someone has narrowed it.
  if (GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all) && allowed != all)
    return __builtin_popcountll(allowed);
  return (int)GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
}

int64_t xg_process_id(void) { return GetCurrentProcessId(); }
void xg_after_fork(void (*function)(void)) { (void)function; }

void *xg_allocate_aligned(size_t alignment, size_t size) {
  return _aligned_malloc(size, alignment);
}
void xg_free_aligned(void *memory) { _aligned_free(memory); }

void *xg_map_pages(size_t size) {
  return VirtualAlloc(NULL, size, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}
void xg_unmap_pages(void *pages, size_t size) { (void)size, VirtualFree(pages, 0, MEM_RELEASE); }

FILE *xg_open_file(const char *path, int64_t *size) {
  enum { LONGEST_PATH = 1 << 15 };
  wchar_t wide[LONGEST_PATH];
  if (!MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path, -1, wide, LONGEST_PATH))
    return errno = EINVAL, NULL;
  FILE *file = _wfopen(wide, L"rb");
  struct _stat64 status;
  if (file) *size = _fstat64(_fileno(file), &status) ? 0 : status.st_size;
  return file;
}

int64_t xg_read_at(FILE *file, void *to, int64_t size, int64_t offset) {
  OVERLAPPED place = {.Offset = (DWORD)offset, .OffsetHigh = (DWORD)(offset >> 32)};
  DWORD count = size < 1 << 30 ? (DWORD)size : 1 << 30;
  if (ReadFile((HANDLE)_get_osfhandle(_fileno(file)), to, count, &count, &place)) return count;
  return GetLastError() == ERROR_HANDLE_EOF ? 0 : (errno = EIO, -1);
}

AnyFunction xg_open_vulkan(void) {
  // The default search would also try the current folder.
  HMODULE library = LoadLibraryExA(XG_VULKAN_LOADER, NULL, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS);
  return library ? (AnyFunction)GetProcAddress(library, "vkGetInstanceProcAddr") : NULL;
}

#else
#include <dlfcn.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

void xg_lock(Lock *lock) { pthread_mutex_lock(lock); }
void xg_unlock(Lock *lock) { pthread_mutex_unlock(lock); }
void xg_wait(Condition *condition, Lock *lock) { pthread_cond_wait(condition, lock); }
void xg_wake_all(Condition *condition) { pthread_cond_broadcast(condition); }
void xg_once(Once *once, void (*function)(void)) { pthread_once(once, function); }

bool xg_start_thread(void *(*function)(void *), void *argument) {
  pthread_attr_t attributes;
  size_t stack_size;
  pthread_attr_init(&attributes);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  pthread_attr_getstacksize(&attributes, &stack_size);
  if (stack_size < STACK_SIZE) pthread_attr_setstacksize(&attributes, STACK_SIZE);
  // The thread inherits this mask, which leaves signals to the program's own threads.
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t thread;
  const bool has_started = !pthread_create(&thread, &attributes, function, argument);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  pthread_attr_destroy(&attributes);
  return has_started;
}

void xg_yield(void) { sched_yield(); }

double xg_seconds(void) {
  struct timespec now;
#ifdef __APPLE__
  clock_gettime(CLOCK_UPTIME_RAW, &now); // Its monotonic clock counts only whole microseconds.
#else
  clock_gettime(CLOCK_MONOTONIC, &now);
#endif
  return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

int xg_processor_count(void) {
#ifdef __linux__
  cpu_set_t allowed;
  if (!sched_getaffinity(0, sizeof allowed, &allowed)) return CPU_COUNT(&allowed);
#endif
  return (int)sysconf(_SC_NPROCESSORS_ONLN);
}

int64_t xg_process_id(void) { return getpid(); }
void xg_after_fork(void (*function)(void)) { pthread_atfork(NULL, NULL, function); }

void *xg_allocate_aligned(size_t alignment, size_t size) { return aligned_alloc(alignment, size); }
void xg_free_aligned(void *memory) { free(memory); }

void *xg_map_pages(size_t size) {
  void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return pages == MAP_FAILED ? NULL : pages;
}
void xg_unmap_pages(void *pages, size_t size) { munmap(pages, size); }

FILE *xg_open_file(const char *path, int64_t *size) {
  FILE *file = fopen(path, "rbe");
  struct stat status;
  if (file) *size = fstat(fileno(file), &status) ? 0 : status.st_size;
  return file;
}

int64_t xg_read_at(FILE *file, void *to, int64_t size, int64_t offset) {
  int64_t count;
  do count = pread(fileno(file), to, (size_t)size, offset);
  while (count < 0 && errno == EINTR);
  return count;
}

AnyFunction xg_open_vulkan(void) {
  static const char *const names[] = {
      XG_VULKAN_LOADER,
#ifdef __APPLE__
      // Where Vulkan's SDK and Homebrew put it, neither of which is searched.
      "/usr/local/lib/" XG_VULKAN_LOADER,
      "/opt/homebrew/lib/" XG_VULKAN_LOADER,
#else
      "libvulkan.so",
#endif
  };
  for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
    void *library = dlopen(names[i], RTLD_NOW | RTLD_LOCAL);
    if (library) return (AnyFunction)dlsym(library, "vkGetInstanceProcAddr");
  }
  return NULL;
}
#endif

#ifdef __linux__
int xg_current_processor(void) { return sched_getcpu(); }

void xg_leave_processor(int processor) {
  cpu_set_t allowed, others;
  if (sched_getaffinity(0, sizeof allowed, &allowed)) return;
  others = allowed;
  CPU_CLR((size_t)processor, &others);
  if (!sched_setaffinity(0, sizeof others, &others)) sched_setaffinity(0, sizeof allowed, &allowed);
}

void xg_prefer_huge_pages(void *pages, size_t size) { madvise(pages, size, MADV_HUGEPAGE); }
void xg_avoid_huge_pages(void *pages, size_t size) { madvise(pages, size, MADV_NOHUGEPAGE); }
#else
int xg_current_processor(void) { return -1; }
void xg_leave_processor(int processor) { (void)processor; }
void xg_prefer_huge_pages(void *pages, size_t size) { (void)pages, (void)size; }
void xg_avoid_huge_pages(void *pages, size_t size) { (void)pages, (void)size; }
#endif

#ifdef __GLIBC__
void xg_at_exit(void (*function)(int, void *)) { on_exit(function, NULL); }
#else
void xg_at_exit(void (*function)(int, void *)) { (void)function; }
#endif

#if defined(__x86_64__) && defined(__linux__)
#include <sys/syscall.h>

bool xg_enable_tiles(void) {
  enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
  return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}

#elif defined(__x86_64__)
// Windows does so when a thread first uses them.
bool xg_enable_tiles(void) { return true; }

#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

bool xg_has_arm_feature(ArmFeature feature) {
  // The kernel's numbers, which older C libraries have no names for.
  static const unsigned long bits[][2] = {[ARM_DOTPROD] = {AT_HWCAP, 1 << 20},
                                          [ARM_I8MM] = {AT_HWCAP2, 1 << 13},
                                          [ARM_BF16] = {AT_HWCAP2, 1 << 14}};
  return getauxval(bits[feature][0]) & bits[feature][1];
}

#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>

bool xg_has_arm_feature(ArmFeature feature) {
  static const char *const names[] = {[ARM_DOTPROD] = "hw.optional.arm.FEAT_DotProd",
                                      [ARM_I8MM] = "hw.optional.arm.FEAT_I8MM",
                                      [ARM_BF16] = "hw.optional.arm.FEAT_BF16"};
  int answer = 0;
  size_t size = sizeof answer;
  return !sysctlbyname(names[feature], &answer, &size, NULL, 0) && answer;
}

#elif defined(__aarch64__)
bool xg_has_arm_feature(ArmFeature feature) { return (void)feature, false; }
#endif
