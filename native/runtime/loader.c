// Finds a program's sections, and checks that every field that names something names what exists.
#include "program.h"

const void *xg_take(Region *rest, int64_t count, size_t item) {
  const char *start = rest->data;
  if (count < 0 || rest->size < 0 || count > rest->size / (int64_t)item) {
    rest->size = -1;
  } else {
    rest->data += count * (int64_t)item;
    rest->size -= count * (int64_t)item;
  }
  return start;
}

static const char *check_sizes(const Program *program) {
  const Header *header = program->header;
  REQUIRE(0 <= header->guard_end && header->guard_end <= header->size_end &&
              header->size_end <= header->operations,
          "its operations are cut short");
  for (int64_t i = 0; i < header->operations; i++) {
    const Operation *operation = &program->operations[i];
    REQUIRE(xg_within(operation->kind, OPERATOR_COUNT) &&
                xg_within(operation->a, program->first_result + i) &&
                xg_within(operation->b, program->first_result + i),
            "an operation on sizes is wrong");
  }
  for (int64_t i = 0; i < header->guards; i++)
    REQUIRE(xg_within(program->guards[i], program->first_result + header->guard_end),
            "a guard names no register");
  return NULL;
}

static bool is_size(const Program *program, int64_t index) {
  return index > 0 && index < program->first_result + program->header->size_end;
}

static const char *check_ports(const Program *program) {
  for (int64_t i = 0; i < program->port_count; i++) {
    const Port *port = &program->ports[i];
    REQUIRE(xg_within(port->rank, MAX_RANK + 1) && xg_is_count(port->element_size, 8),
            "a port's type is wrong");
    for (int axis = 0; axis < port->rank; axis++)
      REQUIRE(is_size(program, xg_dim_register(port, axis)),
              "a port's dimension names no register");
  }
  return NULL;
}

static const char *check_buffers(const Program *program) {
  const Header *header = program->header;
  for (int64_t i = 0; i < header->buffers; i++) {
    const Buffer *buffer = &program->buffers[i];
    REQUIRE(xg_within(buffer->space, SPACE_constant + 1) && is_size(program, buffer->offset) &&
                is_size(program, buffer->size) &&
                (buffer->space != SPACE_port || xg_within(buffer->index, program->port_count)),
            "a buffer is wrong");
    if (buffer->space != SPACE_constant) {
      REQUIRE(!i || buffer[-1].space != SPACE_constant, "a constant comes before another buffer");
      continue;
    }
    const int64_t number = buffer->size - 1 - header->sizes;
    REQUIRE(xg_within(buffer->index, header->constants) && xg_within(number, header->numbers) &&
                program->numbers[number] <= program->constants[buffer->index].size,
            "a constant is missing or too small");
  }
  return NULL;
}

static const char *check_tables_and_patches(const Program *program) {
  const Header *header = program->header;
  REQUIRE(is_size(program, header->arena) && is_size(program, header->table_bytes),
          "a size names no register");
  for (const Table *table = program->tables; table < program->tables + header->tables; table++)
    REQUIRE(xg_within(table->type, ENTRY_TYPE_COUNT) && is_size(program, table->offset) &&
                is_size(program, table->count) && header->size_end <= table->first &&
                table->first <= table->end && table->end <= header->operations &&
                xg_within(table->entry, program->first_result + table->end),
            "a table is wrong");
  REQUIRE(header->code % 8 == 0 && xg_within(header->fixed_code, header->code + 1),
          "its code is cut short");
  for (const Patch *patch = program->patches; patch < program->patches + header->patches; patch++)
    REQUIRE(patch->offset % 8 == 0 && patch->offset >= header->fixed_code &&
                patch->offset < header->code && is_size(program, patch->source),
            "a patch is wrong");
  return NULL;
}

const char *xg_load(Program *program, const Device *device, void *context, Region bytes,
                    const Region *constants, int64_t constant_count) {
  REQUIRE((uintptr_t)bytes.data % 8 == 0, "it is not aligned");
  const Header *header = xg_take(&bytes, 1, sizeof *header);
  REQUIRE(bytes.size >= 0 && header->magic == PROGRAM_MAGIC, "it is not a program");
  *program = (Program){device, context, .header = header, .constants = constants};
  program->numbers = xg_take(&bytes, header->numbers, sizeof *program->numbers);
  program->operations = xg_take(&bytes, header->operations, sizeof *program->operations);
  program->guards = xg_take(&bytes, header->guards, sizeof *program->guards);
  program->ports = xg_take(&bytes, header->inputs, sizeof *program->ports);
  xg_take(&bytes, header->outputs, sizeof *program->ports);
  program->buffers = xg_take(&bytes, header->buffers, sizeof *program->buffers);
  program->tables = xg_take(&bytes, header->tables, sizeof *program->tables);
  program->patches = xg_take(&bytes, header->patches, sizeof *program->patches);
  program->code = xg_take(&bytes, header->code, 1);
  REQUIRE(bytes.size == 0, "its sections do not add up to its size");
  REQUIRE(header->constants == constant_count && header->outputs > 0 &&
              xg_within(header->sizes, MAX_SIZES),
          "its counts are wrong");
  program->port_count = header->inputs + header->outputs;
  program->first_result = 1 + header->sizes + header->numbers;
  program->registers = program->first_result + header->operations;
  PROPAGATE(check_sizes(program));
  PROPAGATE(check_ports(program));
  PROPAGATE(check_buffers(program));
  PROPAGATE(check_tables_and_patches(program));
  return device->check(program);
}
