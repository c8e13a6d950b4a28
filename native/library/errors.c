// The status and the text of a failure.
#include <stdarg.h>
#include <string.h>

#include "library.h"

static _Thread_local char message[1024];

const char *xgraph_error(void) { return message; }

xgraph_status xg_fail(xgraph_status status, const char *format, ...) {
  // An argument may be the last message.
  char text[sizeof message];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  strcpy(message, text);
  return status;
}

static bool starts_with(const char *text, const char *start) {
  return !strncmp(text, start, strlen(start));
}

xgraph_status xg_status_of(const char *problem, xgraph_status status) {
  if (!problem) return XGRAPH_OK;
  if (problem == XG_STOPPED)
    status = XGRAPH_STOPPED;
  else if (starts_with(problem, "out of memory") || starts_with(problem, "Vulkan: out of "))
    status = XGRAPH_OUT_OF_MEMORY;
  else if (starts_with(problem, "Vulkan: "))
    status = XGRAPH_DEVICE_FAILED;
  return xg_fail(status, "%s%s", status == XGRAPH_DAMAGED ? DAMAGE : "", problem);
}
