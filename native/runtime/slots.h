// The tensors that pass between the blocks of a flow. Slots may share memory, which is used again
// once none refers to it.
#pragma once

#include "program.h"

typedef struct Slot {
  char *data;
  int64_t size;
  bool on_device, is_set;
  // NULL if the data is the caller's.
  struct Memory *memory;
} Slot;

typedef struct Slots {
  Slot *items;
  int64_t count;
  // Memory that no slot refers to, the latest first.
  struct Memory *spare;
} Slots;

bool xg_make_slots(Slots *slots, int64_t count);
void xg_free_slots(Slots *slots);

// Gives an empty slot memory on the device of a program.
const char *xg_fill_slot(Slots *slots, int64_t slot, const Program *program, int64_t size);
void xg_share_slot(Slots *slots, int64_t to, int64_t from);
void xg_empty_slot(Slots *slots, int64_t slot);
bool xg_is_sole_slot(const Slots *slots, int64_t slot);
// Empties them all, and frees the memory that the last runs have not needed.
void xg_end_run(Slots *slots);
