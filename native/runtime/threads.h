// One pool of threads for the whole process.
#pragma once

#include <stdbool.h>

enum { MAX_THREADS = 256 };

// Called with 0 on the caller's thread, and perhaps with each of 1 to threads - 1 on others. The
// pool may be busy or slow to wake, so call 0 must be able to finish the job alone.
typedef void Job(void *context, int thread);

// Returns once every call has.
void xg_run_job(Job *job, void *context, int threads);

// Whether a short job should be shared: the threads are awake, or such jobs follow each other
// closely enough to keep them so.
bool xg_shares_short_job(void);

// One turn of a busy wait. `turns` starts at 0.
void xg_relax(unsigned *turns);
