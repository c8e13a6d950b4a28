// The records that make up a plan. Python reads these lists, so each is written only here.
// I is an int64_t field and F a double.
#pragma once

#include <stdint.h>

enum { ITEM_RANK = 6, MAX_OPERANDS = 10, MAX_CHAIN = 8 };
// Elementwise programs work on blocks of this many elements, held in slots. A slot is a
// variable or a constant.
enum { BLOCK = 1024, MAX_SLOTS = 112, MAX_VARIABLES = 52 };
// Each thread's scratch starts with this many bytes for kernels. Its windows follow.
enum { KERNEL_SCRATCH = 768 << 10 };
// Kernels may read this far past the end of a window.
enum { WINDOW_SLACK = 256 };
// The longest row of input for a dot that gathers its rows.
enum { GATHERED_BYTES = 12 << 10 };
enum { MAX_DEPTHWISE_TAPS = 48 << 10 };

#define SPACES(X) X(absent) X(external) X(constant) X(arena) X(window)

// A tensor [items..., rows, width, channels] of elements of `size` bytes. Strides are in bytes.
#define OPERAND_FIELDS(I, F)                                                                       \
  I(space) I(index) I(offset) I(size) I(rows) I(width) I(channels) I(row) I(pixel) I(channel)      \
  I(item0) I(item1) I(item2) I(item3) I(item4) I(item5)

// A kernel over [items, rows, width, channels]. Its operands follow it, then its parameters.
// Operand 0 is the output.
//
// With a `source`, operand 1 is a window: a few rows of that step's output, kept in scratch and
// padded with `fill`. Output rows [a, b) need its rows [a * row_step, (b - 1) * row_step + reach).
//
// A `sibling` is a step that runs next on the same items and rows, for all of its own channels.
#define STEP_FIELDS(I, F)                                                                          \
  I(kernel) I(operands) I(parameter_bytes) I(rows) I(width) I(channels)                            \
  I(items0) I(items1) I(items2) I(items3) I(items4) I(items5)                                      \
  I(source) I(row_step) I(reach) I(top) I(left) I(fill) I(channelwise) I(sibling)

// Threads share out a stage's tiles, and meet when all are done. `step` is an offset in the plan.
#define STAGE_FIELDS(I, F)                                                                         \
  I(step) I(items) I(item_tile) I(row_parts) I(channel_tile) I(rows_innermost)

#define ACTIVATIONS(X) X(none) X(silu) X(gelu) X(approx_gelu) X(hardswish) X(sigmoid) X(tanh)

// The operands of the kernels that end in a `Finish`. Vectors have one element for each channel.
#define PLACES(X)                                                                                  \
  X(OUT) X(INPUT) X(WEIGHTS) X(START) X(RESIDUAL) X(SCALE) X(BIAS) X(COLUMN_SUMS)                  \
  X(WEIGHT_ZEROS) X(ROW_PARAMETERS)

// What follows a sum of products. A real result is activation(clamp(sum + residual)).
// One that `rounds` is rint(clamp(sum)), stored as a float times `unit`, or as a byte: plus
// `zero_point`, saturated as unsigned, and with the bits of `output_flip` flipped. With a quantized
// residual, what is rounded is
// (rint(first_clamp(sum)) * first_scale + (residual - residual_zero) * residual_scale) /
// output_scale.
#define FINISH_FIELDS(I, F)                                                                        \
  I(integer) F(low) F(high) I(activation) I(rounds) I(zero_point) I(output_flip) F(unit)           \
  F(output_scale) F(first_low) F(first_high) F(first_scale)                                        \
  I(residual_flip) I(residual_zero) F(residual_scale)

// Causal attention needs no column, or no step, past a row's own number plus `diagonal`.
#define TRIANGLES(X) X(none) X(columns) X(steps)

// The sum runs over taps, each a run of `steps` 4-byte steps, of which `run_bytes` count.
// With `hides`, it sums attention's values, and leaves out those that a query does not see.
#define GEMM_FIELDS(I, F)                                                                          \
  FINISH_FIELDS(I, F)                                                                              \
  I(dot) I(panel) I(groups) I(group_bytes) I(stride_y) I(stride_x)                                 \
  I(tap_rows) I(tap_columns) I(dilation_y) I(dilation_x) I(steps) I(run_bytes)                     \
  I(flip) I(input_zero) I(block_bytes) I(scale_size) I(has_zeros)                                  \
  I(triangle) I(diagonal) I(hides)

#define SLIDE_FIELDS(I, F)                                                                         \
  I(kernel_y) I(kernel_x) I(stride_y) I(stride_x) I(dilation_y) I(dilation_x)
// The widths and strides of depthwise kernels that have code of their own. The first takes any.
#define STRIP_SHAPES(X) X(1, 1) X(3, 1) X(3, 2) X(5, 1) X(5, 2) X(7, 1)
// Weights too large for a byte are a sum of `layers`.
#define DEPTHWISE_FIELDS(I, F)                                                                     \
  FINISH_FIELDS(I, F) SLIDE_FIELDS(I, F) I(dot) I(shape) I(layers) I(flip)
// `flip` makes signed bytes unsigned.
#define POOL_FIELDS(I, F) SLIDE_FIELDS(I, F) I(rows) I(width) I(top) I(left) I(flip)

// `rows` and `width` are those of the convolution's output.
#define WINOGRAD_INPUT_FIELDS(I, F) I(top) I(left) I(rows) I(width)
// With a `dot` of -1 the weights are transformed as they are used.
#define WINOGRAD_FIELDS(I, F) FINISH_FIELDS(I, F) I(dot) I(panel) I(depth)

// The counts take bools, and give floats.
#define REDUCTIONS(X) X(sum) X(prod) X(max) X(min) X(argmax) X(argmin) X(cumsum)                   \
  X(sum_squares) X(count_true) X(count_false)
// Each row but the last leaves the final `overlap` of its terms to the next.
#define REDUCE_FIELDS(I, F) I(kind) I(is_float) I(overlap) F(divisor)

#define NORMS(X) X(softmax) X(log_softmax) X(attention) X(layer_norm) X(rms_norm)
// In attention, row i sees keys 0 to i + `diagonal`, and with `hides` none whose mask is -inf.
// A row that is all -inf weighs 0 unless `blind_is_nan`. With `clears_nan`, so does a row of NaN.
#define NORMALIZE_FIELDS(I, F)                                                                     \
  I(kind) F(scale) F(eps) I(diagonal) I(hides) I(blind_is_nan) I(clears_nan)

#define GATHER_FIELDS(I, F) I(stride) I(limit)

// A program's parameters are instructions, whose fields name slots. The first are its operands.
#define INSTRUCTION_FIELDS(I, F) I(op) I(result) I(a) I(b) I(c) I(d) I(whole) F(x) F(y) F(z)

#define RECORDS(X)                                                                                 \
  X(Operand, OPERAND_FIELDS) X(Step, STEP_FIELDS) X(Stage, STAGE_FIELDS)                           \
  X(Finish, FINISH_FIELDS) X(Gemm, GEMM_FIELDS) X(Depthwise, DEPTHWISE_FIELDS)                     \
  X(Pool, POOL_FIELDS) X(WinogradInput, WINOGRAD_INPUT_FIELDS) X(Winograd, WINOGRAD_FIELDS)        \
  X(Reduce, REDUCE_FIELDS) X(Normalize, NORMALIZE_FIELDS) X(Gather, GATHER_FIELDS)                 \
  X(Instruction, INSTRUCTION_FIELDS)

#define KERNELS(X)                                                                                 \
  X(copy) X(map) X(to_bfloat16) X(look_up) X(gemm) X(inner_products) X(depthwise)                  \
  X(winograd_input) X(winograd) X(winograd_weights) X(pool) X(reduce) X(normalize)                 \
  X(quantize_rows) X(gather) X(resample)

#define INTEGER_FIELD(name) int64_t name;
#define FLOAT_FIELD(name) double name;
#define DECLARE_RECORD(name, FIELDS)                                                               \
  typedef struct name {                                                                            \
    FIELDS(INTEGER_FIELD, FLOAT_FIELD)                                                             \
  } name;
RECORDS(DECLARE_RECORD)

#define SPACE_ID(name) SPACE_##name,
#define ACTIVATION_ID(name) ACTIVATION_##name,
#define REDUCTION_ID(name) REDUCE_##name,
#define NORM_ID(name) NORM_##name,
#define TRIANGLE_ID(name) TRIANGLE_##name,
#define KERNEL_ID(name) KERNEL_##name,
enum { SPACES(SPACE_ID) };
enum { ACTIVATIONS(ACTIVATION_ID) };
enum { REDUCTIONS(REDUCTION_ID) };
enum { TRIANGLES(TRIANGLE_ID) };
enum { NORMS(NORM_ID) };
enum { KERNELS(KERNEL_ID) KERNEL_COUNT };

static inline const Operand *step_operands(const Step *step) { return (const Operand *)(step + 1); }
static inline const void *step_parameters(const Step *step) {
  return step_operands(step) + step->operands;
}
