"""Binary arithmetic with scales, a bias and a clamp, as in MPSCNNArithmetic."""
