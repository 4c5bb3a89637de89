"""Kernels that users write: `jaxmps.metal_kernel`."""
