// The device's own timestamps.
#include <stdlib.h>

#include "internal.h"

static void record_reset(xv_device *device, VkCommandBuffer commands, const void *context) {
  const xv_clock *clock = context;
  device->CmdResetQueryPool(commands, clock->pool, 0, clock->count);
}

bool xv_clock_create(xv_device *device, uint32_t laps, xv_clock *clock) {
  if (!device->adapter->info.timestamp_bits) return xv_fail("the device has no timestamps");
  *clock = (xv_clock){.count = laps + 1, .ticks = calloc(laps + 1, sizeof *clock->ticks)};
  VkQueryPoolCreateInfo info = {.sType = VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO,
                                .queryType = VK_QUERY_TYPE_TIMESTAMP,
                                .queryCount = clock->count};
  VkResult result =
      clock->ticks ? XV_CREATE(device, QueryPool, info, clock->pool) : VK_ERROR_OUT_OF_HOST_MEMORY;
  if (xv_check(device, result, "creating a clock") && xv_run_once(device, record_reset, clock))
    return true;
  xv_clock_destroy(device, clock);
  return false;
}

bool xv_clock_read(xv_device *device, xv_clock *clock) {
  VkResult result = device->GetQueryPoolResults(
      device->handle, clock->pool, 0, clock->count, clock->count * sizeof *clock->ticks,
      clock->ticks, sizeof *clock->ticks, VK_QUERY_RESULT_64_BIT | VK_QUERY_RESULT_WAIT_BIT);
  return xv_check(device, result, "reading timestamps");
}

double xv_clock_lap(const xv_device *device, const xv_clock *clock, uint32_t lap) {
  const xv_device_info *info = &device->adapter->info;
  const uint64_t valid = UINT64_MAX >> (64 - info->timestamp_bits);
  return (double)((clock->ticks[lap + 1] - clock->ticks[lap]) & valid) * info->tick_seconds;
}

void xv_clock_destroy(xv_device *device, xv_clock *clock) {
  device->DestroyQueryPool(device->handle, clock->pool, NULL);
  free(clock->ticks);
}
