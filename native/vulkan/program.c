// Pipelines, and command buffers that are recorded once and replayed.
#define _POSIX_C_SOURCE 200809L
#include <stdlib.h>
#include <time.h>

#include "internal.h"

// Waking from a wait costs tens of microseconds, so runs shorter than this are polled.
static const double POLL_SECONDS = 5e-3;

struct xv_cache {
  xv_object object;
  VkPipelineCache handle;
};

struct xv_pipeline {
  xv_object object;
  VkPipeline handle;
};

struct xv_program {
  xv_object object;
  VkCommandBuffer commands;
  VkFence fence;
  VkQueryPool clock;
  uint32_t timestamps;
};

static void destroy_cache(void *self) {
  xv_cache *cache = self;
  cache->object.device->DestroyPipelineCache(cache->object.device->handle, cache->handle, NULL);
}

xv_cache *xv_cache_create(xv_device *device, const void *data, size_t size) {
  xv_cache *cache = xv_new(device, sizeof *cache, destroy_cache);
  if (!cache) return NULL;
  VkPipelineCacheCreateInfo info = {.sType = VK_STRUCTURE_TYPE_PIPELINE_CACHE_CREATE_INFO,
                                    .initialDataSize = size,
                                    .pInitialData = data};
  VkResult result = XV_CREATE(device, PipelineCache, info, cache->handle);
  return xv_finish(cache, xv_check(device, result, "loading the pipeline cache"));
}

void *xv_cache_data(xv_cache *cache, size_t *size) {
  xv_device *device = cache->object.device;
  if (!xv_device_usable(device)) return NULL;
  void *data = NULL;
  VkResult result = device->GetPipelineCacheData(device->handle, cache->handle, size, NULL);
  if (!result && !(data = malloc(*size + 1))) result = VK_ERROR_OUT_OF_HOST_MEMORY;
  if (!result) result = device->GetPipelineCacheData(device->handle, cache->handle, size, data);
  if (xv_check(device, result, "reading the pipeline cache")) return data;
  free(data);
  return NULL;
}

static void destroy_pipeline(void *self) {
  xv_pipeline *pipeline = self;
  pipeline->object.device->DestroyPipeline(pipeline->object.device->handle, pipeline->handle, NULL);
}

xv_pipeline *xv_pipeline_create(xv_cache *cache, const uint32_t *spirv, size_t size,
                                bool whole_subgroups) {
  xv_device *device = cache->object.device;
  xv_pipeline *pipeline = xv_new(device, sizeof *pipeline, destroy_pipeline);
  if (!pipeline) return NULL;
  VkShaderModuleCreateInfo code = {
      .sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO, .codeSize = size, .pCode = spirv};
  VkPipelineShaderStageRequiredSubgroupSizeCreateInfo subgroups = {
      .sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO,
      .requiredSubgroupSize = (uint32_t)device->adapter->info.subgroup_size};
  VkComputePipelineCreateInfo info = {
      .sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
      .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                .pName = "main"},
      .layout = device->layout};
  if (whole_subgroups) {
    info.stage.pNext = &subgroups;
    info.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
  }
  const char *doing = "compiling a shader";
  bool built = xv_check(device, XV_CREATE(device, ShaderModule, code, info.stage.module), doing);
  if (built) {
    VkResult result = device->CreateComputePipelines(device->handle, cache->handle, 1, &info, NULL,
                                                     &pipeline->handle);
    built = xv_check(device, result, doing);
  }
  device->DestroyShaderModule(device->handle, info.stage.module, NULL);
  return xv_finish(pipeline, built);
}

static void destroy_program(void *self) {
  xv_program *program = self;
  xv_device *device = program->object.device;
  pthread_mutex_lock(&device->pool_lock);
  device->FreeCommandBuffers(device->handle, device->pool, 1, &program->commands);
  pthread_mutex_unlock(&device->pool_lock);
  device->DestroyFence(device->handle, program->fence, NULL);
  device->DestroyQueryPool(device->handle, program->clock, NULL);
}

static void barrier(xv_device *device, VkCommandBuffer commands, VkPipelineStageFlags from,
                    VkAccessFlags written, VkPipelineStageFlags to, VkAccessFlags used) {
  VkMemoryBarrier memory = {VK_STRUCTURE_TYPE_MEMORY_BARRIER, NULL, written, used};
  device->CmdPipelineBarrier(commands, from, to, 0, 1, &memory, 0, NULL, 0, NULL);
}

// Every program ends by making its writes visible to the host and to later programs.
static bool record(xv_program *program, xv_recorder *body, const void *context) {
  xv_device *device = program->object.device;
  VkFenceCreateInfo fence = {.sType = VK_STRUCTURE_TYPE_FENCE_CREATE_INFO};
  VkQueryPoolCreateInfo clock = {.sType = VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO,
                                 .queryType = VK_QUERY_TYPE_TIMESTAMP,
                                 .queryCount = program->timestamps};
  VkCommandBufferAllocateInfo allocation = {.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
                                            .commandPool = device->pool,
                                            .commandBufferCount = 1};
  VkCommandBufferBeginInfo begin = {.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
  VkResult result = XV_CREATE(device, Fence, fence, program->fence);
  if (!result && program->timestamps) result = XV_CREATE(device, QueryPool, clock, program->clock);
  pthread_mutex_lock(&device->pool_lock);
  if (!result)
    result = device->AllocateCommandBuffers(device->handle, &allocation, &program->commands);
  if (!result) result = device->BeginCommandBuffer(program->commands, &begin);
  if (!result) {
    VkPipelineStageFlags work =
        VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT;
    VkAccessFlags writes = VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_TRANSFER_WRITE_BIT;
    VkAccessFlags reads = VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_TRANSFER_READ_BIT;
    body(device, program->commands, context);
    barrier(device, program->commands, work, writes, work | VK_PIPELINE_STAGE_HOST_BIT,
            writes | reads | VK_ACCESS_HOST_READ_BIT);
    result = device->EndCommandBuffer(program->commands);
  }
  pthread_mutex_unlock(&device->pool_lock);
  return xv_check(device, result, "recording commands");
}

typedef struct {
  const xv_program *program;
  const xv_command *first, *end;
} command_list;

static void record_list(xv_device *device, VkCommandBuffer commands, const void *context) {
  const command_list *list = context;
  const VkPipelineStageFlags compute = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT;
  VkQueryPool clock = list->program->clock;
  uint32_t timestamp = 0;
  uint64_t bound = 0;
  if (clock) device->CmdResetQueryPool(commands, clock, 0, list->program->timestamps);
  for (const xv_command *c = list->first; c != list->end; c++) {
    if (c->flags & XV_BARRIER)
      barrier(device, commands, compute, VK_ACCESS_SHADER_WRITE_BIT, compute,
              VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT);
    if (c->flags & XV_TIMESTAMP)
      device->CmdWriteTimestamp(commands, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, clock, timestamp++);
    if (!c->pipeline) continue;
    if (c->pipeline != bound)
      device->CmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE,
                              ((const xv_pipeline *)(uintptr_t)c->pipeline)->handle);
    bound = c->pipeline;
    if (c->texture)
      device->CmdBindDescriptorSets(commands, VK_PIPELINE_BIND_POINT_COMPUTE, device->layout, 0, 1,
                                    &((const xv_texture *)(uintptr_t)c->texture)->set, 0, NULL);
    // Shaders declare every word, so the first dispatch sets them all.
    uint32_t words = c == list->first || !c[-1].pipeline ? XV_PUSH_WORDS : c->push_words;
    if (words)
      device->CmdPushConstants(commands, device->layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, 4 * words,
                               c->push);
    device->CmdDispatch(commands, c->groups[0], c->groups[1], 1);
  }
}

xv_program *xv_program_record(xv_device *device, const xv_command *commands, size_t count) {
  xv_program *program = xv_new(device, sizeof *program, destroy_program);
  if (!program) return NULL;
  for (size_t i = 0; i < count; i++) program->timestamps += !!(commands[i].flags & XV_TIMESTAMP);
  bool possible = !program->timestamps || device->adapter->info.timestamp_bits ||
                  xv_fail("the device has no timestamps");
  command_list list = {program, commands, commands + count};
  return xv_finish(program, possible && record(program, record_list, &list));
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static VkResult await(xv_device *device, VkFence fence) {
  // A software device needs the core that polling would take.
  if (device->adapter->info.kind != VK_PHYSICAL_DEVICE_TYPE_CPU) {
    for (double deadline = now() + POLL_SECONDS; now() < deadline;) {
      VkResult status = device->GetFenceStatus(device->handle, fence);
      if (status != VK_NOT_READY) return status;
    }
  }
  return device->WaitForFences(device->handle, 1, &fence, VK_TRUE, UINT64_MAX);
}

bool xv_program_run(xv_program *program) {
  xv_device *device = program->object.device;
  if (!xv_device_usable(device)) return false;
  VkSubmitInfo submit = {.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
                         .commandBufferCount = 1,
                         .pCommandBuffers = &program->commands};
  pthread_mutex_lock(&device->queue_lock);
  VkResult result = device->QueueSubmit(device->queue, 1, &submit, program->fence);
  pthread_mutex_unlock(&device->queue_lock);
  if (!result) result = await(device, program->fence);
  if (!result) result = device->ResetFences(device->handle, 1, &program->fence);
  return xv_check(device, result, "running");
}

bool xv_program_timestamps(xv_program *program, uint64_t *ticks, size_t count) {
  xv_device *device = program->object.device;
  if (!count || count != program->timestamps)
    return xv_fail("the program has %u timestamps", program->timestamps);
  VkResult result = device->GetQueryPoolResults(
      device->handle, program->clock, 0, program->timestamps, count * sizeof *ticks, ticks,
      sizeof *ticks, VK_QUERY_RESULT_64_BIT | VK_QUERY_RESULT_WAIT_BIT);
  return xv_check(device, result, "reading timestamps");
}

bool xv_run_once(xv_device *device, xv_recorder *body, const void *context) {
  xv_program *program = xv_new(device, sizeof *program, destroy_program);
  bool done = program && record(program, body, context) && xv_program_run(program);
  xv_release((xv_object *)program);
  return done;
}
