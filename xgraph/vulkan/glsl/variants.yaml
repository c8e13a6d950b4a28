reduce:
  parameter_names_with_default_values: {LANES: vec4}
  generate_variant_forall:
    LANES:
      - {VALUE: vec4, SUFFIX: float}
      - {VALUE: ivec4, SUFFIX: int}
      - {VALUE: i64vec4, SUFFIX: long}
  shader_variants:
    - NAME: reduce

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
      - VALUE: float16_blocked
  shader_variants:
    - NAME: gemm

gemm_workgroup:
  parameter_names_with_default_values: &workgroup {EDGES: Constant, VULKAN: "1.3"}
  shader_variants:
    - NAME: gemm_workgroup
    - {NAME: gemm_workgroup_whole, EDGES: Undefined}

attention_workgroup:
  parameter_names_with_default_values: *workgroup
  shader_variants:
    - NAME: attention_workgroup
    - {NAME: attention_workgroup_whole, EDGES: Undefined}

texture:
  parameter_names_with_default_values: {TO_TEXTURE: true}
  generate_variant_forall:
    combination:
      parameter_names: [FORMAT, PREFIX]
      combos:
        - {parameter_values: [rgba32f, ""], suffix: float32}
        - {parameter_values: [rgba16f, ""], suffix: float16}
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
      - VALUE: float16
      - VALUE: int8
  shader_variants:
    - NAME: peak
