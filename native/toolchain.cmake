# Checks the compiler, and sets the options that all the C code shares.

# The kernels are written in GNU C's vectors. GCC for Windows does not align them on the stack.
if(NOT CMAKE_C_COMPILER_ID MATCHES "Clang|IntelLLVM" AND (WIN32 OR NOT CMAKE_C_COMPILER_ID STREQUAL GNU))
  message(FATAL_ERROR
    "xgraph cannot be compiled by ${CMAKE_C_COMPILER_ID}'s compiler. It needs Clang, or GCC outside "
    "Windows. On Windows, install LLVM beside Visual Studio's build tools, or llvm-mingw. Then put "
    "clang on the PATH, or set CC to its path.")
endif()

if(WIN32)
  add_compile_definitions(_CRT_SECURE_NO_WARNINGS)
endif()
if(MSVC)
  # This is clang-cl, which takes GCC's options only after a prefix.
  set(option_prefix /clang:)
endif()

# add_gnu_options(TARGET OPTION...) takes options as GCC spells them.
function(add_gnu_options target)
  list(TRANSFORM ARGN PREPEND "${option_prefix}")
  target_compile_options(${target} PRIVATE ${ARGN})
endfunction()

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(${option_prefix}-Wall -Wextra $<$<BOOL:${XGRAPH_WERROR}>:-Werror>)
if(XGRAPH_SANITIZE)
  add_compile_options(-fsanitize=${XGRAPH_SANITIZE} -fno-sanitize-recover=all -g1 -O1)
  add_link_options(-fsanitize=${XGRAPH_SANITIZE})
endif()
if(XGRAPH_COMPACT OR XGRAPH_SANITIZE)
  add_compile_definitions(XG_COMPACT)
endif()
