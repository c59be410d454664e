"""`preview`: the photo in 3D, with no video network."""
