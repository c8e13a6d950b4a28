"""Turns GLSL templates and YAML variant lists into shaders, by the rules of PyTorch's generator."""

from xgraph.shadergen.generator import Generator, Shader, find_compiler
from xgraph.shadergen.template import ShaderError, expand

__all__ = ["Generator", "Shader", "ShaderError", "expand", "find_compiler"]
