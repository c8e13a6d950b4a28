// The rounds of gemm_registers.glsl in float16. Each chunk of B is a lane's part of one fragment, so
// it goes from memory to the matrix units as it is.

// Rows of A pass through shared memory if several workers need them.
const bool STAGED = WORKERS_N > 1;
const int SLICES = TEAM_K / 16;
ivec4 b_chunks[SLICES][4], own_a[SLICES][FRAGMENTS_M][2];
Fragment sums[FRAGMENTS_M][FRAGMENTS_N];

ivec4 unstaged_a(Int k, Int slice, Int y, Int x) {
  return load_a(tile.x, tile.y + y, k + team * TEAM_K + slice * 16 + x * 4);
}

// Into the registers that the slice has just left. Only the layout "quads" loads ahead.
void fetch_slice(Int k, Int slice) {
  if (!QUADS) return;
  EACH(r, 4) b_chunks[slice][r] = chunk_of_b(k, 4 * slice + r, lane);
  if (!STAGED) EACH(i, FRAGMENTS_M) EACH(r, 2)
    own_a[slice][i][r] = unstaged_a(k, slice, first_row(i) + 8 * r + quotient(lane, 4), leftover(lane, 4));
}

void fetch_round(Int k) {
  if (STAGED) fetch_a(k);
}

void stage_round() {
  if (STAGED) EACH_A_CHUNK(staged[staged_place(y, quotient(x, 4)) + leftover(x, 4)] = a_chunks[n][0])
}

void begin_rounds() {
  fetch_round(tile.w);
  EACH(slice, SLICES) fetch_slice(tile.w, slice);
  EACH_FRAGMENT sums[i][j] = Fragment(0);
}

void multiply_round(Int next, Bool is_last) {
  EACH(slice, SLICES) {
    FragmentB b[SLICE_DEPTH][FRAGMENTS_N];
    EACH(d, SLICE_DEPTH) EACH(j, FRAGMENTS_N) EACH(e, 8) {
      if (QUADS) {
        b[d][j][e] = half_of(b_chunks[slice][2 * d + j][e / 4 + (e & 2)], e % 2);
      } else {
        ivec4 chunk = chunk_of_b(next - TILE_K, 4 * slice + quotient(lane, 4) * 2 + j / 2, 4 * e + d);
        b[d][j][e] = half_of(chunk[j % 2 + (lane & 2)], lane & 1);
      }
    }
    EACH(i, FRAGMENTS_M) EACH(d, SLICE_DEPTH) {
      FragmentA a;
      GATHER_A(a, d, (STAGED  ? staged_a(team * SLICES, slice, i, d, e)
                      : QUADS ? own_a[slice][i][e / 4]
                              : unstaged_a(next - TILE_K, slice, first_row(i) + e, d)))
      EACH(j, FRAGMENTS_N) sums[i][j] = coopMatMulAdd(b[d][j], a, sums[i][j]);
    }
    if (!is_last) fetch_slice(next, slice);
  }
}

void end_rounds(Int rounds) {
  EACH(i, FRAGMENTS_M) EACH(n, RUNS) totals[i * RUNS + n] = RUN(sums[i], n);
}
