"""The norms, in two families that share spec.py, moments.py and affine.py.

The channel norms are batch, instance and group norm, and the row norms are layer and RMS norm.
Each family has these files:

api         the public functions
reference   the definition in plain JAX
launches    the kernel launches
operation   the `Operation`s, which join the reference to the launches
"""
