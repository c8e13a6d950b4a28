// The buffers that hold a state's values, in host memory or on a device.
#pragma once

#include "program.h"

typedef struct Holder {
  // NULL for memory that is a caller's, or for none.
  struct Allocation *allocation;
  char *address;
  // The bytes that it has, and the shape of the row-major tensor in them.
  int64_t room, shape[MAX_RANK];
} Holder;

// Asks for a new buffer in place of the one that `holder` has.
typedef struct Renewal {
  Holder *holder;
  const Port *type;
  int64_t shape[MAX_RANK];
  // Bytes beyond the shape's, for a tensor that is likely to grow.
  int64_t slack;
  // Unless `used` is NULL, that corner of the buffer gets the same corner of `source`, or zeros if
  // the source has no address.
  const int64_t *used;
  Holder source;
} Renewal;

// Where buffers live. The program has the device's context.
typedef struct Home {
  const Device *device;
  const Program *program;
} Home;

// If it fails, no holder has changed.
const char *xg_renew(Home home, const Renewal *renewals, int64_t count);
// Copies a corner of the holder's tensor to a dense one in host memory.
const char *xg_read_corner(Home home, const Holder *holder, const Port *type, const int64_t *used,
                           char *to);
void xg_empty_holder(Holder *holder);

// An allocation lasts while a holder has it, and until each `retain` has had its `release`.
XG_SHARED void xg_retain_allocation(struct Allocation *allocation);
XG_SHARED void xg_release_allocation(struct Allocation *allocation);

// Of a tensor with the port's element size and rank, or -1 if that is too large for any memory.
int64_t xg_tensor_bytes(const Port *type, const int64_t *shape);
