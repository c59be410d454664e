"""A small transformer that imagines colour and depth for what the cloud has not seen."""
