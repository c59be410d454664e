"""The ways to make the next frames, each behind the interface in `base`."""
