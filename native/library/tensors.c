// Checks callers' tensors, and gives them memory.
#include <stdlib.h>
#include <string.h>

#include "library.h"

enum { ALIGNMENT = 64, SHAPE_TEXT = 256 };
_Static_assert((int)XGRAPH_MAX_RANK == (int)MAX_RANK, "the header has another limit");

#define DTYPE(name, size) {#name, size},
static const struct {
  const char *name;
  size_t size;
} dtypes[] = {{"unknown", 0}, DTYPES(DTYPE)};

static size_t known(xgraph_dtype dtype) {
  return (size_t)dtype < sizeof dtypes / sizeof *dtypes ? (size_t)dtype : 0;
}

const char *xgraph_dtype_name(xgraph_dtype dtype) { return dtypes[known(dtype)].name; }
size_t xgraph_dtype_size(xgraph_dtype dtype) { return dtypes[known(dtype)].size; }

void xgraph_free_tensor(xgraph_tensor *tensor) {
  if (!tensor) return;
  if (tensor->is_owned) xg_free_aligned(tensor->data);
  *tensor = (xgraph_tensor){0};
}

char *xg_tensor_data(const xgraph_tensor *tensor) {
  static int64_t nothing;
  return tensor->data ? tensor->data : (char *)&nothing;
}

// `names` may be NULL.
static const char *shape_text(char text[SHAPE_TEXT], int rank, const int64_t *shape,
                              const char *const *names) {
  char *end = text + sprintf(text, "(");
  for (int axis = 0; axis < rank; axis++) {
    const char *comma = axis ? ", " : "";
    end += names && names[axis] ? sprintf(end, "%s%.24s", comma, names[axis])
                                : sprintf(end, "%s%lld", comma, (long long)shape[axis]);
  }
  strcpy(end, ")");
  return text;
}

static int64_t bytes_of(const xgraph_port *info, const int64_t *shape) {
  const Port type = {.element_size = (int64_t)xgraph_dtype_size(info->dtype), .rank = info->rank};
  return xg_tensor_bytes(&type, shape);
}

static xgraph_status check_memory(const xgraph_tensor *tensor, const char *kind,
                                  const xgraph_port *info, int64_t size) {
  char text[SHAPE_TEXT];
  EXPECT((uint64_t)size <= (tensor->data ? tensor->size : 0), XGRAPH_BAD_ARGUMENT,
         "%s '%s' of shape %s needs %lld bytes, but its tensor has %llu", kind, info->name,
         shape_text(text, tensor->rank, tensor->shape, NULL), (long long)size,
         tensor->data ? (unsigned long long)tensor->size : 0);
  EXPECT((uintptr_t)tensor->data % xgraph_dtype_size(info->dtype) == 0, XGRAPH_BAD_ARGUMENT,
         "%s '%s' is not aligned to the size of its elements", kind, info->name);
  return XGRAPH_OK;
}

xgraph_status xg_match_tensor(const xgraph_tensor *tensor, const char *kind,
                              const xgraph_port *info, const Program *program, int64_t port,
                              int64_t *sizes) {
  EXPECT(tensor->dtype == info->dtype, XGRAPH_BAD_ARGUMENT, "%s '%s' must be %s, not %s", kind,
         info->name, xgraph_dtype_name(info->dtype), xgraph_dtype_name(tensor->dtype));
  char wanted[SHAPE_TEXT], given[SHAPE_TEXT];
  EXPECT(tensor->rank == info->rank, XGRAPH_BAD_ARGUMENT,
         "%s '%s' must have shape %s, which has rank %d, not %d", kind, info->name,
         shape_text(wanted, info->rank, info->shape, info->size_names), (int)info->rank,
         (int)tensor->rank);
  const int64_t size = bytes_of(info, tensor->shape);
  for (int axis = 0; axis < info->rank; axis++)
    EXPECT(size >= 0 &&
               xg_match_dim(program, &program->ports[port], axis, tensor->shape[axis], sizes),
           XGRAPH_BAD_SIZE, "%s '%s' must have shape %s, not %s%s", kind, info->name,
           shape_text(wanted, info->rank, info->shape, info->size_names),
           shape_text(given, info->rank, tensor->shape, NULL),
           size >= 0 && info->size_names[axis] ? "; sizes with one name must be equal" : "");
  return check_memory(tensor, kind, info, size);
}

xgraph_status xg_shape_tensor(xgraph_tensor *tensor, const char *kind, const xgraph_port *info,
                              const int64_t *shape) {
  tensor->dtype = info->dtype, tensor->rank = info->rank;
  for (int axis = 0; axis < MAX_RANK; axis++)
    tensor->shape[axis] = axis < info->rank ? shape[axis] : 0;
  const int64_t size = bytes_of(info, shape);
  if (size >= 0 && (!tensor->data || (tensor->is_owned && tensor->size < (size_t)size))) {
    if (tensor->data) xg_free_aligned(tensor->data);
    const size_t room = (size_t)(size / ALIGNMENT + 1) * ALIGNMENT;
    tensor->data = xg_allocate_aligned(ALIGNMENT, room);
    tensor->is_owned = tensor->data;
    tensor->size = tensor->data ? room : 0;
  }
  EXPECT(size >= 0 && tensor->data, XGRAPH_OUT_OF_MEMORY,
         "out of memory: %s '%s' is too large to hold", kind, info->name);
  return check_memory(tensor, kind, info, size);
}
