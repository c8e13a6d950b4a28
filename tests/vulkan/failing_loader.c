// Stands in for the Vulkan loader, and makes one function fail while the variable FAIL names it.
// If ONCE is set too, the first failure clears FAIL.
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

typedef void *lookup(void *handle, const char *name);
typedef int function(void *, void *, void *, void *, void *, void *);

static lookup *real_device_lookup;

#define FAILING(name, error)                                                                       \
  static function *real_##name;                                                                    \
  static int name(void *a, void *b, void *c, void *d, void *e, void *f) {                          \
    const char *failing = getenv("FAIL");                                                          \
    if (!failing || strcmp(failing, #name)) return real_##name(a, b, c, d, e, f); \
    if (getenv("ONCE")) unsetenv("FAIL"); \
    return error; \
  }
FAILING(vkCreateDevice, -3)
FAILING(vkAllocateMemory, -2)
FAILING(vkMapMemory, -5)
FAILING(vkCreateComputePipelines, -1)
FAILING(vkQueueSubmit, -4)

#define REPLACE(replaced)                                                                          \
  if (!strcmp(name, #replaced)) return real_##replaced = real, replaced

static void *device_lookup(void *device, const char *name) {
  void *real = real_device_lookup(device, name);
  REPLACE(vkAllocateMemory);
  REPLACE(vkMapMemory);
  REPLACE(vkCreateComputePipelines);
  REPLACE(vkQueueSubmit);
  return real;
}

void *vkGetInstanceProcAddr(void *instance, const char *name) {
  lookup *real_lookup = dlsym(dlopen(REAL_LOADER, RTLD_NOW), "vkGetInstanceProcAddr");
  void *real = real_lookup(instance, name);
  if (!strcmp(name, "vkGetDeviceProcAddr")) return real_device_lookup = real, device_lookup;
  REPLACE(vkCreateDevice);
  return real;
}
