"""The operations. catalog.py lists them, and docs/adding-an-operation.md shows how to add one."""
