"""How launches are shaped, with every threshold. docs/writing-kernels.md explains the terms."""
