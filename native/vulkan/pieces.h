// Shares a long copy among the host's threads, since one of them cannot keep up with the bus.
#pragma once

#include <stdatomic.h>
#include <stdint.h>

typedef struct xv_pieces xv_pieces;
struct xv_pieces {
  // Copies bytes [start, end). Pieces start a multiple of 256 bytes after the first.
  void (*copy)(const void *context, int64_t start, int64_t end);
  // If it is not NULL, the caller's thread runs it first, and it must move `ready` up to `end`.
  void (*supply)(xv_pieces *pieces);
  const void *context;
  _Atomic int64_t next, ready;
  int64_t end;
};

// `bytes` is how much the pieces read in all.
void xv_copy_pieces(xv_pieces *pieces, int64_t bytes);
