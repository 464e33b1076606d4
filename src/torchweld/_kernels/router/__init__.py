"""The choice of each token's experts, and their weights."""
