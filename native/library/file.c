// Copies a file into memory that no other program can change, and checks it on the way.
#include <errno.h>
#include <stdatomic.h>
#include <string.h>

#include "../runtime/threads.h"
#include "build.h"
#include "library.h"

// A thread takes a huge page at a time. More threads gain nothing, since memory is the limit.
enum { SHARE = 2 << 20, MOST_READERS = 8, STRIPE = 32, CUT_SHORT = -1 };

int64_t xg_build(void) { return XG_BUILD; }

static const uint64_t PRIME1 = 0x9E3779B185EBCA87u, PRIME2 = 0xC2B2AE3D27D4EB4Fu,
                      PRIME3 = 0x165667B19E3779F9u, PRIME4 = 0x85EBCA77C2B2AE63u;

static uint64_t rotate(uint64_t x, int bits) { return x << bits | x >> (64 - bits); }
static uint64_t mix(uint64_t sum, uint64_t word) {
  return rotate(sum + word * PRIME2, 31) * PRIME1;
}

// XXH64, of one or more whole stripes.
static uint64_t hash(const uint64_t *words, int64_t size, uint64_t seed) {
  uint64_t a = seed + PRIME1 + PRIME2, b = seed + PRIME2, c = seed, d = seed - PRIME1;
  for (const uint64_t *end = words + size / 8; words < end; words += 4)
    a = mix(a, words[0]), b = mix(b, words[1]), c = mix(c, words[2]), d = mix(d, words[3]);
  uint64_t sum = rotate(a, 1) + rotate(b, 7) + rotate(c, 12) + rotate(d, 18);
  const uint64_t lanes[] = {a, b, c, d};
  for (int i = 0; i < 4; i++) sum = (sum ^ mix(0, lanes[i])) * PRIME1 + PRIME4;
  sum += (uint64_t)size;
  sum = (sum ^ sum >> 33) * PRIME2;
  sum = (sum ^ sum >> 29) * PRIME3;
  return sum ^ sum >> 32;
}

// Returns 0, a value of errno, or CUT_SHORT.
static int read_bytes(Source source, void *to, int64_t offset, int64_t size) {
  if (!source.file) {
    if (size > source.size - offset) return CUT_SHORT;
    return memcpy(to, source.bytes + offset, (size_t)size), 0;
  }
  for (int64_t done = 0, more; done < size; done += more)
    if ((more = xg_read_at(source.file, (char *)to + done, size - done, offset + done)) <= 0)
      return more ? errno : CUT_SHORT;
  return 0;
}

static xgraph_status describe_reading(int error) {
  EXPECT(error != CUT_SHORT, XGRAPH_DAMAGED, DAMAGE "it is cut short");
  EXPECT(!error, XGRAPH_CANNOT_READ, "cannot read the program: %s", strerror(error));
  return XGRAPH_OK;
}

typedef struct Reading {
  Source source;
  char *copy;
  int64_t size;
  _Atomic int64_t taken;
  _Atomic uint64_t checksum;
  _Atomic int error;
} Reading;

// Each piece is hashed while it is in the cache.
static void read_shares(void *context, int thread) {
  (void)thread;
  Reading *reading = context;
  for (int64_t start;
       !reading->error && (start = atomic_fetch_add(&reading->taken, SHARE)) < reading->size;) {
    for (int64_t at = start; at < start + SHARE && at < reading->size; at += CHECKED_PIECE) {
      const int64_t size = reading->size - at < CHECKED_PIECE ? reading->size - at : CHECKED_PIECE;
      const int error = read_bytes(reading->source, reading->copy + at, at, size);
      if (error) reading->error = error;
      reading->checksum +=
          hash((const uint64_t *)(reading->copy + at), size, (uint64_t)(at / CHECKED_PIECE));
    }
  }
}

static int count_readers(int64_t threads, int64_t size) {
  const int64_t limits[] = {MOST_READERS, xg_processor_count(), size / SHARE};
  for (int i = 0; i < 3; i++) threads = threads < limits[i] ? threads : limits[i];
  return threads < 1 ? 1 : (int)threads;
}

xgraph_status xg_copy_file(Source source, int threads, FileCopy *copy) {
  // What every build's header starts with.
  FileHeader start = {0};
  const int error = read_bytes(source, &start, 0, offsetof(FileHeader, index));
  EXPECT(error > 0 || !memcmp(&start.magic, FILE_MAGIC, sizeof start.magic), XGRAPH_DAMAGED,
         "it is not a program, or is damaged; `xgraph compile` makes a program from a model");
  TRY(describe_reading(error));
  uint64_t checksum;
  const int64_t size = source.size - (int64_t)sizeof checksum;
  EXPECT(start.size == source.size && size >= STRIPE && size % STRIPE == 0, XGRAPH_DAMAGED,
         DAMAGE "it has %lld bytes, not %lld", (long long)source.size, (long long)start.size);
  TRY(describe_reading(read_bytes(source, &checksum, size, sizeof checksum)));
  *copy = (FileCopy){xg_take_block(&(Workspace){0}, (size_t)size, size >= SHARE), size};
  EXPECT(copy->block, XGRAPH_OUT_OF_MEMORY, "out of memory: the program needs %lld bytes",
         (long long)size);
  Reading reading = {.source = source, .copy = copy->block->start, .size = size};
  xg_run_job(read_shares, &reading, count_readers(threads ? threads : start.threads, size));
  TRY(describe_reading(reading.error));
  EXPECT(reading.checksum == checksum, XGRAPH_DAMAGED, DAMAGE "its checksum is wrong");
  const int64_t build = ((const FileHeader *)reading.copy)->build;
  EXPECT(build == xg_build(), XGRAPH_UNSUPPORTED,
         "the program is for build %015llx of xgraph, but this library is build %015llx; compile it"
         " again with the xgraph that this library came with",
         (unsigned long long)build, (unsigned long long)xg_build());
  return XGRAPH_OK;
}

void xg_free_file(FileCopy *copy) {
  Workspace owner = {0};
  if (copy->block) xg_return_block(&owner, copy->block, (size_t)copy->size);
  xg_free_blocks(&owner);
  copy->block = NULL;
}
