// Shares the chunks of a block out among the THREADS of a workgroup. The statement sees the row y
// and the column x of a thread's chunk number n.
#define EACH_CHUNK(height, width, statement)                                       \
  EACH(n, (height * width + THREADS - 1) / THREADS) {                              \
    const bool whole_rows = THREADS % width == 0;                                  \
    int chunk = int(gl_LocalInvocationID.x) + (whole_rows ? 0 : n * THREADS);      \
    int y = quotient(chunk, width) + (whole_rows ? n * (THREADS / width) : 0);     \
    int x = leftover(chunk, width);                                                \
    if (height * width % THREADS == 0 || y < height) { statement; }                \
  }
