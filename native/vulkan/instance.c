// The loader, the instance, errors, and what each physical device can do.
#define _DEFAULT_SOURCE
#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "internal.h"

xv_instance xv_vulkan;

static _Thread_local char error[2048];
static _Thread_local bool invalid_usage;
static pthread_mutex_t instance_lock = PTHREAD_MUTEX_INITIALIZER;
static bool forked;

const char *xv_error(void) { return error; }

bool xv_fail(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(error, sizeof error, format, arguments);
  va_end(arguments);
  return false;
}

bool xv_check(xv_device *device, VkResult result, const char *doing) {
  if (invalid_usage) return invalid_usage = false;
  switch (result) {
  case VK_SUCCESS:
  case VK_INCOMPLETE: return true;
  case VK_ERROR_OUT_OF_HOST_MEMORY: return xv_fail("out of host memory while %s", doing);
  case VK_ERROR_OUT_OF_DEVICE_MEMORY: return xv_fail("out of device memory while %s", doing);
  case VK_ERROR_INCOMPATIBLE_DRIVER: return xv_fail("no driver is installed");
  case VK_ERROR_LAYER_NOT_PRESENT: return xv_fail("the validation layer is not installed");
  case VK_ERROR_INITIALIZATION_FAILED: return xv_fail("the driver failed while %s", doing);
  case VK_ERROR_DEVICE_LOST:
    if (device) device->lost = true;
    return xv_fail("the device was lost while %s", doing);
  default: return xv_fail("error %d while %s", result, doing);
  }
}

bool xv_forked(void) { return forked; }

static void note_fork(void) { forked = true; }

#ifdef __GLIBC__
static void leave_if_forked(int status, void *unused) {
  (void)unused;
  if (forked) fflush(NULL), _exit(status);
}

void xv_skip_driver_exit_in_forks(void) { on_exit(leave_if_forked, NULL); }
#else
void xv_skip_driver_exit_in_forks(void) {}
#endif

static VkBool32 note_invalid_usage(VkDebugUtilsMessageSeverityFlagBitsEXT severity,
                                   VkDebugUtilsMessageTypeFlagsEXT types,
                                   const VkDebugUtilsMessengerCallbackDataEXT *data, void *user) {
  (void)severity, (void)types, (void)user;
  if (!invalid_usage) xv_fail("validation failed: %s", data->pMessage);
  invalid_usage = true;
  return VK_FALSE;
}

static bool lists(const VkExtensionProperties *extensions, uint32_t count, const char *name) {
  for (uint32_t i = 0; i < count; i++)
    if (!strcmp(extensions[i].extensionName, name)) return true;
  return false;
}

static void append(void *chain, void *item, VkStructureType type) {
  VkBaseOutStructure *last = chain;
  while (last->pNext) last = last->pNext;
  last->pNext = item;
  last->pNext->sType = type;
}

void xv_link_features(xv_features *f, bool v13, bool matrix, bool matrix2) {
  f->core.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2;
  append(f, &f->v11, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES);
  append(f, &f->v12, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES);
  if (v13) append(f, &f->v13, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES);
  if (matrix)
    append(f, &f->matrix, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR);
  if (matrix2)
    append(f, &f->matrix2, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_2_FEATURES_NV);
}

#define HALF_PRODUCT(shape)                                                                        \
  ((shape).AType == VK_COMPONENT_TYPE_FLOAT16_KHR &&                                               \
   (shape).BType == VK_COMPONENT_TYPE_FLOAT16_KHR &&                                               \
   (shape).CType == VK_COMPONENT_TYPE_FLOAT32_KHR &&                                               \
   (shape).ResultType == VK_COMPONENT_TYPE_FLOAT32_KHR)

// The largest subgroup matrix product of float16 into float32 whose rows are whole 16-byte chunks.
static void find_matrix_shape(xv_adapter *adapter) {
  VkCooperativeMatrixPropertiesKHR shapes[128] = {0};
  uint32_t count = XV_COUNT(shapes);
  for (uint32_t i = 0; i < count; i++)
    shapes[i].sType = VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR;
  if (xv_vulkan.GetPhysicalDeviceCooperativeMatrixPropertiesKHR(adapter->handle, &count, shapes) <
      0)
    return;
  xv_device_info *info = &adapter->info;
  for (uint32_t i = 0; i < count; i++) {
    uint32_t m = shapes[i].MSize, n = shapes[i].NSize, k = shapes[i].KSize;
    bool fits = 16 % m == 0 && (n == 8 || n == 16) && (k == 8 || k == 16);
    if (HALF_PRODUCT(shapes[i]) && shapes[i].scope == VK_SCOPE_SUBGROUP_KHR && fits &&
        m * n * k > info->matrix_m * info->matrix_n * info->matrix_k)
      info->matrix_m = m, info->matrix_n = n, info->matrix_k = k;
  }
}

// Whether workgroups of 128 and of 256 threads both multiply any multiple of 32 x 32 x 32.
static bool has_workgroup_matrices(const xv_adapter *adapter) {
  VkCooperativeMatrixFlexibleDimensionsPropertiesNV shapes[256] = {0};
  uint32_t count = XV_COUNT(shapes), sizes = 0;
  for (uint32_t i = 0; i < count; i++)
    shapes[i].sType = VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_FLEXIBLE_DIMENSIONS_PROPERTIES_NV;
  if (xv_vulkan.GetPhysicalDeviceCooperativeMatrixFlexibleDimensionsPropertiesNV(
          adapter->handle, &count, shapes) < 0)
    return false;
  for (uint32_t i = 0; i < count; i++)
    if (HALF_PRODUCT(shapes[i]) && shapes[i].scope == VK_SCOPE_WORKGROUP_KHR &&
        32 % shapes[i].MGranularity + 32 % shapes[i].NGranularity + 32 % shapes[i].KGranularity ==
            0)
      sizes |= shapes[i].workgroupInvocations;
  return (sizes & 128) && (sizes & 256);
}

// A queue without graphics switches between pipelines sooner.
static bool find_queue_family(xv_adapter *adapter) {
  VkQueueFamilyProperties families[16];
  uint32_t count = XV_COUNT(families), best = 0;
  xv_vulkan.GetPhysicalDeviceQueueFamilyProperties(adapter->handle, &count, families);
  for (uint32_t i = 0; i < count; i++) {
    if (!(families[i].queueFlags & VK_QUEUE_COMPUTE_BIT)) continue;
    uint32_t merit = 1 + !(families[i].queueFlags & VK_QUEUE_GRAPHICS_BIT) +
                     2 * (families[i].timestampValidBits > 0);
    if (merit <= best) continue;
    best = merit;
    adapter->queue_family = i;
    adapter->info.timestamp_bits = families[i].timestampValidBits;
  }
  return best;
}

static void describe_features(xv_adapter *adapter, bool matrix, bool matrix2) {
  xv_device_info *info = &adapter->info;
  xv_features f = {0};
  xv_link_features(&f, info->api_version >= VK_API_VERSION_1_3, matrix, matrix && matrix2);
  xv_vulkan.GetPhysicalDeviceFeatures2(adapter->handle, &f.core);
  if (!f.core.features.shaderInt64) info->missing = "shaderInt64";
  if (!f.v11.storageBuffer16BitAccess) info->missing = "storageBuffer16BitAccess";
  if (!f.v12.storageBuffer8BitAccess) info->missing = "storageBuffer8BitAccess";
  if (!f.v12.bufferDeviceAddress) info->missing = "bufferDeviceAddress";
  info->integer_dot = f.v13.shaderIntegerDotProduct;
  if (f.matrix.cooperativeMatrix && f.v12.shaderFloat16 && f.v12.vulkanMemoryModel &&
      f.v13.subgroupSizeControl && f.v13.computeFullSubgroups)
    find_matrix_shape(adapter);
  info->workgroup_matrices =
      info->matrix_m && f.matrix2.cooperativeMatrixWorkgroupScope &&
      f.matrix2.cooperativeMatrixFlexibleDimensions && f.matrix2.cooperativeMatrixConversions &&
      f.matrix2.cooperativeMatrixPerElementOperations && f.matrix2.cooperativeMatrixReductions &&
      f.matrix2.cooperativeMatrixTensorAddressing && has_workgroup_matrices(adapter);
}

static uint64_t smaller(uint64_t a, uint64_t b) { return a < b ? a : b; }

static void describe_basics(xv_adapter *adapter) {
  xv_device_info *info = &adapter->info;
  VkPhysicalDeviceProperties p;
  xv_vulkan.GetPhysicalDeviceProperties(adapter->handle, &p);
  memcpy(info->name, p.deviceName, sizeof info->name);
  memcpy(info->cache_uuid, p.pipelineCacheUUID, sizeof info->cache_uuid);
  info->kind = p.deviceType;
  info->api_version = p.apiVersion;
  info->vendor_id = p.vendorID;
  info->device_id = p.deviceID;
  info->driver_version = p.driverVersion;
  info->tick_seconds = p.limits.timestampPeriod * 1e-9;
  info->max_groups =
      smaller(p.limits.maxComputeWorkGroupCount[0], p.limits.maxComputeWorkGroupCount[1]);
  info->max_threads =
      smaller(p.limits.maxComputeWorkGroupInvocations, p.limits.maxComputeWorkGroupSize[0]);
  info->max_shared_bytes = p.limits.maxComputeSharedMemorySize;
  info->max_allocations = p.limits.maxMemoryAllocationCount;
  info->max_texture_extent = p.limits.maxImageDimension3D;
  xv_vulkan.GetPhysicalDeviceMemoryProperties(adapter->handle, &adapter->memory);
  for (uint32_t i = 0; i < adapter->memory.memoryHeapCount; i++) {
    VkMemoryHeap heap = adapter->memory.memoryHeaps[i];
    if ((heap.flags & VK_MEMORY_HEAP_DEVICE_LOCAL_BIT) && heap.size > info->memory_bytes)
      info->memory_bytes = heap.size;
  }
  if (!find_queue_family(adapter)) info->missing = "a compute queue";
  if (p.apiVersion < VK_API_VERSION_1_2) info->missing = "Vulkan 1.2";
}

static void describe(xv_adapter *adapter) {
  xv_device_info *info = &adapter->info;
  describe_basics(adapter);
  if (info->missing) return;

  static VkExtensionProperties extensions[1024];
  uint32_t count = XV_COUNT(extensions);
  if (xv_vulkan.EnumerateDeviceExtensionProperties(adapter->handle, NULL, &count, extensions) < 0)
    count = 0;
  VkPhysicalDeviceProperties2 all = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2};
  VkPhysicalDeviceVulkan11Properties v11 = {0};
  VkPhysicalDeviceVulkan12Properties v12 = {0};
  VkPhysicalDeviceVulkan13Properties v13 = {.maxBufferSize = UINT64_MAX};
  VkPhysicalDeviceShaderSMBuiltinsPropertiesNV nvidia = {0};
  VkPhysicalDeviceShaderCorePropertiesAMD amd = {0};
  append(&all, &v11, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES);
  append(&all, &v12, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES);
  if (info->api_version >= VK_API_VERSION_1_3)
    append(&all, &v13, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_PROPERTIES);
  if (lists(extensions, count, VK_NV_SHADER_SM_BUILTINS_EXTENSION_NAME))
    append(&all, &nvidia, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_SM_BUILTINS_PROPERTIES_NV);
  if (lists(extensions, count, VK_AMD_SHADER_CORE_PROPERTIES_EXTENSION_NAME))
    append(&all, &amd, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_CORE_PROPERTIES_AMD);
  xv_vulkan.GetPhysicalDeviceProperties2(adapter->handle, &all);

  snprintf(info->driver, sizeof info->driver, "%s %s", v12.driverName, v12.driverInfo);
  info->subgroup_size = v11.subgroupSize;
  info->max_buffer_bytes = smaller(v11.maxMemoryAllocationSize, v13.maxBufferSize);
  info->keeps_nan = v12.shaderSignedZeroInfNanPreserveFloat32;
  info->cores = nvidia.shaderSMCount + amd.shaderEngineCount * amd.shaderArraysPerEngineCount *
                                           amd.computeUnitsPerShaderArray;
  adapter->portability_subset = lists(extensions, count, "VK_KHR_portability_subset");
  bool pins_subgroups = v13.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT;
  describe_features(
      adapter, pins_subgroups && lists(extensions, count, VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME),
      lists(extensions, count, VK_NV_COOPERATIVE_MATRIX_2_EXTENSION_NAME));
}

static PFN_vkGetInstanceProcAddr open_loader(void) {
  static const char *const names[] = {"libvulkan.so.1", "libvulkan.1.dylib", "libvulkan.so"};
  for (size_t i = 0; i < XV_COUNT(names); i++) {
    void *library = dlopen(names[i], RTLD_NOW | RTLD_LOCAL);
    if (library) return (PFN_vkGetInstanceProcAddr)dlsym(library, "vkGetInstanceProcAddr");
  }
  return NULL;
}

static bool create_instance(bool validate) {
  PFN_vkGetInstanceProcAddr find = open_loader();
  if (!find) return xv_fail("the loader (libvulkan.so.1) is not installed");
  const char *layer = "VK_LAYER_KHRONOS_validation";
  const char *extensions[] = {VK_KHR_PORTABILITY_ENUMERATION_EXTENSION_NAME,
                              VK_EXT_DEBUG_UTILS_EXTENSION_NAME};
  VkApplicationInfo application = {.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO,
                                   .pEngineName = "xgraph",
                                   .apiVersion = VK_API_VERSION_1_3};
  VkInstanceCreateInfo info = {.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                               .flags = VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR,
                               .pApplicationInfo = &application,
                               .enabledLayerCount = validate,
                               .ppEnabledLayerNames = &layer,
                               .enabledExtensionCount = 1 + validate,
                               .ppEnabledExtensionNames = extensions};
  PFN_vkCreateInstance create = (PFN_vkCreateInstance)find(NULL, "vkCreateInstance");
  VkInstance instance;
  VkResult result = create(&info, NULL, &instance);
  if (result == VK_ERROR_EXTENSION_NOT_PRESENT) { // The loader predates portability drivers.
    info.flags = 0, info.enabledExtensionCount--, info.ppEnabledExtensionNames++;
    result = create(&info, NULL, &instance);
  }
  if (!xv_check(NULL, result, "starting")) return false;
  pthread_atfork(NULL, NULL, note_fork);
  xv_vulkan.handle = instance;
#define X(name) xv_vulkan.name = (PFN_vk##name)find(instance, "vk" #name);
  XV_INSTANCE_FUNCTIONS(X)
#undef X
  if (!validate) return true;
  VkDebugUtilsMessengerEXT messenger;
  VkDebugUtilsMessengerCreateInfoEXT listener = {
      .sType = VK_STRUCTURE_TYPE_DEBUG_UTILS_MESSENGER_CREATE_INFO_EXT,
      .messageSeverity = VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
      .messageType = VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT,
      .pfnUserCallback = note_invalid_usage};
  result = xv_vulkan.CreateDebugUtilsMessengerEXT(instance, &listener, NULL, &messenger);
  return xv_check(NULL, result, "starting validation");
}

static bool find_adapters(void) {
  VkPhysicalDevice handles[XV_MAX_DEVICES];
  uint32_t count = XV_MAX_DEVICES;
  VkResult result = xv_vulkan.EnumeratePhysicalDevices(xv_vulkan.handle, &count, handles);
  // The loader answers so when no installed driver finds hardware of its own.
  if (result == VK_ERROR_INITIALIZATION_FAILED) return true;
  if (!xv_check(NULL, result, "listing devices")) return false;
  for (uint32_t i = 0; i < count; i++) {
    xv_vulkan.adapters[i].handle = handles[i];
    describe(&xv_vulkan.adapters[i]);
  }
  xv_vulkan.adapter_count = count;
  xv_skip_driver_exit_in_forks();
  return true;
}

bool xv_list_devices(bool validate, xv_device_info infos[XV_MAX_DEVICES], uint32_t *count) {
  pthread_mutex_lock(&instance_lock);
  bool listed = (xv_vulkan.handle || create_instance(validate)) &&
                (xv_vulkan.adapter_count || find_adapters());
  *count = xv_vulkan.adapter_count;
  for (uint32_t i = 0; i < *count; i++) infos[i] = xv_vulkan.adapters[i].info;
  pthread_mutex_unlock(&instance_lock);
  return listed;
}
