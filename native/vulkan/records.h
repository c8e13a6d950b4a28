// The code of a Vulkan program. Python reads these lists, so each is written only here.
//
// The fixed code is a Contents, each Rounding, and each Dispatch with its arguments. The rest is a
// list of *numbers*, which the sizes of a run fill in. Fields name a number by its position there.
#pragma once

#include "../runtime/records.h"

enum {
  PUSH_WORDS = 32,
  // The size of a constant whose address is that of a pipeline, or of a texture.
  PIPELINE_SIZE = -1,
  TEXTURE_SIZE = -2,
  // In place of a buffer: the word that a shader sets when an index is out of range. The numbers
  // below it stand for the next words, in each of which a custom op reports its failure.
  STATUS_BUFFER = -1,
  MAX_STATUS_WORDS = 64,
  NAME_BYTES = 64,
  // In place of a constant.
  NO_CONSTANT = -1,
  // Buffers start and end on multiples of this, so an aligned vector never straddles their end.
  BUFFER_ALIGNMENT = 256,
  // Each thread of a transfer reads 16 bytes. Its arguments are the source, the target, and the
  // count of threads.
  TRANSFER_THREADS = 128,
};

// `transfer` is the constant that holds the pipeline which copies to and from host memory.
// For each of the `status_words` but the first, the fixed code ends with the name of an op.
#define CONTENTS_FIELDS(I, F) I(roundings) I(dispatches) I(transfer) I(status_words)

// Dispatches read this float32 input as float16 if `size` is 2, or else as quantized bytes. The
// host rounds its own arrays, and the transfer `pipeline` rounds those on the device.
#define ROUNDING_FIELDS(I, F) I(input) I(pipeline) I(size) F(scale) I(zero_point) I(low) I(high)

// `pipeline` and `texture` are constants. `groups` and `nanoseconds`, which is a cautious estimate,
// are numbers. With `barrier` it waits for all before it. Its time counts toward step `step`.
// Argument i is a buffer, whose address takes two push words, if bit i of `pointers` is set.
// Otherwise it is a number, and takes one.
#define DISPATCH_FIELDS(I, F)                                                                      \
  I(pipeline) I(texture) I(groups) I(nanoseconds) I(barrier) I(step) I(arguments) I(pointers)

#define VULKAN_RECORDS(X) X(Contents, CONTENTS_FIELDS) X(Rounding, ROUNDING_FIELDS) X(Dispatch, DISPATCH_FIELDS)
VULKAN_RECORDS(DECLARE_RECORD)
