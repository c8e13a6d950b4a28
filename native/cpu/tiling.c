// Cuts a stage into tiles that balance the threads and keep its windows in cache.
#include <math.h>

#include "executor.h"

// A stage's last task, then its source, and so on.
typedef struct Chain {
  const Target *target;
  Task *tasks[MAX_CHAIN];
  int length;
  // How many of the tasks compute only a tile's channels.
  int sliced;
  int64_t items;
} Chain;

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
static double lower(double a, double b) { return a < b ? a : b; }
static int64_t round_up(int64_t a, int64_t multiple) { return divide_up(a, multiple) * multiple; }
static int64_t gcd(int64_t a, int64_t b) { return b ? gcd(b, a % b) : a; }
// Or 0, if that is too large.
static int64_t lcm(int64_t a, int64_t b) {
  return a && b && (double)a * (double)b < 0x1p60 ? a / gcd(a, b) * b : 0;
}
// How many times `unit` goes into `amount`, between 1 and `limit`.
static int64_t times(double amount, double unit, int64_t limit) {
  return amount >= 2 * unit ? (int64_t)lower(amount / unit, (double)limit) : 1;
}

static double item_bytes(const Task *task, int position) {
  if (position >= task->operands) return 0;
  const Operand *operand = task_operands(task) + position;
  return (double)operand->rows * (double)operand->width * (double)operand->channels *
         (double)operand->size;
}

double xg_stage_cycles(const char *code, const Stage *stage) {
  double cycles = 0;
  for (int64_t offset = stage->task; offset;) {
    const Task *task = (const Task *)(code + offset);
    cycles += task->cycles;
    offset = task->source ? task->source : task->sibling;
  }
  return cycles;
}

// Shapes each window for a tile of this size. Returns their bytes, and sets where they end.
static double place_windows(const Chain *chain, int64_t rows, int64_t channels, int64_t *end) {
  const double largest = 0x1p44;
  double total = 0;
  *end = KERNEL_SCRATCH;
  for (int depth = 0; depth + 1 < chain->length; depth++) {
    const Task *reader = chain->tasks[depth], *source = chain->tasks[depth + 1];
    Operand *window = (Operand *)task_operands(reader) + 1;
    channels = reader->channelwise ? least(channels, source->channels) : source->channels;
    const int64_t width = most(reader->padded_width, reader->left + source->width);
    const int64_t pixel = round_up(channels, reader->alignment) * window->size;
    const double height =
        (double)(rows - 1) * (double)reader->row_stride + (double)reader->window_rows;
    const double bytes = height * (double)width * (double)pixel;
    if ((total += bytes) > largest || height > largest) return *end = -1, total;
    rows = (rows - 1) * reader->row_stride + reader->window_rows;
    window->offset = *end, window->rows = rows, window->width = width, window->channels = channels;
    window->row = width * pixel, window->pixel = pixel, window->channel = window->size;
    *(Operand *)task_operands(source) = *window;
    *end += round_up((int64_t)bytes + WINDOW_SLACK, 64);
  }
  return total;
}

// The output rows that a band's window shares with the next one's, which are moved for each band.
static int64_t halo_rows(const Task *task) {
  return task->source ? least((task->window_rows - 1) / task->row_stride, task->rows) : 0;
}

// The most rows whose windows stay in L2 beside the weights, if those can stay at all.
static int64_t tallest_band(const Chain *chain, int64_t channels) {
  const int64_t cache = chain->target->l2_size;
  int64_t weights = 0, end;
  for (int i = 0; i < chain->length; i++) weights += chain->tasks[i]->weight_bytes;
  const int64_t budget =
      weights < cache ? most(cache - weights, cache * 9 / 16) / 2 : cache * 5 / 8;
  const double one = place_windows(chain, 1, channels, &end);
  const double more = place_windows(chain, 2, channels, &end) - one;
  const int64_t rows = chain->tasks[0]->rows;
  return least(more > 0 ? times((double)budget - one + more, more, rows) : rows,
               chain->tasks[0]->most_rows);
}

// Among how many threads to split the channels. The rows of each part go to the rest.
static int channel_ways(const Chain *chain, int threads, int64_t units, int64_t unit) {
  const Task *last = chain->tasks[0], *head = chain->tasks[chain->sliced - 1];
  const double items = (double)chain->items, per_byte = chain->target->cycles_per_far_byte;
  const int64_t rows = chain->items * last->rows;
  double shared = 0, own = 0, weights = 0, halo = 0;
  for (int i = 0; i < chain->length; i++) {
    const Task *task = chain->tasks[i];
    *(i < chain->sliced ? &own : &shared) += task->cycles;
    if (i < chain->sliced) own -= task->shared_cycles, shared += task->shared_cycles;
    weights += i < chain->sliced ? (double)task->weight_bytes : 0;
    halo += i + 1 < chain->length ? (double)(task->window_rows - task->row_stride) / 2 : 0;
  }
  const bool reads_all = head->window_rows && !head->channelwise;
  const double read = reads_all ? items * item_bytes(chain->tasks[chain->length - 1], 1) : 0;
  int best = 1;
  double fewest = INFINITY;
  for (int ways = 1, limit = (int)least(threads, units); ways <= limit; ways++) {
    if (threads % ways && ways < limit) continue;
    const double row_share =
        lower(((double)divide_up(rows, threads / ways) + halo) / (double)rows, 1);
    const double channel_share =
        lower((double)(divide_up(units, ways) * unit) / (double)last->channels, 1);
    const double compute = (own * channel_share + shared) * row_share;
    const double streaming = weights * channel_share * per_byte;
    // With fewer rows than threads, only the channels can be split.
    const double foreign =
        rows < threads ? 0
                       : (read + items * item_bytes(last, 0) / ways) * row_share * (1 - 1.0 / ways);
    // Weights are mostly read ahead, while the core computes. Other cores' results are not.
    const double cycles =
        (compute > streaming ? compute : streaming) + streaming / 10 + foreign * per_byte;
    if (cycles < fewest) best = ways, fewest = cycles;
  }
  return best;
}

// Into how many parts the channels can be cut at little cost, up to `limit`.
static int64_t cheap_parts(const Task *task, int64_t limit) {
  return times(task->cycles / 16, task->shared_cycles, limit);
}

// Sets the channels in a tile, and returns how many threads share them out.
static int split_channels(const Chain *chain, Stage *stage, int threads, int64_t per_thread) {
  const Task *head = chain->tasks[chain->sliced - 1];
  int64_t unit = 1, panel_unit = 1;
  bool reuses_panels = false;
  for (int i = 0; i < chain->sliced; i++) {
    const Task *task = chain->tasks[i];
    unit = lcm(unit, task->channel_unit);
    // A depthwise tile that started within a vector would read past the end of its weights.
    if (task->has_panels || task->kernel == KERNEL_depthwise)
      panel_unit = lcm(panel_unit, task->channel_unit);
    reuses_panels |= task->reuses_panels;
  }
  if (unit && head->has_panels) unit = panel_unit;
  if (!unit) unit = chain->tasks[0]->channels;
  const int64_t units = divide_up(chain->tasks[0]->channels, unit);
  const int ways = threads > 1 ? channel_ways(chain, threads, units, unit) : 1;
  stage->channel_tile = divide_up(units, ways) * unit;
  while (chain->sliced == chain->length && stage->channel_tile > unit &&
         tallest_band(chain, stage->channel_tile) < halo_rows(chain->tasks[0]))
    stage->channel_tile = round_up(stage->channel_tile / 2, unit);
  if (threads / ways > 1) return ways;
  // Narrow tiles keep a panel of weights, and its window, in the nearest cache.
  if (chain->sliced == chain->length && chain->length > 1 && reuses_panels)
    stage->channel_tile =
        least(stage->channel_tile, divide_up(units, cheap_parts(head, units)) * unit);
  else if (ways > 1 && units % (ways * per_thread) == 0 &&
           cheap_parts(head, units) >= ways * per_thread)
    stage->channel_tile /= per_thread;
  return ways;
}

static void tile_chain(const Chain *chain, Stage *stage, int threads, double cycles) {
  const Target *target = chain->target;
  const Task *last = chain->tasks[0];
  const int64_t items = chain->items, rows = last->rows;
  const int64_t per_thread =
      last->prefers_tall_bands && items == 1
          ? 1
          : times(cycles / threads, 8 * target->cycles_per_thread, target->tiles_per_thread);
  const int ways = split_channels(chain, stage, threads, per_thread);
  const int64_t row_ways = threads / ways;
  // Each thread's share of the rows is a whole number of bands.
  const int64_t multiple = items < 4 * row_ways ? row_ways / gcd(row_ways, items) : 1;
  const int64_t band =
      most(tallest_band(chain, stage->channel_tile), least(halo_rows(last) / 2, last->most_rows));
  int64_t parts = divide_up(rows, band * multiple) * multiple;
  if (row_ways > 1 && ways == 1 &&
      rows * last->width * items >= target->tile_pixels * threads * per_thread)
    parts = most(parts, divide_up(row_ways * per_thread, items * multiple) * multiple);
  stage->item_tile = parts == 1 ? most(items / (row_ways * per_thread * 4), 1) : 1;
  stage->row_parts = least(parts, rows);
  stage->rows_innermost =
      (chain->sliced == chain->length && row_ways == 1) || (ways > 1 && chain->length == 1);
}

static int64_t output_bytes(const Task *task) {
  return task->rows * task->width * task->channels * task_operands(task)->size;
}

// What siblings write in a tile stays in cache with their inputs.
static void tile_siblings(const char *code, Stage *stage, int threads) {
  const Task *first = (const Task *)(code + stage->task), *task = first;
  int64_t size = output_bytes(task);
  while (task->sibling) size += output_bytes(task = (const Task *)(code + task->sibling));
  const int64_t share = divide_up(most(size, 1) * stage->items, threads);
  const int64_t band = divide_up(share, divide_up(share, target_of(code)->sibling_bytes));
  stage->item_tile = most(band / most(size, 1), 1);
  stage->row_parts = least(divide_up(most(size, 1), band), first->rows);
}

// A run can stop only between tiles.
static void limit_tiles(const Target *target, Stage *stage, const Task *last, double cycles) {
  const double per_item =
      cycles / (double)stage->items / (double)divide_up(last->channels, stage->channel_tile);
  stage->item_tile = times(target->cycles_per_tile, per_item, stage->item_tile);
  stage->row_parts = most(stage->row_parts, times(per_item, target->cycles_per_tile, last->rows));
}

const Stage *xg_alternating_stage(const char *code) {
  const Target *target = target_of(code);
  const Stage *found = NULL;
  double total = 0, largest = 0;
  for (const Stage *stage = stages_of(code); stage < stages_of(code) + target->stages; stage++) {
    const Task *task = (const Task *)(code + stage->task);
    const double bytes = (double)task->weight_bytes;
    total += bytes * (double)stage->turns;
    if (bytes > largest && task->has_panels && task->channel_unit > 0 && !task->source &&
        !task->sibling)
      found = stage, largest = bytes;
  }
  const double cache = (double)target->l2_size;
  return largest > total * 0.6 && total > cache * 0.6 && total < cache * 8 ? found : NULL;
}

int64_t xg_tile_stage(char *code, Stage *stage, int threads, bool alternates) {
  Chain chain = {target_of(code), {(Task *)(code + stage->task)}, 1, 1, 1};
  const Task *last = chain.tasks[0];
  for (const Task *task = last; task->source; task = chain.tasks[chain.length++]) {
    chain.sliced += chain.sliced == chain.length && task->channelwise;
    chain.tasks[chain.length] = (Task *)(code + task->source);
  }
  chain.items = xg_items(last);
  stage->items = stage->item_tile = chain.items;
  stage->row_parts = 1, stage->channel_tile = last->channels, stage->rows_innermost = false;
  stage->tiles = 0;
  int64_t end = KERNEL_SCRATCH;
  if (!chain.items || xg_is_empty(last)) return end;

  const double cycles = xg_stage_cycles(code, stage);
  threads = (int)times(cycles, chain.target->cycles_per_thread, threads);
  if (last->sibling)
    tile_siblings(code, stage, threads);
  else if (threads > 1 || chain.length > 1)
    tile_chain(&chain, stage, threads, cycles);
  else if (alternates) {
    const int64_t parts =
        times((double)last->weight_bytes, (double)chain.target->l2_size / 4, cheap_parts(last, 32));
    stage->channel_tile = round_up(divide_up(last->channels, parts), last->channel_unit);
  }
  if (cycles > chain.target->cycles_per_tile) limit_tiles(chain.target, stage, last, cycles);
  stage->tiles = divide_up(stage->items, stage->item_tile) * stage->row_parts *
                 divide_up(last->channels, stage->channel_tile);
  place_windows(&chain, divide_up(last->rows, stage->row_parts), stage->channel_tile, &end);
  return end;
}
