"""Writes vulkan_core.h into a folder from the Khronos registry, so that no SDK is needed."""

import sys
from importlib.resources import files

from vulkan_object.cgenerator import CGeneratorOptions, COutputGenerator
from vulkan_object.reg import Registry
from vulkan_object.vkconventions import VulkanConventions

EXTENSIONS = (
    "VK_(EXT_debug_utils|KHR_portability_enumeration|KHR_cooperative_matrix"
    "|NV_cooperative_matrix2|NV_shader_sm_builtins|AMD_shader_core_properties)$"
)

options = CGeneratorOptions(
    conventions=VulkanConventions(),
    filename="vulkan_core.h",
    directory=sys.argv[1],
    apiname="vulkan",
    addExtensions=EXTENSIONS,
    emitExtensions=EXTENSIONS,
    protectFeature=False,
    protectProto="#ifndef",
    protectProtoStr="VK_NO_PROTOTYPES",
    apientryp="VKAPI_PTR *",
)
registry = Registry(COutputGenerator(diagFile=None), options)
registry.loadFile(str(files("vulkan_object") / "vk.xml"))
registry.apiGen()
