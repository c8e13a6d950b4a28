// The records that make up a program on any device. Python reads these lists, so each is written
// only here. I is an int64_t field and F a double.
//
// A program is a Header, then its numbers, operations, guards, ports, buffers, tables and patches,
// then the device's code. Fields that depend on the sizes of a run name a *register*. Register 0 is
// the index of a table's entry; then come the dynamic sizes, the numbers, and the result of each
// operation. A register holds an int64_t, or the bits of a double.
#pragma once

#include <stdint.h>

enum { PROGRAM_MAGIC = 0x31706778, MAX_RANK = 8, MAX_SIZES = 1 << 20 };

// Operations before `guard_end` are those that the guards need, and those from `size_end` on belong
// to tables. A guard is a register that must not be negative. The first `fixed_code` bytes of the
// code take no patches. `arena` and `table_bytes` are registers.
#define HEADER_FIELDS(I, F)                                                                        \
  I(magic) I(sizes) I(numbers) I(operations) I(guard_end) I(size_end) I(guards) I(inputs)          \
  I(outputs) I(buffers) I(constants) I(tables) I(patches) I(code) I(fixed_code) I(arena)           \
  I(table_bytes)

// `floordiv` rounds down. `float` and `floor` convert, and `float32` rounds a double to that type.
#define OPERATORS(X)                                                                               \
  X(add) X(multiply) X(floordiv) X(min) X(max) X(float) X(floor) X(float32) X(sqrt) X(fadd)        \
  X(fmul) X(fdiv)
#define OPERATION_FIELDS(I, F) I(kind) I(a) I(b)

// An input or an output. Each dimension is a register.
#define PORT_FIELDS(I, F)                                                                          \
  I(element_size) I(rank) I(dim0) I(dim1) I(dim2) I(dim3) I(dim4) I(dim5) I(dim6) I(dim7)

// Memory that code reads or writes: port number `index`, a part of the arena or of the tables, or
// constant number `index`. Constants come last. `offset` and `size` are registers.
#define SPACES(X) X(port) X(arena) X(table) X(constant)
#define BUFFER_FIELDS(I, F) I(space) I(index) I(offset) I(size)

// Numbers that depend on the sizes alone, such as a range. For each index below register `count`,
// operations [first, end) run and register `entry` is stored, from register `offset` on. The last
// two types are an int64 that each run writes anew: the count of such runs before it, or a number
// that no other run or table is likely to get.
#define ENTRY_TYPES(X) X(int32) X(int64) X(float32) X(run_count) X(entropy)
#define TABLE_FIELDS(I, F) I(type) I(offset) I(count) I(first) I(end) I(entry)

// Writes a register over the 8 bytes at an offset in the code.
#define PATCH_FIELDS(I, F) I(offset) I(source)

#define PROGRAM_RECORDS(X)                                                                         \
  X(Header, HEADER_FIELDS) X(Operation, OPERATION_FIELDS) X(Port, PORT_FIELDS)                     \
  X(Buffer, BUFFER_FIELDS) X(Table, TABLE_FIELDS) X(Patch, PATCH_FIELDS)

#define INTEGER_FIELD(name) int64_t name;
#define FLOAT_FIELD(name) double name;
#define DECLARE_RECORD(name, FIELDS)                                                               \
  typedef struct name {                                                                            \
    FIELDS(INTEGER_FIELD, FLOAT_FIELD)                                                             \
  } name;
PROGRAM_RECORDS(DECLARE_RECORD)

#define OPERATOR_ID(name) OPERATOR_##name,
#define SPACE_ID(name) SPACE_##name,
#define ENTRY_TYPE_ID(name) ENTRY_##name,
enum { OPERATORS(OPERATOR_ID) OPERATOR_COUNT };
enum { SPACES(SPACE_ID) };
enum { ENTRY_TYPES(ENTRY_TYPE_ID) ENTRY_TYPE_COUNT };

// Field `axis` of a run of fields that starts at `first`.
#define FIELD_AT(record, type, first, axis)                                                        \
  (((const int64_t *)((const char *)(record) + offsetof(type, first)))[axis])

// The lists as text, for Python.
#define WORD(name) #name " "
#define INTEGER_WORD(name) "q" #name " "
#define FLOAT_WORD(name) "d" #name " "
#define RECORD_LINE(name, FIELDS) #name " " FIELDS(INTEGER_WORD, FLOAT_WORD) "\n"

static inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
