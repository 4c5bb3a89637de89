"""The operations. Each folder has the same files:

api.py        the public functions, which check their arguments
spec.py       the static options, and the named tuple of arrays
reference.py  the definition in plain JAX
operation.py  the `Operation`s, which join the reference to the launches
launches.py   the plans' launches
"""
