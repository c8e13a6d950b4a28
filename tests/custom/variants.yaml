kernels:
  parameter_names_with_default_values: {KERNEL: affine, FAULT: none}
  shader_variants:
    - {NAME: affine}
    - {NAME: negate, KERNEL: negate}
    - {NAME: kept, KERNEL: kept}
    - {NAME: binding, FAULT: binding}
    - {NAME: one_row, FAULT: one_row}
    - {NAME: double, FAULT: double}
