"""The CPU's table of costs, and of the thresholds that follow from them.

They decide which of several right programs is made. Costs are in cycles of one core, for the unit
that ends the name: `NORMALIZE_VECTOR` is for each vector, and `NORMALIZE_ROW` for each row.
"""

#: What a core reads from the shared cache.
BYTES_PER_CYCLE = 20

# Formulas.

#: For each vector. Any other instruction costs 1, and so does each load and store.
INSTRUCTION_VECTOR = {
    **dict.fromkeys(("divide", "sqrt", "rsqrt", "quantize", "sigmoid", "silu"), 5),
    **dict.fromkeys(("exp", "log", "sin", "cos", "tanh", "scaled_elu", "approx_gelu"), 7),
    **dict.fromkeys(("gelu", "erf", "softplus", "floor_divide", "remainder", "fmod"), 10),
    **dict.fromkeys(("cbrt", "arctan2", "power"), 20),
}
#: Added if an operand's rows are not dense.
STRIDED_ELEMENT = 0.5
ROTATION_VECTOR = 14
#: By the count of lanes. Only AVX-512 looks up a whole vector at once; the others do 1.
LOOKUPS_PER_CYCLE = {16: 12}
#: Fewer elements do not repay computing a table.
FEWEST_TABLE_ELEMENTS = 4096
#: With this many elements in its last two axes, a task runs them as rows and channels.
FEWEST_ITEM_ELEMENTS = 4096

# Epilogues: the first, plus those of the others that apply.

EPILOGUE_VECTOR = 1
ACTIVATION_VECTOR = 6
ROUNDING_VECTOR = 2
SCALING_VECTOR = 2

# The matrix kernel. `Dot.products_per_cycle` gives its rate.

#: How much longer products take with weights that stay narrow.
BLOCKS_SLOWDOWN = 1.2
#: Fewer weights than this stay in cache as float32, and are quicker so.
FEWEST_NARROW_WEIGHTS = 1 << 14
#: With fewer rows than this, packing weights that change on every run does not pay.
ROWS_WORTH_PACKING = 16
#: Matrices with fewer rows are multiplied together, so that they share each pass over the weights.
FEWEST_ROWS_ALONE = 24
#: With fewer bytes in a row, moving sums out of the matrix registers costs more than they save.
FEWEST_MATRIX_BYTES = {"float32": 0, "bfloat16": 16, "int8": 128}
#: With fewer words in a sum, adding up the pairs costs more than they save.
FEWEST_PAIRED_WORDS = 16
#: With more half vectors of columns, the plain form fills its lanes well enough.
MOST_PAIRED_HALVES = 3
#: With fewer terms, padding an odd count of channels for bfloat16 costs more than it saves.
FEWEST_PADDED_TERMS = 64
#: With more rows, or shorter sums, packing a matrix is faster than taking inner products with it.
MOST_INNER_PRODUCT_ROWS = 3
FEWEST_INNER_PRODUCT_TERMS = 4
#: A matrix with a longer side repays packing, and a call of its own.
MOST_SMALL_SIDE = 24
#: For each term of a small matrix's sums.
SMALL_PRODUCT_VECTOR = 0.7

# Few output channels in a group.

#: A kernel that does not add up its sums in blocks takes no more terms than this.
MOST_TERMS_IN_A_LANE = 1024
#: For each term, in the matrix or depthwise kernel, and with the input permuted.
NARROW_TERM = 0.6
PERMUTED_TERM = 0.75
PERMUTED_VECTOR = 4
#: With terms in the lanes: for each vector of them, and for adding up the lanes.
FEW_OUTPUTS_LOAD = 0.7
FEW_OUTPUTS_SUM = 2.5

# Padding.

#: The matrix kernel skips it if it adds this much to the image's pixels.
LEAST_SKIPPED_PERCENT = 25
#: And if a corner of the image fills this much of the matrix kernel's register tile.
LEAST_SHARE_OF_TILE = 0.7
#: Images with fewer pixels in a corner are multiplied together, if there are enough of them.
FEWEST_PIXELS_ALONE = 24
FEWEST_STACKED_IMAGES = 4
#: A batch of images up to this size is faster together than one by one in any other kernel.
MOST_TINY_PIXELS = 25
#: With less, kernels that have few terms are faster on a window, which stays in cache.
DWARFING_PERCENT = 250

# Crossed products.

#: For each term, in each vector of output: by the matrix kernel, and crossed.
PLAIN_PRODUCT_VECTOR = 0.51
CROSSED_PRODUCT_VECTOR = 0.38
#: Measuring and scaling the input, and scaling the output.
CROSSED_INPUT_VECTOR = 7
CROSSED_ROW = 30
CROSSED_OUTPUT_VECTOR = 5
#: With fewer rows, the time goes into reading weights.
FEWEST_CROSSED_ROWS = 8
#: With fewer weights, a layer that may get just one row, as a recurrent cell does, would suffer.
FEWEST_CROSSED_WEIGHTS = 1 << 17
#: With fewer of both, threads share out the columns, and each loses more by preparing every row.
FEWEST_SHARED_CROSSED_ROWS = 400
FEWEST_SHARED_CROSSED_WEIGHTS = 1 << 18

# Depthwise convolution.

#: For each word of the filter, in each vector of output.
DEPTHWISE_WORD = 0.7
#: With more outputs for each channel, the matrix kernel is as fast.
MOST_DEPTHWISE_REPEATS = 4
#: With more dilation, too few pixels of a row share their inputs.
MOST_STRIP_DILATION = 12

# Winograd's algorithm.

#: Transforming a vector of channels of one tile, on the way in or out.
WINOGRAD_TRANSFORM_VECTOR = 100
#: A multiply-add, with filters that were transformed ahead and with those that were not.
WINOGRAD_PRODUCT_VECTOR = 0.5
WINOGRAD_TRANSFORMING_PRODUCT_VECTOR = 0.7
#: With fewer channels, the transforms cost more than they save.
FEWEST_WINOGRAD_CHANNELS = 16
#: With fewer pixels, most of a tile is wasted.
FEWEST_WINOGRAD_PIXELS = 10
#: Filters that would be larger than this when transformed are transformed at each use.
MOST_TRANSFORMED_BYTES = 4 << 20
#: So are those that serve fewer tiles, which would wait for memory to bring four times the bytes.
FEWEST_TILES_FOR_TRANSFORMED_FILTERS = 17
#: With 16 registers, each transform serves just two tiles, and a layer takes twice as long.
MOST_TRANSFORMED_BYTES_WITH_FEW_REGISTERS = 16 << 20

# Kernels that work along rows.

NORMALIZE_VECTOR = 6
NORMALIZE_ROW = 40
#: For each byte of an element, in each vector of floats. Integers take a cycle each.
REDUCE_BYTE = 0.5
CUMSUM_VECTOR = 5
#: For each doubling of a Fourier transform's length. A shorter signal is faster as one product.
FOURIER_LEVEL_VECTOR = 2
FEWEST_FOURIER_SAMPLES = 36
REDUCE_ROW = 20
#: Fewer elements than this are not worth sharing among threads.
FEWEST_SHARED_TERMS = 1 << 16
FEWEST_SHARED_QUANTIZED = 1 << 14
#: Nor is a sum in which each thread would get fewer terms than this.
FEWEST_TERMS_PER_THREAD = 8
#: Threads share the columns of a reduction, not its terms, if there are this many.
FEWEST_SHARED_COLUMNS = 4096
#: Finding a row's range and quantizing it, or only the first.
QUANTIZE_VECTOR = 5
RANGE_VECTOR = 2
QUANTIZE_BLOCKS_VECTOR = 8
QUANTIZE_ROW = 60
#: With an index for each element, or with one for a whole row.
GATHER_ELEMENT = 2
GATHER_RUN_ELEMENT = 0.2
SCATTER_ELEMENT = 0.3
SCATTER_UPDATE = 4
RESAMPLE_PIXEL = 4
RESAMPLE_VECTOR = 4
INTERPOLATE_TAP = 2

# Attention.

#: For each vector of keys or values, and each row of queries.
ATTENTION_VECTOR = 0.6
#: Loading a key or a value takes as long as multiplying it by this many rows.
ATTENTION_LOAD_ROWS = 4
ATTENTION_MERGE_VECTOR = 8
#: With this many blocks of queries for each thread, the threads' shares are even enough.
ATTENTION_BLOCKS_PER_THREAD = 8
#: A thread takes no fewer of a block's keys than this.
FEWEST_SHARED_KEYS = 128

# Passes.

#: A chain's weights must fit in one of this many parts of L2. A tensor that fits in one such part
#: for each thread gains little from being in a window.
CHAIN_PARTS_OF_L2 = 4
#: From here on, even a small image is slower to pass between cores than to project in a chain.
FEWEST_THREADS_FOR_PROJECTIONS = 4
#: For one pixel, a window takes longer to set up than it can save in a task of fewer cycles.
FEWEST_CHAINED_CYCLES = 1000
#: Parts of a concatenation with fewer bytes in a pixel are copied faster one after the other.
FEWEST_JOINED_BYTES = 64
#: A signal with fewer channels in a group stays a row, where the kernels read its taps as one run.
FEWEST_UPRIGHT_CHANNELS = 32
#: Output pixels in a folded row: a whole number of every kernel's register tiles.
FOLDED_PIXELS = 96
#: Folded rows are this many times as long as their overlap, which some kernels copy.
FOLDED_OVERLAPS = 4
#: With fewer folded rows, the ends are too large a part of the work.
FEWEST_FOLDED_ROWS = 8

# Sorts and boxes.

#: For each 4 bytes of a key.
SORT_KEY = 6
SORT_ROW = 60
#: A search for the k best holds twice k keys and this many more, so that it seldom sorts them.
SPARE_SORT_KEYS = 64
SUPPRESS_BOX = 4
ROI_ALIGN_VECTOR = 40

#: These travel in each program, for native/cpu/tiling.c.
TILING = {
    # Less work than this is not worth a thread.
    "cycles_per_thread": 2500,
    # A shorter run is over before a sleeping thread wakes.
    "cycles_worth_threads": 40_000,
    # It is still shared by threads that are awake, if there is this much for each.
    "cycles_per_awake_thread": 8000,
    # A shorter run keeps the GIL.
    "brief_cycles": 5000,
    # The longest tile, since a run can stop only between tiles.
    "cycles_per_tile": 400_000_000,
    # Memory and other cores are slower to read than the shared cache.
    "cycles_per_far_byte": 4 / BYTES_PER_CYCLE,
    # Enough tiles that a thread that runs late can be helped.
    "tiles_per_thread": 4,
    # Tiles are not made smaller than this only to have more of them.
    "tile_pixels": 96,
    # What siblings write in a tile, which stays in cache with their inputs.
    "sibling_bytes": 128 << 10,
}
#: On cores of different speeds, smaller stages too are cut so that fast threads can help slow ones.
UNEVEN_TILING = {"tile_pixels": 24}
