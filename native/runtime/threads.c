#include "threads.h"

#include <stdatomic.h>

#include "platform.h"

// Long enough to bridge the gap between two runs in a Python loop.
#define SPIN_SECONDS 200e-6

// `state` holds a job's serial number, how many threads it wants, and how many are inside.
enum { INSIDE = 1, WANTED = 1 << 12, SERIAL = 1 << 24 };

static struct Pool {
  _Alignas(128) _Atomic uint64_t state;
  Job *job;
  void *context;
  atomic_int callers_processor;
  _Alignas(128) atomic_bool busy;
  atomic_int sleepers;
  _Atomic double last_short_job;
  int workers;
  Lock lock;
  Condition opened;
} pool = {.lock = XG_LOCK, .opened = XG_CONDITION};

void xg_relax(unsigned *turns) {
  // After a while, the thread that we wait for may be waiting for our core.
  if (++*turns > 4000) xg_yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("isb");
#endif
}

static bool invites(uint64_t state, uint64_t last_serial, int thread) {
  return state / SERIAL != last_serial && state % SERIAL / WANTED > (uint64_t)thread;
}

static uint64_t await_job(uint64_t last_serial, int thread) {
  uint64_t state;
  unsigned turns = 0;
  for (double deadline = xg_seconds() + SPIN_SECONDS; turns % 64 || xg_seconds() < deadline;) {
    if (invites(state = pool.state, last_serial, thread)) return state;
    xg_relax(&turns);
  }
  xg_lock(&pool.lock);
  pool.sleepers++;
  while (!invites(state = pool.state, last_serial, thread)) xg_wait(&pool.opened, &pool.lock);
  pool.sleepers--;
  xg_unlock(&pool.lock);
  return state;
}

static void *work(void *argument) {
  int thread = (int)(intptr_t)argument;
  for (uint64_t last_serial = 0;;) {
    uint64_t state = await_job(last_serial, thread);
    // Linux may wake a worker on the caller's processor, and then leave the two to take turns
    // there. Moving takes a while, and the job must not wait for it.
    const int processor = xg_current_processor();
    if (processor >= 0 && processor == pool.callers_processor && xg_processor_count() > thread)
      xg_leave_processor(processor);
    if (!atomic_compare_exchange_strong(&pool.state, &state, state + INSIDE)) continue;
    last_serial = state / SERIAL;
    pool.job(pool.context, thread);
    pool.state -= INSIDE;
  }
  return NULL;
}

// A child has none of the workers, and whatever they held is nobody's.
static void reset_after_fork(void) {
  pool = (struct Pool){.lock = XG_LOCK, .opened = XG_CONDITION};
}

static void watch_forks(void) { xg_after_fork(reset_after_fork); }

bool xg_shares_short_job(void) {
  if (!pool.sleepers) return true;
  const double now = xg_seconds();
  return now - atomic_exchange(&pool.last_short_job, now) < SPIN_SECONDS;
}

void xg_run_job(Job *job, void *context, int threads) {
  static Once once = XG_ONCE;
  if (threads > 1) xg_once(&once, watch_forks);
  if (threads < 2 || atomic_exchange(&pool.busy, true)) {
    job(context, 0);
    return;
  }
  while (pool.workers < threads - 1 && xg_start_thread(work, (void *)(intptr_t)(pool.workers + 1)))
    pool.workers++;
  pool.job = job;
  pool.context = context;
  atomic_store_explicit(&pool.callers_processor, xg_current_processor(), memory_order_relaxed);
  pool.state += SERIAL + (uint64_t)threads * WANTED;
  if (pool.sleepers) {
    xg_lock(&pool.lock);
    xg_unlock(&pool.lock);
    xg_wake_all(&pool.opened);
  }
  job(context, 0);
  if (!pool.busy) return; // The job forked, and this is the child.
  pool.state -= (uint64_t)threads * WANTED;
  for (unsigned turns = 0; pool.state % WANTED;) xg_relax(&turns);
  pool.busy = false;
}
