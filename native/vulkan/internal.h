// What the runtime's own files share.
#pragma once

#include <stdatomic.h>
#include <string.h>

#include "../runtime/platform.h"
#include "records.h"
#include "vulkan_core.h"
#include "xv.h"

// clang-format off
#define XV_INSTANCE_FUNCTIONS(X)                                                                 \
  X(EnumeratePhysicalDevices) X(EnumerateDeviceExtensionProperties)                              \
  X(GetPhysicalDeviceProperties) X(GetPhysicalDeviceProperties2) X(GetPhysicalDeviceFeatures2)   \
  X(GetPhysicalDeviceMemoryProperties) X(GetPhysicalDeviceQueueFamilyProperties)                 \
  X(GetPhysicalDeviceCooperativeMatrixPropertiesKHR)                                             \
  X(CreateDebugUtilsMessengerEXT) X(CreateDevice) X(GetDeviceProcAddr)

#define XV_DEVICE_FUNCTIONS(X)                                                                   \
  X(DestroyDevice) X(GetDeviceQueue) X(QueueSubmit) X(AllocateMemory) X(FreeMemory) X(MapMemory) \
  X(CreateBuffer) X(DestroyBuffer) X(GetBufferMemoryRequirements) X(BindBufferMemory)            \
  X(GetBufferDeviceAddress) X(CreateImage) X(DestroyImage) X(GetImageMemoryRequirements)         \
  X(BindImageMemory) X(CreateImageView) X(DestroyImageView) X(CreateDescriptorSetLayout)         \
  X(DestroyDescriptorSetLayout) X(CreateDescriptorPool) X(DestroyDescriptorPool)                 \
  X(AllocateDescriptorSets) X(UpdateDescriptorSets) X(CreatePipelineLayout)                      \
  X(DestroyPipelineLayout) X(CreatePipelineCache) X(DestroyPipelineCache)                        \
  X(GetPipelineCacheData) X(CreateShaderModule) X(DestroyShaderModule)                           \
  X(CreateComputePipelines) X(DestroyPipeline) X(CreateCommandPool) X(DestroyCommandPool)        \
  X(AllocateCommandBuffers) X(FreeCommandBuffers) X(BeginCommandBuffer) X(EndCommandBuffer)      \
  X(CreateFence) X(DestroyFence) X(ResetFences) X(GetFenceStatus) X(WaitForFences)               \
  X(CreateQueryPool) X(DestroyQueryPool) X(GetQueryPoolResults) X(CmdResetQueryPool)             \
  X(CmdWriteTimestamp) X(CmdBindPipeline) X(CmdBindDescriptorSets) X(CmdPushConstants)           \
  X(CmdDispatch) X(CmdDispatchBase) X(CmdPipelineBarrier) X(CmdCopyBuffer) X(CmdFillBuffer)
// clang-format on

#define XV_DECLARE(name) PFN_vk##name name;
#define XV_COUNT(array) (sizeof(array) / sizeof *(array))

// The features that a device is created with, linked by xv_link_features.
typedef struct {
  VkPhysicalDeviceFeatures2 core;
  VkPhysicalDeviceVulkan11Features v11;
  VkPhysicalDeviceVulkan12Features v12;
  VkPhysicalDeviceVulkan13Features v13;
  VkPhysicalDeviceCooperativeMatrixFeaturesKHR matrix;
  VkPhysicalDeviceCooperativeMatrix2FeaturesNV matrix2;
} xv_features;

typedef struct {
  VkPhysicalDevice handle;
  xv_device_info info;
  VkPhysicalDeviceMemoryProperties memory;
  uint32_t queue_family;
  bool portability_subset;
} xv_adapter;

typedef struct {
  VkInstance handle;
  XV_INSTANCE_FUNCTIONS(XV_DECLARE)
  xv_adapter adapters[XV_MAX_DEVICES];
  uint32_t adapter_count;
} xv_instance;

extern xv_instance xv_vulkan;

struct xv_object {
  xv_device *device;
  void (*destroy)(void *self);
};

struct xv_device {
  xv_object object;
  const xv_adapter *adapter;
  VkDevice handle;
  XV_DEVICE_FUNCTIONS(XV_DECLARE)
  Lock queue_lock, pool_lock;
  VkQueue queue;
  VkCommandPool pool;
  VkDescriptorSetLayout texture_layout;
  VkPipelineLayout layout;
  atomic_uint_fast64_t references, allocations, allocated_bytes, submissions;
  atomic_bool lost;
};

typedef struct {
  VkDeviceMemory handle;
  uint64_t size;
} xv_memory;

struct xv_buffer {
  xv_object object;
  xv_memory memory;
  VkBuffer handle;
  uint64_t size, address;
  void *mapped;
};

struct xv_pipeline {
  xv_object object;
  VkPipeline handle;
};

struct xv_texture {
  xv_object object;
  xv_memory memory;
  VkImage image;
  VkImageView view;
  VkDescriptorPool pool;
  VkDescriptorSet set;
};

// Both return false after setting the thread's error, so that calls chain with &&.
bool xv_fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
bool xv_check(xv_device *device, VkResult result, const char *doing);
// Whether this process is a fork of the one that opened the loader: drivers do not survive that.
bool xv_forked(void);
bool xv_may_call_driver(void);
// A driver's exit handlers may wait for threads that a fork does not have. Handlers run in reverse,
// so call this after anything that may have added some.
void xv_skip_driver_exit_in_forks(void);
// Fills in all of an adapter but its handle.
void xv_describe(xv_adapter *adapter);
void xv_link_features(xv_features *features, bool v13, bool matrix, bool matrix2);

// A command that fails leaves its output undefined, so this clears the handle for `destroy`.
#define XV_CREATE(device, Kind, info, made)                                                        \
  xv_made((device)->Create##Kind((device)->handle, &(info), NULL, &(made)), &(made), sizeof(made))

static inline VkResult xv_made(VkResult result, void *handle, size_t size) {
  if (result < 0) memset(handle, 0, size);
  return result;
}

// A zeroed object. Its `destroy` must cope with one that was only partly built.
void *xv_new(xv_device *device, size_t size, void (*destroy)(void *self));
// The object if it was `built`; otherwise releases it and returns NULL.
void *xv_finish(void *object, bool built);

// A buffer on the device that is also mapped, if the host can write there. Reading it is slow.
xv_buffer *xv_buffer_create_within_reach(xv_device *device, uint64_t size);

// Orders dispatches. The last barrier of a run also serves the host, and copies.
void xv_barrier(xv_device *device, VkCommandBuffer commands, bool is_last);
VkResult xv_new_commands(xv_device *device, VkCommandPool pool, VkCommandBuffer *commands);
VkResult xv_begin_commands(xv_device *device, VkCommandBuffer commands);
VkResult xv_submit(xv_device *device, const VkCommandBuffer *buffers, uint32_t count,
                   VkFence fence);
// Also resets the fence.
VkResult xv_await(xv_device *device, VkFence fence);

typedef void xv_body(xv_device *device, VkCommandBuffer commands, const void *context);
bool xv_run_once(xv_device *device, xv_body *body, const void *context);

// A lap lasts from one timestamp to the next.
typedef struct {
  VkQueryPool pool;
  uint32_t count;
  uint64_t *ticks;
} xv_clock;

bool xv_clock_create(xv_device *device, uint32_t laps, xv_clock *clock);
bool xv_clock_read(xv_device *device, xv_clock *clock);
// In seconds, once the clock has been read.
double xv_clock_lap(const xv_device *device, const xv_clock *clock, uint32_t lap);
void xv_clock_destroy(xv_device *device, xv_clock *clock);
