"""The kernels that choose a token from each row of logits."""
