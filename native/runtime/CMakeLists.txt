add_library(xgraph_runtime STATIC
  flow.c holders.c instance.c loader.c platform.c sizes.c slots.c state.c state_layout.c threads.c
  workspace.c)
# Sizes must round as they do in Python.
add_gnu_options(xgraph_runtime -ffp-contract=off -fno-math-errno)
target_compile_definitions(xgraph_runtime PUBLIC $<$<BOOL:${XGRAPH_PYTHON}>:XG_SERVES_PYTHON>)
target_link_libraries(xgraph_runtime PUBLIC Threads::Threads ${CMAKE_DL_LIBS} $<$<BOOL:${UNIX}>:m>)
