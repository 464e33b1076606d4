"""The row kernel: a norm or an activation, and its epilogue."""
