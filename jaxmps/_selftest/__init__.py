"""Checks operations against the reference: for `python -m jaxmps`, and before Metal is trusted."""
