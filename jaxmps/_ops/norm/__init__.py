"""The norms, in two families that share their moments and their affine step.

The channel norms are batch, instance and group norm, and the row norms are layer and RMS norm.
Each family has these files:

api         the public functions
spec        the static options and the named tuple of arrays, and the checks that make them
reference   the definition in plain JAX
launches    the kernel launches
operation   the `Operation`s, which join the reference to the launches
"""
