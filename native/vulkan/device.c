// Logical devices, and the lifetime of the objects on them.
#include <stdlib.h>

#include "internal.h"

bool xv_device_usable(const xv_device *device) {
  return xv_may_call_driver() && (!device->lost || xv_fail("the device was lost"));
}

void xv_device_usage(const xv_device *device, uint64_t *allocations, uint64_t *bytes) {
  *allocations = device->allocations;
  *bytes = device->allocated_bytes;
}

uint64_t xv_device_submissions(const xv_device *device) { return device->submissions; }

static void destroy_device(xv_device *device) {
  if (device->handle) {
    device->DestroyPipelineLayout(device->handle, device->layout, NULL);
    device->DestroyDescriptorSetLayout(device->handle, device->texture_layout, NULL);
    device->DestroyCommandPool(device->handle, device->pool, NULL);
    device->DestroyDevice(device->handle, NULL);
  }
  free(device);
}

void *xv_new(xv_device *device, size_t size, void (*destroy)(void *self)) {
  if (!xv_device_usable(device)) return NULL;
  xv_object *object = calloc(1, size);
  if (!object) return xv_fail("out of host memory"), NULL;
  *object = (xv_object){device, destroy};
  device->references++;
  return object;
}

void xv_release(xv_object *object) {
  if (!object || xv_forked()) return;
  xv_device *device = object->device;
  if (object != &device->object) {
    object->destroy(object);
    free(object);
  }
  if (--device->references == 0) destroy_device(device);
}

void *xv_finish(void *object, bool built) {
  if (built) return object;
  xv_release(object);
  return NULL;
}

static bool create_handle(xv_device *device) {
  const xv_adapter *adapter = device->adapter;
  bool matrix = adapter->info.matrix_m, matrix2 = adapter->info.matrix_row_ops;
  xv_features features = {.core.features.shaderInt64 = true,
                          .v11.storageBuffer16BitAccess = true,
                          .v12 = {.storageBuffer8BitAccess = true,
                                  .bufferDeviceAddress = true,
                                  .shaderFloat16 = matrix || adapter->info.rounds_float16,
                                  .shaderInt8 = adapter->info.matrix_int8_k > 0,
                                  .vulkanMemoryModel = matrix},
                          .v13 = {.shaderIntegerDotProduct = adapter->info.integer_dot,
                                  .maintenance4 = true,
                                  .subgroupSizeControl = matrix,
                                  .computeFullSubgroups = matrix},
                          .matrix.cooperativeMatrix = true,
                          .matrix2 = {.cooperativeMatrixReductions = true,
                                      .cooperativeMatrixConversions = true,
                                      .cooperativeMatrixPerElementOperations = true}};
  xv_link_features(&features, adapter->info.api_version >= VK_API_VERSION_1_3, matrix, matrix2);
  const char *extensions[3];
  uint32_t count = 0;
  if (matrix) extensions[count++] = VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME;
  if (matrix2) extensions[count++] = VK_NV_COOPERATIVE_MATRIX_2_EXTENSION_NAME;
  if (adapter->portability_subset) extensions[count++] = "VK_KHR_portability_subset";

  float priority = 1;
  VkDeviceQueueCreateInfo queue = {.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                   .queueFamilyIndex = adapter->queue_family,
                                   .queueCount = 1,
                                   .pQueuePriorities = &priority};
  VkDeviceCreateInfo info = {.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                             .pNext = &features,
                             .queueCreateInfoCount = 1,
                             .pQueueCreateInfos = &queue,
                             .enabledExtensionCount = count,
                             .ppEnabledExtensionNames = extensions};
  VkDevice handle;
  VkResult result = xv_vulkan.CreateDevice(adapter->handle, &info, NULL, &handle);
  if (!xv_check(NULL, result, "creating the device")) return false;
  device->handle = handle;
  xv_skip_driver_exit_in_forks();
#define X(name) device->name = (PFN_vk##name)xv_vulkan.GetDeviceProcAddr(handle, "vk" #name);
  XV_DEVICE_FUNCTIONS(X)
#undef X
  device->GetDeviceQueue(handle, adapter->queue_family, 0, &device->queue);
  return true;
}

// One layout serves every pipeline: push constants, and a texture for the shaders that take one.
static bool create_shared_state(xv_device *device) {
  VkCommandPoolCreateInfo pool = {.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                  .queueFamilyIndex = device->adapter->queue_family};
  VkDescriptorSetLayoutBinding binding = {.descriptorType = VK_DESCRIPTOR_TYPE_STORAGE_IMAGE,
                                          .descriptorCount = 1,
                                          .stageFlags = VK_SHADER_STAGE_COMPUTE_BIT};
  VkDescriptorSetLayoutCreateInfo set = {.sType =
                                             VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO,
                                         .bindingCount = 1,
                                         .pBindings = &binding};
  VkPushConstantRange push = {VK_SHADER_STAGE_COMPUTE_BIT, 0, 4 * PUSH_WORDS};
  VkPipelineLayoutCreateInfo layout = {.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                       .setLayoutCount = 1,
                                       .pSetLayouts = &device->texture_layout,
                                       .pushConstantRangeCount = 1,
                                       .pPushConstantRanges = &push};
  VkResult result = XV_CREATE(device, CommandPool, pool, device->pool);
  if (!result) result = XV_CREATE(device, DescriptorSetLayout, set, device->texture_layout);
  if (!result) result = XV_CREATE(device, PipelineLayout, layout, device->layout);
  return xv_check(device, result, "creating the device");
}

xv_device *xv_device_open(uint32_t index) {
  if (!xv_may_call_driver()) return NULL;
  if (index >= xv_vulkan.adapter_count) return xv_fail("there is no device %u", index), NULL;
  const xv_adapter *adapter = &xv_vulkan.adapters[index];
  if (adapter->info.missing)
    return xv_fail("%s lacks %s", adapter->info.name, adapter->info.missing), NULL;
  xv_device *device = calloc(1, sizeof *device);
  if (!device) return xv_fail("out of host memory"), NULL;
  device->object.device = device;
  device->adapter = adapter;
  device->references = 1;
  device->queue_lock = device->pool_lock = (Lock)XG_LOCK;
  return xv_finish(device, create_handle(device) && create_shared_state(device));
}
