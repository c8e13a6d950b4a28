#include "executor.h"

#include <string.h>

#include "threads.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

typedef struct Run {
  const Plan *plan;
  char *const *externals;
  char *workspace;
  double *stage_seconds;
  atomic_bool index_out_of_range;
  // Tiles are numbered through the whole plan, so that no counter is ever reset.
  _Alignas(128) _Atomic int64_t finished;
  struct {
    _Alignas(128) _Atomic int64_t next;
  } shares[MAX_THREADS];
} Run;

typedef struct Box {
  int64_t item, y0, y1, c0, c1;
} Box;

typedef struct Worker {
  Run *run;
  char *scratch;
  // What the window at each depth of the chain holds.
  Box held[MAX_CHAIN];
} Worker;

static void compute(Worker *worker, const Step *step, int depth, Box box, char *window_above);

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

// Brings into a step's window the rows that `box` needs, and returns where row 0 would be.
static char *slide(Worker *worker, const Step *step, int depth, Box box) {
  const Step *source = (const Step *)(worker->run->plan->code + step->source);
  const Operand *window = step_operands(step) + 1;
  char *start = worker->scratch + window->offset;
  Box *held = &worker->held[depth];
  Box needed = {box.item, box.y0 * step->row_step, (box.y1 - 1) * step->row_step + step->reach,
                step->channelwise ? box.c0 : 0, step->channelwise ? box.c1 : source->channels};
  int64_t left = step->left * window->pixel, inside = source->width * window->pixel;
  // Nothing else writes beside the source's rows, so that padding lasts for the whole stage.
  for (int64_t y = 0; held->item < 0 && inside < window->row && y < window->rows; y++) {
    fill(start + y * window->row, left, step->fill);
    fill(start + y * window->row + left + inside, window->row - left - inside, step->fill);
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

  int64_t first = clip(step->top, held->y1, needed.y1);
  int64_t end = clip(step->top + source->rows, first, needed.y1);
  fill(origin + held->y1 * window->row, (first - held->y1) * window->row, step->fill);
  fill(origin + end * window->row, (needed.y1 - end) * window->row, step->fill);
  held->y1 = needed.y1;
  needed.y0 = first - step->top;
  needed.y1 = end - step->top;
  if (first < end)
    compute(worker, source, depth + 1, needed, origin + step->top * window->row + left - shift);
  return origin - shift;
}

static void compute(Worker *worker, const Step *step, int depth, Box box, char *window_above) {
  Run *run = worker->run;
  const Plan *plan = run->plan;
  const Operand *operands = step_operands(step);
  Call call = {plan->isa, step,   operands,        step_parameters(step),   {0}, box.y0, box.y1,
               box.c0,    box.c1, worker->scratch, &run->index_out_of_range};
  for (int64_t i = 0; i < step->operands; i++) {
    const Operand *operand = &operands[i];
    switch (operand->space) {
    case SPACE_external: call.data[i] = run->externals[operand->index] + operand->offset; break;
    case SPACE_constant:
      call.data[i] = plan->constants[operand->index].data + operand->offset;
      break;
    case SPACE_arena: call.data[i] = run->workspace + operand->offset; break;
    case SPACE_window: call.data[i] = i ? slide(worker, step, depth, box) : window_above; break;
    }
  }
  for (int64_t axis = 0, rest = box.item; rest; axis++) {
    int64_t size, stride;
    memcpy(&size, (const char *)step + offsetof(Step, items0) + 8 * axis, 8);
    for (int64_t i = 0; i < step->operands; i++) {
      memcpy(&stride, (const char *)&operands[i] + offsetof(Operand, item0) + 8 * axis, 8);
      if (stride) call.data[i] += rest % size * stride;
    }
    rest /= size;
  }
  plan->isa->set->kernels[step->kernel](&call);
  if (!step->sibling) return;
  step = (const Step *)(plan->code + step->sibling);
  compute(worker, step, depth, (Box){box.item, box.y0, box.y1, 0, step->channels}, NULL);
}

static void run_tile(Worker *worker, const Stage *stage, const Step *step, int64_t tile) {
  int64_t channel_parts = divide_up(step->channels, stage->channel_tile);
  int64_t inner = stage->rows_innermost ? stage->row_parts : channel_parts;
  int64_t per_item = stage->row_parts * channel_parts, within = tile % per_item;
  int64_t row_part = stage->rows_innermost ? within % inner : within / inner;
  int64_t c0 = (stage->rows_innermost ? within / inner : within % inner) * stage->channel_tile;
  int64_t rows = step->rows / stage->row_parts, longer = step->rows % stage->row_parts;
  // Spreading the longer parts evenly gives each thread's share the same number of rows.
  Box box = {tile / per_item * stage->item_tile,
             row_part * rows + row_part * longer / stage->row_parts,
             (row_part + 1) * rows + (row_part + 1) * longer / stage->row_parts, c0,
             clip(c0 + stage->channel_tile, 0, step->channels)};
  for (int64_t end = clip(box.item + stage->item_tile, 0, stage->items); box.item < end; box.item++)
    compute(worker, step, 0, box, NULL);
}

// Runs what is left of tiles [first, end), which are one thread's share of a stage.
static int64_t run_share(Worker *worker, const Stage *stage, const Step *step, int owner,
                         int64_t base, int64_t first, int64_t end) {
  _Atomic int64_t *next = &worker->run->shares[owner].next;
  int64_t done = 0, seen = atomic_load_explicit(next, memory_order_relaxed);
  for (int64_t tile; (tile = seen > first ? seen : first) < end;) {
    if (!atomic_compare_exchange_weak_explicit(next, &seen, tile + 1, memory_order_relaxed,
                                               memory_order_relaxed))
      continue;
    run_tile(worker, stage, step, tile - base);
    seen = tile + 1;
    done++;
  }
  return done;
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

static void run_stages(void *context, int thread) {
  Run *run = context;
  const Plan *plan = run->plan;
  const Stage *stages = (const Stage *)plan->code;
  int threads = plan->threads;
  Worker worker;
  worker.run = run;
  worker.scratch = run->workspace + plan->arena_size + thread * plan->scratch_size;
  uint64_t mode = swap_float_mode(false, 0);
  bool times = run->stage_seconds && !thread;
  double began = times ? xg_seconds() : 0;
  for (int64_t number = 0, base = 0; number < plan->stage_count; number++) {
    const Stage *stage = &stages[number];
    const Step *step = (const Step *)(plan->code + stage->step);
    int64_t tiles = divide_up(stage->items, stage->item_tile) * stage->row_parts *
                    divide_up(step->channels, stage->channel_tile);
    for (int depth = 0; depth < MAX_CHAIN; depth++) worker.held[depth].item = -1;
    int64_t done = 0;
    if (tiles == 1) {
      for (Box all = {0, 0, step->rows, 0, step->channels}; all.item < stage->items && !thread;
           all.item++)
        compute(&worker, step, 0, all, NULL);
      done = !thread;
    } else if (threads == 1) {
      for (; done < tiles; done++) run_tile(&worker, stage, step, done);
    } else {
      for (int turn = 0; turn < threads; turn++) {
        int owner = (thread + turn) % threads;
        done +=
            run_share(&worker, stage, step, owner, base, base + divide_up(tiles * owner, threads),
                      base + divide_up(tiles * (owner + 1), threads));
      }
    }
    base += tiles;
    if (threads > 1) {
      if (done) run->finished += done;
      for (unsigned turns = 0; run->finished < base;) xg_relax(&turns);
    }
    if (times) {
      run->stage_seconds[number] = xg_seconds() - began;
      began += run->stage_seconds[number];
    }
  }
  swap_float_mode(true, mode);
}

size_t xg_workspace_size(const Plan *plan) {
  return (size_t)(plan->arena_size + plan->threads * plan->scratch_size);
}

bool xg_run_plan(const Plan *plan, char *const *externals, char *workspace, double *stage_seconds) {
  Run run;
  run.plan = plan;
  run.externals = externals;
  run.workspace = workspace;
  run.stage_seconds = stage_seconds;
  atomic_init(&run.index_out_of_range, false);
  atomic_init(&run.finished, 0);
  for (int thread = 0; thread < plan->threads; thread++) atomic_init(&run.shares[thread].next, 0);
  xg_run_job(run_stages, &run, plan->threads);
  return !run.index_out_of_range;
}
