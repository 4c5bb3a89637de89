"""Nodes, and the graph that runs them."""
