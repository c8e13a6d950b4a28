// Takes the place of gpu.c in a build without Vulkan.
#include "library.h"

xgraph_status xg_open_gpu(xgraph_program *program) {
  return xg_fail(XGRAPH_UNSUPPORTED,
                 "the program is for %s, but this library was built without Vulkan",
                 program->index.text + program->index.gpu->name);
}

void xg_close_gpu(struct Gpu *gpu) { (void)gpu; }
