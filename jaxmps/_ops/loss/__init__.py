"""The ten losses, cross entropy, and the head: a linear layer fused with cross entropy."""
