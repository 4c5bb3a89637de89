"""Primitives, batching and sharding: the only code that uses jax.interpreters or jax.extend."""
