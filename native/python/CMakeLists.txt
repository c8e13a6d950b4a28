add_extension(_native module.c program.c caller.c flow.c state.c)
target_include_directories(_native SYSTEM PRIVATE ${Python_NumPy_INCLUDE_DIRS})
target_compile_definitions(_native PRIVATE XG_SERVES_PYTHON XG_IMPORTS)
target_link_libraries(_native PRIVATE xgraph)
set(own_folder $<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>)
set_target_properties(_native PROPERTIES
  BUILD_RPATH ${own_folder} INSTALL_RPATH ${own_folder}
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# The package reads its schemas at run time.
install(DIRECTORY ../../fbs DESTINATION xgraph)
