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

# The same for a dot that older compilers lack.
include(CheckCCompilerFlag)
function(add_dot_if_known isa base_flags flags dot)
  check_c_compiler_flag("${flags}" knows_${isa})
  if(knows_${isa})
    separate_arguments(flags)
    add_kernels(${isa} AVX512 "${base_flags};${flags}" ${dot})
  endif()
endfunction()

# By default GCC leaves independent chains of vector maths one after the other on x86.
set_source_files_properties(kernels/epilogue.c kernels/map.c kernels/normalize.c PROPERTIES
  COMPILE_OPTIONS "$<$<C_COMPILER_ID:GNU>:-fschedule-insns;-fsched-pressure>")

set(all attention boxes interpolate sort
  convert copy depthwise dot_float32 dot_int8 epilogue gather gemm inner_products
  map normalize pool quantize_blocks reduce resample scatter kernel_set winograd)
if(generic IN_LIST XGRAPH_ISAS)
  add_kernels(generic GENERIC "" ${all})
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx512 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
  if(avx2 IN_LIST XGRAPH_ISAS)
    add_kernels(avx2 AVX2 "-mavx2;-mfma;-mf16c" ${all})
  endif()
  if(avx512 IN_LIST XGRAPH_ISAS OR amx IN_LIST XGRAPH_ISAS)
    add_kernels(avx512 AVX512 "${avx512}" ${all})
    add_kernels(vnni AVX512 "${avx512};-mavx512vnni" dot_int8)
    add_dot_if_known(avx512bf16 "${avx512}" -mavx512bf16 dot_bfloat16)
  endif()
  if(amx IN_LIST XGRAPH_ISAS)
    add_dot_if_known(amx "${avx512}" "-mamx-tile -mamx-int8 -mamx-bf16" dot_amx)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64|ARM64" AND neon IN_LIST XGRAPH_ISAS)
  add_kernels(neon NEON "" ${all})
  add_kernels(dotprod NEON "-march=armv8.2-a+dotprod" dot_int8)
  # Its tiles call a function of epilogue.c, which is compiled for NEON alone.
  target_compile_definitions(kernels_dotprod PRIVATE xg_store_tails_dotprod=xg_store_tails_neon)
endif()
