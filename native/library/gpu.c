// Finds a GPU that can run a program, and puts the program's constants on it.
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "../runtime/threads.h"
#include "../vulkan/executor.h"
#include "../vulkan/xv.h"
#include "library.h"

// Constants share allocations of about this size.
enum { BLOCK_BYTES = 256 << 20 };

typedef struct Gpu {
  xv_device_info info;
  xv_device *device;
  xv_workspace *workspace;
  xv_cache *cache;
  // For each constant: NULL, its pipeline or texture, or a buffer that starts with it.
  int64_t count;
  void *objects[];
} Gpu;

void xg_close_gpu(Gpu *gpu) {
  if (!gpu) return;
  xv_release((xv_object *)gpu->workspace);
  for (int64_t i = 0; i < gpu->count; i++) xv_release(gpu->objects[i]);
  xv_release((xv_object *)gpu->cache);
  xv_release((xv_object *)gpu->device);
  free(gpu);
}

static xgraph_status check(bool has_succeeded) {
  return has_succeeded ? XGRAPH_OK : xg_status_of(xv_error(), XGRAPH_DEVICE_FAILED);
}

// Why the GPU cannot run the program, or NULL.
static const char *find_lack(const xv_device_info *info, const GpuNeeds *needs) {
  REQUIRE(!info->missing, xg_problem("it lacks %s", info->missing));
#define COMPARE(name, holds, wanted)                                                               \
  REQUIRE(holds, xg_problem("its " #name " is %llu, where the program needs %s%llu",               \
                            (unsigned long long)info->name, wanted, (unsigned long long)needs->name));
#define SAME(name) COMPARE(name, !needs->name || info->name == (uint64_t)needs->name, "")
#define LEAST(name) COMPARE(name, info->name >= (uint64_t)needs->name, "at least ")
  SAME_ON_GPU(SAME)
  LEAST_ON_GPU(LEAST)
  return NULL;
}

static xgraph_status choose_among(xgraph_program *program, const xv_device_info *infos,
                                  uint32_t count) {
  const GpuNeeds *needs = program->index.gpu;
  char reasons[600] = "";
  int suitable = 0;
  for (uint32_t i = 0; i < count; i++) {
    const char *lack = find_lack(&infos[i], needs);
    if (!lack && suitable++ == program->options.gpu) {
      program->gpu->info = infos[i];
      program->gpu->device = xv_device_open(i);
      return check(program->gpu->device);
    }
    const size_t used = strlen(reasons);
    if (lack)
      snprintf(reasons + used, sizeof reasons - used, "; %.80s cannot, since %s", infos[i].name,
               lack);
  }
  return xg_fail(XGRAPH_UNSUPPORTED,
                 "the program is for %s, and %d of the %d GPUs here can run it%s%s",
                 program->index.text + needs->name, suitable, (int)count,
                 suitable ? ", so the option gpu is too large" : "", reasons);
}

static xgraph_status choose(xgraph_program *program) {
  xv_device_info *infos = malloc(XV_MAX_DEVICES * sizeof *infos);
  EXPECT_MEMORY(infos);
  const char *validate = getenv("XGRAPH_VULKAN_VALIDATE");
  uint32_t count;
  const xgraph_status status = xv_list_devices(validate && !strcmp(validate, "1"), infos, &count)
                                   ? choose_among(program, infos, count)
                                   : xg_fail(XGRAPH_UNSUPPORTED, "%s", xv_error());
  free(infos);
  return status;
}

static char *bytes_of(const xgraph_program *program, const StoredConstant *constant) {
  return program->file.block->start + constant->offset;
}

static int64_t aligned(int64_t size) {
  return divide_up(size, BUFFER_ALIGNMENT) * BUFFER_ALIGNMENT;
}

// Puts the bytes among the constants from `*next` on into one buffer, until that is full.
static xgraph_status place_block(xgraph_program *program, Copy *copies, int64_t *next) {
  Gpu *gpu = program->gpu;
  const StoredConstant *constants = program->index.constants;
  const int64_t first = *next, limit = (int64_t)gpu->info.max_buffer_bytes;
  int64_t end = 0;
  for (; *next < gpu->count; ++*next) {
    const StoredConstant *constant = &constants[*next];
    if (constant->kind != CONSTANT_bytes) continue;
    const int64_t start = aligned(end + constant->first) - constant->first;
    if (*next > first &&
        aligned(start + constant->size) > (limit < BLOCK_BYTES ? limit : BLOCK_BYTES))
      break;
    program->constants[*next].size = start;
    end = start + constant->size;
  }
  end = aligned(end + !end);
  if (end > limit)
    return xv_fail_too_large(gpu->device, end, limit),
           xg_fail(XGRAPH_UNSUPPORTED, "%s", xv_error());
  xv_buffer *buffer = gpu->objects[first] = xv_buffer_create(gpu->device, (uint64_t)end, false);
  TRY(check(buffer));
  int64_t count = 0;
  for (int64_t i = first; i < *next; i++) {
    if (constants[i].kind != CONSTANT_bytes) continue;
    char *start = (char *)(uintptr_t)xv_buffer_address(buffer) + program->constants[i].size;
    program->constants[i] = (Region){start + constants[i].first, constants[i].size};
    copies[count++] =
        (Copy){{buffer, start}, {NULL, bytes_of(program, &constants[i])}, constants[i].size};
  }
  return check(xv_copy(gpu->device, copies, count));
}

static xgraph_status place_bytes(xgraph_program *program) {
  Copy *copies = malloc(((size_t)program->gpu->count + 1) * sizeof *copies);
  EXPECT_MEMORY(copies);
  xgraph_status status = XGRAPH_OK;
  for (int64_t next = 0; !status && next < program->gpu->count;)
    if (program->index.constants[next].kind == CONSTANT_bytes)
      status = place_block(program, copies, &next);
    else
      next++;
  free(copies);
  return status;
}

// Threads share out the shaders.
typedef struct Compilation {
  xgraph_program *program;
  _Atomic int64_t taken;
  atomic_bool has_failed;
  char error[512];
} Compilation;

static void compile_shaders(void *context, int thread) {
  (void)thread;
  Compilation *job = context;
  Gpu *gpu = job->program->gpu;
  for (int64_t i; !job->has_failed && (i = job->taken++) < gpu->count;) {
    const StoredConstant *shader = &job->program->index.constants[i];
    if (shader->kind != CONSTANT_shader) continue;
    gpu->objects[i] = xv_pipeline_create(gpu->cache, (uint32_t *)bytes_of(job->program, shader),
                                         (size_t)shader->size, shader->whole_subgroups);
    job->program->constants[i] = (Region){gpu->objects[i], PIPELINE_SIZE};
    if (!gpu->objects[i] && !atomic_exchange(&job->has_failed, true))
      snprintf(job->error, sizeof job->error, "%s", xv_error());
  }
}

static xgraph_status make_texture(xgraph_program *program, int64_t index) {
  Gpu *gpu = program->gpu;
  const StoredConstant *texture = &program->index.constants[index];
  uint32_t extent[3];
  for (int axis = 0; axis < 3; axis++) {
    const int64_t size = FIELD_AT(texture, StoredConstant, width, axis);
    EXPECT(xg_is_count(size, (int64_t)gpu->info.max_texture_extent), XGRAPH_UNSUPPORTED,
           "the program needs a texture of %lld texels on an axis, which %s does not allow",
           (long long)size, gpu->info.name);
    extent[axis] = (uint32_t)size;
  }
  gpu->objects[index] = xv_texture_create(gpu->device, (int)texture->format, extent);
  program->constants[index] = (Region){gpu->objects[index], TEXTURE_SIZE};
  return check(gpu->objects[index]);
}

xgraph_status xg_open_gpu(xgraph_program *program) {
  const int64_t count = program->index.header->constants;
  Gpu *gpu = program->gpu = calloc(1, sizeof *gpu + (size_t)count * sizeof(void *));
  EXPECT_MEMORY(gpu);
  gpu->count = count;
  EXPECT(program->index.gpu->max_groups > 0, XGRAPH_DAMAGED, DAMAGE "its GPU's limits are wrong");
  TRY(choose(program));
  snprintf(program->device_text, sizeof program->device_text, "vulkan (%s)", gpu->info.name);
  program->device = &xv_executor;
  program->context = gpu->workspace = xv_workspace_create(
      gpu->device, program->index.gpu->max_groups, (int64_t)gpu->info.max_buffer_bytes);
  TRY(check(gpu->workspace));
  // Vulkan has a driver ignore the data of another.
  Region driver_data = {0};
  for (int64_t i = 0; i < count; i++) {
    const StoredConstant *constant = &program->index.constants[i];
    if (constant->kind == CONSTANT_texture) TRY(make_texture(program, i));
    if (constant->kind == CONSTANT_driver_data)
      driver_data = (Region){bytes_of(program, constant), constant->size};
  }
  gpu->cache = xv_cache_create(gpu->device, driver_data.data, (size_t)driver_data.size);
  TRY(check(gpu->cache));
  Compilation job = {.program = program};
  xg_run_job(compile_shaders, &job, program->options.threads);
  if (job.has_failed) return xg_status_of(job.error, XGRAPH_DEVICE_FAILED);
  return place_bytes(program);
}
