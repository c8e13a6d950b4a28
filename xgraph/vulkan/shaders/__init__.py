"""Makes a shader from a committed template and hooks that are written at run time."""
