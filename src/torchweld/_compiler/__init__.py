"""Finds fusions in a graph, rewrites it, and reports."""
