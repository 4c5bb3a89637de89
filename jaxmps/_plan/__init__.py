"""Plans, and the geometry that shapes their launches. Nothing here imports JAX or the extension."""
