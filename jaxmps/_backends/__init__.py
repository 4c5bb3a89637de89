"""The backends, which run plans, and the choice among them."""
