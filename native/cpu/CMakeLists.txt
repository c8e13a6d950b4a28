add_library(xgraph_cpu STATIC check.c check_formula.c check_parameters.c check_products.c
  custom.c direct.c executor.c isa.c tiling.c)
target_link_libraries(xgraph_cpu PUBLIC xgraph_runtime)

# Compiles kernel files for one instruction set. ISA ends the names of their symbols, and
# isa.c sees HAS_<ISA>.
function(add_kernels isa vectors flags)
  list(TRANSFORM ARGN REPLACE ".+" "kernels/\\0.c" OUTPUT_VARIABLE sources)
  add_library(kernels_${isa} OBJECT ${sources})
  target_compile_definitions(kernels_${isa} PRIVATE ISA=${isa} USE_${vectors})
  # Results must not depend on which products the compiler chooses to fuse with sums.
  add_gnu_options(kernels_${isa}
    ${flags} -ffp-contract=off -fno-math-errno -fno-trapping-math -fno-strict-aliasing -Wno-psabi)
  # Their templates rely on dead code being removed.
  target_compile_options(kernels_${isa} PRIVATE
    $<$<NOT:$<CONFIG:Release,RelWithDebInfo,MinSizeRel>>:-O1>)
  target_sources(xgraph_cpu PRIVATE $<TARGET_OBJECTS:kernels_${isa}>)
  string(TOUPPER HAS_${isa} is_built)
  target_compile_definitions(xgraph_cpu PRIVATE ${is_built})
endfunction()

# The same for one dot, if the compiler knows its flags. All else comes from the set `base`, whose
# own flags are in <base>_flags.
include(CheckCCompilerFlag)
function(add_dot isa base flags dot)
  check_c_compiler_flag("${flags}" knows_${isa})
  if(knows_${isa})
    separate_arguments(flags)
    string(TOUPPER ${base} vectors)
    add_kernels(${isa} ${vectors} "${${base}_flags};${flags}" ${dot})
    target_compile_definitions(kernels_${isa} PRIVATE xg_store_tails_${isa}=xg_store_tails_${base})
  endif()
endfunction()

# By default GCC leaves independent chains of vector maths one after the other on x86.
set_source_files_properties(kernels/epilogue.c kernels/map.c kernels/normalize.c PROPERTIES
  COMPILE_OPTIONS "$<$<C_COMPILER_ID:GNU>:-fschedule-insns;-fsched-pressure>")
# On Arm it would load all of a step's weights at once, and leave no registers for the sums.
set_source_files_properties(kernels/dot_i8mm.c PROPERTIES
  COMPILE_OPTIONS "$<$<C_COMPILER_ID:GNU>:-fno-schedule-insns>")

# Otherwise it moves sums between registers, in a loop that has no time to spare.
set_source_files_properties(kernels/crossed.c PROPERTIES
  COMPILE_OPTIONS "$<$<C_COMPILER_ID:GNU>:-fira-region=one>")

set(all attention boxes fourier interpolate sort
  convert copy crossed depthwise dot_float32 dot_int8 epilogue gather gemm inner_products
  few_channels small_products
  map normalize pool quantize_blocks reduce resample scatter kernel_set winograd)
if(generic IN_LIST XGRAPH_ISAS)
  add_kernels(generic GENERIC "" ${all})
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c)
  set(avx512_flags -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
  if(avx2 IN_LIST XGRAPH_ISAS OR avxvnni IN_LIST XGRAPH_ISAS)
    add_kernels(avx2 AVX2 "${avx2_flags}" ${all})
    add_dot(avxvnni avx2 -mavxvnni dot_int8)
  endif()
  if(avx512 IN_LIST XGRAPH_ISAS OR amx IN_LIST XGRAPH_ISAS)
    add_kernels(avx512 AVX512 "${avx512_flags}" ${all})
    add_kernels(vnni AVX512 "${avx512_flags};-mavx512vnni" dot_int8)
    add_dot(avx512bf16 avx512 -mavx512bf16 dot_bfloat16)
  endif()
  if(amx IN_LIST XGRAPH_ISAS)
    add_dot(amx avx512 "-mamx-tile -mamx-int8 -mamx-bf16" dot_amx)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64|ARM64" AND neon IN_LIST XGRAPH_ISAS)
  add_kernels(neon NEON "" ${all})
  add_dot(dotprod neon -march=armv8.2-a+dotprod dot_int8)
  add_dot(i8mm neon -march=armv8.2-a+i8mm dot_i8mm)
  add_dot(bf16 neon -march=armv8.2-a+bf16 dot_bfloat16)
endif()

set(unknown ${XGRAPH_ISAS})
list(REMOVE_ITEM unknown ${all_isas})
get_target_property(built xgraph_cpu COMPILE_DEFINITIONS)
if(unknown OR NOT built)
  message(FATAL_ERROR
    "XGRAPH_ISAS is '${XGRAPH_ISAS}'. It takes some of '${all_isas}', of which at least one must "
    "run on ${CMAKE_SYSTEM_PROCESSOR}.")
endif()
