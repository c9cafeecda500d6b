"""Runs a table of launches on bare addresses. It needs no torch."""
