#include "executor.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../runtime/platform.h"
#include "../runtime/threads.h"
#include "check.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

// What the threads of a run share.
typedef struct Team {
  const Instance *instance;
  const Setup *setup;
  const Run *run;
  BadIndex bad_index;
  Failure failure;
  atomic_bool stopped;
  // Tiles are numbered through the whole run, so that no counter is ever reset.
  _Alignas(128) _Atomic int64_t finished;
  struct {
    _Alignas(128) _Atomic int64_t next;
  } shares[MAX_THREADS];
} Team;

typedef struct Box {
  int64_t item, y0, y1, c0, c1;
} Box;

typedef struct Worker {
  Team *team;
  const char *code;
  char *scratch;
  // The buffer in each slot, for this turn.
  const int64_t *slots;
  // On the caller's thread of a long run: when next to ask whether to stop. Otherwise 0.
  double next_poll;
  uint64_t callers_float_mode;
  // What the window at each depth of the chain holds.
  Box held[MAX_CHAIN];
} Worker;

static void compute(Worker *worker, const Task *task, int depth, Box box, char *window_above);

static void fill(char *to, int64_t bytes, int64_t pattern) {
  if (!bytes) return;
  if (pattern == (pattern & 255) * 0x01010101) {
    memset(to, (int)(pattern & 255), (size_t)bytes);
    return;
  }
  uint32_t word = (uint32_t)pattern;
  for (int64_t i = 0; i < bytes; i += 4) memcpy(to + i, &word, 4);
}

static int64_t clip(int64_t x, int64_t low, int64_t high) {
  return x < low ? low : x > high ? high : x;
}

// Brings into a task's window the rows that `box` needs, and returns where row 0 would be.
static char *slide(Worker *worker, const Task *task, int depth, Box box) {
  const Task *source = (const Task *)(worker->code + task->source);
  const Operand *window = task_operands(task) + 1;
  char *start = worker->scratch + window->offset;
  Box *held = &worker->held[depth];
  Box needed = {box.item, box.y0 * task->row_stride,
                (box.y1 - 1) * task->row_stride + task->window_rows, task->channelwise ? box.c0 : 0,
                task->channelwise ? box.c1 : source->channels};
  int64_t left = task->left * window->pixel, inside = source->width * window->pixel;
  // Nothing else writes beside the source's rows, so that padding lasts for the whole stage.
  for (int64_t y = 0; held->item < 0 && inside < window->row && y < window->rows; y++) {
    fill(start + y * window->row, left, task->fill);
    fill(start + y * window->row + left + inside, window->row - left - inside, task->fill);
  }
  if (held->item != needed.item || held->c0 != needed.c0 || held->c1 != needed.c1 ||
      needed.y0 < held->y0 || needed.y0 >= held->y1) {
    *held = needed;
    held->y1 = needed.y0;
  } else if (needed.y1 - held->y0 > window->rows) {
    memmove(start, start + (needed.y0 - held->y0) * window->row,
            (size_t)((held->y1 - needed.y0) * window->row));
    held->y0 = needed.y0;
  }
  char *origin = start - held->y0 * window->row;
  int64_t shift = needed.c0 * window->channel;
  if (held->y1 >= needed.y1) return origin - shift;

  int64_t first = clip(task->top, held->y1, needed.y1);
  int64_t end = clip(task->top + source->rows, first, needed.y1);
  fill(origin + held->y1 * window->row, (first - held->y1) * window->row, task->fill);
  fill(origin + end * window->row, (needed.y1 - end) * window->row, task->fill);
  held->y1 = needed.y1;
  needed.y0 = first - task->top;
  needed.y1 = end - task->top;
  if (first < end && !xg_is_empty(source))
    compute(worker, source, depth + 1, needed, origin + task->top * window->row + left - shift);
  return origin - shift;
}

// Passing the box through memory stalls for longer than a small kernel takes.
__attribute__((always_inline)) static inline void
compute_inline(Worker *worker, const Task *task, int depth, Box box, char *window_above) {
  Team *team = worker->team;
  const Instance *instance = team->instance;
  const Operand *operands = task_operands(task);
  Call call = {
      team->setup->isa, task,   operands,        task_parameters(task), {0}, box.y0, box.y1,
      box.c0,           box.c1, worker->scratch, &team->bad_index};
  for (int64_t i = 0; i < task->operands; i++) {
    const Operand *operand = &operands[i];
    if (operand->storage == STORAGE_buffer)
      call.data[i] = xg_address(instance, &instance->program->buffers[worker->slots[operand->slot]],
                                team->run->ports, team->run->workspace, instance->tables.data) +
                     operand->offset;
    else if (operand->storage == STORAGE_window)
      call.data[i] = i ? slide(worker, task, depth, box) : window_above;
  }
  for (int64_t axis = 0, rest = box.item; rest; axis++) {
    const int64_t size = FIELD_AT(task, Task, items0, axis);
    for (int64_t i = 0; i < task->operands; i++) {
      const int64_t stride = FIELD_AT(&operands[i], Operand, item0, axis);
      if (stride) call.data[i] += rest % size * stride;
    }
    rest /= size;
  }
  if (task->kernel == KERNEL_custom)
    xg_call_custom(instance->program, &call, &team->failure);
  else
    call.isa->set->kernels[task->kernel](&call);
  if (!task->sibling) return;
  task = (const Task *)(worker->code + task->sibling);
  compute(worker, task, depth, (Box){box.item, box.y0, box.y1, 0, task->channels}, NULL);
}

static void compute(Worker *worker, const Task *task, int depth, Box box, char *window_above) {
  compute_inline(worker, task, depth, box, window_above);
}

// Denormal numbers can cost a hundred cycles each, so runs treat them as zero.
static uint64_t swap_float_mode(bool restore, uint64_t saved) {
  uint64_t mode = 0;
#if defined(__x86_64__)
  enum { MASKED_AND_FLUSHING = 0x9FC0 };
  mode = _mm_getcsr();
  _mm_setcsr(restore ? (unsigned)saved : MASKED_AND_FLUSHING);
#elif defined(__aarch64__)
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  __asm__ volatile("msr fpcr, %0" : : "r"(restore ? saved : (uint64_t)1 << 24));
#else
  (void)restore, (void)saved;
#endif
  return mode;
}

// Ends a thread's part of a run.
static void restore_thread(const Isa *isa, uint64_t float_mode) {
  if (isa->release) isa->release();
  swap_float_mode(true, float_mode);
}

static void poll(Worker *worker) {
  if (xg_seconds() < worker->next_poll) return;
  const Run *run = worker->team->run;
  swap_float_mode(true, worker->callers_float_mode);
  const int64_t process = xg_process_id();
  // If that call forks, the child lacks the threads that hold the other tiles.
  if (run->should_stop(run->argument) ||
      (worker->team->setup->threads > 1 && xg_process_id() != process))
    worker->team->stopped = true;
  swap_float_mode(false, 0);
  worker->next_poll = xg_seconds() + XG_POLL_SECONDS;
}

static void run_tile(Worker *worker, const Stage *stage, const Task *task, int64_t tile) {
  if (atomic_load_explicit(&worker->team->stopped, memory_order_relaxed)) return;
  int64_t channel_parts = divide_up(task->channels, stage->channel_tile);
  int64_t inner = stage->rows_innermost ? stage->row_parts : channel_parts;
  int64_t per_item = stage->row_parts * channel_parts, within = tile % per_item;
  int64_t row_part = stage->rows_innermost ? within % inner : within / inner;
  int64_t c0 = (stage->rows_innermost ? within / inner : within % inner) * stage->channel_tile;
  int64_t rows = task->rows / stage->row_parts, longer = task->rows % stage->row_parts;
  // Spreading the longer parts evenly gives each thread's share the same number of rows.
  Box box = {tile / per_item * stage->item_tile,
             row_part * rows + row_part * longer / stage->row_parts,
             (row_part + 1) * rows + (row_part + 1) * longer / stage->row_parts, c0,
             clip(c0 + stage->channel_tile, 0, task->channels)};
  for (int64_t end = clip(box.item + stage->item_tile, 0, stage->items); box.item < end; box.item++)
    compute(worker, task, 0, box, NULL);
  if (worker->next_poll) poll(worker);
}

// Runs what is left of tiles [first, end), which are one thread's share of a stage.
static int64_t run_share(Worker *worker, const Stage *stage, const Task *task, int owner,
                         int64_t base, int64_t first, int64_t end) {
  _Atomic int64_t *next = &worker->team->shares[owner].next;
  int64_t done = 0, seen = atomic_load_explicit(next, memory_order_relaxed);
  for (int64_t tile; (tile = seen > first ? seen : first) < end;) {
    if (!atomic_compare_exchange_weak_explicit(next, &seen, tile + 1, memory_order_relaxed,
                                               memory_order_relaxed))
      continue;
    run_tile(worker, stage, task, tile - base);
    seen = tile + 1;
    done++;
  }
  return done;
}

// Returns how many of the stage's tiles this thread ran. Earlier stages had `base` tiles.
static int64_t run_stage(Worker *worker, const Stage *stage, int thread, int64_t base) {
  const Task *task = (const Task *)(worker->code + stage->task);
  const int threads = worker->team->setup->threads;
  const int64_t tiles = stage->tiles;
  int64_t done = 0;
  if (tiles == 1 && thread) return 0;
  for (int depth = 0; task->source && depth < MAX_CHAIN; depth++) worker->held[depth].item = -1;
  if (tiles == 1 && !worker->next_poll) {
    for (Box all = {0, 0, task->rows, 0, task->channels}; all.item < stage->items; all.item++)
      compute_inline(worker, task, 0, all, NULL);
    return 1;
  }
  if (tiles == 1 || threads == 1) {
    const Setup *setup = worker->team->setup;
    const bool is_reversed = setup->is_reversed && stage == setup->alternating;
    for (; done < tiles; done++)
      run_tile(worker, stage, task, is_reversed ? tiles - 1 - done : done);
    return done;
  }
  for (int turn = 0; turn < threads; turn++) {
    const int owner = (thread + turn) % threads;
    done += run_share(worker, stage, task, owner, base, base + divide_up(tiles * owner, threads),
                      base + divide_up(tiles * (owner + 1), threads));
  }
  return done;
}

static void run_schedule(void *context, int thread) {
  Team *team = context;
  const Instance *instance = team->instance;
  const Setup *setup = team->setup;
  Worker worker;
  worker.team = team;
  worker.code = instance->code;
  worker.scratch = team->run->workspace + instance->workspace_size -
                   (setup->threads - thread) * setup->scratch_size;
  worker.next_poll =
      setup->polls && !thread && team->run->should_stop ? xg_seconds() + XG_POLL_SECONDS : 0;
  worker.callers_float_mode = swap_float_mode(false, 0);
  double *seconds = thread ? NULL : team->run->stage_seconds, began = seconds ? xg_seconds() : 0;
  const int64_t *turn = schedule_of(worker.code), *end = turn + target_of(worker.code)->schedule;
  for (int64_t base = 0; turn < end;) {
    const Stage *stage = &stages_of(worker.code)[*turn];
    worker.slots = turn + 1;
    turn += 1 + stage->slots;
    const int64_t done = run_stage(&worker, stage, thread, base);
    base += stage->tiles;
    if (setup->threads > 1) {
      if (done) team->finished += done;
      for (unsigned spins = 0; team->finished < base && !team->stopped;) xg_relax(&spins);
    }
    if (seconds) began += *seconds++ = xg_seconds() - began;
  }
  restore_thread(setup->isa, worker.callers_float_mode);
}

static const char *describe(const BadIndex *bad) {
  if (!bad->is_found) return NULL;
  return xg_problem("index %lld is out of range for an axis of size %lld", (long long)bad->index,
                    (long long)bad->limit);
}

static const char *run(Instance *instance, const Run *run) {
  REQUIRE(!run->on_device, "the CPU cannot read a device's memory");
  xg_number_run(instance);
  Setup *setup = instance->state;
  if (setup->direct && !run->stage_seconds) {
    const uint64_t callers_float_mode = swap_float_mode(false, 0);
    xg_run_direct(setup->direct, instance, run);
    restore_thread(setup->isa, callers_float_mode);
    return describe(&setup->direct->bad_index);
  }
  setup->is_reversed = !setup->is_reversed;
  Team team;
  team.instance = instance, team.setup = setup, team.run = run;
  atomic_init(&team.bad_index.is_found, false);
  atomic_init(&team.failure.status, 0);
  atomic_init(&team.stopped, false);
  atomic_init(&team.finished, 0);
  for (int thread = 0; thread < setup->threads; thread++) atomic_init(&team.shares[thread].next, 0);
  const bool shares = setup->threads > 1 && (!setup->is_short || xg_shares_short_job());
  shares ? xg_run_job(run_schedule, &team, setup->threads) : run_schedule(&team, 0);
  if (team.stopped) return XG_STOPPED;
  if (team.failure.status) return xg_describe_failure(team.failure.name, team.failure.status);
  return describe(&team.bad_index);
}

static const char *prepare(Instance *instance) {
  enum { WORTH_HUGE_PAGES = 128 << 10, LINE = 64 };
  REQUIRE(instance->state || (instance->state = malloc(sizeof(Setup) + sizeof(Direct))),
          "out of memory");
  const Target *target = target_of(instance->code);
  Stage *stages = stages_of(instance->code), *end = stages + target->stages;
  double cycles = 0;
  int64_t used = instance->program->header->fixed_code;
  for (const Stage *stage = stages; stage < end; stage++) {
    PROPAGATE(xg_check_links(instance, stage, &used));
    cycles += (double)stage->turns * xg_stage_cycles(instance->code, stage);
  }
  Setup *setup = instance->state;
  const bool is_short = !(cycles > target->cycles_worth_threads),
             shares =
                 !is_short || cycles > target->cycles_per_awake_thread * (double)target->threads;
  *setup = (Setup){xg_isa(target->isa),
                   shares ? (int)target->threads : 1,
                   is_short,
                   KERNEL_SCRATCH,
                   cycles > target->cycles_per_tile / 64,
                   xg_alternating_stage(instance->code),
                   false,
                   NULL};
  for (Stage *stage = stages; stage < end; stage++) {
    const int64_t scratch =
        xg_tile_stage(instance->code, stage, setup->threads, stage == setup->alternating);
    REQUIRE(scratch > 0, "out of memory: a window, with its padding, is too large to hold");
    PROPAGATE(xg_check_tiled(instance, stage, setup->isa));
    if (scratch > setup->scratch_size) setup->scratch_size = scratch;
  }
  const int64_t arena =
      divide_up(instance->registers[instance->program->header->arena], LINE) * LINE;
  instance->workspace_size = (size_t)(arena + setup->threads * setup->scratch_size);
  instance->wants_huge_pages = arena + setup->scratch_size - KERNEL_SCRATCH > WORTH_HUGE_PAGES;
  instance->is_brief = cycles < target->brief_cycles;
  if (setup->threads == 1 && !setup->polls && xg_is_direct(instance->code))
    (setup->direct = (Direct *)(setup + 1))->workspace = NULL;
  return NULL;
}

static void forget(Instance *instance) { free(instance->state); }

const Device xg_cpu = {
    .check = xg_check_schedule, .prepare = prepare, .run = run, .forget = forget};
