"""What can be checked of the Metal backend without a Mac. `make check-apple` runs it."""
