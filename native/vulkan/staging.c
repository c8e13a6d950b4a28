// The host writes its inputs straight to the device if it can. Otherwise they pass through the
// staging area, which both can reach. Outputs always do, since reading across the bus is slow.
#include "job.h"
#include "pieces.h"
#include "round.h"

#ifdef HAS_AVX2
#include "../cpu/x86.h"
#endif

// Large outputs *stream*: the host copies one chunk while the next crosses the bus.
enum { CHUNK_BYTES = 2 << 20 };
// As slow as any bus.
static const double TRANSFER_BYTES_PER_SECOND = 2e9;

static bool is_host(const Run *run, int64_t port) {
  return !run->on_device || !run->on_device[port];
}

static int64_t aligned(int64_t size) {
  return divide_up(size, BUFFER_ALIGNMENT) * BUFFER_ALIGNMENT;
}

// How many bytes of a port's array make one on the device.
static int64_t shrinkage(const Layout *layout, int64_t port) {
  return layout->roundings[port] ? 4 / layout->roundings[port]->size : 1;
}

void xv_lay_out(const Instance *instance, const Run *run, int64_t sizes[AREAS]) {
  const Program *program = instance->program;
  Layout *layout = instance->state;
  layout->tables = BUFFER_ALIGNMENT;
  layout->end = layout->tables + aligned(instance->registers[program->header->table_bytes]);
  sizes[ARENA] = instance->registers[program->header->arena];
  for (int64_t i = 0; i < program->port_count; i++) {
    if (i == program->header->inputs) layout->inputs_end = layout->end;
    const int64_t size = aligned(xg_port_size(instance, i) / shrinkage(layout, i));
    layout->offsets[i] = is_host(run, i) ? layout->end : aligned(sizes[ARENA]);
    if (is_host(run, i)) layout->end += size;
    // Also for a host array, so that the room that a session reserves serves both kinds.
    if (layout->roundings[i]) sizes[ARENA] = aligned(sizes[ARENA]) + size;
  }
  sizes[PORTS] = layout->end > layout->tables ? layout->end : 0;
  sizes[STAGING] = ((const Contents *)program->code)->status_words ? layout->end : sizes[PORTS];
}

// A shader starts sooner than the driver's own copy does.
static void record_transfer(const Job *job, int64_t pipeline, const char *from, const char *to,
                            int64_t size) {
  const int64_t threads = divide_up(size, 16);
  xv_command command = {.pipeline = constant(job, pipeline),
                        .groups = divide_up(threads, TRANSFER_THREADS),
                        .seconds = (double)size / TRANSFER_BYTES_PER_SECOND};
  push_address(&command, from);
  push_address(&command, to);
  command.words[command.word_count++] = (uint32_t)threads;
  xv_record(job->recorder, &command);
}

static void record_crossing(const Job *job, int from, int to, int64_t start, int64_t end) {
  if (start < end)
    record_transfer(job, job->contents->transfer, job->areas[from] + start, job->areas[to] + start,
                    end - start);
}

void xv_record_upload(const Job *job) {
  if (!job->mapped_ports)
    record_crossing(job, STAGING, PORTS, job->layout->tables, job->layout->inputs_end);
}

void xv_record_roundings(const Job *job) {
  bool is_first = true;
  for (int64_t i = 0; i < job->contents->roundings; i++) {
    const Rounding *rounding = &xv_roundings(job->contents)[i];
    const int64_t port = rounding->input;
    if (is_host(job->run, port)) continue;
    if (is_first) xv_record_barrier(job->recorder);
    is_first = false;
    record_transfer(job, rounding->pipeline, job->run->ports[port], job->layout->addresses[port],
                    job->instance->port_sizes[port]);
  }
}

void xv_record_download(const Job *job) {
  xv_record_barrier(job->recorder);
  if (!job->streams_outputs)
    record_crossing(job, PORTS, STAGING, job->layout->inputs_end, job->layout->end);
}

static xv_rounder *round_floats = xg_round_baseline;

static void choose_rounder(void) {
#ifdef HAS_AVX2
  if (has_avx2()) round_floats = xg_round_avx2;
#endif
}

// Copies what lies in bytes [start, end) of the layout: of tables and inputs, or of outputs.
static void copy_span(const void *context, int64_t start, int64_t end) {
  const Job *job = context;
  const Instance *instance = job->instance;
  const Program *program = instance->program;
  const Layout *layout = job->layout;
  char *inputs = job->mapped_ports ? job->mapped_ports : job->staged;
  const int64_t tables_end = layout->tables + instance->registers[program->header->table_bytes];
  if (start < tables_end)
    memcpy(inputs + start, instance->tables.data + (start - layout->tables),
           (size_t)(smaller(end, tables_end) - start));
  for (int64_t i = 0; i < program->port_count; i++) {
    const int64_t offset = layout->offsets[i], ratio = shrinkage(layout, i);
    const int64_t first = start > offset ? start : offset;
    const int64_t size = smaller(end, offset + instance->port_sizes[i] / ratio) - first;
    if (size <= 0 || !is_host(job->run, i)) continue;
    char *array = job->run->ports[i] + (first - offset) * ratio;
    if (layout->roundings[i])
      round_floats(inputs + first, array, size * ratio / 4, layout->roundings[i]);
    else if (i < program->header->inputs)
      memcpy(inputs + first, array, (size_t)size);
    else
      memcpy(array, job->staged + first, (size_t)size);
  }
}

static void copy_inputs(const Job *job) {
  static Once once = XG_ONCE;
  xg_once(&once, choose_rounder);
  int64_t bytes = 0;
  for (int64_t i = 0; i < job->instance->program->header->inputs; i++)
    if (is_host(job->run, i)) bytes += job->instance->port_sizes[i];
  const Layout *layout = job->layout;
  xv_pieces pieces = {
      .copy = copy_span, .context = job, .next = layout->tables, .end = layout->inputs_end};
  xv_copy_pieces(&pieces, bytes);
}

// After a problem it ends early, and the outputs hold whatever the staging area does.
static void fetch_outputs(xv_pieces *pieces) {
  const Job *job = pieces->context;
  xv_start_recording(job->recorder, &job->workspace->chunks, job->run, false);
  for (int64_t start = job->layout->inputs_end; start < pieces->end; start += CHUNK_BYTES) {
    record_crossing(job, PORTS, STAGING, start, smaller(start + CHUNK_BYTES, pieces->end));
    if (xv_submit_part(job->recorder)) break;
    pieces->ready = start;
  }
  xv_settle(job->recorder);
  pieces->ready = pieces->end;
}

const char *xv_stage(Job *job, int64_t start, bool may_stream) {
  const Instance *instance = job->instance;
  const Program *program = instance->program;
  const Header *header = program->header;
  Layout *layout = job->layout;
  const bool transfers = layout->end > layout->tables;
  REQUIRE(!transfers || job->contents->transfer != NO_CONSTANT, "the program takes no host arrays");
  for (int i = 0; i < AREAS; i++) {
    const xv_buffer *buffer = job->workspace->areas[i].buffer;
    if (!buffer) continue;
    job->areas[i] = (char *)(uintptr_t)(buffer->address + (uint64_t)(i == ARENA ? 0 : start));
    if (i == STAGING) job->staged = (char *)buffer->mapped + start;
    if (i == PORTS && buffer->mapped) job->mapped_ports = (char *)buffer->mapped + start;
  }
  int64_t *key = layout->key;
  *key++ = (intptr_t)program, *key++ = job->workspace->generation;
  for (int64_t i = 0; i < header->sizes; i++) *key++ = instance->registers[1 + i];
  for (int64_t i = 0; i < program->port_count; i++) {
    const bool on_host = is_host(job->run, i);
    char *own =
        (char *)((uintptr_t)job->areas[on_host ? PORTS : ARENA] + (uintptr_t)layout->offsets[i]);
    layout->addresses[i] = on_host || layout->roundings[i] ? own : job->run->ports[i];
    *key++ = (intptr_t)(on_host ? own : job->run->ports[i]);
  }
  if (job->contents->status_words) memset(job->staged, 0, 4 * (size_t)job->contents->status_words);
  job->streams_outputs = may_stream && layout->end - layout->inputs_end >= 2 * CHUNK_BYTES;
  copy_inputs(job);
  return NULL;
}

const char *xv_check_statuses(const Program *program, const char *staged) {
  const int64_t words = ((const Contents *)program->code)->status_words;
  const int32_t *statuses = (const int32_t *)staged;
  for (int64_t i = 1; i < words; i++)
    REQUIRE(!statuses[i],
            xg_describe_failure(xv_names(program) + (i - 1) * NAME_BYTES, statuses[i]));
  REQUIRE(!words || !statuses[0], XG_OUT_OF_RANGE);
  return NULL;
}

const char *xv_collect(const Job *job) {
  PROPAGATE(xv_check_statuses(job->instance->program, job->staged));
  const Layout *layout = job->layout;
  xv_pieces pieces = {.copy = copy_span,
                      .supply = job->streams_outputs ? fetch_outputs : NULL,
                      .context = job,
                      .next = layout->inputs_end,
                      .end = layout->end};
  xv_copy_pieces(&pieces, layout->end - layout->inputs_end);
  return job->streams_outputs ? job->recorder->problem : NULL;
}
