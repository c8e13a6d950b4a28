// The records that make up a program's code on the CPU: a Target, the Stages, the schedule and the
// Tasks. Python reads these lists, as it does those of ../runtime/records.h.
#pragma once

#include "../runtime/records.h"

enum { ITEM_RANK = 6, MAX_OPERANDS = 10, MAX_CHAIN = 8 };
// Formulas work on blocks of this many elements, held in slots. A slot is a
// variable or a constant.
enum { BLOCK = 1024, MAX_SLOTS = 112, MAX_VARIABLES = 52 };
// Each thread's scratch starts with this many bytes for kernels. Its windows follow.
enum { KERNEL_SCRATCH = 768 << 10 };
// Kernels may read this far past the end of a window.
enum { WINDOW_SLACK = 256 };
// The longest row of input for a dot that gathers its rows.
enum { GATHERED_BYTES = 12 << 10 };
enum { MAX_DEPTHWISE_TAPS = 48 << 10, MOST_FEW_OUTPUTS = 6 };
// For crossed products: the longest sum, the terms in one pass, and the size at which a scaled term
// counts in full.
enum { MAX_CROSSED_TERMS = 5 << 10, CROSSED_PASS = 256, FULL_TERM = 2 };
// The rows that attention takes together: queries, times the heads that share their keys.
enum { ATTENTION_ROWS = 64 };
// A Fourier transform works in four arrays of floats, each this much longer than its numbers.
enum { FOURIER_SLACK = 256 };
// Suppression works in this many arrays of floats, each this much longer than the list of boxes.
enum { CANDIDATE_FIELDS = 6, CANDIDATE_SLACK = 16 };

// Programs name instruction sets and dots by their positions here, which are the same on every
// machine. Add to the ends. An instruction set has its own code for the dots that it offers.
#define ISAS(X) X(generic) X(avx2) X(avx512) X(amx) X(neon) X(avxvnni)
#define DOTS(X)                                                                                    \
  X(float32) X(float32_blocks) X(float32_pairs) X(int8) X(int8_blocks) X(vnni) X(vnni_blocks)      \
  X(vnni_pairs) X(dotprod) X(dotprod_blocks) X(bfloat16) X(bfloat16_pairs) X(amx_int8)             \
  X(amx_uint8) X(amx_bfloat16) X(i8mm)

// What the code is for, and the costs that decide its tiles; xgraph/cpu/costs.py explains them.
// `schedule` counts 8-byte words.
#define TARGET_FIELDS(I, F)                                                                        \
  I(isa) I(threads) I(stages) I(schedule) I(l2_size) I(tiles_per_thread) I(tile_pixels)            \
  I(sibling_bytes) F(cycles_per_thread) F(cycles_per_far_byte) F(cycles_per_tile)                  \
  F(cycles_worth_threads) F(cycles_per_awake_thread) F(brief_cycles)

#define STORAGES(X) X(absent) X(buffer) X(window)

// A tensor [items..., rows, width, channels] of elements of `size` bytes. Strides are in bytes.
// Each turn of a stage says which buffer is in each `slot`.
#define OPERAND_FIELDS(I, F)                                                                       \
  I(storage) I(slot) I(offset) I(size) I(rows) I(width) I(channels) I(row) I(pixel) I(channel)     \
  I(item0) I(item1) I(item2) I(item3) I(item4) I(item5)

// A kernel over [items, rows, width, channels]. Its operands follow it, then its parameters.
// Operand 0 is the output.
//
// With a `source`, operand 1 is a window: a few rows of that task's output, kept in scratch and
// padded with `fill`. Output rows [a, b) need its rows from a * row_stride up to
// (b - 1) * row_stride + window_rows.
//
// A `sibling` is a task that runs next on the same items and rows, for all of its own channels.
//
// The fields from `padded_width` on are for tiling; xgraph/cpu/task.py explains them.
#define TASK_FIELDS(I, F)                                                                          \
  I(kernel) I(operands) I(parameter_bytes) I(source) I(sibling) I(rows) I(width) I(channels)       \
  I(items0) I(items1) I(items2) I(items3) I(items4) I(items5)                                      \
  I(row_stride) I(window_rows) I(top) I(left) I(fill) I(channelwise) I(padded_width)               \
  I(alignment) F(cycles) I(weight_bytes) I(channel_unit) I(has_panels) I(reuses_panels)            \
  I(most_rows) I(prefers_tall_bands) F(shared_cycles)

// Threads share out a stage's tiles, and meet when all are done. Layers that differ only in their
// buffers are `turns` of one stage, so a new size costs as little for a deep network as for one
// layer. `task` is an offset in the code, where each task comes after those that it links to, and
// after the tasks of earlier stages. Tiling sets the fields from `items` on.
#define STAGE_FIELDS(I, F)                                                                         \
  I(task) I(slots) I(first_turn) I(turns) I(items) I(item_tile) I(row_parts) I(channel_tile)       \
  I(rows_innermost) I(tiles)

#define ACTIVATIONS(X) X(none) X(silu) X(gelu) X(approx_gelu) X(hardswish) X(sigmoid) X(tanh)

// The operands of the kernels that have an `Epilogue`. Vectors have one element for each channel.
#define PLACES(X)                                                                                  \
  X(OUT) X(INPUT) X(WEIGHTS) X(START) X(RESIDUAL) X(SCALE) X(BIAS) X(COLUMN_SUMS)                  \
  X(WEIGHT_ZEROS) X(ROW_PARAMETERS)

// What follows a sum of products. A real result is activation(clamp(sum + residual)).
// One that `rounds` is rint(clamp(sum)), stored as a float times `unit`, or as a byte: plus
// `zero_point`, saturated as unsigned, and with the bits of `output_flip` flipped. With a quantized
// residual, what is rounded is
// (rint(first_clamp(sum)) * first_scale + (residual - residual_zero) * residual_scale) /
// output_scale.
#define EPILOGUE_FIELDS(I, F)                                                                      \
  I(integer) F(low) F(high) I(activation) I(rounds) I(zero_point) I(output_flip) F(unit)           \
  F(output_scale) F(first_low) F(first_high) F(first_scale)                                        \
  I(residual_flip) I(residual_zero) F(residual_scale)

// How narrow weights and their scales are stored; kernels/block_tile.h has the layout.
#define WEIGHT_FORMATS(X) X(int4) X(int8) X(float16) X(bfloat16) X(float32)
#define FORMATS(X) X(none) WEIGHT_FORMATS(X)
// The bytes that follow each block of quantized input, and the most terms in a block.
enum { BLOCK_TAIL = 8, MAX_BLOCK = 256 };
#define QUANTIZE_BLOCKS_FIELDS(I, F) I(block) I(weight_format)

// A convolution with `images` skips the taps in its padding, and reads its input in place. The rows
// of that many images follow each other in its input and in its output.
#define SKIPPING_FIELDS(I, F) I(images) I(top) I(left)

// With `experts`, weights in blocks are that many matrices, and an index picks one for each item.
// The sum runs over taps, each a run of `words` 4-byte words, of which `run_bytes` count.
#define GEMM_FIELDS(I, F)                                                                          \
  EPILOGUE_FIELDS(I, F) SKIPPING_FIELDS(I, F)                                                      \
  I(dot) I(panel) I(groups) I(group_bytes) I(stride_y) I(stride_x)                                 \
  I(tap_rows) I(tap_columns) I(dilation_y) I(dilation_x) I(words) I(run_bytes)                     \
  I(flip) I(input_zero) I(block) I(weight_format) I(scale_format) I(has_zeros) I(experts)

// The sum runs over `tap_rows` runs of `words` floats. A row with less fill is multiplied directly.
#define CROSSED_FIELDS(I, F)                                                                       \
  EPILOGUE_FIELDS(I, F) I(stride_y) I(stride_x) I(tap_rows) I(dilation_y) I(words) F(least_fill)

#define SLIDE_FIELDS(I, F)                                                                         \
  I(kernel_y) I(kernel_x) I(stride_y) I(stride_x) I(dilation_y) I(dilation_x)
// The widths and strides of depthwise kernels that have code of their own. The first takes any.
#define STRIP_SHAPES(X) X(1, 1) X(3, 1) X(3, 2) X(5, 1) X(5, 2) X(7, 1)
// Weights too large for a byte are a sum of `layers`.
#define DEPTHWISE_FIELDS(I, F)                                                                     \
  EPILOGUE_FIELDS(I, F) SLIDE_FIELDS(I, F) SKIPPING_FIELDS(I, F)                                   \
  I(dot) I(shape) I(layers) I(flip)
// `flip` makes signed bytes unsigned.
#define POOL_FIELDS(I, F) SLIDE_FIELDS(I, F) I(rows) I(width) I(top) I(left) I(flip)

// `rows` and `width` are those of the convolution's output.
#define WINOGRAD_INPUT_FIELDS(I, F) I(top) I(left) I(rows) I(width)
// With a `dot` of -1 the weights are transformed as they are used.
#define WINOGRAD_FIELDS(I, F) EPILOGUE_FIELDS(I, F) I(dot) I(panel) I(depth)

// The counts take bools, and give floats.
#define REDUCTIONS(X) X(sum) X(prod) X(max) X(min) X(argmax) X(argmin) X(cumsum)                   \
  X(cumprod) X(cummax) X(cummin) X(nanmax) X(nanmin) X(sum_squares) X(count_true) X(count_false)
#define IS_RUNNING(kind) ((kind) >= REDUCE_cumsum && (kind) <= REDUCE_cummin)
// Each row but the last leaves the final `overlap` of its terms to the next.
#define REDUCE_FIELDS(I, F) I(kind) I(is_float) I(overlap) F(divisor)

#define NORMS(X) X(softmax) X(log_softmax) X(layer_norm) X(rms_norm)
#define NORMALIZE_FIELDS(I, F) I(kind) F(eps)

// Query i sees keys up to i + `diagonal`: all of them, or the last `window`. With `hides`, it sees
// none whose mask is -inf. A row that is all -inf weighs 0 unless `blind_is_nan`. With
// `clears_nan`, so does a row of NaN. If the keys are in several `parts`, a second kernel merges
// their results.
#define ATTENTION_FIELDS(I, F)                                                                     \
  F(scale) I(diagonal) I(window) I(hides) I(blind_is_nan) I(clears_nan)                            \
  I(key_is_bfloat16) I(value_is_bfloat16) I(parts)

#define GATHER_FIELDS(I, F) I(stride) I(limit)

// A search for the first positions in order holds `held` keys at a time.
#define SORT_FIELDS(I, F) I(is_float) I(descending) I(held)
// An index picks one of `limit` images, which lie `stride` apart.
#define ROI_ALIGN_FIELDS(I, F) GATHER_FIELDS(I, F) I(most_rows) I(most_columns) I(takes_max)

#define COMBINES(X) X(set) X(add) X(multiply) X(maximum) X(minimum)
#define ELEMENTS(X) X(float32) X(int32) X(float16) X(bfloat16) X(int64) X(int8) X(uint8)
// Operand 1 is the first of `count` updates, which lie `stride` apart. Each later operand is a
// vector of indices, and has an Indexed record after this one for the output's axis that it
// indexes.
#define SCATTER_FIELDS(I, F) I(combine) I(element) I(count) I(stride)
#define INDEXED_FIELDS(I, F) I(stride) I(limit)

// A formula's parameters are instructions, whose fields name slots. The first are its operands.
#define INSTRUCTION_FIELDS(I, F) I(op) I(result) I(a) I(b) I(c) I(d) I(whole) F(x) F(y) F(z)

#define RECORDS(X)                                                                                 \
  X(Target, TARGET_FIELDS) X(Operand, OPERAND_FIELDS) X(Task, TASK_FIELDS)                         \
  X(Stage, STAGE_FIELDS) X(Epilogue, EPILOGUE_FIELDS) X(Gemm, GEMM_FIELDS)                         \
  X(Depthwise, DEPTHWISE_FIELDS) X(Crossed, CROSSED_FIELDS)                                        \
  X(Pool, POOL_FIELDS) X(WinogradInput, WINOGRAD_INPUT_FIELDS) X(Winograd, WINOGRAD_FIELDS)        \
  X(Reduce, REDUCE_FIELDS) X(Normalize, NORMALIZE_FIELDS) X(Gather, GATHER_FIELDS)                 \
  X(Sort, SORT_FIELDS) X(RoiAlign, ROI_ALIGN_FIELDS)                                               \
  X(Scatter, SCATTER_FIELDS) X(Indexed, INDEXED_FIELDS) X(Attention, ATTENTION_FIELDS)             \
  X(Instruction, INSTRUCTION_FIELDS) X(QuantizeBlocks, QUANTIZE_BLOCKS_FIELDS)

#define KERNELS(X)                                                                                 \
  X(copy) X(map) X(to_bfloat16) X(look_up) X(gemm) X(inner_products) X(depthwise) X(crossed)       \
  X(winograd_input) X(winograd) X(winograd_weights) X(pool) X(reduce) X(normalize)                 \
  X(sort) X(nonzero) X(suppress) X(roi_align) X(fourier)                                           \
  X(interpolate_rows) X(interpolate_columns)                                                       \
  X(small_products) X(permuted_products) X(few_outputs)                                            \
  X(quantize_rows) X(gather) X(resample) X(scatter) X(attention) X(merge_attention) X(quantize_blocks)

RECORDS(DECLARE_RECORD)

#define ISA_ID(name) ISA_##name,
#define DOT_ID(name) DOT_##name,
#define STORAGE_ID(name) STORAGE_##name,
#define ACTIVATION_ID(name) ACTIVATION_##name,
#define REDUCTION_ID(name) REDUCE_##name,
#define NORM_ID(name) NORM_##name,
#define COMBINE_ID(name) COMBINE_##name,
#define ELEMENT_ID(name) ELEMENT_##name,
#define FORMAT_ID(name) FORMAT_##name,
#define KERNEL_ID(name) KERNEL_##name,
enum { ISAS(ISA_ID) ISA_COUNT };
enum { DOTS(DOT_ID) DOT_COUNT };
enum { STORAGES(STORAGE_ID) };
enum { COMBINES(COMBINE_ID) COMBINE_COUNT };
enum { ELEMENTS(ELEMENT_ID) ELEMENT_COUNT };
enum { ACTIVATIONS(ACTIVATION_ID) ACTIVATION_COUNT };
enum { REDUCTIONS(REDUCTION_ID) REDUCTION_COUNT };
enum { NORMS(NORM_ID) NORM_COUNT };
enum { KERNELS(KERNEL_ID) KERNEL_COUNT };

static inline int64_t element_size(int64_t element) {
  return element <= ELEMENT_int32      ? 4
         : element <= ELEMENT_bfloat16 ? 2
         : element == ELEMENT_int64    ? 8
                                       : 1;
}

enum { FORMATS(FORMAT_ID) FORMAT_COUNT };

static inline int format_bits(int64_t format) {
  return format <= FORMAT_int8 ? 4 * (int)format : format == FORMAT_float32 ? 32 : 16;
}
// What makes integer weights unsigned.
static inline int unsigned_offset(int64_t format) { return format == FORMAT_int4 ? 8 : 128; }

static inline const Operand *task_operands(const Task *task) { return (const Operand *)(task + 1); }
static inline const void *task_parameters(const Task *task) {
  return task_operands(task) + task->operands;
}
