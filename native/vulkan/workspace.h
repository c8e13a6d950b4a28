// The memory and the command buffers that the programs of one session share. Runs take turns.
#pragma once

#include "recorder.h"

// The arena; the device's copy of the tables and of host arrays; and the same in host memory.
enum { ARENA, PORTS, STAGING, AREAS };
enum { KEPT_RECORDINGS = 8 };

typedef struct {
  xv_buffer *buffer;
  // It never shrinks below this.
  int64_t reserved;
  // The most that any sizes so far would need, whether they ran or not.
  _Atomic int64_t most_wanted;
  // How many runs in a row needed under a quarter of it.
  int idle_runs;
} xv_area;

typedef struct {
  xv_recording recording;
  // All that the commands depend on. Its size is 0 if they cannot be replayed.
  int64_t *key;
  size_t key_size;
  uint64_t last_use;
} xv_kept;

// Runs that are under way together. Each has a part of the ports and of the staging area to itself.
typedef struct {
  xv_recording recording;
  int64_t count, end;
  struct {
    const Program *program;
    const char *staged;
  } runs[XG_MOST_QUEUED];
} xv_queue;

struct xv_workspace {
  xv_object object;
  Lock lock;
  // Tells which thread has the lock.
  const char *_Atomic holder;
  atomic_bool is_closed;
  int64_t max_buffer_bytes;
  xv_area areas[AREAS];
  xv_recorder recorder;
  xv_kept kept[KEPT_RECORDINGS];
  uint64_t uses;
  xv_queue queue;
  // The transfers of large outputs.
  xv_recording chunks;
  // Changes when memory moves or a program is freed, which outdates every recording.
  _Atomic int64_t generation;
};

// Unless it returns a problem, the caller has the workspace until `xv_leave`.
const char *xv_enter(xv_workspace *workspace);
void xv_leave(xv_workspace *workspace);

// Gives each area at least that many bytes.
bool xv_make_room(xv_workspace *workspace, const int64_t sizes[AREAS]);
// The recording that has this key, or else the one that was used longest ago, with no key.
xv_kept *xv_find_recording(xv_workspace *workspace, const int64_t *key, size_t size);
void xv_keep_recording(xv_kept *kept, const int64_t *key, size_t size);
