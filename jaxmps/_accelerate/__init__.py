"""`accelerate` and `explain`. docs/architecture.md says how the parts fit together."""
