// A small Vulkan compute runtime: devices, memory, pipelines and recorded programs.
// A function that fails returns NULL or false, and xv_error() tells the calling thread why.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { XV_MAX_DEVICES = 32, XV_PUSH_WORDS = 32 };

// X(name) for each number that describes a device. Sizes are in bytes.
// clang-format off
#define XV_DEVICE_NUMBERS(X)                                                                     \
  X(kind) X(api_version) X(vendor_id) X(device_id) X(driver_version) X(memory_bytes) X(cores)    \
  X(max_groups) X(max_threads) X(max_shared_bytes) X(max_buffer_bytes) X(max_allocations)        \
  X(max_texture_extent) X(subgroup_size) X(min_subgroup_size) X(timestamp_bits) X(integer_dot)   \
  X(rounds_float32) X(rounds_float16) X(matrix_m) X(matrix_n) X(matrix_k) X(matrix_row_ops)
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
typedef struct xv_program xv_program;

const char *xv_error(void);
void xv_release(xv_object *object);

// Opens the loader on first use. With `validate`, the validation layer's errors become failures.
bool xv_list_devices(bool validate, xv_device_info infos[XV_MAX_DEVICES], uint32_t *count);
xv_device *xv_device_open(uint32_t index);
bool xv_device_usable(const xv_device *device);
void xv_device_usage(const xv_device *device, uint64_t *allocations, uint64_t *bytes);

// A `host` buffer lies in mapped, coherent host memory; any other lies on the device.
xv_buffer *xv_buffer_create(xv_device *device, uint64_t size, bool host);
uint64_t xv_buffer_address(const xv_buffer *buffer);
void *xv_buffer_mapped(const xv_buffer *buffer, uint64_t *size);
bool xv_buffer_copy(xv_buffer *to, uint64_t to_offset, xv_buffer *from, uint64_t from_offset,
                    uint64_t size);
// A 3-D storage image. `format` is a VkFormat.
xv_texture *xv_texture_create(xv_device *device, int format, const uint32_t extent[3]);

xv_cache *xv_cache_create(xv_device *device, const void *data, size_t size);
// The caller frees the result.
void *xv_cache_data(xv_cache *cache, size_t *size);
// Many threads may compile at once. `whole_subgroups` pins the subgroup size to the device's own.
xv_pipeline *xv_pipeline_create(xv_cache *cache, const uint32_t *spirv, size_t size,
                                bool whole_subgroups);

// What a command does before its dispatch.
enum { XV_BARRIER = 1, XV_TIMESTAMP = 2 };

typedef struct {
  uint64_t pipeline; // An xv_pipeline, or 0 for no dispatch.
  uint64_t texture;  // An xv_texture for binding 0, or 0.
  uint32_t groups[2];
  uint32_t flags;
  uint32_t push_words;
  uint32_t push[XV_PUSH_WORDS];
} xv_command;

// Everything that the commands refer to must outlive the program.
xv_program *xv_program_record(xv_device *device, const xv_command *commands, size_t count);
// Returns once the device has finished. One thread at a time may run a program.
bool xv_program_run(xv_program *program);
// The device's clock at each XV_TIMESTAMP of the last run.
bool xv_program_timestamps(xv_program *program, uint64_t *ticks, size_t count);
