// What the two templates of a product share: the shape of a workgroup's tile, and the hooks.
#include "chunks.h"
#include "extremes.h"

layout(constant_id = 0) const int THREADS = 1;
layout(constant_id = 1) const int TILE_M = 16;
layout(constant_id = 2) const int TILE_N = 32;
layout(constant_id = 3) const int TILE_K = 32;
// A worker is a thread, or with matrix units a subgroup. It holds this many fragments.
layout(constant_id = 4) const int FRAGMENTS_M = 1;
layout(constant_id = 5) const int FRAGMENTS_N = 2;
// Teams of workers, each of which sums its own part of TILE_K.
layout(constant_id = 6) const int TEAMS = 1;
// Whether one round covers the sum.
layout(constant_id = 7) const bool ONE_ROUND = false;
// Sums that leave through shared memory do so in this many bands of rows.
layout(constant_id = 8) const int BANDS = 1;
layout(constant_id = 9) const int SHARED_CHUNKS = 1;
layout(constant_id = 10) const int FRAGMENT_M = 16;
layout(constant_id = 11) const int FRAGMENT_N = 16;
layout(constant_id = 12) const int FRAGMENT_K = 16;
layout(local_size_x_id = 0) in;

const int WORKERS_M = TILE_M / (FRAGMENTS_M * FRAGMENT_M);
const int WORKERS_N = TILE_N / (FRAGMENTS_N * FRAGMENT_N);

// Hooks. `locate` gives a workgroup's batch, first row, first column and first step of the sum.
int group_count() { return 0; }
ivec4 locate(Int group) { return ivec4(0); }
int round_count(Int first) { return 0; }
ivec4 load_a(Int batch, Int row, Int k) { return ivec4(0); }

shared ivec4 staged[SHARED_CHUNKS];

#define EACH_FRAGMENT EACH(i, FRAGMENTS_M) EACH(j, FRAGMENTS_N)
