"""The kernel between the projections and attention."""
