add_library(xgraph_vulkan STATIC
  instance.c adapter.c device.c memory.c copies.c pipelines.c queue.c clock.c
  recorder.c workspace.c check.c pieces.c staging.c executor.c)
target_link_libraries(xgraph_vulkan PUBLIC xgraph_runtime)

# Compiles round.c over the vectors of the CPU's kernels.
function(add_rounder isa vectors)
  add_library(round_${isa} OBJECT round.c)
  target_compile_definitions(round_${isa} PRIVATE ISA=${isa} USE_${vectors})
  add_gnu_options(round_${isa} ${ARGN} -fno-trapping-math -fno-strict-aliasing -Wno-psabi)
  target_sources(xgraph_vulkan PRIVATE $<TARGET_OBJECTS:round_${isa}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64|ARM64")
  add_rounder(baseline NEON)
else()
  add_rounder(baseline GENERIC)
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_rounder(avx2 AVX2 -mavx2 -mfma -mf16c)
  target_compile_definitions(xgraph_vulkan PRIVATE HAS_AVX2)
endif()

if(XGRAPH_PYTHON)
  add_custom_command(
    OUTPUT vulkan_core.h
    COMMAND Python::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/write_header.py ${CMAKE_CURRENT_BINARY_DIR}
    DEPENDS write_header.py
    VERBATIM)
  target_sources(xgraph_vulkan PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/vulkan_core.h)
  target_include_directories(xgraph_vulkan PRIVATE . ${CMAKE_CURRENT_BINARY_DIR})

  add_extension(_vulkan binding.c)
  target_link_libraries(_vulkan PRIVATE xgraph_vulkan)
else()
  target_compile_definitions(xgraph_vulkan PRIVATE VK_NO_PROTOTYPES)
  target_include_directories(xgraph_vulkan SYSTEM PRIVATE
    ${XGRAPH_VULKAN_HEADERS} ${XGRAPH_VULKAN_HEADERS}/vulkan)
endif()
