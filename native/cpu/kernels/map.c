// Runs elementwise formulas a block at a time, so that intermediate values stay in L1.
#include "kernels.h"
#include "ops.h"

// Dense rows, `row` bytes apart. A constant's `mask` is 0, which makes every position its start.
typedef struct Slot {
  char *data;
  int64_t row, mask;
} Slot;

// Rows have at least LANES columns. Their last vector overlaps the one before, so none is partial.
typedef void Op(const Slot *slots, const Instruction *in, int64_t rows, int64_t columns);

#define UNUSED __attribute__((unused))
#define ROLLED _Pragma("GCC unroll 1")
#define OP(name)                                                                                   \
  static void op_##name(const Slot *slots, const Instruction *in, int64_t rows, int64_t columns)
#define EACH_ROW                                                                                   \
  for (Slot result = slots[in->result], first = slots[in->a], second = slots[in->b],               \
            third = slots[in->c], fourth = slots[in->d];                                           \
       rows--; result.data += result.row, first.data += first.row, second.data += second.row,      \
            third.data += third.row, fourth.data += fourth.row)

#define VECTORS(count, start, From, To, expression)                                                \
  Floats values[count];                                                                            \
  UNROLLED(v, count) {                                                                             \
    UNUSED Floats a = read_##From(first.data, (start & first.mask) + v * LANES);                   \
    UNUSED Floats b = read_word(second.data, (start & second.mask) + v * LANES);                   \
    UNUSED Floats c = read_word(third.data, (start & third.mask) + v * LANES);                     \
    UNUSED Floats d = read_word(fourth.data, (start & fourth.mask) + v * LANES);                   \
    values[v] = (Floats)(expression);                                                              \
  }                                                                                                \
  UNROLLED(v, count) write_##To(result.data, start + v * LANES, values[v]);

// Stores that straddle cache lines are slow, so a long row starts at its first aligned vector. One
// more vector, at the end, does what comes before that.
#define STORED_OP(name, From, To, expression)                                                      \
  OP(name) {                                                                                       \
    UNUSED Floats x = splat((float)in->x), y = splat((float)in->y), z = splat((float)in->z);       \
    UNUSED Ints whole = splat_int((int32_t)in->whole);                                             \
    if (columns < TOGETHER * LANES) {                                                              \
      EACH_ROW                                                                                     \
        ROLLED for (int64_t i = 0; i < columns; i += LANES) {                                      \
          VECTORS(1, least(i, columns - LANES), From, To, expression)                              \
        }                                                                                          \
      return;                                                                                      \
    }                                                                                              \
    EACH_ROW {                                                                                     \
      int64_t i = write_##To == write_word ? (int64_t)(-(uintptr_t)result.data / 4 % LANES) : 0;   \
      const int64_t end = i ? columns + LANES : columns;                                           \
      for (; i + TOGETHER * LANES <= columns; i += TOGETHER * LANES) {                             \
        VECTORS(TOGETHER, i, From, To, expression)                                                 \
      }                                                                                            \
      ROLLED for (; i < end; i += LANES) {                                                         \
        VECTORS(1, (i < columns ? least(i, columns - LANES) : 0), From, To, expression)            \
      }                                                                                            \
    }                                                                                              \
  }
#define VECTOR_OP(name, expression) STORED_OP(name, word, word, expression)

// No turn of the loop reads what another writes. Clang checks that at run time.
#ifdef __clang__
#define INDEPENDENT
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

#define GROUPS(group, From, To, expression)                                                        \
  for (int64_t done = 0; done < columns; done += group) {                                          \
    const int64_t start = least(done, columns - group);                                            \
    const char *as = first.data + sizeof(From) * (size_t)(start & first.mask);                     \
    const char *bs = second.data + sizeof(From) * (size_t)(start & second.mask);                   \
    const char *cs = third.data + sizeof(From) * (size_t)(start & third.mask);                     \
    char *results = result.data + sizeof(To) * (size_t)start;                                      \
    INDEPENDENT ROLLED for (size_t i = 0; i < group; i++) {                                        \
      From a, b, c;                                                                                \
      memcpy(&a, as + i * sizeof a, sizeof a);                                                     \
      memcpy(&b, bs + i * sizeof b, sizeof b);                                                     \
      memcpy(&c, cs + i * sizeof c, sizeof c);                                                     \
      To value = (To)(expression);                                                                 \
      memcpy(results + i * sizeof value, &value, sizeof value);                                    \
    }                                                                                              \
  }
#define SCALAR_OP(name, From, ...)                                                                 \
  OP(name) {                                                                                       \
    EACH_ROW {                                                                                     \
      if (sizeof(From) == 1 && columns >= VECTOR_BYTES)                                            \
        GROUPS(VECTOR_BYTES, From, __VA_ARGS__)                                                    \
      else                                                                                         \
        GROUPS(LANES, From, __VA_ARGS__)                                                           \
    }                                                                                              \
  }

VECTOR_OPS(VECTOR_OP)
STORED_OPS(STORED_OP)
SCALAR_OPS(SCALAR_OP)

// Turns the point (a, b) by the angle whose cosine and sine are c and d. It has a second result,
// operand number `whole`, and loads half as much as two ops would.
OP(rotate) {
  Slot other = slots[in->whole];
  EACH_ROW {
    ROLLED for (int64_t done = 0; done < columns; done += LANES) {
      const int64_t i = least(done, columns - LANES);
      Floats a = in_register(read_word(first.data, i)), b = in_register(read_word(second.data, i));
      Floats c = in_register(read_word(third.data, i)), d = in_register(read_word(fourth.data, i));
      write_word(result.data, i, a * c - b * d);
      write_word(other.data, i, a * d + b * c);
    }
    other.data += other.row;
  }
}

#define ALL_OPS(X) X(rotate, ) VECTOR_OPS(X) STORED_OPS(X) SCALAR_OPS(X)
#define OP_FUNCTION(name, ...) op_##name,
#define OP_NAME(name, ...) #name " "
enum { CONSTANT32, CONSTANT64, ROTATE };
static Op *const ops[] = {NULL, NULL, ALL_OPS(OP_FUNCTION)};
const char PER_ISA(op_names)[] = "constant32 constant64 " ALL_OPS(OP_NAME);

// The odd size keeps slots from sharing their low address bits.
enum { SLOT_BYTES = 8 * BLOCK + 9 * 64, CONSTANT_BYTES = TOGETHER * VECTOR_BYTES };
_Static_assert((SLOT_BYTES * MAX_VARIABLES) + MAX_SLOTS * CONSTANT_BYTES <= KERNEL_SCRATCH,
               "the slots must fit in scratch");

typedef struct Machine {
  const Call *call;
  const Instruction *formula, *end;
  // Whether blocks run down the rows of the image, not along its width.
  bool down;
  // Whether a block's rows are too short for ops, and are packed into one.
  bool packs;
  // The operand that takes a second result, or else OUT.
  int second_output;
  // Each operand has the slot of its number. One that ops cannot use in place is copied.
  bool in_place[MAX_OPERANDS];
  // The elements that such a copy holds. A broadcast operand repeats them for many blocks.
  struct {
    const char *place;
    int64_t count;
  } held[MAX_OPERANDS];
  Slot slots[MAX_SLOTS];
} Machine;

INLINE Strides strides_of(const Machine *m, const Operand *operand) {
  return (Strides){m->down ? operand->row : operand->pixel, operand->channel};
}

INLINE void copy_out(const Machine *m, int i, int64_t y, int64_t x, int64_t c, int64_t rows,
                     int64_t columns) {
  const Operand *operand = &m->call->operands[i];
  if (!m->in_place[i])
    copy_matrix(at(m->call, i, y, x, c), strides_of(m, operand), m->slots[i].data,
                (Strides){m->slots[i].row, operand->size}, rows, columns, operand->size);
}

INLINE void run_block(Machine *m, int64_t y, int64_t x, int64_t c, int64_t rows, int64_t columns) {
  const Call *call = m->call;
  for (int i = 0; i < call->task->operands; i++) {
    const Operand *operand = &call->operands[i];
    char *place = at(call, i, y, x, c);
    if (m->in_place[i]) {
      m->slots[i].data = place;
    } else if (i != OUT && i != m->second_output &&
               (m->held[i].place != place || m->held[i].count < rows * columns)) {
      m->held[i].place = place, m->held[i].count = rows * columns;
      copy_matrix(m->slots[i].data, (Strides){m->slots[i].row, operand->size}, place,
                  strides_of(m, operand), rows, columns, operand->size);
    }
  }
  const int64_t height = m->packs ? 1 : rows,
                length = m->packs ? most(rows * columns, LANES) : columns;
  for (const Instruction *in = m->formula; in < m->end; in++)
    ops[in->op](m->slots, in, height, length);
  copy_out(m, OUT, y, x, c, rows, columns);
  if (m->second_output != OUT) copy_out(m, m->second_output, y, x, c, rows, columns);
}

static void fill_constant(char *slot, const Instruction *in) {
  int32_t low = (int32_t)in->whole, high = in->op == CONSTANT32 ? low : (int32_t)(in->whole >> 32);
  Floats pattern =
      choose((lane_numbers() & 1) == 0, (Floats)splat_int(low), (Floats)splat_int(high));
  UNROLLED(v, TOGETHER) store(slot + v * VECTOR_BYTES, pattern);
}

// Whether, in every operand, each run of `columns` elements follows the one before.
INLINE bool runs_on(const Call *call, bool down, int64_t columns) {
  bool follows = true;
  for (const Operand *operand = call->operands; operand < call->operands + call->task->operands;
       operand++)
    follows &= (down ? operand->row : operand->pixel) == columns * operand->channel;
  return follows;
}

// Constants come first, each with a slot of its own. Variables are numbered as they appear. Returns
// the first instruction that is not a constant.
INLINE const Instruction *assign_slots(Slot *slots, const Instruction *in, const Instruction *end,
                                       char *spare, int64_t pitch, const int64_t slot_bytes) {
  for (; in->op <= CONSTANT64; in++, spare += CONSTANT_BYTES) {
    fill_constant(spare, in);
    slots[in->result] = (Slot){spare, 0, 0};
  }
  const Instruction *first = in;
  for (int64_t last = 0; in < end; in++)
    if (in->result > last)
      slots[last = in->result] = (Slot){spare, 8 * pitch, -1}, spare += slot_bytes;
  return first;
}

enum { SHORT_ROW = TOGETHER * LANES, SHORT_BYTES = 8 * SHORT_ROW };

// One short row of dense words needs no blocks. It is copied and padded to whole vectors, since
// each op would otherwise wait for the overlapping stores of the one before. Returns false for
// others.
INLINE bool map_short_row(const Call *call, const Instruction *in, const Instruction *end,
                          int64_t columns) {
  Slot slots[MAX_SLOTS];
  char *spare = call->scratch;
  for (int i = 0; i < call->task->operands; i++, spare += SHORT_BYTES) {
    if (call->operands[i].size != 4 || call->operands[i].channel != 4) return false;
    const char *from = at(call, i, call->y0, 0, call->c0);
    ROLLED for (int64_t c = 0; i != OUT && c < columns; c += LANES)
        store(spare + 4 * c, load_up_to(from + 4 * c, columns - c));
    slots[i] = (Slot){spare, 0, -1};
  }
  for (in = assign_slots(slots, in, end, spare, 0, SHORT_BYTES); in < end; in++)
    ops[in->op](slots, in, 1, (columns + LANES - 1) & -LANES);
  char *to = at(call, OUT, call->y0, 0, call->c0);
  ROLLED for (int64_t c = 0; c < columns; c += LANES)
      store_up_to(to + 4 * c, load(slots[OUT].data + 4 * c), columns - c);
  return true;
}

// Whether an operand is dense across the rows of a block, and not along them.
INLINE bool transposes(const Call *call, bool down) {
  bool found = false;
  for (const Operand *operand = call->operands; operand < call->operands + call->task->operands;
       operand++)
    found |=
        (down ? operand->row : operand->pixel) == operand->size && operand->channel > operand->size;
  return found;
}

KERNEL(map) {
  const Operand *operands = call->operands;
  int64_t height = call->y1 - call->y0, width = call->task->width, columns = call->c1 - call->c0;
  if (width > 1 && runs_on(call, false, columns)) columns *= width, width = 1;
  if (height > 1 && width == 1 && runs_on(call, true, columns)) columns *= height, height = 1;

  Machine m;
  m.call = call, m.formula = call->parameters;
  m.end = (const Instruction *)((const char *)m.formula + call->task->parameter_bytes);
  m.second_output = m.formula->op == ROTATE ? (int)m.formula->whole : OUT;
  const bool is_short = height * width == 1 && columns <= SHORT_ROW && m.second_output == OUT;
  if (is_short && map_short_row(call, m.formula, m.end, columns)) return;
  m.packs = columns < LANES;
  // A transpose goes a square of vectors at a time, so its blocks need that many rows.
  const bool is_tall = height * width > 1 && transposes(call, width == 1);
  int64_t block_columns = is_tall ? BLOCK / LANES : BLOCK;
  const int64_t pitch = m.packs ? columns : least((columns + LANES - 1) & -LANES, block_columns);
  int64_t block_rows = height * width > 1 ? BLOCK / (int32_t)pitch : 1;
  m.down = width < block_rows && width < height;
  const int64_t rows = m.down ? height : width;
  // A packed block that is used in place must fill a vector, even if it is the last.
  const bool fills = !m.packs || (rows - 1) % block_rows * columns + columns >= LANES;
  bool direct = !m.packs;
  int widest = 0;
  for (int i = 0; i < call->task->operands; i++) {
    const Strides strides = strides_of(&m, &operands[i]);
    const int64_t size = operands[i].size;
    direct &= m.in_place[i] = fills && (strides.column == size || columns == 1) &&
                              (!m.packs || strides.row == columns * size);
    m.slots[i] =
        (Slot){call->scratch + i * SLOT_BYTES, m.in_place[i] ? strides.row : pitch * size, -1};
    m.held[i].place = NULL;
    if (size > operands[widest].size) widest = i;
  }
  m.formula = assign_slots(m.slots, m.formula, m.end,
                           call->scratch + call->task->operands * SLOT_BYTES, pitch, SLOT_BYTES);
  // One op has no values to keep in L1, so its blocks need only keep passes over them in L2.
  if (direct && m.end - m.formula == 1) {
    block_columns = columns;
    if (columns <= BLOCK) block_rows = m.down && width > 1 ? 4 * block_rows : rows;
  }

  for (int64_t y = 0; y < height; y += m.down ? block_rows : 1)
    for (int64_t x = 0; x < width; x += m.down ? 1 : block_rows) {
      int64_t c = 0, count = block_columns;
      if (columns > BLOCK && !is_tall) {
        // After a short first block, vectors no longer straddle cache lines.
        uintptr_t skew = -(uintptr_t)at(call, widest, call->y0 + y, x, call->c0) % VECTOR_BYTES;
        if (skew)
          count = LANES + (int64_t)(skew >> __builtin_ctzll((uint64_t)operands[widest].size));
      }
      for (; c < columns; c += count, count = block_columns) {
        if (!m.packs) c = least(c, columns - LANES);
        run_block(&m, call->y0 + y, x, call->c0 + c, least(block_rows, rows - (m.down ? y : x)),
                  least(count, columns - c));
      }
    }
}
