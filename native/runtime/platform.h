// All that the C code needs from the operating system: Linux, macOS or Windows.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

// libxgraph exports the functions of xgraph.h, and in a build for Python all that is XG_SHARED.
#if !defined(_WIN32)
#define XG_EXPORTED __attribute__((visibility("default")))
#elif defined(XG_IMPORTS)
#define XG_EXPORTED __declspec(dllimport)
#else
#define XG_EXPORTED __declspec(dllexport)
#endif
#ifdef XG_SERVES_PYTHON
#define XG_SHARED XG_EXPORTED
#else
#define XG_SHARED
#endif

#ifdef _WIN32
// Each is one pointer, which starts as null. <windows.h> would take many common names.
typedef struct {
  void *state;
} Lock, Condition, Once;
#define XG_LOCK {0}
#define XG_CONDITION {0}
#define XG_ONCE {0}
#else
#include <pthread.h>
typedef pthread_mutex_t Lock;
typedef pthread_cond_t Condition;
typedef pthread_once_t Once;
#define XG_LOCK PTHREAD_MUTEX_INITIALIZER
#define XG_CONDITION PTHREAD_COND_INITIALIZER
#define XG_ONCE PTHREAD_ONCE_INIT
#endif

// Locks and conditions start as the values above, and need no destroying.
void xg_lock(Lock *lock);
void xg_unlock(Lock *lock);
// Lets go of the lock while it sleeps. It may wake for no reason.
void xg_wait(Condition *condition, Lock *lock);
void xg_wake_all(Condition *condition);
void xg_once(Once *once, void (*function)(void));

// Nothing joins the thread, and it gets no signals.
bool xg_start_thread(void *(*function)(void *), void *argument);
void xg_yield(void);
// Since some moment in the past.
XG_SHARED double xg_seconds(void);

// How many processors this thread's affinity allows.
XG_SHARED int xg_processor_count(void);
// The one that runs this thread, or -1 where `xg_leave_processor` does nothing.
int xg_current_processor(void);
// Moves this thread to another, and leaves its affinity as it was.
void xg_leave_processor(int processor);

#if defined(__x86_64__)
// Asks the system to save AMX's registers for this process.
bool xg_enable_tiles(void);
#elif defined(__aarch64__)
typedef enum { ARM_DOTPROD, ARM_I8MM, ARM_BF16 } ArmFeature;
bool xg_has_arm_feature(ArmFeature feature);
#endif

int64_t xg_process_id(void);
// Has the function called in the child of each fork.
XG_SHARED void xg_after_fork(void (*function)(void));
// Has the function called when the process exits, if the C library can tell it the status.
void xg_at_exit(void (*function)(int status, void *unused));

// These give NULL if there is no memory. The size must be a multiple of the alignment.
void *xg_allocate_aligned(size_t alignment, size_t size);
void xg_free_aligned(void *memory);
// Zeros, which take up no memory until they are touched.
void *xg_map_pages(size_t size);
void xg_unmap_pages(void *pages, size_t size);
void xg_prefer_huge_pages(void *pages, size_t size);
void xg_avoid_huge_pages(void *pages, size_t size);

// For reading bytes. The path is in UTF-8. Returns NULL with `errno` set.
FILE *xg_open_file(const char *path, int64_t *size);
// Reads some bytes, and returns how many, or -1 with `errno` set. Threads may share the file.
int64_t xg_read_at(FILE *file, void *to, int64_t size, int64_t offset);

typedef void (*AnyFunction)(void);
// The Vulkan loader's `vkGetInstanceProcAddr`, or NULL if it is not installed.
AnyFunction xg_open_vulkan(void);
#if defined(_WIN32)
#define XG_VULKAN_LOADER "vulkan-1.dll"
#elif defined(__APPLE__)
#define XG_VULKAN_LOADER "libvulkan.1.dylib"
#else
#define XG_VULKAN_LOADER "libvulkan.so.1"
#endif
