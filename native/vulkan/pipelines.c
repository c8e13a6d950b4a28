// Pipelines, and the driver's cache of them.
#include <stdlib.h>

#include "internal.h"

struct xv_cache {
  xv_object object;
  VkPipelineCache handle;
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
      .flags = VK_PIPELINE_CREATE_DISPATCH_BASE_BIT,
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
