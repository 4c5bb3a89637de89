"""A linear layer joined to softmax cross entropy."""
