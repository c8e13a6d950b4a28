add_custom_command(
  OUTPUT vulkan_core.h
  COMMAND Python::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/write_header.py ${CMAKE_CURRENT_BINARY_DIR}
  DEPENDS write_header.py
  VERBATIM)

add_library(xgraph_vulkan STATIC
  instance.c adapter.c device.c memory.c pipelines.c queue.c clock.c
  recorder.c workspace.c check.c executor.c ${CMAKE_CURRENT_BINARY_DIR}/vulkan_core.h)
target_include_directories(xgraph_vulkan PRIVATE . ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(xgraph_vulkan PRIVATE xgraph_runtime)

add_extension(_vulkan binding.c)
target_link_libraries(_vulkan PRIVATE xgraph_vulkan)
