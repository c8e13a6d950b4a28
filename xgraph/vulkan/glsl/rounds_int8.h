// The rounds of gemm_registers.glsl in int8. Drivers fill a fragment byte by byte unless they load it
// themselves, so B passes through shared memory too. Each worker has a place of its own there.

const bool STAGED = true;
// Odd strides spread a column over the banks.
const int B_WIDTH = TEAM_K / 4, A_STRIDE = TILE_K / 4 + 1, B_STRIDE = B_WIDTH + 1;
ivec4 b_chunks[B_WIDTH][32 / LANES];
Fragment sums[FRAGMENTS_M][FRAGMENTS_N];

int a_place(Int row) { return (stage * TILE_M + row) * A_STRIDE; }
int b_place(Int row) { return 2 * TILE_M * A_STRIDE + (int(gl_SubgroupID) * 32 + row) * B_STRIDE; }

void fetch_round(Int k) {
  fetch_a(k);
  EACH(r, B_WIDTH) EACH(n, 32 / LANES) b_chunks[r][n] = chunk_of_b(k, r, n * LANES + lane);
}

void stage_round() {
  EACH_A_CHUNK(staged[a_place(y) + x] = a_chunks[n][0])
  subgroupBarrier();
  EACH(r, B_WIDTH) EACH(n, 32 / LANES) staged[b_place(n * LANES + lane) + r] = b_chunks[r][n];
}

void begin_rounds() {
  fetch_round(tile.w);
  EACH_FRAGMENT sums[i][j] = Fragment(0);
}

// The fragment whose rows start at these chunks, from the term `first` on.
#define LOAD(fragment, place, stride, Layout)                                                      \
  if (QUADS)                                                                                       \
    coopMatLoad(fragment, staged, place + first / 16, stride, gl_CooperativeMatrixLayout##Layout); \
  else                                                                                             \
    EACH(e, 8) fragment[e] = unpack8(staged[place + e * stride + first / 16][(first % 16 + lane) / 4])[lane % 4];

void multiply_round(Int next, Bool is_last) {
  EACH(d, TEAM_K * 4 / FRAGMENT_K) {
    int first = d * FRAGMENT_K;
    FragmentB b[FRAGMENTS_N];
    EACH(j, FRAGMENTS_N) { LOAD(b[j], b_place(j * FRAGMENT_N), B_STRIDE, RowMajor) }
    EACH(i, FRAGMENTS_M) {
      FragmentA a;
      LOAD(a, a_place(first_row(i)) + team * B_WIDTH, A_STRIDE, ColumnMajor)
      EACH(j, FRAGMENTS_N) sums[i][j] = coopMatMulAdd(b[j], a, sums[i][j]);
    }
  }
}

void end_rounds(Int rounds) {
  EACH(i, FRAGMENTS_M) EACH(n, RUNS) totals[i * RUNS + n] = RUN(sums[i], n);
}
