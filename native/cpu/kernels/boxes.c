// Non-maximum suppression, and pooling inside boxes.
#include "functions.h"
#include "indices.h"
#include "kernels.h"
#include "lanes.h"
#include "rows.h"

// The boxes that may yet be kept, as one array for each field. One that is out scores -infinity.
enum { LOW_0, LOW_1, HIGH_0, HIGH_1, SCORE, NUMBER };
typedef struct Candidates {
  char *fields;
  int64_t room, count, alive;
} Candidates;

INLINE char *field(const Candidates *boxes, int name, int64_t i) {
  return boxes->fields + 4 * (name * boxes->room + i);
}

// Fills the last vector with boxes that are out.
INLINE void end_list(Candidates *boxes, int64_t count) {
  boxes->count = boxes->alive = count;
  UNROLLED(name, CANDIDATE_FIELDS) store(field(boxes, name, count), splat(-INFINITY));
}

static void drop_those_out(Candidates *boxes) {
  int64_t count = 0;
  for (int64_t i = 0; i < boxes->count; i += LANES)
    EACH_LANE_OF(load(field(boxes, SCORE, i)) > -INFINITY, lane) {
      UNROLLED(name, CANDIDATE_FIELDS)
        memmove(field(boxes, name, count), field(boxes, name, i + lane), 4);
      count++;
    }
  end_list(boxes, count);
}

// The first of those with the highest score.
static int64_t best_of(const Candidates *boxes, float score) {
  for (int64_t i = 0; i < boxes->count; i += LANES)
    EACH_LANE_OF(load(field(boxes, SCORE, i)) == score, lane) return i + lane;
  return 0;
}

// Applies a box that was kept to all the others, and returns the highest score that is left.
static float suppress_near(Candidates *list, int64_t kept, const float settings[3]) {
  const Candidates copy = *list, *boxes = &copy;
  const float most_overlap = settings[0], least_score = settings[1], decay = settings[2];
  Floats own[4], top = splat(-INFINITY);
  UNROLLED(i, 4) own[i] = splat(load_float(field(boxes, i, kept)));
  memcpy(field(boxes, SCORE, kept), &top, 4);
  const Floats area = (own[HIGH_0] - own[LOW_0]) * (own[HIGH_1] - own[LOW_1]);
  Ints alive = {0};
  for (int64_t i = 0; i < boxes->count; i += LANES) {
    Floats sides[2], common[2], score = load(field(boxes, SCORE, i));
    UNROLLED(axis, 2) {
      const Floats low = load(field(boxes, LOW_0 + axis, i));
      const Floats high = load(field(boxes, HIGH_0 + axis, i));
      sides[axis] = high - low;
      common[axis] = higher(lower(high, own[HIGH_0 + axis]) - higher(low, own[axis]), splat(0));
    }
    const Floats shared = common[0] * common[1], all = area + sides[0] * sides[1] - shared;
    const Floats overlap = choose((shared > 0) & (all > 0), shared / all, splat(0));
    if (decay > 0) score *= exponential(-decay * overlap * overlap);
    const Ints stays = ~(overlap > most_overlap) & (score > least_score);
    score = choose(stays, score, splat(-INFINITY));
    store(field(boxes, SCORE, i), score);
    top = higher(top, score), alive -= stays;
  }
  list->alive = 0;
  EACH_LANE(i) list->alive += alive[i];
  return across(higher, top)[0];
}

enum { SETTINGS = 2, WORK, BOXES };

// Chooses among the boxes that score above `settings[1]`. Returns whether they filled the row.
static bool choose_boxes(const Call *call, int64_t y, const float settings[3]) {
  const int64_t length = call->operands[INPUT].channels;
  Candidates boxes = {.fields = call->data[WORK] ? at(call, WORK, y, 0, 0) : call->scratch,
                      .room = length + CANDIDATE_SLACK};
  float top = -INFINITY;
  int64_t count = 0;
  for (int64_t i = 0; i < length; i += LANES) {
    const Floats scores = load_padded(at(call, INPUT, y, 0, i), length - i, splat(-INFINITY));
    EACH_LANE_OF(scores > settings[1], lane) {
      const int32_t number = (int32_t)(i + lane);
      const float score = scores[lane];
      UNROLLED(c, 4) memcpy(field(&boxes, c, count), at(call, BOXES, y, number, c), 4);
      memcpy(field(&boxes, SCORE, count), &score, 4);
      memcpy(field(&boxes, NUMBER, count++), &number, 4);
      top = score > top ? score : top;
    }
  }
  end_list(&boxes, count);
  int32_t number = 0;
  for (int64_t turn = 0; turn < call->task->channels; turn++) {
    number = -1;
    if (boxes.alive) {
      if (4 * boxes.alive < 3 * boxes.count) drop_those_out(&boxes);
      const int64_t best = best_of(&boxes, top);
      number = load_int(field(&boxes, NUMBER, best));
      top = suppress_near(&boxes, best, settings);
    }
    memcpy(at(call, OUT, y, 0, turn), &number, 4);
  }
  return number >= 0;
}

INLINE Floats is_above(Floats x, Floats level) { return choose(x > level, splat(1), splat(0)); }

static int64_t count_above(const char *scores, int64_t length, float level) {
  return (int64_t)across(plus, sum_lanes(is_above, splat(level), scores, length))[0];
}

// Raises the threshold until about `wanted` scores exceed it, if far more do now.
static float raised(float threshold, const char *scores, int64_t length, int64_t wanted) {
  if (length <= 4 * wanted || count_above(scores, length, threshold) <= 4 * wanted)
    return threshold;
  const Floats none = {0};
  float low = across(lower, fold_lanes(lower, unchanged, none, INFINITY, scores, length))[0],
        high = across(higher, fold_lanes(higher, unchanged, none, -INFINITY, scores, length))[0];
  low = fmaxf(low, threshold);
  for (int64_t turn = 0, count = 0; turn < 12 && (count < wanted || count > 2 * wanted); turn++) {
    const float middle = low / 2 + high / 2;
    count = count_above(scores, length, middle);
    if (count < wanted)
      high = middle;
    else
      low = middle;
  }
  return fmaxf(low, threshold);
}

// Each box that is kept takes a pass over the candidates, so only the best are tried at first. The
// others cannot matter unless these run out.
KERNEL(suppress) {
  const int64_t length = call->operands[INPUT].channels;
  float settings[3];
  memcpy(settings, call->data[SETTINGS], sizeof settings);
  const float threshold = settings[1];
  for (int64_t y = call->y0; y < call->y1; y++)
    for (int64_t wanted = 2 * call->task->channels + 64;; wanted *= 4) {
      settings[1] = raised(threshold, at(call, INPUT, y, 0, 0), length, wanted);
      // Decay makes a negative score rise.
      if (settings[2] > 0 && settings[1] < 0) settings[1] = threshold;
      if (choose_boxes(call, y, settings) || !(settings[1] > threshold)) break;
    }
}

// A bin's samples along one axis.
typedef struct Samples {
  float first, step, count, weight;
} Samples;

// The two pixels that a sample blends, as offsets in bytes, and their weights.
typedef struct Taps {
  bool is_inside;
  int64_t offsets[2];
  float weights[2];
} Taps;

INLINE Taps taps_of(Samples samples, int64_t i, int64_t size, int64_t stride) {
  const float position = samples.first + (float)i * samples.step;
  if (!(position >= -1 && position <= (float)size)) return (Taps){.is_inside = false};
  const int64_t low = least(most((int64_t)position, 0), size - 1);
  const float share = position > 0 && low < size - 1 ? position - (float)low : 0;
  return (Taps){true, {low * stride, least(low + 1, size - 1) * stride}, {1 - share, share}};
}

INLINE int64_t count_of(Samples samples, int64_t limit) {
  return samples.count >= (float)limit ? limit : samples.count > 0 ? (int64_t)samples.count : 0;
}

INLINE void pool_bin(const Call *call, char *out, const char *image, Samples rows, Samples columns,
                     const bool takes_max) {
  const RoiAlign *align = call->parameters;
  const Operand *x = &call->operands[INPUT];
  const int64_t height = count_of(rows, align->most_rows), channels = call->task->channels;
  const int64_t width = count_of(columns, align->most_columns);
  if (!height || !width) return (void)memset(out, 0, 4 * (size_t)channels);
  for (int64_t i = 0; i < height; i++) {
    const Taps row = taps_of(rows, i, x->rows, x->row);
    for (int64_t j = 0; j < width; j++) {
      const Taps column = taps_of(columns, j, x->width, x->pixel);
      const float scale = i == height - 1 && j == width - 1 ? rows.weight * columns.weight : 1;
      for (int64_t c = 0; c < channels; c += LANES) {
        Floats total = {0};
        if (row.is_inside && column.is_inside)
          UNROLLED(k, 4) {
            const char *pixel = image + row.offsets[k / 2] + column.offsets[k % 2];
            const Floats term = load_up_to(pixel + 4 * c, channels - c) *
                                (row.weights[k / 2] * column.weights[k % 2]);
            total = !k ? term : takes_max ? maximum(total, term) : total + term;
          }
        if (i || j)
          total = (takes_max ? maximum : plus)(total, load_up_to(out + 4 * c, channels - c));
        store_up_to(out + 4 * c, total * scale, channels - c);
      }
    }
  }
}

KERNEL(roi_align) {
  enum { IMAGES = 2, ROWS, COLUMNS };
  const RoiAlign *align = call->parameters;
  const bool wide = call->operands[IMAGES].size == 8;
  const char *image =
      call->data[INPUT] + read_index(call, align->limit, call->data[IMAGES], wide) * align->stride;
  for (int64_t y = call->y0; y < call->y1; y++)
    for (int64_t x = 0; x < call->task->width; x++) {
      Samples rows, columns;
      memcpy(&rows, at(call, ROWS, 0, y, 0), sizeof rows);
      memcpy(&columns, at(call, COLUMNS, 0, x, 0), sizeof columns);
      char *out = at(call, OUT, y, x, 0);
      align->takes_max ? pool_bin(call, out, image, rows, columns, true)
                       : pool_bin(call, out, image, rows, columns, false);
    }
}
