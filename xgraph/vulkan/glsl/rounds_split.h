// The rounds of gemm_registers.glsl in float32, of 32 terms each. A and B are scaled by powers of two
// and split into a high and a low float16, and three products of those stand for one. Sums for which
// that might be less accurate than float32 are done again without the matrix units.

const bool STAGED = true;
// Scaled numbers are below 2^15, and the low part is stored 2^11 times too large.
const float LOW_SCALE = 2048;
// For each row, what undoes its scaling in both stages. After the last round, its `limit`.
shared float row_numbers[2 * TILE_M];
// Of each row that the thread stages: the bits of its largest term, and a count of its loads that
// were not all zeros, with a flag for whether a term lost bits.
int row_tops[A_LOADS], row_counts[A_LOADS];
const int LOST_BITS = 1 << 24;
// In the layout "quads", a lane has eight terms of four columns. Otherwise it has one term of each.
ivec4 b_chunks[QUADS ? 8 : 32];
vec4 inverse_scales[PER_ROW];
FragmentB b[2][SLICE_DEPTH][FRAGMENTS_N];

// Among the four lanes that share a row.
#define IN_ROW(x, combine) (x = combine(x, subgroupShuffleXor(x, 1)), combine(x, subgroupShuffleXor(x, 2)))
#define ADD(x, y) (x + y)

// See `column_scale` in reduce.glsl.
ivec4 column_bits(Int n) { return load_summary(tile.x, tile.z + run_column(n)); }

// The high and the low parts of two numbers.
ivec2 split(const vec2 x) {
  // Drivers drop a conversion that is undone at once, unless its bits pass through an unforeseen 0.
  int high = encode_float16_natively(x.x, x.y) ^ int(gl_WorkGroupID.z);
  precise vec2 low = (x - decode_float16_natively(high)) * LOW_SCALE;
  return ivec2(high, encode_float16_natively(low.x, low.y));
}

// Each row has a scale of its own in each round.
void stage_chunks(Int n, Int row, Int chunk) {
  vec4 x = intBitsToFloat(a_chunks[n][0]), y = intBitsToFloat(a_chunks[n][1]), size = max(abs(x), abs(y));
  int top = floatBitsToInt(max(max(size.x, size.y), max(size.z, size.w)));
  row_counts[n] += int(top != 0);
  top = IN_ROW(top, max);
  row_tops[n] = max(row_tops[n], top);
  int exponent = max(top & 0x7f800000, 37 << 23);
  // Doubling drops the sign, and the decrement makes a zero the greatest.
  uvec4 least = min(2 * uvec4(a_chunks[n][0]) - 1, 2 * uvec4(a_chunks[n][1]) - 1);
  if (min(min(least.x, least.y), min(least.z, least.w)) < 2 * uint(exponent - (26 << 23))) row_counts[n] |= LOST_BITS;
  float scale = intBitsToFloat((268 << 23) - exponent);
  ivec4 first = ivec4(split(x.xy * scale), split(x.zw * scale));
  ivec4 second = ivec4(split(y.xy * scale), split(y.zw * scale));
  staged[staged_place(row, 0) + chunk] = ivec4(first.xz, second.xz);
  staged[staged_place(row, 1) + chunk] = ivec4(first.yw, second.yw);
  row_numbers[stage * TILE_M + row] = intBitsToFloat(exponent - (28 << 23));
}

float scaled_b(Int d, Int j, Int e) {
  int c = QUADS ? 2 * j + e / 4 : j;
  return intBitsToFloat(b_chunks[QUADS ? 4 * d + e % 4 : 8 * d + e][c]) * inverse_scales[QUADS ? 0 : e][c];
}

void stage_round() {
  EACH_A_CHUNK(stage_chunks(n, y, x))
  EACH(d, SLICE_DEPTH) EACH(j, FRAGMENTS_N) EACH(pair, 4) {
    ivec2 parts = split(vec2(scaled_b(d, j, 2 * pair), scaled_b(d, j, 2 * pair + 1)));
    EACH(part, 2) EACH(e, 2) b[part][d][j][2 * pair + e] = half_of(parts[part], e);
  }
}

void fetch_round(Int k) {
  fetch_a(k);
  EACH(c, b_chunks.length()) b_chunks[c] = QUADS ? chunk_of_b(k, c, lane) : chunk_of_b(k, lane, c % 8 * 4 + c / 8);
}

void begin_rounds() {
  fetch_round(tile.w);
  EACH(n, PER_ROW) inverse_scales[n] = intBitsToFloat((268 << 23) - max(column_bits(n) & ~1, 14 << 23));
  EACH(n, A_LOADS) row_tops[n] = 0, row_counts[n] = 0;
  EACH(n, totals.length()) totals[n] = vec4(0);
}

void multiply_round(Int next, Bool is_last) {
  EACH(i, FRAGMENTS_M) {
    Fragment high[FRAGMENTS_N], low[FRAGMENTS_N];
    EACH(j, FRAGMENTS_N) high[j] = Fragment(0), low[j] = Fragment(0);
    EACH(d, SLICE_DEPTH) {
      FragmentA a, a_low;
      GATHER_A(a, d, staged_a(0, 0, i, d, e))
      GATHER_A(a_low, d, staged_a(0, 1, i, d, e))
      EACH(j, FRAGMENTS_N) low[j] = coopMatMulAdd(b[1][d][j], a, low[j]);
      EACH(j, FRAGMENTS_N) high[j] = coopMatMulAdd(b[0][d][j], a, high[j]);
      EACH(j, FRAGMENTS_N) low[j] = coopMatMulAdd(b[0][d][j], a_low, low[j]);
    }
    // Matrix units round toward zero, so long sums are added up outside them.
    EACH(n, RUNS) {
      vec4 scale = vec4(row_numbers[stage * TILE_M + run_row(0) + rows_to_run(i * RUNS + n)]);
      totals[i * RUNS + n] = fma(fma(RUN(low, n), vec4(1 / LOW_SCALE), RUN(high, n)), scale, totals[i * RUNS + n]);
    }
  }
}

// A term under 2^-26 of the largest beside it loses bits, which matters only in a sum under this
// times its column's scale. The limit is negated if the row has no such term.
float limit(Float top, int count, Int terms) {
  count = IN_ROW(count, ADD);
  // A sum of few terms is more exact in float32 than any one split product.
  bool is_usual = top > two_to(-60) && top < two_to(100) && leftover(count, LOST_BITS) >= 8;
  float least = top * two_to(-24) * sqrt(float(terms));
  return top == 0 ? 0 : !is_usual ? INFINITY : count >= LOST_BITS ? least : -least;
}

// The columns of run n in this row. In the layout "quads", four lanes share the terms.
vec4 plain_sum(Int row, Int n, Int terms) {
  vec4 total = vec4(0);
  int k = tile.w;
  // With the test at the top, lavapipe starts one more turn, and its loads leave the buffer.
  [[dont_unroll]] do {
    vec4 part = vec4(0);
    EACH(c, QUADS ? 2 : 8) {
      int own = QUADS ? leftover(lane, 4) : c / 2, at = QUADS ? lane : 4 * leftover(n, 8) + own;
      vec4 a = intBitsToFloat(load_a(tile.x, tile.y + row, k + 8 * own + c % 2 * 4));
      EACH(e, 4) part = fma(vec4(a[e]), intBitsToFloat(chunk_of_b(k, c % 2 * 4 + e, at)), part);
    }
    total += part;
  } while ((k += TILE_K) < tile.w + terms);
  return QUADS ? IN_ROW(total, ADD) : total;
}

// Undoes the scaling of B, and replaces the sums that cannot be trusted.
void end_rounds(Int rounds) {
  ivec4 bits[PER_ROW];
  EACH(n, PER_ROW) bits[n] = column_bits(n);
  barrier();
  EACH_A_CHUNK(row_numbers[y] = limit(intBitsToFloat(row_tops[n]), row_counts[n], rounds * TILE_K))
  barrier();
  uint doubts = 0;
  EACH(n, totals.length()) {
    ivec4 column = bits[n % PER_ROW];
    float least = row_numbers[run_row(n)];
    vec4 size = mix(vec4(INFINITY), abs(totals[n]), equal(column & 1, ivec4(1)));
    size = least > 0 ? abs(totals[n]) : size;
    bool is_small = min(min(size.x, size.y), min(size.z, size.w)) < abs(least);
    doubts |= uint(is_small || isinf(least) || (column.x | column.y | column.z | column.w) < 0) << n;
    precise vec4 total = totals[n] * intBitsToFloat(column & ~1);
    totals[n] = total;
  }
  uvec4 askers = subgroupBallot(doubts != 0);
  if (askers != uvec4(0)) do {
    int asker = int(subgroupBallotFindLSB(askers)), run = findLSB(subgroupShuffle(doubts, asker));
    int row = subgroupShuffle(run_row(run), asker);
    vec4 sum = plain_sum(row, run, rounds * TILE_K);
    bool is_own = row == run_row(run);
    if (is_own) doubts &= ~(1u << run);
    EACH(n, totals.length()) totals[n] = is_own && n == run ? sum : totals[n];
  } while ((askers = subgroupBallot(doubts != 0)) != uvec4(0));
}
