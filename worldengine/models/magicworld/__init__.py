"""MagicWorld: Wan with camera control, a point-cloud guide and retrieved history."""
