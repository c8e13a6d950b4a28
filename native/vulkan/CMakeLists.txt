# The parent project has already found Python's Interpreter and Development.SABIModule.
add_custom_command(
  OUTPUT vulkan_core.h
  COMMAND Python::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/write_header.py ${CMAKE_CURRENT_BINARY_DIR}
  DEPENDS write_header.py
  VERBATIM)

find_package(Threads REQUIRED)
add_library(xgraph_vulkan STATIC
  instance.c device.c memory.c program.c ${CMAKE_CURRENT_BINARY_DIR}/vulkan_core.h)
target_include_directories(xgraph_vulkan PRIVATE . ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(xgraph_vulkan PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

Python_add_library(_vulkan MODULE USE_SABI 3.11 WITH_SOABI binding.c)
target_link_libraries(_vulkan PRIVATE xgraph_vulkan)

foreach(target xgraph_vulkan _vulkan)
  set_target_properties(${target} PROPERTIES
    C_STANDARD 11 C_VISIBILITY_PRESET hidden POSITION_INDEPENDENT_CODE ON)
  target_compile_options(${target} PRIVATE -Wall -Wextra)
endforeach()

install(TARGETS _vulkan LIBRARY DESTINATION xgraph)
