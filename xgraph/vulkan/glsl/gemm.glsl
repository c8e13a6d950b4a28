// A tile of A x B, staged through shared memory in 16-byte chunks. A's chunks run along the sum
// and B's along its rows. For int8, one step of the sum is a word of four bytes. With float16_int4,
// each word of B's nibbles is staged as a chunk that runs along the sum.
#version 450
$MATRIX, NIBBLES = "float16" in KIND, "int4" in KIND
$if MATRIX:
  #extension GL_KHR_cooperative_matrix : require
  #extension GL_KHR_memory_scope_semantics : require
  #extension GL_KHR_shader_subgroup_basic : require
$if KIND == "int8_dot":
  #extension GL_EXT_integer_dot_product : require
#include "library.h"
#include "tile.h"

const int PER_CHUNK = ${8 if MATRIX else 4};
const int A_WIDTH = TILE_K / PER_CHUNK, B_WIDTH = TILE_N / PER_CHUNK, SUM_WIDTH = TILE_N / 4;
// Odd strides spread a column over the banks.
const int A_STRIDE = A_WIDTH | 1, B_STRIDE = B_WIDTH | ${int(MATRIX)}, SUM_STRIDE = SUM_WIDTH | 1;
const int A_CHUNKS = TILE_M * A_STRIDE, STEPS = TILE_K / TEAMS / FRAGMENT_K;
const int A_LOADS = (TILE_M * A_WIDTH + THREADS - 1) / THREADS;
const int B_LOADS = (TILE_K * B_WIDTH + THREADS - 1) / THREADS;
const int BAND_ROWS = TILE_M / BANDS;

#define Sums ${"ivec4" if "int8" in KIND else "vec4"}

// Hooks.
ivec4 load_b(Int batch, Int k, Int column) { return ivec4(0); }
ivec2 load_scales(Int batch, Int k, Int column) { return ivec2(0); }
void finish(Int batch, Int row, Int column, Int first, const Sums sums) {}

ivec4 a_chunks[A_LOADS], b_chunks[B_LOADS];
int worker_m, worker_n, team;

int fragment_row(Int i) { return (i * WORKERS_M + worker_m) * FRAGMENT_M; }
int fragment_column(Int j) { return (j * WORKERS_N + worker_n) * FRAGMENT_N; }

$if MATRIX:
  #define Fragment coopmat<float, gl_ScopeSubgroup, FRAGMENT_M, FRAGMENT_N, gl_MatrixUseAccumulator>
  #define FragmentA coopmat<float16_t, gl_ScopeSubgroup, FRAGMENT_M, FRAGMENT_K, gl_MatrixUseA>
  #define FragmentB coopmat<float16_t, gl_ScopeSubgroup, FRAGMENT_K, FRAGMENT_N, gl_MatrixUseB>
  const int ROW_MAJOR = gl_CooperativeMatrixLayoutRowMajor;
  Fragment sums[FRAGMENTS_M][FRAGMENTS_N];

  void multiply(Int a_start, Int b_start) {
    FragmentA a;
    FragmentB b[FRAGMENTS_N];
    EACH(j, FRAGMENTS_N)
      $if NIBBLES:
        coopMatLoad(b[j], staged, A_CHUNKS + a_start + fragment_column(j) * A_STRIDE, A_STRIDE,
                    gl_CooperativeMatrixLayoutColumnMajor);
      $else:
        coopMatLoad(b[j], staged, b_start + quotient(fragment_column(j), 8), B_STRIDE, ROW_MAJOR);
    EACH(i, FRAGMENTS_M) {
      coopMatLoad(a, staged, a_start + fragment_row(i) * A_STRIDE, A_STRIDE, ROW_MAJOR);
      EACH(j, FRAGMENTS_N) sums[i][j] = coopMatMulAdd(a, b[j], sums[i][j]);
    }
  }
$else:
  #define Fragment Sums
  Fragment sums[FRAGMENTS_M][FRAGMENTS_N];

$if KIND == "float32":
  Sums product_added(Int a, const ivec4 b, const Sums total) {
    return fma(vec4(intBitsToFloat(a)), intBitsToFloat(b), total);
  }
$elif not MATRIX:
  // Hooks: the zero points. The sums beside them are dropped by the compiler where they are 0.
  int a_zero(Int batch, Int row) { return 0; }
  ivec4 b_zeros(Int batch, Int column) { return ivec4(0); }
  const int ONES = 0x01010101;
  int row_sums[FRAGMENTS_M];
  ivec4 column_sums[FRAGMENTS_N];

  int dot4(Int a, Int b) {
    $if KIND == "int8_dot":
      return dotPacked4x8EXT(a, b);
    $else:
      return ${" + ".join("signed_field(a, %d, 8) * signed_field(b, %d, 8)" % (s, s) for s in range(0, 32, 8))};
  }

  Sums product_added(Int a, const ivec4 b, const Sums total) {
    return total + ivec4(dot4(a, b.x), dot4(a, b.y), dot4(a, b.z), dot4(a, b.w));
  }

$if not MATRIX:
  void multiply(Int a_start, Int b_start) {
    ivec4 a[FRAGMENTS_M], b[FRAGMENTS_N];
    EACH(i, FRAGMENTS_M) a[i] = staged[a_start + fragment_row(i) * A_STRIDE];
    EACH(k, 4) {
      EACH(j, FRAGMENTS_N) b[j] = staged[b_start + k * B_STRIDE + j * WORKERS_N + worker_n];
      EACH_FRAGMENT sums[i][j] = product_added(a[i][k], b[j], sums[i][j]);
      $if "int8" in KIND:
        EACH(i, FRAGMENTS_M) row_sums[i] += dot4(a[i][k], ONES);
        EACH(j, FRAGMENTS_N) column_sums[j] = product_added(ONES, b[j], column_sums[j]);
    }
  }

void find_worker() {
  $if MATRIX:
    int worker = int(gl_SubgroupID);
    worker_n = leftover(worker, WORKERS_N);
    worker_m = leftover(quotient(worker, WORKERS_N), WORKERS_M);
  $else:
    // Blocks of 2 x 8 neighbours read the fewest distinct chunks.
    const int LOW_M = WORKERS_M < 2 ? 1 : 2, LOW_N = WORKERS_N < 8 ? WORKERS_N : 8;
    int worker = int(gl_LocalInvocationID.x);
    int block = quotient(leftover(worker, WORKERS_M * WORKERS_N), LOW_M * LOW_N);
    worker_m = leftover(worker, LOW_M) + LOW_M * leftover(block, WORKERS_M / LOW_M);
    worker_n = leftover(quotient(worker, LOW_M), LOW_N) + LOW_N * quotient(block, WORKERS_M / LOW_M);
  team = TEAMS == 1 ? 0 : quotient(worker, WORKERS_M * WORKERS_N);
}

#define FETCH_A(k) EACH_CHUNK(TILE_M, A_WIDTH, a_chunks[n] = load_a(tile.x, tile.y + y, k + x * PER_CHUNK))
#define STAGE_A EACH_CHUNK(TILE_M, A_WIDTH, staged[y * A_STRIDE + x] = a_chunks[n])

$if NIBBLES:
  ivec2 b_scales[B_LOADS];

  // As the low bits of the float16 1024, a nibble with its sign flipped makes 1032 plus its value.
  ivec4 widened(Int word, const float16_t scale) {
    ivec4 chunk;
    EACH(i, 4) {
      uint bits = uint(unsigned_field(word, 8 * i, 8)) * 0x1001 & 0x000f000f ^ 0x64086408;
      precise f16vec2 pair = (unpackFloat2x16(bits) - float16_t(1032)) * scale;
      chunk[i] = int(packFloat2x16(pair));
    }
    return chunk;
  }

  #define FETCH_B(k)                                                                         \
    EACH_CHUNK(SUM_WIDTH, A_WIDTH, b_chunks[n] = load_b(tile.x, k + 8 * x, tile.z + 4 * y);  \
               b_scales[n] = load_scales(tile.x, k + 8 * x, tile.z + 4 * y))
  #define STAGE_B                                                                            \
    EACH_CHUNK(SUM_WIDTH, A_WIDTH, EACH(c, 4) staged[A_CHUNKS + (4 * y + c) * A_STRIDE + x] = \
                   widened(b_chunks[n][c], unpackFloat2x16(uint(b_scales[n][c / 2]))[c % 2]))
$else:
  #define FETCH_B(k) EACH_CHUNK(TILE_K, B_WIDTH, b_chunks[n] = load_b(tile.x, k + y, tile.z + x * PER_CHUNK))
  #define STAGE_B EACH_CHUNK(TILE_K, B_WIDTH, staged[A_CHUNKS + y * B_STRIDE + x] = b_chunks[n])

// The next round's loads are in flight while this one multiplies.
void sum_rounds(const ivec4 tile, Int rounds) {
  FETCH_A(tile.w)
  FETCH_B(tile.w)
  [[dont_unroll]] for (int round = 0; round < rounds; round++) {
    if (round > 0) barrier();
    STAGE_A
    STAGE_B
    barrier();
    if (!ONE_ROUND && round + 1 < rounds) {
      FETCH_A(tile.w + (round + 1) * TILE_K)
      FETCH_B(tile.w + (round + 1) * TILE_K)
    }
    EACH(step, STEPS) {
      int k = (team * STEPS + step) * FRAGMENT_K;
      multiply(team * (A_WIDTH / TEAMS) + step * (FRAGMENT_K / PER_CHUNK), A_CHUNKS + k * B_STRIDE);
    }
  }
}

Sums team_total(Int y, Int x) {
  Sums total = Sums(0);
  EACH(t, TEAMS) total += ${"" if "int8" in KIND else "intBitsToFloat"}(staged[(t * BAND_ROWS + y) * SUM_STRIDE + x]);
  return total;
}

void finish_through_shared(const ivec4 tile) {
  for (int band = 0; band < BANDS; band++) {
    barrier();
    EACH_FRAGMENT if (i / (FRAGMENTS_M / BANDS) == band) {
      int row = team * BAND_ROWS + fragment_row(i % (FRAGMENTS_M / BANDS));
      int place = row * SUM_STRIDE + quotient(fragment_column(j), 4);
      $if MATRIX:
        coopMatStore(sums[i][j], staged, place, SUM_STRIDE, ROW_MAJOR);
      $else:
        staged[place] = ${"" if "int8" in KIND else "floatBitsToInt"}(sums[i][j]);
    }
    barrier();
    EACH_CHUNK(BAND_ROWS, SUM_WIDTH,
               finish(tile.x, tile.y + band * BAND_ROWS + y, tile.z + 4 * x, tile.w, team_total(y, x)))
  }
}

void work() {
  if (group_index() >= group_count()) return;
  ivec4 tile = locate(group_index());
  int rounds = round_count(tile.w);
  find_worker();
  EACH_FRAGMENT sums[i][j] = Fragment(0);
  $if "int8" in KIND:
    int a_zeros[FRAGMENTS_M];
    EACH(i, FRAGMENTS_M) row_sums[i] = 0, a_zeros[i] = a_zero(tile.x, tile.y + fragment_row(i));
    EACH(j, FRAGMENTS_N) column_sums[j] = ivec4(0);

  sum_rounds(tile, rounds);

  $if "int8" in KIND:
    int terms = rounds * (4 * TILE_K / TEAMS);
    EACH_FRAGMENT {
      int a = a_zeros[i];
      ivec4 b = b_zeros(tile.x, tile.z + fragment_column(j));
      sums[i][j] -= a * column_sums[j] + b * (row_sums[i] - terms * a);
    }
  $if not MATRIX:
    if (TEAMS == 1) {
      EACH_FRAGMENT finish(tile.x, tile.y + fragment_row(i), tile.z + fragment_column(j), tile.w, sums[i][j]);
      return;
    }
  finish_through_shared(tile);
}
