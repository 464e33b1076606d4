"""The row kernel behind an all-reduce."""
