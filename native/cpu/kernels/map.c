// Runs elementwise programs a block at a time, so that intermediate values stay in L1.
#include "kernels.h"
#include "ops.h"

// `count` is a multiple of LANES.
typedef void Op(char *result, const char *const blocks[3], int64_t count, const Instruction *in);

#define UNUSED __attribute__((unused))
#define VECTOR_OP(name, expression)                                                                \
  static void op_##name(char *result, const char *const blocks[3], int64_t count,                  \
                        const Instruction *in) {                                                   \
    const char *first = blocks[0], *second = blocks[1], *third = blocks[2];                        \
    UNUSED Floats x = splat((float)in->x), y = splat((float)in->y), z = splat((float)in->z);       \
    UNUSED Ints whole = splat_int((int32_t)in->whole);                                             \
    _Pragma("GCC unroll 2") for (int64_t i = 0; i < 4 * count; i += VECTOR_BYTES) {                \
      UNUSED Floats a = load(first + i), b = load(second + i), c = load(third + i);                \
      store(result + i, (Floats)(expression));                                                     \
    }                                                                                              \
  }
VECTOR_OPS(VECTOR_OP)

#define SCALAR_OP(name, From, To, expression)                                                      \
  static void op_##name(char *restrict result, const char *const given[3], int64_t count,          \
                        UNUSED const Instruction *in) {                                            \
    const char *const blocks[3] = {given[0], given[1], given[2]};                                  \
    for (size_t i = 0; i < (size_t)count / LANES * LANES; i++) {                                   \
      From a, b, c;                                                                                \
      memcpy(&a, blocks[0] + i * (OP_##name == OP_where_int64 ? 0 : sizeof a), sizeof a);          \
      memcpy(&b, blocks[1] + i * sizeof b, sizeof b);                                              \
      memcpy(&c, blocks[2] + i * sizeof c, sizeof c);                                              \
      To value = (To)(expression);                                                                 \
      memcpy(result + i * sizeof value, &value, sizeof value);                                     \
    }                                                                                              \
  }

#define OP_ID(name, ...) OP_##name,
enum { OP_load, OP_constant32, OP_constant64, VECTOR_OPS(OP_ID) SCALAR_OPS(OP_ID) };
SCALAR_OPS(SCALAR_OP)

#define OP_FUNCTION(name, ...) op_##name,
static Op *const ops[] = {NULL, NULL, NULL, VECTOR_OPS(OP_FUNCTION) SCALAR_OPS(OP_FUNCTION)};
#define OP_NAME(name, ...) #name " "
const char PER_ISA(op_names)[] = "load constant32 constant64 " VECTOR_OPS(OP_NAME) SCALAR_OPS(OP_NAME);

// The odd size keeps slots from sharing their low address bits.
enum { SLOT_BYTES = 8 * BLOCK + 2 * 64 + 1024 };
_Static_assert(MAX_SLOTS * SLOT_BYTES <= KERNEL_SCRATCH, "the slots must fit in scratch");

// A matrix of each operand, cut into blocks.
typedef struct Matrices {
  char *data[MAX_OPERANDS];
  Strides strides[MAX_OPERANDS];
} Matrices;

static void run_block(const Call *call, const Instruction *in, const Matrices *m, char *slots[],
                      int64_t row, int64_t rows, int64_t column, int64_t columns) {
  const Instruction *end = (const Instruction *)((const char *)call->parameters + call->step->parameter_bytes);
  int64_t count = (rows * columns + LANES - 1) / LANES * LANES;
  char *places[MAX_OPERANDS];
  bool in_place[MAX_OPERANDS];
  for (int64_t i = 0; i < call->step->operands; i++) {
    Strides strides = m->strides[i];
    int64_t size = call->operands[i].size;
    places[i] = m->data[i] + row * strides.row + column * strides.column;
    in_place[i] = count == rows * columns && (columns == 1 || strides.column == size) &&
                  (rows == 1 || strides.row == columns * size);
  }
  slots[0] = in_place[0] ? places[0] : call->scratch;
  for (; in < end; in++) {
    if (in->op != OP_load) {
      if (in->result) slots[in->result] = call->scratch + in->result * SLOT_BYTES;
      ops[in->op](slots[in->result], (const char *[]){slots[in->a], slots[in->b], slots[in->c]}, count, in);
    } else if (in_place[in->whole]) {
      slots[in->result] = places[in->whole];
    } else {
      int64_t size = call->operands[in->whole].size;
      slots[in->result] = call->scratch + in->result * SLOT_BYTES;
      // Stale lanes could send an op down its slow path, and change how its neighbours round.
      if (count > rows * columns) memset(slots[in->result] + (count - LANES) * size, 0, (size_t)(LANES * size));
      copy_matrix(slots[in->result], (Strides){columns * size, size}, places[in->whole],
                  m->strides[in->whole], rows, columns, size);
    }
  }
  int64_t size = call->operands[0].size;
  if (!in_place[0])
    copy_matrix(places[0], m->strides[0], slots[0], (Strides){columns * size, size}, rows, columns, size);
}

// Constants come first in a program, each with a slot of its own. Returns what follows them.
static const Instruction *fill_constants(const Call *call, char *slots[], int64_t count) {
  const Instruction *in = call->parameters;
  for (; in->op == OP_constant32 || in->op == OP_constant64; in++) {
    char *slot = slots[in->result] = call->scratch + in->result * SLOT_BYTES;
    int32_t low = (int32_t)in->whole, high = in->op == OP_constant32 ? low : (int32_t)(in->whole >> 32);
    Floats pattern = choose((lane_numbers() & 1) == 0, (Floats)splat_int(low), (Floats)splat_int(high));
    for (int64_t i = 0; i < (count + LANES) * (in->op == OP_constant32 ? 4 : 8); i += VECTOR_BYTES)
      store(slot + i, pattern);
  }
  return in;
}

KERNEL(map) {
  const Step *step = call->step;
  int64_t columns = call->c1 - call->c0, rows = step->width > 1 ? step->width : call->y1 - call->y0;
  Matrices m;
  bool flat = true;
  for (int64_t i = 0; i < step->operands; i++) {
    const Operand *operand = &call->operands[i];
    m.strides[i] = (Strides){step->width > 1 ? operand->pixel : operand->row, operand->channel};
    flat &= m.strides[i].row == columns * operand->channel;
  }
  if (flat) columns *= rows, rows = 1;
  // Long rows are worth running in place, one at a time.
  int64_t block_rows = columns < BLOCK / 2 ? BLOCK / columns : 1;
  if (block_rows > LANES && columns % LANES) block_rows -= block_rows % LANES;
  char *slots[MAX_SLOTS];
  const Instruction *program = fill_constants(call, slots, least(BLOCK, rows * columns));
  for (int64_t y = call->y0; y < call->y1; y = step->width > 1 ? y + 1 : call->y1) {
    for (int i = 0; i < step->operands; i++) m.data[i] = at(call, i, y, 0, call->c0);
    for (int64_t row = 0; row < rows; row += block_rows)
      for (int64_t column = 0; column < columns; column += BLOCK)
        run_block(call, program, &m, slots, row, least(block_rows, rows - row), column,
                  least(BLOCK, columns - column));
  }
}
