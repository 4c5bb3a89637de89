"""The Python side of native/runtime: the extension, the text of a plan, and compiled libraries."""
