// What the generated vulkan_core.h expects of the platform.
#pragma once

#include <stddef.h>
#include <stdint.h>

#define VK_NO_PROTOTYPES
#define VKAPI_PTR
