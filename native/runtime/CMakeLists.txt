add_library(xgraph_runtime STATIC
  flow.c instance.c loader.c platform.c sizes.c slots.c threads.c workspace.c)
# Sizes must round as they do in Python.
add_gnu_options(xgraph_runtime -ffp-contract=off -fno-math-errno)
target_link_libraries(xgraph_runtime PUBLIC Threads::Threads ${CMAKE_DL_LIBS} $<$<BOOL:${UNIX}>:m>)
