"""Models that their owner keeps, and may train or change between our calls."""
