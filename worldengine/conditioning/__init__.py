"""What the networks are told besides noise: rays, the guide and history."""
