"""Depth for a picture: estimated by a network or from its layout, or completed from a sensor."""
