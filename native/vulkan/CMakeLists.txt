add_library(xgraph_vulkan STATIC
  instance.c adapter.c device.c memory.c copies.c pipelines.c queue.c clock.c
  recorder.c workspace.c check.c executor.c)
target_link_libraries(xgraph_vulkan PUBLIC xgraph_runtime)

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
