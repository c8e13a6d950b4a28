"""What the CPU's compiler and its tiling take things to cost, in cycles of one core."""

#: What a core reads from the shared cache.
BYTES_PER_CYCLE = 20

#: These travel in each program, for native/cpu/tiling.c.
TILING = {
    # Less work than this is not worth a thread.
    "cycles_per_thread": 2500,
    # A shorter run is over before a sleeping thread wakes.
    "cycles_worth_threads": 40_000,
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
