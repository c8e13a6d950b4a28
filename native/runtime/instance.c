// Fills a program in for the sizes of a run.
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "platform.h"
#include "program.h"

const char XG_OTHER_SIZES[] = "the program is for other sizes",
           XG_STOPPED[] = "the run was stopped";

const char *xg_problem(const char *format, ...) {
  static _Thread_local char message[512];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  return message;
}

const char *xg_describe_failure(const char *name, int32_t status) {
  return xg_problem("the kernel of %.64s failed with status %d", name, (int)status);
}

Instance *xg_new_instance(const Program *program) {
  const Header *header = program->header;
  const size_t number_bytes = (size_t)(program->registers + program->port_count) * sizeof(int64_t);
  Instance *instance = calloc(1, sizeof *instance + number_bytes + (size_t)header->code);
  if (!instance) return NULL;
  instance->program = program;
  instance->registers = (int64_t *)(instance + 1);
  instance->port_sizes = instance->registers + program->registers;
  instance->code = (char *)instance->registers + number_bytes;
  memcpy(instance->registers + 1 + header->sizes, program->numbers,
         (size_t)header->numbers * sizeof(int64_t));
  memcpy(instance->code, program->code, (size_t)header->code);
  return instance;
}

void xg_free_instance(Instance *instance) {
  if (!instance) return;
  instance->program->device->forget(instance);
  xg_free_aligned(instance->tables.data);
  free(instance);
}

void xg_free_spare_instances(Program *program) {
  for (Instance *instance; (instance = program->spare); xg_free_instance(instance))
    program->spare = instance->next;
}

int64_t xg_port_size(const Instance *instance, int64_t index) {
  const Port *port = &instance->program->ports[index];
  int64_t size = port->element_size;
  for (int axis = 0; axis < port->rank; axis++) {
    const int64_t dim = instance->registers[xg_dim_register(port, axis)];
    if (dim < 0 || __builtin_mul_overflow(size, dim, &size)) return -1;
  }
  return size;
}

// The loader has checked the constants, whose sizes are fixed.
static const char *check_buffers(const Instance *instance) {
  const Program *program = instance->program;
  const int64_t *registers = instance->registers;
  const Buffer *buffer = program->buffers, *end = buffer + program->header->buffers;
  for (; buffer < end && buffer->space != SPACE_constant; buffer++) {
    const int64_t offset = registers[buffer->offset], size = registers[buffer->size];
    const int64_t room = buffer->space == SPACE_port    ? instance->port_sizes[buffer->index]
                         : buffer->space == SPACE_arena ? registers[program->header->arena]
                                                        : registers[program->header->table_bytes];
    REQUIRE(offset >= 0 && offset <= room && size <= room - offset, "a buffer leaves its region");
  }
  return NULL;
}

bool xg_passes_guards(Instance *instance, const int64_t *sizes) {
  const Program *program = instance->program;
  instance->is_ready = false;
  instance->registers[0] = 0;
  for (int64_t i = 0; i < program->header->sizes; i++) instance->registers[1 + i] = sizes[i];
  if (!xg_evaluate(program, instance->registers, 0, program->header->guard_end)) return false;
  for (int64_t i = 0; i < program->header->guards; i++)
    if (instance->registers[program->guards[i]] < 0) return false;
  return true;
}

const char *xg_set_sizes(Instance *instance, const int64_t *sizes) {
  const Program *program = instance->program;
  const Header *header = program->header;
  int64_t *registers = instance->registers;
  REQUIRE(xg_passes_guards(instance, sizes), XG_OTHER_SIZES);
  REQUIRE(xg_evaluate(program, registers, header->guard_end, header->size_end),
          "a size overflows 64 bits");
  REQUIRE(xg_within(registers[header->arena], (int64_t)1 << 48),
          "out of memory: the intermediate values are too large to hold");
  for (const Patch *patch = program->patches; patch < program->patches + header->patches; patch++)
    memcpy(instance->code + patch->offset, &registers[patch->source], sizeof *registers);
  for (int64_t i = 0; i < program->port_count; i++)
    instance->port_sizes[i] = xg_port_size(instance, i);
  PROPAGATE(check_buffers(instance));
  PROPAGATE(xg_fill_tables(instance));
  PROPAGATE(program->device->prepare(instance));
  instance->is_ready = true;
  return NULL;
}
