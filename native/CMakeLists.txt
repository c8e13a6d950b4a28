cmake_minimum_required(VERSION 3.26)
if(CMAKE_HOST_WIN32 AND NOT DEFINED ENV{CC})
  # CMake would take Microsoft's compiler first.
  find_program(clang clang PATHS "$ENV{ProgramFiles}/LLVM/bin")
  if(clang)
    set(ENV{CC} ${clang})
  endif()
endif()
project(xgraph C)

option(XGRAPH_WERROR "Fail on compiler warnings" OFF)
option(XGRAPH_VULKAN "Build the Vulkan extension" ON)
option(XGRAPH_COMPACT "Compile sooner, to slower kernels" OFF)
set(XGRAPH_ISAS generic avx2 avx512 amx neon CACHE STRING "The instruction sets to compile for")
set(XGRAPH_SANITIZE "" CACHE STRING "A value for -fsanitize=")

include(toolchain.cmake)
find_package(Threads REQUIRED)
include(python/python.cmake)

add_subdirectory(runtime)
add_subdirectory(cpu)
add_extension(_native python/module.c python/program.c python/caller.c python/flow.c)
target_include_directories(_native SYSTEM PRIVATE ${Python_NumPy_INCLUDE_DIRS})
target_link_libraries(_native PRIVATE xgraph_cpu)

if(XGRAPH_VULKAN)
  add_subdirectory(vulkan)
endif()

# The package reads its schemas at run time.
install(DIRECTORY ../fbs DESTINATION xgraph)
