"""Finding, checking and loading weights. `catalogue` and `hub` load no torch."""
