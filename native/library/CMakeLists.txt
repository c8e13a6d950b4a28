# A program runs only on a library that is built from the same sources as the one that compiled it.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS
  ../cpu/*.[ch] ../library/*.[ch] ../runtime/*.[ch] ../vulkan/*.[ch])
add_custom_command(
  OUTPUT build.h
  COMMAND ${CMAKE_COMMAND} "-DSOURCES=${sources}" -DOUTPUT=build.h
          -P ${CMAKE_CURRENT_SOURCE_DIR}/build_digest.cmake
  DEPENDS ${sources} build_digest.cmake
  VERBATIM)

add_library(xgraph SHARED
  errors.c file.c index.c load.c run.c states.c tensors.c ${CMAKE_CURRENT_BINARY_DIR}/build.h)
target_include_directories(xgraph PRIVATE ${CMAKE_CURRENT_BINARY_DIR} INTERFACE ../include)
target_link_libraries(xgraph PRIVATE xgraph_cpu)
if(XGRAPH_VULKAN)
  target_sources(xgraph PRIVATE gpu.c)
  target_link_libraries(xgraph PRIVATE xgraph_vulkan)
else()
  target_sources(xgraph PRIVATE no_gpu.c)
endif()
if(LINUX)
  # Its own calls need no table, and its threads outlive any dlclose.
  target_link_options(xgraph PRIVATE LINKER:-Bsymbolic LINKER:-z,nodelete)
endif()

if(XGRAPH_PYTHON)
  # Windows looks for it beside the extension.
  install(TARGETS xgraph DESTINATION xgraph)
  install(FILES ../include/xgraph.h DESTINATION xgraph/include)
else()
  install(TARGETS xgraph)
  install(FILES ../include/xgraph.h TYPE INCLUDE)
endif()
