// What a physical device can do.
#include <stdio.h>
#include <string.h>

#include "internal.h"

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

static bool multiplies(const VkCooperativeMatrixPropertiesKHR *shape, VkComponentTypeKHR terms,
                       VkComponentTypeKHR sums) {
  return shape->AType == terms && shape->BType == terms && shape->CType == sums &&
         shape->ResultType == sums && shape->scope == VK_SCOPE_SUBGROUP_KHR &&
         !shape->saturatingAccumulation;
}

// The largest subgroup matrix product of float16 into float32 whose rows are whole 16-byte chunks,
// and the longest one of int8 with as many results.
static void find_matrix_shapes(xv_adapter *adapter, bool int8) {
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
    if (multiplies(&shapes[i], VK_COMPONENT_TYPE_FLOAT16_KHR, VK_COMPONENT_TYPE_FLOAT32_KHR) &&
        fits && m * n * k > info->matrix_m * info->matrix_n * info->matrix_k)
      info->matrix_m = m, info->matrix_n = n, info->matrix_k = k;
  }
  for (uint32_t i = 0; int8 && i < count; i++)
    if (multiplies(&shapes[i], VK_COMPONENT_TYPE_SINT8_KHR, VK_COMPONENT_TYPE_SINT32_KHR) &&
        shapes[i].MSize == info->matrix_m && shapes[i].NSize == info->matrix_n &&
        shapes[i].KSize > info->matrix_int8_k)
      info->matrix_int8_k = shapes[i].KSize;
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
  info->rounds_float16 &= f.v12.shaderFloat16;
  info->integer_dot = f.v13.shaderIntegerDotProduct;
  if (f.matrix.cooperativeMatrix && f.v12.shaderFloat16 && f.v12.vulkanMemoryModel &&
      f.v13.subgroupSizeControl && f.v13.computeFullSubgroups)
    find_matrix_shapes(adapter, f.v12.shaderInt8);
  info->matrix_row_ops = info->matrix_m && f.matrix2.cooperativeMatrixConversions &&
                         f.matrix2.cooperativeMatrixPerElementOperations &&
                         f.matrix2.cooperativeMatrixReductions;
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

void xv_describe(xv_adapter *adapter) {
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
  VkSubgroupFeatureFlags operations =
      VK_SUBGROUP_FEATURE_BALLOT_BIT | VK_SUBGROUP_FEATURE_SHUFFLE_BIT;
  info->subgroup_operations = (v11.subgroupSupportedOperations & operations) == operations;
  info->min_subgroup_size = v13.minSubgroupSize;
  info->max_buffer_bytes = smaller(v11.maxMemoryAllocationSize, v13.maxBufferSize);
  // Without it, a compiler may assume that no value is infinite, not even a mask's.
  if (!v12.shaderSignedZeroInfNanPreserveFloat32)
    info->missing = "shaderSignedZeroInfNanPreserveFloat32";
  info->rounds_float32 = v12.shaderRoundingModeRTEFloat32 &&
                         v12.roundingModeIndependence != VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE;
  info->rounds_float16 =
      v12.shaderRoundingModeRTEFloat16 && v12.shaderDenormPreserveFloat16 &&
      v12.shaderSignedZeroInfNanPreserveFloat16 &&
      v12.roundingModeIndependence == VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL &&
      v12.denormBehaviorIndependence == VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL;
  info->cores = nvidia.shaderSMCount + amd.shaderEngineCount * amd.shaderArraysPerEngineCount *
                                           amd.computeUnitsPerShaderArray;
  info->subgroups_per_core = nvidia.shaderWarpsPerSM;
  adapter->portability_subset = lists(extensions, count, "VK_KHR_portability_subset");
  bool pins_subgroups = v13.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT;
  describe_features(
      adapter, pins_subgroups && lists(extensions, count, VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME),
      lists(extensions, count, VK_NV_COOPERATIVE_MATRIX_2_EXTENSION_NAME));
}
