"""Graph passes. `torchweld.passes` is their public face."""
