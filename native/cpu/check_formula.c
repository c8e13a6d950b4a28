// Checks that a formula's instructions read slots that hold something, at the right size.
#include "check.h"
#include "kernels/ops.h"

// The bytes in an element of each argument and of the result. 0 stands for one that is not read.
typedef struct Sizes {
  uint8_t a, b_and_c, d, result;
} Sizes;

#define OP_ID(name, ...) OP_##name,
enum {
  OP_constant32,
  OP_constant64,
  OP_rotate,
  VECTOR_OPS(OP_ID) STORED_OPS(OP_ID) SCALAR_OPS(OP_ID) OP_COUNT
};
enum { SIZE_byte = 1, SIZE_half = 2, SIZE_float16 = 2, SIZE_word = 4 };

// An op with fewer than four arguments repeats them.
#define VECTOR_SIZES(name, ...) [OP_##name] = {4, 4, 4, 4},
#define STORED_SIZES(name, From, To, ...) [OP_##name] = {SIZE_##From, OP_##name == OP_where ? 4 : SIZE_##From, 0, SIZE_##To},
#define SCALAR_SIZES(name, From, To, ...) [OP_##name] = {OP_##name == OP_where_int64 ? 1 : sizeof(From), sizeof(From), 0, sizeof(To)},
static const Sizes op_sizes[OP_COUNT] = {VECTOR_SIZES(rotate, ) VECTOR_OPS(VECTOR_SIZES)
                                             STORED_OPS(STORED_SIZES) SCALAR_OPS(SCALAR_SIZES)};

// A slot's state is an operand's element size, or one of these. The last two suit any size.
enum { UNSET, CONSTANT = 16, VARIABLE };

static bool suits(const uint8_t *slots, int64_t slot, int size) {
  return xg_within(slot, MAX_SLOTS) && slots[slot] != UNSET &&
         (!size || slots[slot] == size || slots[slot] >= CONSTANT);
}

const char *xg_check_formula(Use *use) {
  const Task *task = use->task;
  const Instruction *in = task_parameters(task);
  const Instruction *const first = in, *const end =
                                           in + task->parameter_bytes / (int64_t)sizeof *in;
  REQUIRE(in < end && task->parameter_bytes % (int64_t)sizeof *in == 0, "a formula is cut short");
  uint8_t slots[MAX_SLOTS] = {UNSET};
  for (int64_t i = 0; i < task->operands; i++) slots[i] = (uint8_t)task_operands(task)[i].size;
  for (; in < end - 1 && xg_within(in->op, OP_constant64 + 1); in++) {
    REQUIRE(xg_within(in->result, MAX_SLOTS) && slots[in->result] == UNSET,
            "a formula's constant has no slot of its own");
    slots[in->result] = CONSTANT;
  }
  for (int64_t used = task->operands, newest = 0; in < end; in++) {
    REQUIRE(in->op >= OP_rotate && in->op < OP_COUNT, "a formula's op is unknown");
    if (in->result > newest && in->result < MAX_SLOTS && slots[in->result] == UNSET)
      newest = in->result, slots[newest] = VARIABLE, used++;
    REQUIRE(used <= MAX_VARIABLES, "a formula has too many variables");
    const Sizes sizes = op_sizes[in->op];
    REQUIRE(suits(slots, in->a, sizes.a) && suits(slots, in->b, sizes.b_and_c) &&
                suits(slots, in->c, sizes.b_and_c) && suits(slots, in->d, sizes.d) &&
                (in->op != OP_where_int64 || slots[in->a] != CONSTANT),
            "a formula reads the wrong slot");
    REQUIRE(suits(slots, in->result, sizes.result) &&
                (in == end - 1 ? !in->result : slots[in->result] == VARIABLE),
            "a formula writes the wrong slot");
    if (in->op != OP_rotate) continue;
    REQUIRE(end - first == 1 && xg_within(in->whole, task->operands) && slots[in->whole] == 4,
            "a rotation is wrong");
    use->written |= 1u << in->whole;
  }
  return NULL;
}
