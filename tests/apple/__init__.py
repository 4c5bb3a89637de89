"""Checks of the Apple backends that need no Mac. `make check-apple` runs them."""
