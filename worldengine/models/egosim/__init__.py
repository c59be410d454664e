"""EgoSim's conditioning, as parts for the shared transformer blocks."""
