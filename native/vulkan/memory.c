// Buffers and textures, each with an allocation of its own.
#include <inttypes.h>
#include <stdio.h>

#include "internal.h"

// Drivers list plainer and faster types first, so the first match is the best.
static int find_type(const xv_adapter *adapter, uint32_t allowed, VkMemoryPropertyFlags wanted) {
  for (uint32_t i = 0; i < adapter->memory.memoryTypeCount; i++)
    if ((allowed >> i & 1) && (adapter->memory.memoryTypes[i].propertyFlags & wanted) == wanted)
      return (int)i;
  return -1;
}

typedef enum { ON_DEVICE, ON_HOST, WITHIN_REACH } placement;

static const VkMemoryPropertyFlags MAPPABLE =
    VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;

// Without a resizable BAR, the host reaches only a small heap, which is left to the driver.
static int find_reachable_type(const xv_adapter *adapter, uint32_t allowed) {
  const VkPhysicalDeviceMemoryProperties *memory = &adapter->memory;
  const int type = find_type(adapter, allowed, MAPPABLE | VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT);
  if (type < 0) return -1;
  const VkMemoryHeap heap = memory->memoryHeaps[memory->memoryTypes[type].heapIndex];
  return heap.size == adapter->info.memory_bytes ? type : -1;
}

static bool allocate(xv_device *device, VkMemoryRequirements needs, bool host, xv_memory *memory) {
  const xv_adapter *adapter = device->adapter;
  VkMemoryPropertyFlags wanted = host ? MAPPABLE : VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;
  int type = -1;
  if (host)
    type = find_type(adapter, needs.memoryTypeBits, wanted | VK_MEMORY_PROPERTY_HOST_CACHED_BIT);
  if (type < 0) type = find_type(adapter, needs.memoryTypeBits, wanted);
  if (type < 0) return xv_fail("the device has no suitable kind of memory");
  if (device->allocations >= adapter->info.max_allocations)
    return xv_fail("out of memory: the device allows only %" PRIu64 " allocations",
                   adapter->info.max_allocations);

  VkMemoryAllocateFlagsInfo flags = {.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                     .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
  VkMemoryAllocateInfo info = {.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO,
                               .pNext = &flags,
                               .allocationSize = needs.size,
                               .memoryTypeIndex = (uint32_t)type};
  VkMemoryHeap heap = adapter->memory.memoryHeaps[adapter->memory.memoryTypes[type].heapIndex];
  VkDeviceMemory handle;
  VkResult result = needs.size > heap.size
                        ? VK_ERROR_OUT_OF_DEVICE_MEMORY
                        : device->AllocateMemory(device->handle, &info, NULL, &handle);
  if (result == VK_SUCCESS) {
    *memory = (xv_memory){handle, needs.size};
    device->allocations++;
    device->allocated_bytes += needs.size;
  }
  char doing[64];
  snprintf(doing, sizeof doing, "allocating %" PRIu64 " bytes", needs.size);
  return xv_check(device, result, doing);
}

static void deallocate(xv_device *device, xv_memory memory) {
  if (!memory.handle) return;
  device->FreeMemory(device->handle, memory.handle, NULL);
  device->allocations--;
  device->allocated_bytes -= memory.size;
}

static void destroy_buffer(void *self) {
  xv_buffer *buffer = self;
  xv_device *device = buffer->object.device;
  device->DestroyBuffer(device->handle, buffer->handle, NULL);
  deallocate(device, buffer->memory);
}

static bool build_buffer(xv_device *device, xv_buffer *buffer, placement where) {
  const char *doing = "creating a buffer";
  VkBufferCreateInfo info = {
      .sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
      .size = buffer->size,
      .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT |
               VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT};
  if (!xv_check(device, XV_CREATE(device, Buffer, info, buffer->handle), doing)) return false;
  VkMemoryRequirements needs;
  device->GetBufferMemoryRequirements(device->handle, buffer->handle, &needs);
  const int reachable =
      where == WITHIN_REACH ? find_reachable_type(device->adapter, needs.memoryTypeBits) : -1;
  if (reachable >= 0) needs.memoryTypeBits = 1u << reachable;
  if (!allocate(device, needs, where == ON_HOST, &buffer->memory)) return false;
  VkDeviceMemory memory = buffer->memory.handle;
  VkResult result = device->BindBufferMemory(device->handle, buffer->handle, memory, 0);
  if (!result && (where == ON_HOST || reachable >= 0))
    result = device->MapMemory(device->handle, memory, 0, VK_WHOLE_SIZE, 0, &buffer->mapped);
  if (!xv_check(device, result, doing)) return false;
  VkBufferDeviceAddressInfo address = {.sType = VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO,
                                       .buffer = buffer->handle};
  buffer->address = device->GetBufferDeviceAddress(device->handle, &address);
  return true;
}

// Writes backward from `end`, and returns the start.
static char *with_commas(int64_t number, char *end) {
  *--end = 0;
  for (int digits = 0; number || !digits; number /= 10) {
    if (digits++ % 3 == 0 && digits > 1) *--end = ',';
    *--end = (char)('0' + number % 10);
  }
  return end;
}

bool xv_fail_too_large(const xv_device *device, int64_t size, int64_t limit) {
  char text[64];
  return xv_fail("%s bytes are needed in one buffer, but %s allows %s; use smaller tensors, such as"
                 " a smaller batch",
                 with_commas(size, text + 32), device->adapter->info.name,
                 with_commas(limit, text + 64));
}

static xv_buffer *create_buffer(xv_device *device, uint64_t size, placement where) {
  xv_buffer *buffer = xv_new(device, sizeof *buffer, destroy_buffer);
  if (buffer) buffer->size = size;
  return xv_finish(buffer, buffer && build_buffer(device, buffer, where));
}

xv_buffer *xv_buffer_create(xv_device *device, uint64_t size, bool host) {
  return create_buffer(device, size, host ? ON_HOST : ON_DEVICE);
}

xv_buffer *xv_buffer_create_within_reach(xv_device *device, uint64_t size) {
  xv_buffer *buffer = create_buffer(device, size, WITHIN_REACH);
  return buffer ? buffer : create_buffer(device, size, ON_DEVICE);
}

uint64_t xv_buffer_address(const xv_buffer *buffer) { return buffer->address; }

void *xv_buffer_mapped(const xv_buffer *buffer, uint64_t *size) {
  *size = buffer->size;
  return buffer->mapped;
}

typedef struct {
  VkBuffer from, to;
  VkBufferCopy range;
} copy;

static void record_copy(xv_device *device, VkCommandBuffer commands, const void *context) {
  const copy *c = context;
  device->CmdCopyBuffer(commands, c->from, c->to, 1, &c->range);
}

static bool holds(const xv_buffer *buffer, uint64_t offset, uint64_t size) {
  return offset <= buffer->size && size <= buffer->size - offset;
}

bool xv_buffer_copy(xv_buffer *to, uint64_t to_offset, xv_buffer *from, uint64_t from_offset,
                    uint64_t size) {
  if (!holds(to, to_offset, size) || !holds(from, from_offset, size))
    return xv_fail("a copy runs past the end of a buffer");
  copy c = {from->handle, to->handle, {from_offset, to_offset, size}};
  return !size || xv_run_once(to->object.device, record_copy, &c);
}

static const VkImageSubresourceRange WHOLE_IMAGE = {VK_IMAGE_ASPECT_COLOR_BIT, 0, 1, 0, 1};

static void destroy_texture(void *self) {
  xv_texture *texture = self;
  xv_device *device = texture->object.device;
  device->DestroyDescriptorPool(device->handle, texture->pool, NULL);
  device->DestroyImageView(device->handle, texture->view, NULL);
  device->DestroyImage(device->handle, texture->image, NULL);
  deallocate(device, texture->memory);
}

static bool build_image(xv_device *device, xv_texture *texture, VkFormat format,
                        const uint32_t extent[3]) {
  const char *doing = "creating a texture";
  VkImageCreateInfo info = {.sType = VK_STRUCTURE_TYPE_IMAGE_CREATE_INFO,
                            .imageType = VK_IMAGE_TYPE_3D,
                            .format = format,
                            .extent = {extent[0], extent[1], extent[2]},
                            .mipLevels = 1,
                            .arrayLayers = 1,
                            .samples = VK_SAMPLE_COUNT_1_BIT,
                            .usage = VK_IMAGE_USAGE_STORAGE_BIT};
  if (!xv_check(device, XV_CREATE(device, Image, info, texture->image), doing)) return false;
  VkMemoryRequirements needs;
  device->GetImageMemoryRequirements(device->handle, texture->image, &needs);
  if (!allocate(device, needs, false, &texture->memory)) return false;
  VkImageViewCreateInfo view = {.sType = VK_STRUCTURE_TYPE_IMAGE_VIEW_CREATE_INFO,
                                .image = texture->image,
                                .viewType = VK_IMAGE_VIEW_TYPE_3D,
                                .format = format,
                                .subresourceRange = WHOLE_IMAGE};
  VkResult result = device->BindImageMemory(device->handle, view.image, texture->memory.handle, 0);
  if (!result) result = XV_CREATE(device, ImageView, view, texture->view);
  return xv_check(device, result, doing);
}

static bool build_descriptor(xv_device *device, xv_texture *texture) {
  VkDescriptorPoolSize size = {VK_DESCRIPTOR_TYPE_STORAGE_IMAGE, 1};
  VkDescriptorPoolCreateInfo pool = {.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_POOL_CREATE_INFO,
                                     .maxSets = 1,
                                     .poolSizeCount = 1,
                                     .pPoolSizes = &size};
  VkResult result = XV_CREATE(device, DescriptorPool, pool, texture->pool);
  VkDescriptorSetAllocateInfo set = {.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO,
                                     .descriptorPool = texture->pool,
                                     .descriptorSetCount = 1,
                                     .pSetLayouts = &device->texture_layout};
  if (!result) result = device->AllocateDescriptorSets(device->handle, &set, &texture->set);
  if (!xv_check(device, result, "describing a texture")) return false;
  VkDescriptorImageInfo image = {.imageView = texture->view,
                                 .imageLayout = VK_IMAGE_LAYOUT_GENERAL};
  VkWriteDescriptorSet write = {.sType = VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET,
                                .dstSet = texture->set,
                                .descriptorCount = 1,
                                .descriptorType = VK_DESCRIPTOR_TYPE_STORAGE_IMAGE,
                                .pImageInfo = &image};
  device->UpdateDescriptorSets(device->handle, 1, &write, 0, NULL);
  return true;
}

static void record_first_layout(xv_device *device, VkCommandBuffer commands, const void *context) {
  VkImageMemoryBarrier barrier = {.sType = VK_STRUCTURE_TYPE_IMAGE_MEMORY_BARRIER,
                                  .dstAccessMask =
                                      VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT,
                                  .newLayout = VK_IMAGE_LAYOUT_GENERAL,
                                  .srcQueueFamilyIndex = VK_QUEUE_FAMILY_IGNORED,
                                  .dstQueueFamilyIndex = VK_QUEUE_FAMILY_IGNORED,
                                  .image = ((const xv_texture *)context)->image,
                                  .subresourceRange = WHOLE_IMAGE};
  device->CmdPipelineBarrier(commands, VK_PIPELINE_STAGE_TOP_OF_PIPE_BIT,
                             VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, 0, 0, NULL, 0, NULL, 1,
                             &barrier);
}

xv_texture *xv_texture_create(xv_device *device, int format, const uint32_t extent[3]) {
  xv_texture *texture = xv_new(device, sizeof *texture, destroy_texture);
  return xv_finish(texture, texture && build_image(device, texture, (VkFormat)format, extent) &&
                                build_descriptor(device, texture) &&
                                xv_run_once(device, record_first_layout, texture));
}
