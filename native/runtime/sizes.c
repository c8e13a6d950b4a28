// Arithmetic on sizes. It mirrors xgraph/ir/dims/.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "platform.h"
#include "program.h"

static double real(int64_t bits) {
  double x;
  memcpy(&x, &bits, sizeof x);
  return x;
}

static int64_t bits_of(double x) {
  int64_t bits;
  memcpy(&bits, &x, sizeof bits);
  return bits;
}

bool xg_evaluate(const Program *program, int64_t *registers, int64_t first, int64_t end) {
  int64_t *result = registers + program->first_result + first;
  for (const Operation *op = program->operations + first; first < end; first++, op++, result++) {
    const int64_t a = registers[op->a], b = registers[op->b];
    switch (op->kind) {
    case OPERATOR_add:
      if (__builtin_add_overflow(a, b, result)) return false;
      break;
    case OPERATOR_multiply:
      if (__builtin_mul_overflow(a, b, result)) return false;
      break;
    case OPERATOR_floordiv:
      if (!b || a == INT64_MIN) return false;
      *result = a / b - (a % b && (a < 0) != (b < 0));
      break;
    case OPERATOR_min: *result = a < b ? a : b; break;
    case OPERATOR_max: *result = a > b ? a : b; break;
    case OPERATOR_float: *result = bits_of((double)a); break;
    case OPERATOR_floor:
      if (!(fabs(real(a)) < 0x1p63)) return false;
      *result = (int64_t)real(a) - ((double)(int64_t)real(a) > real(a));
      break;
    case OPERATOR_float32: *result = bits_of((float)real(a)); break;
    case OPERATOR_sqrt: *result = bits_of(sqrt(real(a))); break;
    case OPERATOR_fadd: *result = bits_of(real(a) + real(b)); break;
    case OPERATOR_fmul: *result = bits_of(real(a) * real(b)); break;
    case OPERATOR_fdiv: *result = bits_of(real(a) / real(b)); break;
    }
  }
  return true;
}

const char *xg_fill_tables(Instance *instance) {
  enum { ALIGNMENT = 64, WORTH_RETURNING = 1 << 20 };
  const Program *program = instance->program;
  int64_t *registers = instance->registers;
  const int64_t size = registers[program->header->table_bytes];
  Region *memory = &instance->tables;
  REQUIRE(xg_within(size, (int64_t)1 << 48), "out of memory: the tables are too large");
  if (size > memory->size || size < memory->size - WORTH_RETURNING) {
    xg_free_aligned(memory->data);
    memory->data = xg_allocate_aligned(ALIGNMENT, (size_t)(size / ALIGNMENT + 1) * ALIGNMENT);
    memory->size = memory->data ? size : 0;
    REQUIRE(memory->data, "out of memory: the tables are too large");
  }
  for (int64_t i = 0; i < program->header->tables; i++) {
    const Table *table = &program->tables[i];
    const int64_t offset = registers[table->offset], count = registers[table->count];
    const int64_t width = table->type == ENTRY_int32 || table->type == ENTRY_float32 ? 4 : 8;
    REQUIRE(xg_within(offset, size + 1) && offset % width == 0 && count <= (size - offset) / width,
            "a table leaves its region");
    if (table->type >= ENTRY_run_count) {
      REQUIRE(count == 1, "a table is wrong");
      instance->numbers_runs = true;
      continue;
    }
    for (int64_t index = 0; index < count; index++) {
      registers[0] = index;
      REQUIRE(xg_evaluate(program, registers, table->first, table->end),
              "a size overflows 64 bits");
      void *start = memory->data + offset;
      const int64_t entry = registers[table->entry];
      switch (table->type) {
      case ENTRY_int32: ((int32_t *)start)[index] = (int32_t)entry; break;
      case ENTRY_int64: ((int64_t *)start)[index] = entry; break;
      default: ((float *)start)[index] = (float)real(entry); break;
      }
    }
  }
  return NULL;
}

void xg_number_run(Instance *instance) {
  if (!instance->numbers_runs) return;
  const Program *program = instance->program;
  const uint64_t count = (uint64_t)(*program->run_count)++, odd = 0x9E3779B97F4A7C15u;
  // The clock tells processes apart, forked ones too, and the address tells sessions apart.
  const uint64_t entropy =
      (((uint64_t)bits_of(xg_seconds()) * odd + (uintptr_t)program->run_count) * odd + count) * odd;
  for (int64_t i = 0; i < program->header->tables; i++) {
    const Table *table = &program->tables[i];
    if (table->type < ENTRY_run_count) continue;
    const uint64_t entry = table->type == ENTRY_run_count ? count : entropy + (uint64_t)i;
    memcpy(instance->tables.data + instance->registers[table->offset], &entry, sizeof entry);
  }
}
