// A tile of A x B on matrix units whose layout is known; see fragments.py. The sums go straight from
// registers into the epilogue. The units compute the transposed product, since then a lane's sums
// are runs of four columns. Each worker has 32 columns. A header for each KIND does the rounds.
// The layout "columns" is only there so that lavapipe can test this, and its speed does not matter.
#version 450
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
$SPLIT, INT8 = KIND == "split", KIND == "int8"
$if SPLIT:
  #extension GL_KHR_shader_subgroup_ballot : require
  #extension GL_KHR_shader_subgroup_shuffle : require
$if INT8:
  #extension GL_EXT_shader_explicit_arithmetic_types_int8 : require
#include "library.h"
#include "tile.h"

#define Term ${"int8_t" if INT8 else "float16_t"}
#define Sum ${"int" if INT8 else "float"}
#define Sums ${"ivec4" if INT8 else "vec4"}
#define FragmentA coopmat<Term, gl_ScopeSubgroup, FRAGMENT_K, FRAGMENT_M, gl_MatrixUseB>
#define FragmentB coopmat<Term, gl_ScopeSubgroup, FRAGMENT_N, FRAGMENT_K, gl_MatrixUseA>
#define Fragment coopmat<Sum, gl_ScopeSubgroup, FRAGMENT_N, FRAGMENT_M, gl_MatrixUseAccumulator>

// In a row of fragments, a lane has ROWS rows of sums, each with PER_ROW runs of four columns.
const bool QUADS = FRAGMENT_M == 16;
const int LANES = QUADS ? 32 : 8, ROWS = QUADS ? 4 : 1, PER_ROW = QUADS ? 1 : 8, RUNS = ROWS * PER_ROW;
const int WORKERS = WORKERS_M * WORKERS_N, BAND = FRAGMENTS_M / BANDS;
// One step of the sum is a word. A thread loads PARTS neighbouring chunks of a row of A together.
const int TEAM_K = TILE_K / TEAMS, PARTS = ${2 if SPLIT else 1}, A_WIDTH = TILE_K / 4 / PARTS;
const int A_LOADS = (TILE_M * A_WIDTH + THREADS - 1) / THREADS;

// Hooks. B's coordinates are those of `Packing.is_interleaved`. Two operands of the epilogue are
// loaded as bits, well before `finish` needs them.
ivec4 load_interleaved(Int batch, Int row, Int rows_ahead, Int column) { return ivec4(0); }
ivec4 load_summary(Int batch, Int column) { return ivec4(0); }
int a_zero(Int batch, Int row) { return 0; }
ivec4 load_bias(Int batch, Int column) { return ivec4(0); }
ivec4 load_residual(Int batch, Int row, Int column) { return ivec4(0); }
void finish(Int batch, Int row, Int column, Int first, const Sums sums, const ivec4 bias, const ivec4 residual) {}

#define lane int(gl_SubgroupInvocationID)
ivec4 tile, a_chunks[A_LOADS][PARTS];
// Shared memory holds two rounds of A, and `stage` is 0 or 1.
int worker, team, stage = 0;
Sums totals[FRAGMENTS_M * RUNS];

// Places in the tile. Run n is in the row of fragments n / RUNS.
int first_row(Int i) { return (quotient(worker, WORKERS_N) * FRAGMENTS_M + i) * FRAGMENT_M; }
int first_column() { return leftover(worker, WORKERS_N) * 32; }
int rows_to_run(Int n) { return quotient(n, RUNS) * FRAGMENT_M + (QUADS ? (n & 1) + (n & 2) * 4 : 0); }
int run_row(Int n) { return first_row(0) + (QUADS ? 2 * leftover(lane, 4) : lane) + rows_to_run(n); }
int run_column(Int n) { return first_column() + 4 * (QUADS ? quotient(lane, 4) : n & 7); }

#define SUM(fragments, n, c) fragments[QUADS ? c / 2 : c][QUADS ? c % 2 * 4 + n : n]
#define RUN(fragments, n) \
  Sums(SUM(fragments, n, 0), SUM(fragments, n, 1), SUM(fragments, n, 2), SUM(fragments, n, 3))

// Unlike a workgroup's own numbering of threads, this one keeps the lanes of a subgroup together.
#define EACH_A_CHUNK(statement)                                                     \
  EACH(n, A_LOADS) {                                                                \
    const bool whole_rows = THREADS % A_WIDTH == 0;                                 \
    int chunk = int(gl_SubgroupID) * LANES + lane + (whole_rows ? 0 : n * THREADS); \
    int y = quotient(chunk, A_WIDTH) + (whole_rows ? n * (THREADS / A_WIDTH) : 0);  \
    int x = leftover(chunk, A_WIDTH);                                               \
    if ((n + 1) * THREADS <= TILE_M * A_WIDTH || y < TILE_M) { statement; }         \
  }

void fetch_a(Int k) {
  EACH_A_CHUNK(EACH(part, PARTS) a_chunks[n][part] = load_a(tile.x, tile.y + y, k + (x * PARTS + part) * 4))
}

// Chunk `at` of the worker's 32 in row r of the team's part of B, for the round that starts at k.
ivec4 chunk_of_b(Int k, Int r, Int at) {
  return load_interleaved(tile.x, quotient(k + team * TEAM_K, 4), r, 4 * (tile.z + first_column() + at));
}

$if not INT8:
  // A lane reads whole chunks of A, and the order of B's terms matches that. A slice is four chunks
  // of a row. The padding keeps two slices of a row in different banks.
  const int PLANE = (TILE_M + 1) * 4, SLICE_DEPTH = 32 / FRAGMENT_K;
  int staged_place(Int row, Int slice) { return (stage * (TILE_K / 16) + slice) * PLANE + row * 4; }
  float16_t half_of(Int word, Int i) { return unpackFloat2x16(uint(word))[i]; }

  // In the layout "quads", the chunks that a lane reads lie a constant way from this one.
  int own_place(Int slice) { return staged_place(first_row(0), slice) + lane; }

  // The chunk that has component e of a lane's fragment d, in the row of fragments i.
  ivec4 staged_a(Int first_slice, Int slice, Int i, Int d, Int e) {
    return staged[QUADS ? own_place(first_slice) + (slice * PLANE + 64 * i + e / 4 * 32)
                        : staged_place(first_row(i) + e, first_slice + slice) + d];
  }

  #define GATHER_A(a, d, chunk)                           \
    EACH(e, 8) {                                          \
      int term = QUADS ? 4 * d + e % 4 : lane;            \
      a[e] = half_of(chunk[quotient(term, 2)], term & 1); \
    }

#include "rounds_${KIND}.h"

// The sums leave in bands of COUNT runs. Each team finishes a part of them, which is OWNED runs.
const int COUNT = BAND * RUNS, OWNED = (COUNT + TEAMS - 1) / TEAMS, BIASES = TEAMS == 1 ? PER_ROW : OWNED;
ivec4 biases[BIASES], residuals[OWNED];

#define EACH_OWNED(band, statement)                                             \
  EACH(n, OWNED) {                                                              \
    int run = n * TEAMS + team, row = tile.y + run_row((band) * COUNT + run);   \
    int column = tile.z + run_column(run);                                      \
    if (COUNT % TEAMS == 0 || run < COUNT) { statement; }                       \
  }

Sums total_of(Int run) {
  if (TEAMS == 1) return totals[run];
  Sums total = Sums(0);
  int place = (worker * COUNT + run) * LANES + lane;
  EACH(t, TEAMS) total += ${"" if INT8 else "intBitsToFloat"}(staged[place + t * WORKERS * COUNT * LANES]);
  return total;
}

Sums centered(const Sums total, Int row, Int column) {
  $if INT8:
    if (tile.w == 0) return total - a_zero(tile.x, row) * load_summary(tile.x, column);
  return total;
}

// Each band moves up to where the first was, so that the epilogue's code is there only once.
void finish_tile() {
  [[dont_unroll]] for (int band = 0; band < BANDS; band++) {
    ivec4 held[OWNED];
    EACH(n, OWNED) held[n] = residuals[n];
    if (band + 1 < BANDS) EACH_OWNED(band + 1, residuals[n] = load_residual(tile.x, row, column))
    if (TEAMS > 1) {
      if (STAGED || BANDS > 1) barrier();
      EACH(n, COUNT) staged[int(gl_SubgroupID) * COUNT * LANES + lane + n * LANES] = ${"" if INT8 else "floatBitsToInt"}(totals[n]);
      barrier();
    }
    EACH_OWNED(band, finish(tile.x, row, column, tile.w, centered(total_of(TEAMS == 1 ? n : run), row, column),
                            biases[n % BIASES], held[n]))
    EACH(n, (BANDS - 1) * COUNT) totals[n] = totals[n + COUNT];
  }
}

void work() {
  if (group_index() >= group_count()) return;
  tile = locate(group_index());
  worker = leftover(int(gl_SubgroupID), WORKERS);
  team = TEAMS == 1 ? 0 : quotient(int(gl_SubgroupID), WORKERS);
  int rounds = round_count(tile.w);
  begin_rounds();
  // The next round's loads are in flight while this one multiplies. Staging them at the end of the
  // loop's body, and not at its start, is faster except with split, which lacks the registers.
  const bool STAGES_EARLY = ${"false" if SPLIT else "true"};
  if (STAGES_EARLY) stage_round();
  if (!ONE_ROUND) [[dont_unroll]] for (int round = 1; round < rounds; round++) {
    if (!STAGES_EARLY) stage_round();
    fetch_round(tile.w + round * TILE_K);
    if (STAGED) barrier();
    multiply_round(tile.w + round * TILE_K, false);
    stage ^= 1;
    if (STAGES_EARLY) stage_round();
  }
  EACH_OWNED(0, if (n < BIASES) biases[n % BIASES] = load_bias(tile.x, column);
                residuals[n] = load_residual(tile.x, row, column))
  if (!STAGES_EARLY) stage_round();
  if (STAGED) barrier();
  multiply_round(tile.w + rounds * TILE_K, true);
  end_rounds(rounds);
  finish_tile();
}
