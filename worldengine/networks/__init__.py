"""The networks, as plain PyTorch. Modules hold weights and remember nothing."""
