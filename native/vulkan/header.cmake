# Decides whether to build for Vulkan. A build for Python writes its own vulkan_core.h, and any other
# needs Khronos's.
set(has_header ON)
if(NOT XGRAPH_PYTHON)
  find_path(XGRAPH_VULKAN_HEADERS vulkan/vulkan_core.h HINTS ENV VULKAN_SDK PATH_SUFFIXES include)
  set(has_header "")
  if(XGRAPH_VULKAN_HEADERS)
    # The latest extension that the code uses.
    file(STRINGS ${XGRAPH_VULKAN_HEADERS}/vulkan/vulkan_core.h has_header
      REGEX "define VK_NV_cooperative_matrix2 ")
  endif()
endif()
if(has_header)
  set(has_header ON)
endif()
option(XGRAPH_VULKAN "Run programs on Vulkan too" ${has_header})
if(XGRAPH_VULKAN AND NOT has_header)
  message(FATAL_ERROR
    "XGRAPH_VULKAN needs the Vulkan headers, 1.3.300 or later. Set XGRAPH_VULKAN_HEADERS to the "
    "folder that holds vulkan/vulkan_core.h, or set XGRAPH_VULKAN to OFF.")
endif()
message(STATUS "XGRAPH_VULKAN is ${XGRAPH_VULKAN}")
