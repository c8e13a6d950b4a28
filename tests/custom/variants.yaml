kernels:
  parameter_names_with_default_values: {KERNEL: affine, FAULT: none, DTYPE: float32, PREFIX: ""}
  shader_variants:
    - {NAME: affine}
    - {NAME: negate, KERNEL: negate}
    - {NAME: kept, KERNEL: kept}
    - {NAME: texels_float32, KERNEL: texels}
    - {NAME: texels_int8, KERNEL: texels, DTYPE: int8, PREFIX: i}
    - {NAME: binding, FAULT: binding}
    - {NAME: one_row, FAULT: one_row}
    - {NAME: double, FAULT: double}
