// Runs a program that has one input of a fixed shape: time_program PROGRAM INPUT OUTPUT RUNS.
// It saves the first result and prints an empty line, and then prints each further run's seconds.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include <xgraph.h>

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static void check(xgraph_status status) {
  if (status) fprintf(stderr, "%s\n", xgraph_error()), exit(1);
}

static size_t bytes_of(const xgraph_tensor *tensor) {
  size_t size = xgraph_dtype_size(tensor->dtype);
  for (int axis = 0; axis < tensor->rank; axis++) size *= (size_t)tensor->shape[axis];
  return size;
}

int main(int count, char **arguments) {
  if (count != 5) return 2;
  xgraph_program *program;
  check(xgraph_load(arguments[1], NULL, &program));

  const xgraph_port *port = xgraph_describe(program)->inputs;
  xgraph_tensor x = {.dtype = port->dtype, .rank = port->rank}, y = {0};
  memcpy(x.shape, port->shape, sizeof x.shape);
  x.size = bytes_of(&x);
  FILE *input = fopen(arguments[2], "rb"), *output = fopen(arguments[3], "wb");
  if (!input || !output || !(x.data = malloc(x.size)) || !fread(x.data, x.size, 1, input)) return 1;

  check(xgraph_run(program, NULL, &x, 1, &y, 1));
  if (!fwrite(y.data, bytes_of(&y), 1, output) || fclose(output)) return 1;
  puts(""), fflush(stdout);

  for (int runs = atoi(arguments[4]); runs > 0; runs--) {
    const double start = now();
    check(xgraph_run(program, NULL, &x, 1, &y, 1));
    printf("%.9f\n", now() - start);
  }
}
