"""Parses the kernels' Metal Shading Language, and translates it for each compiler.

The build runs this package before jaxmps is installed, so it imports only the standard library.
"""
