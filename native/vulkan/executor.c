#include "executor.h"

#include <stdlib.h>

#include "job.h"

// Timing repeats a program within one recording, up to about this many dispatches.
enum { TIMED_DISPATCHES = 2048 };
// Queued runs share this much of the staging area, unless one needs more.
enum { QUEUE_BYTES = 1 << 20 };

static const char *prepare(Instance *instance) {
  const Program *program = instance->program;
  const size_t ports = (size_t)program->port_count;
  const size_t key_words = 2 + (size_t)program->header->sizes + ports;
  Layout *layout = instance->state;
  if (!layout) {
    layout = instance->state =
        calloc(1, sizeof *layout + (key_words + 3 * ports) * sizeof(int64_t));
    REQUIRE(layout, "out of memory");
    layout->key_size = key_words * sizeof(int64_t);
    layout->offsets = layout->key + key_words;
    layout->addresses = (char **)(layout->offsets + ports);
    layout->roundings = (const Rounding **)(layout->addresses + ports);
    const Contents *contents = (const Contents *)program->code;
    for (int64_t i = 0; i < contents->roundings; i++)
      layout->roundings[xv_roundings(contents)[i].input] = &xv_roundings(contents)[i];
  }
  for (int64_t i = 0; i < program->port_count; i++)
    REQUIRE(xg_within(xg_port_size(instance, i), INT64_MAX / 2 / program->port_count),
            "out of memory: an input or output is too large to hold");
  int64_t sizes[AREAS];
  xv_lay_out(instance, &(Run){0}, sizes);
  xv_area *areas = ((xv_workspace *)program->context)->areas;
  for (int i = 0; i < AREAS; i++)
    if (sizes[i] > areas[i].most_wanted) areas[i].most_wanted = sizes[i];
  return NULL;
}

static void forget(Instance *instance) {
  // Another program may come to have this one's address.
  if (instance->state) ((xv_workspace *)instance->program->context)->generation++;
  free(instance->state);
}

static Job job_for(Instance *instance, const Run *run) {
  xv_workspace *workspace = instance->program->context;
  return (Job){.instance = instance,
               .run = run,
               .contents = (const Contents *)instance->program->code,
               .layout = instance->state,
               .workspace = workspace,
               .recorder = &workspace->recorder};
}

static char *address_of(const Job *job, int64_t number) {
  if (number <= STATUS_BUFFER) return job->areas[STAGING] + 4 * (STATUS_BUFFER - number);
  char *tables = (char *)((uintptr_t)job->areas[PORTS] + (uintptr_t)job->layout->tables);
  return xg_address(job->instance, &job->instance->program->buffers[number], job->layout->addresses,
                    job->areas[ARENA], tables);
}

// With a clock, each dispatch runs alone, and timestamp i comes before number i.
static void record_dispatches(const Job *job, VkQueryPool clock) {
  const int64_t *numbers =
      (const int64_t *)(job->instance->code + job->instance->program->header->fixed_code);
  const Dispatch *dispatch = xv_first_dispatch(job->contents);
  xv_command command = {0};
  for (int64_t i = 0; i < job->contents->dispatches; i++, dispatch = xv_next_dispatch(dispatch)) {
    command.pipeline = constant(job, dispatch->pipeline);
    command.texture = constant(job, dispatch->texture);
    command.groups = numbers[dispatch->groups];
    command.seconds = 1e-9 * (double)numbers[dispatch->nanoseconds];
    command.word_count = 0;
    for (int64_t j = 0; j < dispatch->arguments; j++) {
      const int64_t argument = xv_arguments(dispatch)[j];
      if (dispatch->pointers >> j & 1)
        push_address(&command, address_of(job, argument));
      else
        command.words[command.word_count++] = (uint32_t)numbers[argument];
    }
    if (clock) xv_record_timestamp(job->recorder, clock, (uint32_t)i);
    if (!i) xv_record_roundings(job);
    if (dispatch->barrier) xv_record_barrier(job->recorder);
    xv_record(job->recorder, &command);
  }
}

static void start_with_upload(const Job *job, xv_kept *kept, bool in_chunks) {
  xv_start_recording(job->recorder, &kept->recording, job->run, in_chunks);
  xv_record_upload(job);
}

static const char *finish_with_download(const Job *job) {
  xv_record_download(job);
  return xv_finish_recording(job->recorder);
}

static const char *run_once(const Job *job) {
  const Layout *layout = job->layout;
  xv_kept *kept = xv_find_recording(job->workspace, layout->key, layout->key_size);
  if (kept->key_size) return xv_replay(job->recorder, &kept->recording, job->run);
  // Without dynamic sizes, it is the replays that matter.
  start_with_upload(job, kept, job->instance->program->header->sizes > 0);
  record_dispatches(job, VK_NULL_HANDLE);
  PROPAGATE(finish_with_download(job));
  xv_keep_recording(kept, layout->key, layout->key_size);
  return NULL;
}

// Adds to `seconds` the time of all the runs, or `by_step` that of each step of one run.
static const char *time_batch(const Job *job, long runs, bool by_step, double *seconds) {
  xv_device *device = job->workspace->object.device;
  const uint32_t laps = by_step ? (uint32_t)job->contents->dispatches : 1;
  xv_clock clock;
  REQUIRE(xv_clock_create(device, laps, &clock), xv_error());
  start_with_upload(job, xv_find_recording(job->workspace, NULL, 0), false);
  if (!by_step) xv_record_timestamp(job->recorder, clock.pool, 0);
  while (runs-- > 0) record_dispatches(job, by_step ? clock.pool : VK_NULL_HANDLE);
  xv_record_timestamp(job->recorder, clock.pool, laps);
  const char *problem = finish_with_download(job);
  if (!problem && !xv_clock_read(device, &clock)) problem = xv_error();
  const Dispatch *dispatch = xv_first_dispatch(job->contents);
  for (uint32_t i = 0; !problem && i < laps; i++) {
    seconds[by_step ? dispatch->step : 0] += xv_clock_lap(device, &clock, i);
    if (by_step) dispatch = xv_next_dispatch(dispatch);
  }
  xv_clock_destroy(device, &clock);
  return problem;
}

static const char *time_runs(const Job *job, long runs, double *seconds) {
  const long batch = TIMED_DISPATCHES / (job->contents->dispatches + 1) + 1;
  for (*seconds = 0; runs > 0; runs -= batch) {
    PROPAGATE(time_batch(job, runs < batch ? runs : batch, false, seconds));
    REQUIRE(!xv_should_stop(job->recorder), XG_STOPPED);
  }
  return NULL;
}

static const char *execute(Instance *instance, const Run *run, long runs, double *seconds) {
  xv_workspace *workspace = instance->program->context;
  PROPAGATE(xv_enter(workspace));
  xg_number_run(instance);
  Job job = job_for(instance, run);
  int64_t sizes[AREAS];
  xv_lay_out(instance, run, sizes);
  const bool is_timed = seconds || run->stage_seconds;
  const char *problem = xv_make_room(workspace, sizes) ? xv_stage(&job, 0, !is_timed) : xv_error();
  if (!problem)
    problem = seconds              ? time_runs(&job, runs, seconds)
              : run->stage_seconds ? time_batch(&job, 1, true, run->stage_seconds)
                                   : run_once(&job);
  if (!problem) problem = xv_collect(&job);
  xv_leave(workspace);
  return problem;
}

static const char *run(Instance *instance, const Run *run) {
  return execute(instance, run, 1, NULL);
}

static const char *open_queue(const Program *program) { return xv_enter(program->context); }

// Waits for the queued runs, and returns the first one's problem.
static const char *drain(xv_workspace *workspace) {
  xv_queue *queue = &workspace->queue;
  const char *problem = queue->count ? xv_finish_recording(&workspace->recorder) : NULL;
  for (int64_t i = 0; !problem && i < queue->count; i++)
    problem = xv_check_statuses(queue->runs[i].program, queue->runs[i].staged);
  queue->count = queue->end = 0;
  return problem;
}

static bool fits_in_queue(const xv_workspace *workspace, const int64_t sizes[AREAS]) {
  for (int i = 0; i < AREAS; i++) {
    const xv_buffer *buffer = workspace->areas[i].buffer;
    const int64_t start = i == ARENA ? 0 : workspace->queue.end;
    if (sizes[i] && (!buffer || start + sizes[i] > (int64_t)buffer->size)) return false;
  }
  return true;
}

static const char *enqueue(Instance *instance, const Run *run) {
  Job job = job_for(instance, run);
  xv_queue *queue = &job.workspace->queue;
  int64_t sizes[AREAS];
  xv_lay_out(instance, run, sizes);
  if (!fits_in_queue(job.workspace, sizes)) PROPAGATE(drain(job.workspace));
  if (!queue->count) {
    for (int i = PORTS; i < AREAS; i++)
      if (sizes[i] && sizes[i] < QUEUE_BYTES) sizes[i] = QUEUE_BYTES;
    REQUIRE(xv_make_room(job.workspace, sizes), xv_error());
    xv_start_recording(job.recorder, &queue->recording, run, true);
  }
  xg_number_run(instance);
  PROPAGATE(xv_stage(&job, queue->end, false));
  queue->runs[queue->count].program = instance->program;
  queue->runs[queue->count++].staged = job.staged;
  if (sizes[STAGING]) queue->end += job.layout->end;
  job.recorder->run = run;
  xv_record_upload(&job);
  record_dispatches(&job, VK_NULL_HANDLE);
  return job.recorder->problem;
}

static const char *close_queue(const Program *program) {
  const char *problem = drain(program->context);
  xv_leave(program->context);
  return problem;
}

static const char *allocate(const Program *program, int64_t size, char **address, void **handle) {
  const xv_workspace *workspace = program->context;
  xv_device *device = workspace->object.device;
  REQUIRE(xv_device_usable(device) &&
              (size <= workspace->max_buffer_bytes ||
               xv_fail_too_large(device, size, workspace->max_buffer_bytes)) &&
              (*handle = xv_buffer_create(device, (uint64_t)size, false)),
          xv_error());
  *address = (char *)(uintptr_t)xv_buffer_address(*handle);
  return NULL;
}

static void release(void *handle) { xv_release(handle); }

static const char *copy(const Program *program, const Copy *copies, int64_t count) {
  const xv_workspace *workspace = program->context;
  return xv_copy(workspace->object.device, copies, count) ? NULL : xv_error();
}

const Device xv_executor = {.check = xv_check_code,
                            .prepare = prepare,
                            .run = run,
                            .forget = forget,
                            .time = execute,
                            .allocate = allocate,
                            .release = release,
                            .copy = copy,
                            .open_queue = open_queue,
                            .enqueue = enqueue,
                            .close_queue = close_queue};
