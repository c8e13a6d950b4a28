#define _GNU_SOURCE
#include "threads.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

// Long enough to bridge the gap between two runs in a Python loop.
#define SPIN_SECONDS 200e-6

// `state` holds a job's serial number, how many threads it wants, and how many are inside.
enum { INSIDE = 1, WANTED = 1 << 12, SERIAL = 1 << 24 };

static struct Pool {
  _Alignas(128) _Atomic uint64_t state;
  Job *job;
  void *context;
  atomic_int callers_core;
  _Alignas(128) atomic_bool busy;
  atomic_int sleepers;
  int workers;
  pthread_mutex_t mutex;
  pthread_cond_t opened;
} pool = {.mutex = PTHREAD_MUTEX_INITIALIZER, .opened = PTHREAD_COND_INITIALIZER};

double xg_seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

void xg_relax(unsigned *turns) {
  // After a while, the thread that we wait for may be waiting for our core.
  if (++*turns > 4000) sched_yield();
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
  pthread_mutex_lock(&pool.mutex);
  pool.sleepers++;
  while (!invites(state = pool.state, last_serial, thread))
    pthread_cond_wait(&pool.opened, &pool.mutex);
  pool.sleepers--;
  pthread_mutex_unlock(&pool.mutex);
  return state;
}

#ifdef __linux__
static int current_core(void) { return sched_getcpu(); }

// Linux may wake a worker on the caller's core, and then leave the two to take turns there.
static void leave_core(int core, int thread) {
  cpu_set_t allowed, others;
  if (core < 0 || sched_getaffinity(0, sizeof allowed, &allowed) || CPU_COUNT(&allowed) <= thread)
    return;
  others = allowed;
  CPU_CLR((size_t)core, &others);
  if (!sched_setaffinity(0, sizeof others, &others)) sched_setaffinity(0, sizeof allowed, &allowed);
}
#else
static int current_core(void) { return -1; }
static void leave_core(int core, int thread) { (void)core, (void)thread; }
#endif

static void *work(void *argument) {
  int thread = (int)(intptr_t)argument;
  for (uint64_t last_serial = 0;;) {
    uint64_t state = await_job(last_serial, thread);
    // Moving takes a while, and the job must not wait for it.
    if (current_core() == pool.callers_core) leave_core(pool.callers_core, thread);
    if (!atomic_compare_exchange_strong(&pool.state, &state, state + INSIDE)) continue;
    last_serial = state / SERIAL;
    pool.job(pool.context, thread);
    pool.state -= INSIDE;
  }
  return NULL;
}

// A child has none of the workers, and whatever they held is nobody's.
static void reset_after_fork(void) {
  pool = (struct Pool){.mutex = PTHREAD_MUTEX_INITIALIZER, .opened = PTHREAD_COND_INITIALIZER};
}

static void watch_forks(void) { pthread_atfork(NULL, NULL, reset_after_fork); }

static void start_workers(int workers) {
  // Workers inherit this mask, which leaves signals to the program's own threads.
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  for (pthread_t thread; pool.workers < workers; pool.workers++) {
    if (pthread_create(&thread, NULL, work, (void *)(intptr_t)(pool.workers + 1))) break;
    pthread_detach(thread);
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void xg_run_job(Job *job, void *context, int threads) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  if (threads > 1) pthread_once(&once, watch_forks);
  if (threads < 2 || atomic_exchange(&pool.busy, true)) {
    job(context, 0);
    return;
  }
  if (pool.workers < threads - 1) start_workers(threads - 1);
  pool.job = job;
  pool.context = context;
  atomic_store_explicit(&pool.callers_core, current_core(), memory_order_relaxed);
  pool.state += SERIAL + (uint64_t)threads * WANTED;
  if (pool.sleepers) {
    pthread_mutex_lock(&pool.mutex);
    pthread_mutex_unlock(&pool.mutex);
    pthread_cond_broadcast(&pool.opened);
  }
  job(context, 0);
  if (!pool.busy) return; // The job forked, and this is the child.
  pool.state -= (uint64_t)threads * WANTED;
  for (unsigned turns = 0; pool.state % WANTED;) xg_relax(&turns);
  pool.busy = false;
}
