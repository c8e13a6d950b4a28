// Checks that every field of a program's code names something that exists.
#include "executor.h"

static bool is_constant(const Program *program, int64_t index, int64_t size) {
  return xg_within(index, program->header->constants) && program->constants[index].size == size;
}

static const char *check_arguments(const Program *program, const Dispatch *dispatch,
                                   int64_t numbers) {
  const Contents *contents = (const Contents *)program->code;
  int64_t words = 0;
  for (int64_t i = 0; i < dispatch->arguments; i++) {
    const int64_t argument = xv_arguments(dispatch)[i], is_pointer = dispatch->pointers >> i & 1;
    const bool is_status =
        is_pointer && argument < 0 && STATUS_BUFFER - argument < contents->status_words;
    REQUIRE(is_status || xg_within(argument, is_pointer ? program->header->buffers : numbers),
            "an argument names nothing");
    words += 1 + is_pointer;
  }
  return words <= PUSH_WORDS ? NULL : "a dispatch has too many arguments";
}

static bool is_sound(const Program *program, const Rounding *rounding) {
  return xg_within(rounding->input, program->header->inputs) &&
         program->ports[rounding->input].element_size == 4 &&
         is_constant(program, rounding->pipeline, PIPELINE_SIZE) &&
         xg_is_count(rounding->size, 2) && rounding->zero_point >= INT8_MIN &&
         rounding->zero_point <= UINT8_MAX && rounding->low >= INT8_MIN &&
         rounding->low <= rounding->high && rounding->high <= UINT8_MAX;
}

const char *xv_check_code(const Program *program) {
  const Header *header = program->header;
  const Contents *contents = (const Contents *)program->code;
  const int64_t numbers = (header->code - header->fixed_code) / 8;
  REQUIRE(header->fixed_code % 8 == 0 && header->fixed_code >= (int64_t)sizeof *contents,
          "its code is cut short");
  REQUIRE(xg_within(contents->status_words, MAX_STATUS_WORDS + 1) &&
              (contents->status_words - 1) * NAME_BYTES < header->fixed_code,
          "its status words are wrong");
  const char *end = xv_names(program);
  REQUIRE(contents->transfer == NO_CONSTANT ||
              is_constant(program, contents->transfer, PIPELINE_SIZE),
          "its transfer names no pipeline");
  const int64_t room = end - (const char *)xv_roundings(contents);
  REQUIRE(room >= 0 && xg_within(contents->roundings, room / (int64_t)sizeof(Rounding) + 1),
          "its roundings are cut short");
  for (int64_t i = 0; i < contents->roundings; i++)
    REQUIRE(is_sound(program, &xv_roundings(contents)[i]), "the rounding of an input is wrong");
  const Dispatch *dispatch = xv_first_dispatch(contents);
  for (int64_t i = 0; i < contents->dispatches; i++, dispatch = xv_next_dispatch(dispatch)) {
    const int64_t left = end - (const char *)dispatch - (int64_t)sizeof *dispatch;
    REQUIRE(left >= 0 && xg_within(dispatch->arguments, PUSH_WORDS + 1) &&
                8 * dispatch->arguments <= left,
            "a dispatch is cut short");
    REQUIRE(is_constant(program, dispatch->pipeline, PIPELINE_SIZE) &&
                (dispatch->texture == NO_CONSTANT ||
                 is_constant(program, dispatch->texture, TEXTURE_SIZE)),
            "a dispatch names no pipeline or texture");
    REQUIRE(xg_within(dispatch->groups, numbers) && xg_within(dispatch->nanoseconds, numbers) &&
                xg_within(dispatch->step, contents->dispatches),
            "a dispatch is wrong");
    PROPAGATE(check_arguments(program, dispatch, numbers));
  }
  return contents->dispatches >= 0 && (const char *)dispatch == end
             ? NULL
             : "its dispatches do not add up to its size";
}
