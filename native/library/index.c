// Finds the sections of a file's index, checks their records, and describes the program.
#include <stdlib.h>
#include <string.h>

#include "../runtime/threads.h"
#include "library.h"

static const char *find_sections(Index *index, Region rest) {
  const FileHeader *header = index->header = xg_take(&rest, 1, sizeof *header);
  index->ranges = xg_take(&rest, header->ranges, sizeof(Range));
  index->ports = xg_take(&rest, header->inputs, sizeof(PortInfo));
  xg_take(&rest, header->outputs, sizeof(PortInfo));
  xg_take(&rest, header->states, sizeof(PortInfo));
  index->programs = xg_take(&rest, header->programs, sizeof(StoredProgram));
  index->constants = xg_take(&rest, header->constants, sizeof(StoredConstant));
  index->uses = xg_take(&rest, header->uses, sizeof(int64_t));
  index->gpu = xg_take(&rest, header->is_for_gpu != 0, sizeof(GpuNeeds));
  index->layout = xg_take(&rest, header->layout, 1);
  index->code = xg_take(&rest, header->code, 1);
  index->text = xg_take(&rest, header->text, 1);
  REQUIRE(rest.size == 0, "its sections do not add up to its size");
  REQUIRE(header->text && !index->text[header->text - 1], "its text is cut short");
  REQUIRE(header->programs && header->sets > 0 && header->sets <= header->code &&
              (header->is_flow || header->sets == 1) && xg_is_count(header->threads, MAX_THREADS),
          "its counts are wrong");
  return NULL;
}

static const char *check_programs(const Index *index) {
  const FileHeader *header = index->header;
  int64_t code = header->code, uses = header->uses;
  for (int64_t i = 0; i < header->programs; i++) {
    const StoredProgram *program = &index->programs[i];
    REQUIRE(xg_within(program->set, i ? header->sets : 1) &&
                (!i || program->set >= program[-1].set) && xg_within(program->code, code + 1) &&
                xg_within(program->uses, uses + 1),
            "its list of programs is wrong");
    code -= program->code, uses -= program->uses;
  }
  for (int64_t i = 0; i < header->uses; i++)
    REQUIRE(xg_within(index->uses[i], header->constants), "a constant is missing");
  return NULL;
}

static const char *check_constants(const Index *index, int64_t file_size) {
  const FileHeader *header = index->header;
  for (const StoredConstant *at = index->constants; at < index->constants + header->constants; at++)
    REQUIRE(xg_within(at->kind, header->is_for_gpu ? CONSTANT_driver_data + 1 : 1) &&
                xg_within(at->offset, file_size + 1) && at->offset % CONSTANT_ALIGNMENT == 0 &&
                xg_within(at->size, file_size - at->offset + 1) &&
                xg_within(at->first, header->is_for_gpu ? at->size + 1 : 1),
            "a constant is wrong");
  return NULL;
}

static const char *text_at(const Index *index, int64_t offset) {
  return xg_within(offset, index->header->text) ? index->text + offset : NULL;
}

static bool describe_port(const Index *index, const PortInfo *info, xgraph_port *port) {
  if (!xg_within(info->rank, MAX_RANK + 1) || !xg_is_count(info->dtype, XGRAPH_BOOL)) return false;
  *port = (xgraph_port){text_at(index, info->name), (xgraph_dtype)info->dtype, (int32_t)info->rank,
                        .scale = (float)info->scale, .zero_point = (int32_t)info->zero_point};
  for (int axis = 0; axis < port->rank; axis++) {
    port->shape[axis] = FIELD_AT(info, PortInfo, dim0, axis);
    port->size_names[axis] = text_at(index, FIELD_AT(info, PortInfo, name0, axis));
    if (port->size_names[axis] ? port->shape[axis] != -1 : port->shape[axis] < 0) return false;
  }
  return port->name;
}

static const char *describe(const Index *index, xgraph_description *description) {
  const FileHeader *header = index->header;
  const int64_t count = header->inputs + header->outputs + header->states;
  xgraph_port *ports = calloc((size_t)count + 1, sizeof *ports);
  xgraph_range *ranges = calloc((size_t)header->ranges + 1, sizeof *ranges);
  description->inputs = ports, description->ranges = ranges;
  REQUIRE(ports && ranges, "out of memory");
  description->outputs = ports + (description->input_count = (size_t)header->inputs);
  description->states =
      description->outputs + (description->output_count = (size_t)header->outputs);
  description->state_count = (size_t)header->states;
  description->range_count = (size_t)header->ranges;
  for (int64_t i = 0; i < count; i++)
    REQUIRE(describe_port(index, &index->ports[i], &ports[i]), "a port is wrong");
  for (int64_t i = 0; i < header->ranges; i++) {
    const Range *range = &index->ranges[i];
    ranges[i] = (xgraph_range){text_at(index, range->name), range->least, range->greatest};
    REQUIRE(ranges[i].name && range->least >= 0 && range->greatest <= MAX_ELEMENTS,
            "a range is wrong");
  }
  REQUIRE(!header->is_for_gpu || text_at(index, index->gpu->name), "its GPU has no name");
  return NULL;
}

static const char *read_index(xgraph_program *program) {
  const char *file = program->file.block->start;
  REQUIRE(program->file.size >= (int64_t)sizeof(FileHeader), "it is cut short");
  const int64_t size = ((const FileHeader *)file)->index;
  REQUIRE(size >= (int64_t)sizeof(FileHeader) && size <= program->file.size, "it is cut short");
  char *copy = malloc((size_t)size);
  REQUIRE(copy, "out of memory");
  PROPAGATE(find_sections(&program->index, (Region){memcpy(copy, file, (size_t)size), size}));
  PROPAGATE(check_programs(&program->index));
  PROPAGATE(check_constants(&program->index, program->file.size));
  return describe(&program->index, &program->description);
}

xgraph_status xg_read_index(xgraph_program *program) {
  return xg_status_of(read_index(program), XGRAPH_DAMAGED);
}

void xg_free_index(xgraph_program *program) {
  free((void *)program->index.header);
  free((void *)program->description.inputs);
  free((void *)program->description.ranges);
}
