"""The norms, in two families that share spec.py, moments.py and affine.py.

The channel norms are batch, instance and group norm, and the row norms are layer and RMS norm.
Each family has a reference in plain JAX, kernel launches, and operations that join the two.
"""
