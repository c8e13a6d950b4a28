#define _XOPEN_SOURCE 700
#include "workspace.h"

#include <stdlib.h>

#include "../runtime/workspace.h"

static void free_area(xv_workspace *self, xv_area *area) {
  xv_release((xv_object *)area->buffer);
  area->buffer = NULL, area->idle_runs = 0;
  self->generation++;
}

static void clear(xv_workspace *self) {
  xv_clear_recorder(&self->recorder);
  xv_clear_recording(&self->queue.recording);
  xv_clear_recording(&self->chunks);
  for (xv_kept *kept = self->kept; kept < self->kept + KEPT_RECORDINGS; kept++) {
    xv_clear_recording(&kept->recording);
    free(kept->key);
    *kept = (xv_kept){0};
  }
  for (int i = 0; i < AREAS; i++) free_area(self, &self->areas[i]);
}

static void destroy_workspace(void *object) { clear(object); }

xv_workspace *xv_workspace_create(xv_device *device, int64_t max_groups, int64_t max_buffer_bytes) {
  xv_workspace *self = xv_new(device, sizeof *self, destroy_workspace);
  if (!self) return NULL;
  self->max_buffer_bytes = max_buffer_bytes;
  self->recorder = (xv_recorder){.device = device, .max_groups = max_groups};
  self->lock = (Lock)XG_LOCK;
  return self;
}

// Fails if this thread has the lock: a signal handler runs in mid-run, and may call the session.
static bool take_lock(xv_workspace *self) {
  static _Thread_local char this_thread;
  if (self->holder == &this_thread) return false;
  xg_lock(&self->lock);
  self->holder = &this_thread;
  return true;
}

const char *xv_enter(xv_workspace *self) {
  REQUIRE(xv_device_usable(self->object.device), xv_error());
  REQUIRE(take_lock(self), "this thread is running the session already");
  if (!self->is_closed) return NULL;
  xv_leave(self);
  return "the session is closed";
}

void xv_leave(xv_workspace *self) {
  if (self->is_closed) clear(self);
  self->holder = NULL;
  xg_unlock(&self->lock);
}

void xv_workspace_close(xv_workspace *self) {
  self->is_closed = true;
  if (!xv_forked() && take_lock(self)) xv_leave(self);
}

static xv_buffer *create_area(xv_device *device, int which, int64_t size) {
  return which == PORTS ? xv_buffer_create_within_reach(device, (uint64_t)size)
                        : xv_buffer_create(device, (uint64_t)size, which == STAGING);
}

static bool fit(xv_workspace *self, int which, int64_t size) {
  xv_area *area = &self->areas[which];
  const int64_t held = area->buffer ? (int64_t)area->buffer->size : 0;
  const bool is_idle = held > XG_WORTH_RETURNING && held > area->reserved && size < held / 4;
  area->idle_runs = is_idle ? area->idle_runs + 1 : 0;
  if (size <= held && area->idle_runs < XG_IDLE_RUNS) return true;
  xv_device *device = self->object.device;
  if (size > self->max_buffer_bytes) return xv_fail_too_large(device, size, self->max_buffer_bytes);
  free_area(self, area);
  // Sizes that have changed tend to change again.
  int64_t ample = held ? size + size / 2 : size;
  if (size <= area->reserved) ample = area->reserved;
  if (ample > size && ample <= self->max_buffer_bytes)
    area->buffer = create_area(device, which, ample);
  if (!area->buffer && size) area->buffer = create_area(device, which, size);
  return area->buffer || !size;
}

bool xv_make_room(xv_workspace *self, const int64_t sizes[AREAS]) {
  for (int i = 0; i < AREAS; i++)
    if (!fit(self, i, sizes[i])) return false;
  return true;
}

void xv_workspace_reserve(xv_workspace *self) {
  if (xv_enter(self)) return;
  for (int i = 0; i < AREAS; i++) {
    xv_area *area = &self->areas[i];
    area->reserved = area->most_wanted;
    // The ends of all the ranges may never come together.
    if (!fit(self, i, area->reserved)) area->reserved = 0;
  }
  xv_leave(self);
}

xv_kept *xv_find_recording(xv_workspace *self, const int64_t *key, size_t size) {
  xv_kept *found = NULL, *oldest = self->kept;
  for (xv_kept *kept = self->kept; !found && kept < self->kept + KEPT_RECORDINGS; kept++) {
    if (size && kept->key_size == size && !memcmp(kept->key, key, size)) found = kept;
    if (kept->last_use < oldest->last_use) oldest = kept;
  }
  if (!found) (found = oldest)->key_size = 0;
  found->last_use = ++self->uses;
  return found;
}

void xv_keep_recording(xv_kept *kept, const int64_t *key, size_t size) {
  int64_t *copy = realloc(kept->key, size);
  if (!copy) return;
  kept->key = memcpy(copy, key, size);
  kept->key_size = size;
}
