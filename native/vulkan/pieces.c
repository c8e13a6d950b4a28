#include "pieces.h"

#include "../runtime/threads.h"
#include "recorder.h"

// Eight threads fill the bus with a plain copy. Quantizing, which divides, gains from more.
enum { PIECE_BYTES = 32 << 10, BYTES_PER_THREAD = 512 << 10, MOST_THREADS = 14 };

static void take_pieces(void *context, int thread) {
  xv_pieces *pieces = context;
  if (!thread && pieces->supply) pieces->supply(pieces);
  for (int64_t start; (start = atomic_fetch_add(&pieces->next, PIECE_BYTES)) < pieces->end;) {
    const int64_t end = smaller(start + PIECE_BYTES, pieces->end);
    for (unsigned turns = 0; pieces->supply && pieces->ready < end;) xg_relax(&turns);
    pieces->copy(pieces->context, start, end);
  }
}

void xv_copy_pieces(xv_pieces *pieces, int64_t bytes) {
  int64_t threads = smaller(bytes / BYTES_PER_THREAD, MOST_THREADS);
  if (threads > 1) threads = smaller(threads, xg_processor_count());
  xg_run_job(take_pieces, pieces, (int)threads);
}

typedef struct {
  char *to;
  const char *from;
} Ends;

static void copy_plainly(const void *context, int64_t start, int64_t end) {
  const Ends *ends = context;
  memcpy(ends->to + start, ends->from + start, (size_t)(end - start));
}

void xv_copy_bytes(void *to, const void *from, int64_t size) {
  xv_copy_pieces(&(xv_pieces){.copy = copy_plainly, .context = &(Ends){to, from}, .end = size},
                 size);
}
