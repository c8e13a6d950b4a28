// Copies many runs of bytes in few submissions: between buffers, and to or from host memory.
#include "../runtime/program.h"
#include "internal.h"

enum { MOST_STAGED = 16 << 20 };

// One submission. It starts `done` bytes into its first copy, and ends when the staging is full.
typedef struct {
  const Copy *next, *end;
  int64_t done;
  xv_buffer *staging;
} Round;

// A part of a copy that has the staging buffer in place of host memory.
typedef struct {
  const xv_buffer *to, *from;
  VkBufferCopy range;
  // The host's bytes, if there are any.
  char *host;
} Piece;

static bool is_staged(const Copy *copy) {
  return !copy->to.handle || (!copy->from.handle && copy->from.address);
}

static uint64_t offset_of(Location location) {
  const xv_buffer *buffer = location.handle;
  return buffer ? (uintptr_t)location.address - buffer->address : 0;
}

static bool take_piece(Round *round, uint64_t *staged, Piece *piece) {
  while (round->next < round->end && round->done == round->next->size)
    round->next++, round->done = 0;
  if (round->next == round->end) return false;
  const Copy *copy = round->next;
  const uint64_t done = (uint64_t)round->done;
  *piece = (Piece){
      copy->to.handle,
      copy->from.handle,
      {offset_of(copy->from) + done, offset_of(copy->to) + done, (uint64_t)copy->size - done},
      NULL};
  if (is_staged(copy)) {
    const uint64_t room = round->staging->size - *staged;
    if (piece->range.size > room) piece->range.size = room;
    piece->host = (piece->to ? copy->from : copy->to).address + done;
    *(piece->to ? &piece->range.srcOffset : &piece->range.dstOffset) = *staged;
    *(piece->to ? &piece->from : &piece->to) = round->staging;
    *staged += piece->range.size;
  }
  round->done += (int64_t)piece->range.size;
  return piece->range.size;
}

static void record_round(xv_device *device, VkCommandBuffer commands, const void *context) {
  Round round = *(const Round *)context;
  Piece piece;
  for (uint64_t staged = 0; take_piece(&round, &staged, &piece);) {
    const VkBufferCopy *range = &piece.range;
    if (piece.host && piece.from == round.staging)
      xv_copy_bytes((char *)piece.from->mapped + range->srcOffset, piece.host,
                    (int64_t)range->size);
    if (piece.from)
      device->CmdCopyBuffer(commands, piece.from->handle, piece.to->handle, 1, range);
    else
      device->CmdFillBuffer(commands, piece.to->handle, range->dstOffset, range->size, 0);
  }
}

bool xv_copy(xv_device *device, const Copy *copies, int64_t count) {
  int64_t size = 0;
  for (int64_t i = 0; i < count; i++) size += is_staged(&copies[i]) ? copies[i].size : 0;
  Round round = {copies, copies + count, 0, NULL};
  if (size && !(round.staging = xv_buffer_create(
                    device, size < MOST_STAGED ? (uint64_t)size : MOST_STAGED, true)))
    return false;
  bool has_copied = true;
  while (round.next < round.end && (has_copied = xv_run_once(device, record_round, &round))) {
    Piece piece;
    for (uint64_t staged = 0; take_piece(&round, &staged, &piece);)
      if (piece.host && piece.to == round.staging)
        xv_copy_bytes(piece.host, (char *)piece.to->mapped + piece.range.dstOffset,
                      (int64_t)piece.range.size);
  }
  xv_release((xv_object *)round.staging);
  return has_copied;
}
