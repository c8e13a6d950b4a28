// What the whole process shares: the loader, the instance, errors and forks.
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "internal.h"

xv_instance xv_vulkan;

static _Thread_local char error[2048];
static _Thread_local bool invalid_usage;
static Lock instance_lock = XG_LOCK;
// The process that first asked for Vulkan. A fork handler would miss a fork that has begun.
static _Atomic int64_t owner;

const char *xv_error(void) { return error; }

bool xv_fail(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  const size_t start = (size_t)snprintf(error, sizeof error, "Vulkan: ");
  vsnprintf(error + start, sizeof error - start, format, arguments);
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

bool xv_forked(void) { return owner && owner != xg_process_id(); }

bool xv_may_call_driver(void) {
  return !xv_forked() || xv_fail("drivers do not survive fork; start processes with 'spawn'");
}

static void leave_if_forked(int status, void *unused) {
  (void)unused;
  if (xv_forked()) fflush(NULL), _Exit(status);
}

void xv_skip_driver_exit_in_forks(void) { xg_at_exit(leave_if_forked); }

static VkBool32 note_invalid_usage(VkDebugUtilsMessageSeverityFlagBitsEXT severity,
                                   VkDebugUtilsMessageTypeFlagsEXT types,
                                   const VkDebugUtilsMessengerCallbackDataEXT *data, void *user) {
  (void)severity, (void)types, (void)user;
  if (!invalid_usage) xv_fail("validation failed: %s", data->pMessage);
  invalid_usage = true;
  return VK_FALSE;
}

static bool create_instance(bool validate) {
  PFN_vkGetInstanceProcAddr find = (PFN_vkGetInstanceProcAddr)xg_open_vulkan();
  if (!find) return xv_fail("the loader (" XG_VULKAN_LOADER ") is not installed");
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
    xv_describe(&xv_vulkan.adapters[i]);
  }
  xv_vulkan.adapter_count = count;
  xv_skip_driver_exit_in_forks();
  return true;
}

bool xv_list_devices(bool validate, xv_device_info infos[XV_MAX_DEVICES], uint32_t *count) {
  if (!xv_may_call_driver()) return false;
  owner = xg_process_id();
  xg_lock(&instance_lock);
  bool listed = (xv_vulkan.handle || create_instance(validate)) &&
                (xv_vulkan.adapter_count || find_adapters());
  *count = xv_vulkan.adapter_count;
  for (uint32_t i = 0; i < *count; i++) infos[i] = xv_vulkan.adapters[i].info;
  xg_unlock(&instance_lock);
  return listed;
}
