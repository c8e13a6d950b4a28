// A small Vulkan compute runtime: devices, memory, pipelines and workspaces.
// A function that fails returns NULL or false, and xv_error() tells the calling thread why.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { XV_MAX_DEVICES = 32 };

// X(name) for each number that describes a device. Sizes are in bytes.
// clang-format off
#define XV_DEVICE_NUMBERS(X)                                                                     \
  X(kind) X(api_version) X(vendor_id) X(device_id) X(driver_version) X(memory_bytes) X(cores)    \
  X(max_groups) X(max_threads) X(max_shared_bytes) X(max_buffer_bytes) X(max_allocations)        \
  X(max_texture_extent) X(subgroup_size) X(min_subgroup_size) X(timestamp_bits) X(integer_dot)   \
  X(rounds_float32) X(rounds_float16) X(matrix_m) X(matrix_n) X(matrix_k) X(matrix_row_ops)   \
  X(matrix_int8_k) X(subgroups_per_core) X(subgroup_operations)
// clang-format on

typedef struct {
  char name[256], driver[520];
  const char *missing; // A feature that the shaders need and the device lacks, or NULL.
  uint8_t cache_uuid[16];
  double tick_seconds;
#define X(name) uint64_t name;
  XV_DEVICE_NUMBERS(X)
#undef X
} xv_device_info;

// Every object starts with this. An object keeps its device alive.
typedef struct xv_object xv_object;
typedef struct xv_device xv_device;
typedef struct xv_buffer xv_buffer;
typedef struct xv_texture xv_texture;
typedef struct xv_cache xv_cache;
typedef struct xv_pipeline xv_pipeline;
typedef struct xv_workspace xv_workspace;

const char *xv_error(void);
void xv_release(xv_object *object);

// Opens the loader on first use. With `validate`, the validation layer's errors become failures.
bool xv_list_devices(bool validate, xv_device_info infos[XV_MAX_DEVICES], uint32_t *count);
xv_device *xv_device_open(uint32_t index);
bool xv_device_usable(const xv_device *device);
void xv_device_usage(const xv_device *device, uint64_t *allocations, uint64_t *bytes);
uint64_t xv_device_submissions(const xv_device *device);

// Fails, and says that `size` is over the `limit` for one buffer.
bool xv_fail_too_large(const xv_device *device, int64_t size, int64_t limit);
// A `host` buffer lies in mapped, coherent host memory; any other lies on the device.
xv_buffer *xv_buffer_create(xv_device *device, uint64_t size, bool host);
uint64_t xv_buffer_address(const xv_buffer *buffer);
void *xv_buffer_mapped(const xv_buffer *buffer, uint64_t *size);
bool xv_buffer_copy(xv_buffer *to, uint64_t to_offset, xv_buffer *from, uint64_t from_offset,
                    uint64_t size);
// See ../runtime/program.h. A handle is a buffer, and no copy may touch what another writes.
struct Copy;
bool xv_copy(xv_device *device, const struct Copy *copies, int64_t count);
// A 3-D storage image. `format` is a VkFormat.
xv_texture *xv_texture_create(xv_device *device, int format, const uint32_t extent[3]);

xv_cache *xv_cache_create(xv_device *device, const void *data, size_t size);
// The caller frees the result.
void *xv_cache_data(xv_cache *cache, size_t *size);
// Many threads may compile at once. `whole_subgroups` pins the subgroup size to the device's own.
xv_pipeline *xv_pipeline_create(xv_cache *cache, const uint32_t *spirv, size_t size,
                                bool whole_subgroups);

// The context of programs that `xv_executor` runs, with the limits that they keep to.
xv_workspace *xv_workspace_create(xv_device *device, int64_t max_groups, int64_t max_buffer_bytes);
// Sets memory aside for all the sizes that its programs have been given, if there is that much.
void xv_workspace_reserve(xv_workspace *workspace);
// Waits for the run under way, and frees the memory. Later runs fail.
void xv_workspace_close(xv_workspace *workspace);

// memcpy, on several threads if the size repays that. One core cannot keep up with the bus.
void xv_copy_bytes(void *to, const void *from, int64_t size);
