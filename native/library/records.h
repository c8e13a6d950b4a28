// The records of a program file, which xgraph/deploy/ writes. Python reads these lists.
//
// A file is its *index*, the bytes of its constants, and a checksum. The index is a FileHeader, its
// Ranges, PortInfos, StoredPrograms, StoredConstants, the uses of those, a GpuNeeds if it is for a
// GPU, the state's layout, the programs' code, and text. A `name` is an offset in the text.
//
// The checksum takes 8 bytes. What it covers is a multiple of 32, and is cut into pieces of
// CHECKED_PIECE bytes. It is the sum of their XXH64 hashes, each with the piece's number as its
// seed.
#pragma once

#include "../runtime/program.h"

enum { CHECKED_PIECE = 256 << 10, CONSTANT_ALIGNMENT = 64, NO_NAME = -1 };
#define FILE_MAGIC "\x89XGP\r\n\x1a\n"

// The first four fields and the checksum must stay as they are, so that every build can tell a file
// that is damaged from one that is another build's. `index`, `layout`, `code` and `text` count
// bytes. Bit i of `dots` is set if some kernel uses dot i. The programs of set 0 are for the whole
// graph, and those of set i + 1 are for block i of its flow.
#define FILE_HEADER_FIELDS(I, F)                                                                   \
  I(magic) I(size) I(build) I(threads) I(index) I(is_for_gpu) I(isa) I(dots) I(is_flow) I(ranges)  \
  I(inputs) I(outputs) I(states) I(sets) I(programs) I(constants) I(uses) I(layout) I(code) I(text)

#define RANGE_FIELDS(I, F) I(name) I(least) I(greatest)

// The names of xgraph_dtype, in order, with their sizes.
#define DTYPES(X)                                                                                  \
  X(float32, 4) X(float16, 2) X(bfloat16, 2) X(int64, 8) X(int32, 4) X(int8, 1) X(uint8, 1)        \
  X(bool, 1)

// An xgraph_port.
#define PORT_INFO_FIELDS(I, F)                                                                     \
  I(name) I(dtype) I(rank) F(scale) I(zero_point) I(dim0) I(dim1) I(dim2) I(dim3) I(dim4) I(dim5)  \
  I(dim6) I(dim7) I(name0) I(name1) I(name2) I(name3) I(name4) I(name5) I(name6) I(name7)

// They are in the order of their sets. Each takes the next `code` bytes, and the next `uses` give
// the numbers of its constants.
#define STORED_PROGRAM_FIELDS(I, F) I(set) I(code) I(uses)

// `size` bytes from `offset` in the file. Only a GPU has kinds other than `bytes`, and only there
// may the element that is to be aligned be other than the first. A `shader` is SPIR-V, a `texture`
// has no bytes, and `driver_data` is what a driver made of the shaders, which it may use again.
#define CONSTANT_KINDS(X) X(bytes) X(shader) X(texture) X(driver_data)
#define STORED_CONSTANT_FIELDS(I, F)                                                               \
  I(kind) I(offset) I(size) I(first) I(whole_subgroups) I(format) I(width) I(height) I(depth)

// What the shaders and the packed weights rest on, by the names in xv_device_info. A GPU must have
// the same of the first list, unless that is 0, and as much of the second.
#define SAME_ON_GPU(X)                                                                             \
  X(vendor_id) X(subgroup_size) X(min_subgroup_size) X(matrix_m) X(matrix_n) X(matrix_k)           \
  X(matrix_int8_k) X(device_id) X(driver_version)
#define LEAST_ON_GPU(X)                                                                            \
  X(api_version) X(max_groups) X(max_threads) X(max_shared_bytes) X(integer_dot)                   \
  X(rounds_float32) X(rounds_float16) X(matrix_row_ops)
#define GPU_NEEDS_FIELDS(I, F) I(name) SAME_ON_GPU(I) LEAST_ON_GPU(I)

#define FILE_RECORDS(X)                                                                            \
  X(FileHeader, FILE_HEADER_FIELDS) X(Range, RANGE_FIELDS) X(PortInfo, PORT_INFO_FIELDS)           \
  X(StoredProgram, STORED_PROGRAM_FIELDS) X(StoredConstant, STORED_CONSTANT_FIELDS)                \
  X(GpuNeeds, GPU_NEEDS_FIELDS)
FILE_RECORDS(DECLARE_RECORD)

#define CONSTANT_KIND_ID(name) CONSTANT_##name,
enum { CONSTANT_KINDS(CONSTANT_KIND_ID) };

// A digest of the C sources, which decide what a program means.
XG_SHARED int64_t xg_build(void);
