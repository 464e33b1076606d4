"""Attention over a cache: kernels that find the spans of a mask, sweep a span of slots, and merge the sweeps."""
