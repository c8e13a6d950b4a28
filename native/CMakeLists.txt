cmake_minimum_required(VERSION 3.26)
project(xgraph C)

option(XGRAPH_WERROR "Fail on compiler warnings" OFF)
option(XGRAPH_VULKAN "Build the Vulkan extension" ON)
option(XGRAPH_COMPACT "Compile sooner, to slower kernels" OFF)
set(XGRAPH_SANITIZE "" CACHE STRING "A value for -fsanitize=")

find_package(Python REQUIRED COMPONENTS Interpreter Development.SABIModule NumPy)
find_package(Threads REQUIRED)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra $<$<BOOL:${XGRAPH_WERROR}>:-Werror>)
if(XGRAPH_SANITIZE)
  add_compile_options(-fsanitize=${XGRAPH_SANITIZE} -fno-sanitize-recover=all -g1 -O1)
  add_link_options(-fsanitize=${XGRAPH_SANITIZE})
endif()
if(XGRAPH_COMPACT OR XGRAPH_SANITIZE)
  add_compile_definitions(XG_COMPACT)
endif()

add_subdirectory(runtime)
add_subdirectory(cpu)
Python_add_library(_native MODULE USE_SABI 3.11 WITH_SOABI
  python/module.c python/program.c python/caller.c python/flow.c)
target_include_directories(_native SYSTEM PRIVATE ${Python_NumPy_INCLUDE_DIRS})
target_link_libraries(_native PRIVATE xgraph_cpu)
install(TARGETS _native LIBRARY DESTINATION xgraph)

if(XGRAPH_VULKAN)
  add_subdirectory(vulkan)
endif()

# The package reads its schemas at run time.
install(DIRECTORY ../fbs DESTINATION xgraph)
