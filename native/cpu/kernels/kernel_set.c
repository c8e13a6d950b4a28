#include "kernels.h"

extern const char PER_ISA(op_names)[];

#define KERNEL_ENTRY(name) PER_ISA(name),
const KernelSet PER_ISA(kernels) = {LANES, {KERNELS(KERNEL_ENTRY)}, PER_ISA(op_names)};
