#include "holders.h"

#include <stdlib.h>
#include <string.h>

#include "platform.h"

enum {
  // Enough for any device's buffers.
  ALIGNMENT = 256,
  // From this size on, host memory is mapped, so that spare capacity takes up none.
  WORTH_MAPPING = 256 << 10,
  // Buffers on a device share allocations of up to this size, since drivers may allow few.
  MOST_SHARED = 128 << 20,
  BATCH = 4096,
};
static const char TOO_LARGE[] = "out of memory: the state is too large to hold";

typedef struct Allocation {
  _Atomic int64_t references;
  char *address;
  int64_t size;
  // NULL for host memory.
  void *handle;
  void (*release)(void *);
} Allocation;

void xg_retain_allocation(Allocation *allocation) { allocation->references++; }

void xg_release_allocation(Allocation *allocation) {
  if (!allocation || --allocation->references) return;
  if (allocation->handle)
    allocation->release(allocation->handle);
  else if (allocation->size >= WORTH_MAPPING)
    xg_unmap_pages(allocation->address, (size_t)allocation->size);
  else
    xg_free_aligned(allocation->address);
  free(allocation);
}

void xg_empty_holder(Holder *holder) {
  xg_release_allocation(holder->allocation);
  *holder = (Holder){0};
}

int64_t xg_tensor_bytes(const Port *type, const int64_t *shape) {
  int64_t size = type->element_size;
  bool is_empty = false;
  // An empty tensor's strides must not overflow either.
  for (int axis = 0; axis < type->rank; axis++) {
    is_empty |= !shape[axis];
    if (shape[axis] < 0 || __builtin_mul_overflow(size, shape[axis] | !shape[axis], &size))
      return -1;
  }
  return is_empty ? 0 : size < (int64_t)1 << 48 ? size : -1;
}

// Host memory starts as zeros.
static const char *allocate(Home home, Allocation *made) {
  const size_t size = (size_t)made->size;
  if ((made->release = home.device->release))
    return home.device->allocate(home.program, made->size, &made->address, &made->handle);
  if (size >= WORTH_MAPPING) {
    REQUIRE(made->address = xg_map_pages(size), TOO_LARGE);
    xg_avoid_huge_pages(made->address, size);
  } else {
    REQUIRE(made->address = xg_allocate_aligned(ALIGNMENT, size), TOO_LARGE);
    memset(made->address, 0, size);
  }
  return NULL;
}

// Gives an allocation to each holder, which has only its `room` so far.
static const char *allocate_all(Home home, Holder *holders, int64_t count) {
  const int64_t most = home.device->release ? MOST_SHARED : 0;
  for (Holder *next = holders, *end; next < holders + count;) {
    int64_t size = next->room;
    for (end = next + 1; end < holders + count && size + end->room <= most;) size += end++->room;
    Allocation *allocation = malloc(sizeof *allocation);
    REQUIRE(allocation, TOO_LARGE);
    *allocation = (Allocation){.references = end - next, .size = size};
    const char *problem = allocate(home, allocation);
    if (problem) return free(allocation), problem;
    for (char *address = allocation->address; next < end; address += next++->room)
      next->allocation = allocation, next->address = address;
  }
  return NULL;
}

// Copies, which a device gets many at a time.
typedef struct Batch {
  Home home;
  Copy *copies;
  int64_t count;
} Batch;

static const char *flush(Batch *batch) {
  const int64_t count = batch->count;
  batch->count = 0;
  return count ? batch->home.device->copy(batch->home.program, batch->copies, count) : NULL;
}

static const char *add(Batch *batch, Copy copy) {
  if (!batch->home.device->release) {
    if (copy.from.address) memcpy(copy.to.address, copy.from.address, (size_t)copy.size);
    return NULL;
  }
  REQUIRE(batch->copies || (batch->copies = malloc(BATCH * sizeof copy)), "out of memory");
  batch->copies[batch->count++] = copy;
  return batch->count == BATCH ? flush(batch) : NULL;
}

static Location locate(const Holder *holder, int64_t offset) {
  return (Location){holder->allocation ? holder->allocation->handle : NULL,
                    holder->address + offset};
}

static const char *add_corner(Batch *batch, const Holder *to, const Holder *from, const Port *type,
                              const int64_t *used) {
  if (!xg_tensor_bytes(type, used)) return NULL;
  if (!from->address) return add(batch, (Copy){.to = locate(to, 0), .size = to->room});
  // The axes from `inner` on make one run of bytes on both sides.
  int64_t inner = type->rank, unit = type->element_size, runs = 1;
  while (inner && used[inner - 1] == to->shape[inner - 1] &&
         used[inner - 1] == from->shape[inner - 1])
    unit *= used[--inner];
  if (!inner--) return add(batch, (Copy){locate(to, 0), locate(from, 0), unit});
  for (int axis = 0; axis < inner; axis++) runs *= used[axis];
  for (int64_t run = 0; run < runs; run++) {
    int64_t target = 0, source = 0, target_stride = unit, source_stride = unit;
    for (int64_t axis = inner, rest = run; axis-- > 0; rest /= used[axis]) {
      target += rest % used[axis] * (target_stride *= to->shape[axis + 1]);
      source += rest % used[axis] * (source_stride *= from->shape[axis + 1]);
    }
    PROPAGATE(add(batch, (Copy){locate(to, target), locate(from, source), used[inner] * unit}));
  }
  return NULL;
}

static const char *make(Batch *batch, const Renewal *renewals, Holder *made, int64_t count) {
  for (int64_t i = 0; i < count; i++) {
    const int64_t size = xg_tensor_bytes(renewals[i].type, renewals[i].shape);
    REQUIRE(size >= 0, TOO_LARGE);
    made[i].room = divide_up(size + renewals[i].slack + !size, ALIGNMENT) * ALIGNMENT;
    memcpy(made[i].shape, renewals[i].shape, sizeof made[i].shape);
  }
  PROPAGATE(allocate_all(batch->home, made, count));
  for (const Renewal *renewal = renewals; renewal < renewals + count; renewal++, made++)
    if (renewal->used)
      PROPAGATE(add_corner(batch, made, &renewal->source, renewal->type, renewal->used));
  return flush(batch);
}

const char *xg_renew(Home home, const Renewal *renewals, int64_t count) {
  if (!count) return NULL;
  Holder *made = calloc((size_t)count, sizeof *made);
  REQUIRE(made, "out of memory");
  Batch batch = {.home = home};
  const char *problem = make(&batch, renewals, made, count);
  for (int64_t i = 0; i < count; i++) {
    xg_empty_holder(problem ? &made[i] : renewals[i].holder);
    if (!problem) *renewals[i].holder = made[i];
  }
  free(batch.copies), free(made);
  return problem;
}

const char *xg_read_corner(Home home, const Holder *holder, const Port *type, const int64_t *used,
                           char *to) {
  Holder dense = {.address = to};
  memcpy(dense.shape, used, (size_t)type->rank * sizeof *used);
  Batch batch = {.home = home};
  const char *problem = add_corner(&batch, &dense, holder, type, used);
  if (!problem) problem = flush(&batch);
  free(batch.copies);
  return problem;
}
