"""Winograd's method."""
