// Submits command buffers, and waits for them.
#include "internal.h"

// Waking from a wait costs tens of microseconds, so runs shorter than this are polled.
static const double POLL_SECONDS = 5e-3;

void xv_barrier(xv_device *device, VkCommandBuffer commands, bool is_last) {
  VkPipelineStageFlags from = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, to = from;
  VkMemoryBarrier memory = {VK_STRUCTURE_TYPE_MEMORY_BARRIER, NULL, VK_ACCESS_SHADER_WRITE_BIT,
                            VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT};
  if (is_last) {
    from |= VK_PIPELINE_STAGE_TRANSFER_BIT;
    to = from | VK_PIPELINE_STAGE_HOST_BIT;
    memory.srcAccessMask |= VK_ACCESS_TRANSFER_WRITE_BIT;
    memory.dstAccessMask |=
        VK_ACCESS_TRANSFER_READ_BIT | VK_ACCESS_TRANSFER_WRITE_BIT | VK_ACCESS_HOST_READ_BIT;
  }
  device->CmdPipelineBarrier(commands, from, to, 0, 1, &memory, 0, NULL, 0, NULL);
}

VkResult xv_submit(xv_device *device, const VkCommandBuffer *buffers, uint32_t count,
                   VkFence fence) {
  VkSubmitInfo submit = {.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
                         .commandBufferCount = count,
                         .pCommandBuffers = buffers};
  xg_lock(&device->queue_lock);
  VkResult result = device->QueueSubmit(device->queue, 1, &submit, fence);
  device->submissions++;
  xg_unlock(&device->queue_lock);
  return result;
}

VkResult xv_await(xv_device *device, VkFence fence) {
  VkResult result = VK_NOT_READY;
  // A software device needs the core that polling would take.
  if (device->adapter->info.kind != VK_PHYSICAL_DEVICE_TYPE_CPU)
    for (double end = xg_seconds() + POLL_SECONDS; result == VK_NOT_READY && xg_seconds() < end;)
      result = device->GetFenceStatus(device->handle, fence);
  if (result == VK_NOT_READY)
    result = device->WaitForFences(device->handle, 1, &fence, VK_TRUE, UINT64_MAX);
  return result ? result : device->ResetFences(device->handle, 1, &fence);
}

VkResult xv_new_commands(xv_device *device, VkCommandPool pool, VkCommandBuffer *commands) {
  VkCommandBufferAllocateInfo info = {.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
                                      .commandPool = pool,
                                      .commandBufferCount = 1};
  return device->AllocateCommandBuffers(device->handle, &info, commands);
}

VkResult xv_begin_commands(xv_device *device, VkCommandBuffer commands) {
  VkCommandBufferBeginInfo info = {.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
  return device->BeginCommandBuffer(commands, &info);
}

bool xv_run_once(xv_device *device, xv_body *body, const void *context) {
  if (!xv_device_usable(device)) return false;
  VkFenceCreateInfo info = {.sType = VK_STRUCTURE_TYPE_FENCE_CREATE_INFO};
  VkFence fence;
  VkCommandBuffer commands = NULL;
  VkResult result = XV_CREATE(device, Fence, info, fence);
  xg_lock(&device->pool_lock);
  if (!result) result = xv_new_commands(device, device->pool, &commands);
  if (!result) result = xv_begin_commands(device, commands);
  if (!result) {
    body(device, commands, context);
    xv_barrier(device, commands, true);
    result = device->EndCommandBuffer(commands);
  }
  if (!result) result = xv_submit(device, &commands, 1, fence);
  if (!result) result = xv_await(device, fence);
  device->FreeCommandBuffers(device->handle, device->pool, 1, &commands);
  xg_unlock(&device->pool_lock);
  device->DestroyFence(device->handle, fence, NULL);
  return xv_check(device, result, "running");
}
