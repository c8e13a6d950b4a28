reduce:
  parameter_names_with_default_values: {LANES: vec4}
  generate_variant_forall:
    LANES:
      - {VALUE: vec4, SUFFIX: float}
      - {VALUE: ivec4, SUFFIX: int}
      - {VALUE: i64vec4, SUFFIX: long}
  shader_variants:
    - NAME: reduce

scan:
  parameter_names_with_default_values: {NUMBER: float}
  shader_variants:
    - NAME: scan_float
    - {NAME: scan_int, NUMBER: int}
    - {NAME: scan_long, NUMBER: int64_t}

rows:
  parameter_names_with_default_values: {KIND: softmax}
  generate_variant_forall:
    KIND:
      - VALUE: softmax
      - VALUE: log_softmax
      - VALUE: layer_norm
      - VALUE: rms_norm
      - VALUE: range
      - VALUE: quantize
  shader_variants:
    - NAME: rows

gemm:
  parameter_names_with_default_values: {KIND: float32}
  generate_variant_forall:
    KIND:
      - VALUE: float32
      - VALUE: float16
      - VALUE: int8
      - VALUE: int8_dot
      - VALUE: float16_int4
  shader_variants:
    - NAME: gemm

gemm_registers:
  parameter_names_with_default_values: {KIND: float16}
  generate_variant_forall:
    KIND:
      - VALUE: float16
      - VALUE: int8
      - VALUE: split
  shader_variants:
    - NAME: gemm_registers

attention_matrix:
  parameter_names_with_default_values: {ROW_OPS: false, VULKAN: "1.3"}
  shader_variants:
    - NAME: attention_matrix
    - {NAME: attention_matrix2, ROW_OPS: true}

texture:
  parameter_names_with_default_values: {TO_TEXTURE: true}
  generate_variant_forall:
    combination:
      parameter_names: [FORMAT, PREFIX]
      combos:
        - {parameter_values: [rgba32f, ""], suffix: float32}
        - {parameter_values: [rgba16ui, u], suffix: uint16}
        - {parameter_values: [rgba32i, i], suffix: int32}
        - {parameter_values: [rgba8i, i], suffix: int8}
        - {parameter_values: [rgba8ui, u], suffix: uint8}
  shader_variants:
    - NAME: to_texture
    - {NAME: from_texture, TO_TEXTURE: false}

peak:
  parameter_names_with_default_values: {KIND: float32}
  generate_variant_forall:
    KIND:
      - VALUE: float32
      - VALUE: int8
      - VALUE: float16_matrix
      - VALUE: int8_matrix
  shader_variants:
    - NAME: peak

matvec:
  parameter_names_with_default_values: {DOT: false}
  shader_variants:
    - NAME: matvec
    - {NAME: matvec_dot, DOT: true}

fragment_layout:
  parameter_names_with_default_values: {KIND: float16}
  generate_variant_forall:
    KIND:
      - VALUE: float16
      - VALUE: int8
  shader_variants:
    - NAME: fragment_layout
