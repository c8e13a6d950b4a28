// Uses a program again and again, with each allocation in turn failing. Every call must succeed or
// say that memory ran out, a failed run must leave the state as it was, and nothing may leak.
// It replaces glibc's allocator. Prints how many allocations there were.
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <xgraph.h>

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_memalign(size_t, size_t);
void __libc_free(void *);

static long until_failure = -1, live;

static bool fails(void) { return until_failure-- == 0 && (errno = ENOMEM); }
static void *counted(void *memory) { return live += memory != NULL, memory; }

void *malloc(size_t size) { return fails() ? NULL : counted(__libc_malloc(size)); }
void *calloc(size_t count, size_t size) {
  return fails() ? NULL : counted(__libc_calloc(count, size));
}
void *aligned_alloc(size_t unit, size_t size) {
  return fails() ? NULL : counted(__libc_memalign(unit, size));
}
void free(void *memory) { live -= memory != NULL, __libc_free(memory); }

void *mmap(void *at, size_t size, int protection, int flags, int file, off_t offset) {
  if (fails()) return MAP_FAILED;
  return counted((void *)syscall(SYS_mmap, at, size, protection, flags, file, offset));
}
int munmap(void *at, size_t size) { return live--, (int)syscall(SYS_munmap, at, size); }

// Only one allocation fails, so a second try succeeds.
#define RETRY(call)                                                                                \
  for (xgraph_status status = (call); status; status = (call))                                     \
    if (status != XGRAPH_OUT_OF_MEMORY) printf("%s: %s\n", #call, xgraph_error()), exit(1)

// Returns the sum of the last run's first output.
static float use(const char *path) {
  float numbers[12] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11}, sum = 0;
  xgraph_tensor x = {XGRAPH_FLOAT32, 2, {3, 4}, numbers, sizeof numbers, false};
  xgraph_tensor outputs[2] = {0}, values[3] = {0};
  xgraph_program *program;
  xgraph_state *state, *copy;
  RETRY(xgraph_load(path, &(xgraph_options){.threads = 1}, &program));
  const size_t count = xgraph_describe(program)->output_count;
  const size_t value_count = xgraph_describe(program)->state_count;
  RETRY(xgraph_new_state(program, &state));
  RETRY(xgraph_run(program, state, &x, 1, outputs, count));
  RETRY(xgraph_copy_state(state, &copy));
  RETRY(xgraph_truncate_state(copy, "past", 2));
  RETRY(xgraph_read_state(copy, values, value_count));
  RETRY(xgraph_write_state(state, values, value_count));
  RETRY(xgraph_run(program, state, &x, 1, outputs, count));
  for (int i = 0; i < outputs->shape[0]; i++) sum += ((float *)outputs->data)[i];
  for (int i = 0; i < 2; i++) xgraph_free_tensor(&outputs[i]);
  for (int i = 0; i < 3; i++) xgraph_free_tensor(&values[i]);
  xgraph_free(program);
  xgraph_free_state(state);
  xgraph_free_state(copy);
  return sum;
}

int main(int count, char **arguments) {
  if (count != 2) return 2;
  const float expected = use(arguments[1]);
  for (long turn = 0, before = live;; turn++) {
    until_failure = turn;
    if (use(arguments[1]) != expected) return printf("turn %ld gave another result\n", turn), 1;
    if (live != before) return printf("turn %ld leaked\n", turn), 1;
    if (until_failure >= 0) return until_failure = -1, printf("%ld\n", turn), 0;
  }
}
