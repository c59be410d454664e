"""Measuring worlds: metrics, the protocols that feed them, and the report."""
