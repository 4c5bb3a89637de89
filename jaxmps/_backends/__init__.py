"""The ways to run a plan, one to a file, and the choice among them."""
