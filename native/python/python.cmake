# Finds Python, and defines how its extensions are built.
find_package(Python REQUIRED COMPONENTS Interpreter)

# The extensions rely on the GIL to guard their objects, and use the stable ABI, which needs it too.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import sysconfig; print(sysconfig.get_config_var('Py_GIL_DISABLED'))"
  OUTPUT_VARIABLE is_free_threaded)
if(is_free_threaded MATCHES "^1")
  message(FATAL_ERROR
    "xgraph does not support free-threaded Python. Install it with a Python that has the GIL. "
    "Runs release the GIL, so threads run sessions in parallel there too.")
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.SABIModule NumPy)

# add_extension(NAME SOURCE...) builds the module xgraph.NAME.
function(add_extension name)
  if(NOT WIN32)
    set(suffix WITH_SOABI)
  endif()
  Python_add_library(${name} MODULE USE_SABI 3.11 ${suffix} ${ARGN})
  install(TARGETS ${name} LIBRARY DESTINATION xgraph)
endfunction()
