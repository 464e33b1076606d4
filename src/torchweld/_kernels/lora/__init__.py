"""LoRA: an input shrinks to the rank, and expands onto its base layer's product."""
