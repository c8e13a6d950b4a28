// Loads, describes and frees a program.
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "../cpu/executor.h"
#include "../runtime/threads.h"
#include "library.h"

#define NAME(name) #name,

static xgraph_status open_cpu(xgraph_program *self) {
  static const char *const isas[] = {ISAS(NAME)}, *const dots[] = {DOTS(NAME)};
  const FileHeader *header = self->index.header;
  EXPECT(xg_within(header->isa, ISA_COUNT) && !((uint64_t)header->dots >> DOT_COUNT),
         XGRAPH_DAMAGED, DAMAGE "its instruction set is unknown");
  const Isa *isa = xg_isa(header->isa);
  EXPECT(isa, XGRAPH_UNSUPPORTED,
         "the program needs the instruction set %s, which this processor or this build of the"
         " library lacks; compile it with another --isa",
         isas[header->isa]);
  for (int dot = 0; dot < DOT_COUNT; dot++)
    EXPECT(!(header->dots >> dot & 1) || isa->dots[dot], XGRAPH_UNSUPPORTED,
           "the program needs %s with its %s instructions, which this processor or this build of"
           " the library lacks; compile it with another --isa",
           isas[header->isa], dots[dot]);
  for (int64_t i = 0; i < header->constants; i++) {
    const StoredConstant *constant = &self->index.constants[i];
    self->constants[i] = (Region){self->file.block->start + constant->offset, constant->size};
  }
  self->device = &xg_cpu;
  snprintf(self->device_text, sizeof self->device_text, "cpu (%s, %d thread%s)", isas[header->isa],
           (int)self->options.threads, self->options.threads > 1 ? "s" : "");
  return XGRAPH_OK;
}

// A program for the whole graph has its inputs and its states, then its outputs and their updates.
static bool fits_description(const Program *program, const xgraph_description *about) {
  const xgraph_port *lists[] = {about->inputs, about->states, about->outputs, about->states};
  const size_t counts[] = {about->input_count, about->state_count, about->output_count,
                           about->state_count};
  if ((size_t)program->header->inputs != counts[0] + counts[1] ||
      (size_t)program->header->outputs != counts[2] + counts[3])
    return false;
  const Port *port = program->ports;
  for (int list = 0; list < 4; list++)
    for (size_t i = 0; i < counts[list]; i++)
      if (!xg_has_type(port++, &lists[list][i])) return false;
  return true;
}

// Gives how many sizes the programs for the whole graph take.
static const char *load_layout(xgraph_program *self, int64_t *size_count) {
  const FileHeader *header = self->index.header;
  *size_count = header->ranges;
  if (!header->states) return NULL;
  Program *layout = &self->layout;
  PROPAGATE(xg_load(layout, &xg_state_layout, self->context,
                    (Region){(char *)self->index.layout, header->layout}, NULL, 0));
  REQUIRE(layout->header->sizes == header->ranges && layout->header->inputs == header->states,
          "its state is another graph's");
  for (int64_t i = 0; i < header->states; i++)
    REQUIRE(xg_has_type(&layout->ports[i], &self->description.states[i]) &&
                (header->is_flow || xg_state_values(layout)[i].update != UPDATE_open),
            "its state is another graph's");
  *size_count = xg_run_size_count(layout);
  return NULL;
}

static const char *load_programs(xgraph_program *self) {
  const Index *index = &self->index;
  int64_t size_count;
  PROPAGATE(load_layout(self, &size_count));
  for (int64_t i = 0; i < index->header->uses; i++) self->uses[i] = self->constants[index->uses[i]];
  xg_serve_blocks(self);
  Region code = {(char *)index->code, 0};
  const Region *uses = self->uses;
  for (int64_t i = 0; i < index->header->programs; i++) {
    const StoredProgram *stored = &index->programs[i];
    Program *program = &self->programs[i];
    const bool is_flow = index->header->is_flow && !stored->set;
    code = (Region){code.data + code.size, stored->code};
    PROPAGATE(xg_load(program, is_flow ? &xg_flow : self->device,
                      is_flow ? &self->blocks : self->context, code, uses, stored->uses));
    uses += stored->uses;
    program->run_count = &self->run_count;
    REQUIRE(stored->set || (program->header->sizes == size_count &&
                            fits_description(program, &self->description)),
            "its ports are another graph's");
    REQUIRE(!is_flow || xg_flow_of(program)->blocks == index->header->sets - 1,
            "its blocks are another graph's");
    // The code is this program's own copy, and is cut into tiles only as it runs.
    if (program->device == &xg_cpu) ((Target *)program->code)->threads = self->options.threads;
    ProgramSet *set = &self->sets[stored->set];
    if (!set->count++) set->programs = program;
  }
  return NULL;
}

static xgraph_status load(xgraph_program *self, Source source) {
  TRY(xg_copy_file(source, self->options.threads, &self->file));
  TRY(xg_read_index(self));
  const FileHeader *header = self->index.header;
  const int processors = xg_processor_count();
  if (!self->options.threads)
    self->options.threads = header->threads < processors ? (int32_t)header->threads : processors;
  self->description.device = self->device_text;
  EXPECT_MEMORY(self->constants =
                    calloc((size_t)(header->constants + header->uses) + 1, sizeof(Region)));
  self->uses = self->constants + header->constants;
  EXPECT_MEMORY(self->programs = calloc((size_t)header->programs, sizeof(Program)));
  EXPECT_MEMORY(self->sets = calloc((size_t)header->sets, sizeof(ProgramSet)));
  TRY(header->is_for_gpu ? xg_open_gpu(self) : open_cpu(self));
  if (header->is_for_gpu) xg_free_file(&self->file);
  return xg_status_of(load_programs(self), XGRAPH_DAMAGED);
}

static xgraph_status new_program(Source source, const xgraph_options *given,
                                 xgraph_program **program) {
  xgraph_options options = given ? *given : (xgraph_options){0};
  EXPECT(options.threads >= 0 && options.gpu >= 0, XGRAPH_BAD_ARGUMENT,
         "the options threads and gpu cannot be negative");
  if (options.threads > MAX_THREADS) options.threads = MAX_THREADS;
  xgraph_program *self = malloc(sizeof *self);
  EXPECT_MEMORY(self);
  *self = (xgraph_program){.references = 1, .options = options, .lock = XG_LOCK};
  const xgraph_status status = load(self, source);
  status ? xgraph_free(self) : (void)(*program = self);
  return status;
}

xgraph_status xgraph_load(const char *path, const xgraph_options *options,
                          xgraph_program **program) {
  if (program) *program = NULL;
  EXPECT(path && program, XGRAPH_BAD_ARGUMENT,
         "xgraph_load needs a path and a place for the result");
  Source source = {0};
  EXPECT(source.file = xg_open_file(path, &source.size),
         errno == ENOMEM ? XGRAPH_OUT_OF_MEMORY : XGRAPH_CANNOT_READ, "cannot open '%.300s': %s",
         path, strerror(errno));
  const xgraph_status status = new_program(source, options, program);
  fclose(source.file);
  return status ? xg_fail(status, "'%.300s': %s", path, xgraph_error()) : XGRAPH_OK;
}

xgraph_status xgraph_load_bytes(const void *bytes, size_t size, const xgraph_options *options,
                                xgraph_program **program) {
  if (program) *program = NULL;
  EXPECT(bytes && size <= INT64_MAX && program, XGRAPH_BAD_ARGUMENT,
         "xgraph_load_bytes needs bytes and a place for the result");
  return new_program((Source){NULL, bytes, (int64_t)size}, options, program);
}

void xgraph_free(xgraph_program *self) {
  if (!self || --self->references) return;
  // A flow comes first, and gives the instances of its blocks back.
  for (int64_t i = 0; self->programs && i < self->index.header->programs; i++)
    xg_free_spare_instances(&self->programs[i]);
  xg_free_blocks(&self->workspace);
  xg_close_gpu(self->gpu);
  xg_free_file(&self->file);
  xg_free_index(self);
  free(self->constants), free(self->programs), free(self->sets), free(self);
}

const xgraph_description *xgraph_describe(const xgraph_program *program) {
  return program ? &program->description : NULL;
}
