"""Reads Metal Shading Language and translates it for other compilers.

The build runs this package before jaxmps is installed, so it imports only the standard library.
"""
