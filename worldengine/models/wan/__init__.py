"""Wan's networks and samplers, as plain PyTorch. Modules hold weights and keep no state."""
