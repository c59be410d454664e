"""What makes the networks fast on a GPU. It wraps them; there is no second copy."""
