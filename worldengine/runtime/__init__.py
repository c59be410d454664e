"""Devices, compilation and weight files. Nothing here knows any model."""
