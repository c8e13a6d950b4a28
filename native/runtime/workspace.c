#include "workspace.h"

#include <stdint.h>
#include <stdlib.h>

#include "platform.h"

// AddressSanitizer does not know how much of a mapping a run may use, unless it is told.
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, size) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(start, size) ((void)0)
#endif

// A mapping always has a page to spare after its block.
enum { HUGE_PAGE = 2 << 20, RED_ZONE = 4096 };

static void free_block(Block *block) {
  ASAN_UNPOISON_MEMORY_REGION(block->mapping, HUGE_PAGE);
  xg_unmap_pages(block->mapping, block->size + HUGE_PAGE);
  free(block);
}

static Block *new_block(size_t size, bool wants_huge_pages) {
  // Whole huge pages: the caches are indexed by physical address, and hold these without conflicts.
  size = (size + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE;
  Block *block = malloc(sizeof *block);
  if (!block) return NULL;
  char *mapping = xg_map_pages(size + HUGE_PAGE);
  if (!mapping) return free(block), NULL;
  *block = (Block){NULL, mapping, mapping + -(uintptr_t)mapping % HUGE_PAGE, size, 0};
  ASAN_POISON_MEMORY_REGION(mapping, (size_t)(block->start - mapping));
  if (wants_huge_pages) xg_prefer_huge_pages(block->start, size);
  return block;
}

static Block *find_block(Workspace *workspace, size_t size, bool wants_huge_pages) {
  Block *block = workspace->spare;
  if (!block) return new_block(size, wants_huge_pages);
  workspace->spare = block->next;
  if (block->size >= size) return block;
  free_block(block);
  // Sizes that grow tend to grow again, and pages cost nothing until they are touched.
  block = new_block(size + size / 2, wants_huge_pages);
  return block ? block : new_block(size, wants_huge_pages);
}

Block *xg_take_block(Workspace *workspace, size_t size, bool wants_huge_pages) {
  Block *block = find_block(workspace, size, wants_huge_pages);
  if (block) ASAN_POISON_MEMORY_REGION(block->start + size, RED_ZONE);
  return block;
}

void xg_return_block(Workspace *workspace, Block *block, size_t used) {
  ASAN_UNPOISON_MEMORY_REGION(block->start + used, RED_ZONE);
  if (used >= block->size / 4) block->idle_runs = -1;
  block->next = workspace->spare;
  workspace->spare = block;
  for (Block **link = &workspace->spare; (block = *link);) {
    // The second block, and so on, serve runs at the same time, which come and go.
    const int patience = XG_IDLE_RUNS * (used < block->size / 4 ? 1 : 16);
    if (block->size > XG_WORTH_RETURNING && ++block->idle_runs >= patience) {
      *link = block->next;
      free_block(block);
    } else {
      link = &block->next;
    }
  }
}

void xg_free_blocks(Workspace *workspace) {
  for (Block *block; (block = workspace->spare); free_block(block)) workspace->spare = block->next;
}
