"""A world's point cloud, how it is drawn and grown, and depth estimation."""
