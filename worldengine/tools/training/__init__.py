"""Flow matching for `mini` and for the released layouts. Needs the `train` extra."""
