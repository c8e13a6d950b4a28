// Runs the programs that `xgraph compile` writes. docs/c-library.md is the manual.
//
// A function that returns a status has succeeded if that is XGRAPH_OK. Otherwise `xgraph_error`
// says why. Nothing here ends the process or prints.
//
// Threads may share a program. A state or an output tensor serves one call at a time.
//
// A program is trusted code, as a shared library is. Load only your own.
#ifndef XGRAPH_H
#define XGRAPH_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifndef XGRAPH_API
#define XGRAPH_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef enum xgraph_status {
  XGRAPH_OK = 0,
  // Such as a null pointer, a wrong dtype or rank, or a state that is in use.
  XGRAPH_BAD_ARGUMENT = 1,
  // The file cannot be opened or read.
  XGRAPH_CANNOT_READ = 2,
  // The bytes are not a program, or have changed since they were written.
  XGRAPH_DAMAGED = 3,
  // The program needs another build of this library, another processor or another GPU.
  XGRAPH_UNSUPPORTED = 4,
  // A size is outside the program's range, or the graph does not take it.
  XGRAPH_BAD_SIZE = 5,
  XGRAPH_OUT_OF_MEMORY = 6,
  // The graph failed on these inputs, as when an index is out of range.
  XGRAPH_RUN_FAILED = 7,
  // The GPU or its driver failed.
  XGRAPH_DEVICE_FAILED = 8,
  // `should_stop` ended the run.
  XGRAPH_STOPPED = 9
} xgraph_status;

// Why this thread's last failed call failed, in UTF-8. The text lasts until its next failure.
XGRAPH_API const char *xgraph_error(void);

// A bool is a byte that is 0 or 1.
typedef enum xgraph_dtype {
  XGRAPH_FLOAT32 = 1,
  XGRAPH_FLOAT16 = 2,
  XGRAPH_BFLOAT16 = 3,
  XGRAPH_INT64 = 4,
  XGRAPH_INT32 = 5,
  XGRAPH_INT8 = 6,
  XGRAPH_UINT8 = 7,
  XGRAPH_BOOL = 8
} xgraph_dtype;

// Such as "float32" and 4, or "unknown" and 0.
XGRAPH_API const char *xgraph_dtype_name(xgraph_dtype dtype);
XGRAPH_API size_t xgraph_dtype_size(xgraph_dtype dtype);

enum { XGRAPH_MAX_RANK = 8 };

// A dense, row-major array in host memory, aligned to the size of its elements.
//
// For an input, fill in all but `is_owned`. For an output, the call fills in the dtype, the rank
// and the shape. It writes to `data` if you have set that and `size`. If `data` is NULL, it
// allocates memory and sets `is_owned`; later calls use that memory again, and enlarge it if they
// must. Give such a tensor to `xgraph_free_tensor` in the end, even if the call failed.
typedef struct xgraph_tensor {
  xgraph_dtype dtype;
  int32_t rank;
  int64_t shape[XGRAPH_MAX_RANK];
  void *data;
  // The bytes at `data`, which may be more than the shape needs.
  size_t size;
  bool is_owned;
} xgraph_tensor;

// Frees the tensor's memory if it `is_owned`, and sets every field to zero.
XGRAPH_API void xgraph_free_tensor(xgraph_tensor *tensor);

// ---- Programs ----

typedef struct xgraph_program xgraph_program;

// Zero is the default for each field.
typedef struct xgraph_options {
  // The most threads that loading, or a run on the CPU, may use. By default it is the count that
  // the program was compiled for, or the count of this process's processors if that is smaller.
  int32_t threads;
  // Which of the GPUs that can run the program to use, counting from 0.
  int32_t gpu;
  // A long run calls this about 20 times a second, on the thread that called `xgraph_run`, and
  // ends if it returns true.
  bool (*should_stop)(void *argument);
  void *argument;
} xgraph_options;

// The path is in UTF-8, and `options` may be NULL. After a failure, `*program` is NULL. The program
// keeps a copy of all that it needs, so the file or the bytes may change once the call returns.
XGRAPH_API xgraph_status xgraph_load(const char *path, const xgraph_options *options,
                                     xgraph_program **program);
XGRAPH_API xgraph_status xgraph_load_bytes(const void *bytes, size_t size,
                                           const xgraph_options *options, xgraph_program **program);
// No run may be under way. Its memory is freed once its states are too. NULL is allowed.
XGRAPH_API void xgraph_free(xgraph_program *program);

// An input, an output, or a value of the state.
typedef struct xgraph_port {
  const char *name;
  xgraph_dtype dtype;
  int32_t rank;
  // -1 for a size that may change between runs.
  int64_t shape[XGRAPH_MAX_RANK];
  // For each -1, its name, an expression such as "n + past", or "?" if only a run finds it.
  // The others are NULL.
  const char *size_names[XGRAPH_MAX_RANK];
  // If the whole tensor has one scale, an element q means (q - zero_point) * scale. If not, both
  // are 0.
  float scale;
  int32_t zero_point;
} xgraph_port;

// A dynamic size, with the range that the program was compiled for. Both ends are in it.
typedef struct xgraph_range {
  const char *name;
  int64_t least, greatest;
} xgraph_range;

typedef struct xgraph_description {
  // Such as "cpu (avx2, 4 threads)" or "vulkan (NVIDIA H100)".
  const char *device;
  size_t input_count, output_count, state_count, range_count;
  const xgraph_port *inputs, *outputs, *states;
  const xgraph_range *ranges;
} xgraph_description;

// It lasts as long as the program.
XGRAPH_API const xgraph_description *xgraph_describe(const xgraph_program *program);

// ---- Running ----

typedef struct xgraph_state xgraph_state;

// Runs once, and returns when the outputs are written. The tensors are in the description's order,
// and no output may overlap another tensor. `state` is NULL if the program has none.
//
// After a failure the outputs hold nothing of use. The state is as it was, unless the run was
// writing over it in place; then every use fails until `xgraph_reset_state`.
XGRAPH_API xgraph_status xgraph_run(xgraph_program *program, xgraph_state *state,
                                    const xgraph_tensor *inputs, size_t input_count,
                                    xgraph_tensor *outputs, size_t output_count);

// ---- State ----

// The values that last from one run to the next, on the program's device. They start as zeros. A
// size that no input has starts at 0, and one that an input has is taken from the first run.
XGRAPH_API xgraph_status xgraph_new_state(xgraph_program *program, xgraph_state **state);
// A state that goes its own way from here.
XGRAPH_API xgraph_status xgraph_copy_state(xgraph_state *state, xgraph_state **copy);
// NULL is allowed.
XGRAPH_API void xgraph_free_state(xgraph_state *state);
// Makes it as it was when it was new.
XGRAPH_API xgraph_status xgraph_reset_state(xgraph_state *state);

// The size with this name, such as "past", or -1 if the first run is yet to give it.
XGRAPH_API xgraph_status xgraph_state_size(xgraph_state *state, const char *name, int64_t *size);
// Rolls back, by keeping only the start of every axis whose size has this name.
XGRAPH_API xgraph_status xgraph_truncate_state(xgraph_state *state, const char *name, int64_t size);

// Both take a tensor for each of the description's `states`. Reading treats them as outputs, and
// writing as inputs. Writing keeps each value whose tensor has a dtype of 0.
XGRAPH_API xgraph_status xgraph_read_state(xgraph_state *state, xgraph_tensor *values,
                                           size_t count);
XGRAPH_API xgraph_status xgraph_write_state(xgraph_state *state, const xgraph_tensor *values,
                                            size_t count);

#ifdef __cplusplus
}
#endif
#endif
